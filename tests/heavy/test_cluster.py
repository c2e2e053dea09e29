"""A real Ray cluster of two nodes on loopback. `make test-cluster` runs this in network and mount namespaces."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from helpers import ENVIRONMENT, Project, wait_for

ADDRESS = "127.0.0.1:6399"
SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
SMALL = 'where={"dtype": ["float16", "float32"], "rows": range(1, 9), "cols": range(1, 200)}'


class Cluster:
    def __init__(self, home):
        self.home, self.nodes, self.namespaces = home, {}, {}
        (home / "user").mkdir()
        # Without this file Ray asks the cloud's metadata services where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = ENVIRONMENT | {
            "HOME": str(home), "RAY_TMPDIR": str(home), "TMPDIR": str(home), "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled",
            "RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000",
        }  # fmt: skip

    def start(self, name, *options):
        """A node with one NPU, on which the user's folder is empty."""
        ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address=127.0.0.1", *options]
        ray += ["--num-cpus=1", '--resources={"NPU": 1}', "--object-store-memory=100000000"]
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs empty "$HOME/user" && exec "$@"', "sh"]
        log = self.home / f"{name}.log"
        with log.open("w") as file:
            self.nodes[name] = subprocess.Popen(
                [*hiding, *ray], env=self.environment | {"NODE": name, "PYTHONUNBUFFERED": "1"}, cwd=self.home,
                stdout=file, stderr=file,
            )  # fmt: skip
        wait_for(lambda: "Ray runtime started" in log.read_text() or self.nodes[name].poll() is not None)
        assert self.nodes[name].poll() is None, log.read_text()
        self.namespaces[name] = os.readlink(f"/proc/{self.nodes[name].pid}/ns/mnt")
        assert self.namespaces[name] != os.readlink("/proc/self/ns/mnt")

    def processes(self, name):
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if os.readlink(folder / "ns/mnt") == self.namespaces[name]:
                    yield int(folder.name)
            except OSError:
                continue

    def kill(self, name):
        """As a power cut would."""
        self.nodes[name].kill()
        while name in self.namespaces and (pids := list(self.processes(name))):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.nodes.pop(name).wait()


@pytest.fixture(scope="module")
def cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not see a network: use `make test-cluster`"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # a socket's path has to be short
        cluster = Cluster(Path(home))
        try:
            cluster.start("head", "--head", "--port=6399", "--include-dashboard=false")
            cluster.start("second", f"--address={ADDRESS}")
            yield cluster
        finally:
            for name in list(cluster.nodes):
                cluster.kill(name)


@pytest.fixture
def project(cluster):
    return Project(Path(tempfile.mkdtemp(dir=cluster.home / "user")))


def test_bad_set_ups_get_one_clear_message(project, cluster):
    project.write("import not_on_any_node")
    for arguments, phrase in [
        (["--cluster", "127.0.0.1:1"], "cannot join the Ray cluster at 127.0.0.1:1"),
        (["--cluster", ADDRESS, "--device", "cuda"], "no GPU resource"),
        (["--cluster", ADDRESS], "No module named 'not_on_any_node'"),
    ]:
        project.cli("run", "k.py", *arguments, env=cluster.environment).assert_refused(phrase)


def test_an_interrupted_run_leaves_no_worker_and_resumes_anywhere(project, cluster):
    log = cluster.home / "workers"
    project.softmax(f'print(os.getpid(), file=open("{log}", "a")); time.sleep(0.01)', SMALL)
    fuzzer = project.start("run", "k.py", "--cluster", ADDRESS, "--time", "10m", env=cluster.environment)
    wait_for(lambda: log.exists() and len(set(log.read_text().split())) == 2 and len(log.read_text().split()) > 300)
    fuzzer.send_signal(signal.SIGTERM)
    out, err = fuzzer.communicate()
    assert fuzzer.returncode == 130, out + err
    wait_for(lambda: not any(Path("/proc", pid).exists() for pid in set(log.read_text().split())))
    counted = project.cli("status").json["campaigns"][0]["targets"][0]["cases"]
    assert counted > 0
    assert project.cli("run", "--resume", "--cluster", "none", "--cases", counted + 5).target["cases"] == counted + 5


def test_findings_come_home_and_a_lost_node_costs_no_case(project, cluster):
    log = cluster.home / "calls"
    (project.folder / "sibling.py").write_text("LIMIT = 40")
    where_it_ran = f'os.environ["NODE"], os.environ["ASCEND_RT_VISIBLE_DEVICES"], os.path.exists("{project.folder}")'
    project.softmax(
        f'print({where_it_ran}, file=open("{log}", "a")); time.sleep(0.01)\n'
        "import sibling\nif cols > sibling.LIMIT: y[:, -1] = 0\nif rows > 5 and cols < 30: ctypes.string_at(0)",
        SMALL,
    )
    fuzzer = project.start(
        "run", "k.py", "--cluster", ADDRESS, "--cases", 600, "--seed", 1, "--json", "r.json", env=cluster.environment
    )
    wait_for(lambda: log.exists() and log.read_text().count("second") > 100 and project.ids())
    cluster.kill("second")
    out, err = fuzzer.communicate()
    assert fuzzer.returncode == 1 and "was lost" in out, out + err
    assert set(log.read_text().splitlines()) == {"head 0 False", "second 0 False"}
    (target,) = json.loads((project.folder / "r.json").read_text())["targets"]
    assert target["cases"] == 600 and sorted(each["id"] for each in target["findings"]) == project.ids()
    assert sorted((each["kind"], each["shrunk"]) for each in target["findings"]) == [
        ("crash", True),
        ("wrong-value", True),
    ]
    alone = project.run("--corpus", "alone", cases=600)
    assert (
        alone.target["coverage"] == target["coverage"]
        and alone.target["closest_to_bound"] == target["closest_to_bound"]
    )
    assert [each["status"] for each in project.cli("replay", "--target", "k.py").json["cases"]] == ["failing"] * 2
