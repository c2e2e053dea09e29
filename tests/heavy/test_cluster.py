"""A real Ray cluster of two nodes on loopback. `make test-cluster` runs this in network and mount namespaces."""

import fcntl
import json
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from helpers import ENVIRONMENT, Project, wait_for

SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
SMALL = 'where={"dtype": ["float16", "float32"], "rows": range(1, 9), "cols": range(1, 200)}'


@pytest.fixture(scope="module")
def cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not see a network: use `make test-cluster`"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:  # a socket's path must be short
        Path(home, "user").mkdir()
        # Without this file Ray asks the cloud's metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = ENVIRONMENT | {
            "HOME": home, "TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000",
        }  # fmt: skip
        # On the nodes, the user's folder is empty.
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs empty "$HOME/user" && exec "$@"', "sh"]
        command = [*hiding, sys.executable, Path(__file__).with_name("two_nodes.py")]
        with subprocess.Popen(command, env=environment, cwd=home, stdin=PIPE, stdout=PIPE, text=True) as nodes:
            address = next(line for line in nodes.stdout if line.startswith("address")).split()[1]
            yield SimpleNamespace(home=Path(home), environment=environment, address=address, switch=nodes.stdin)


@pytest.fixture
def project(cluster):
    return Project(Path(tempfile.mkdtemp(dir=cluster.home / "user")))


def test_bad_set_ups_get_one_clear_message(project, cluster):
    project.write("import not_on_any_node")
    for arguments, phrase in [
        (["--cluster", "127.0.0.1:1"], "cannot join the Ray cluster at 127.0.0.1:1"),
        (["--cluster", cluster.address, "--device", "cuda"], "no GPU resource"),
        (["--cluster", cluster.address], "No module named 'not_on_any_node'"),
    ]:
        project.cli("run", "k.py", *arguments, env=cluster.environment).assert_refused(phrase)


def test_an_interrupted_run_leaves_no_worker_and_resumes_anywhere(project, cluster):
    log = cluster.home / "workers"
    project.softmax(f'print(os.getpid(), file=open("{log}", "a")); time.sleep(0.01)', SMALL)
    fuzzer = project.start("run", "k.py", "--cluster", cluster.address, "--time", "10m", env=cluster.environment)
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
        "run",
        "k.py",
        "--cluster",
        cluster.address,
        "--cases",
        600,
        "--seed",
        1,
        "--json",
        "r.json",
        env=cluster.environment,
    )
    wait_for(lambda: log.exists() and log.read_text().count("second") > 100 and project.ids())
    print("kill the second node", file=cluster.switch, flush=True)
    out, err = fuzzer.communicate()
    assert fuzzer.returncode == 1 and "was lost" in out, out + err
    assert set(log.read_text().splitlines()) == {"head 0 False", "second 0 False"}
    (target,) = json.loads((project.folder / "r.json").read_text())["targets"]
    assert target["cases"] == 600 and sorted(each["id"] for each in target["findings"]) == project.ids()
    assert sorted((each["kind"], each["shrunk"]) for each in target["findings"]) == [
        ("crash", True),
        ("wrong-value", True),
    ]
    here = ENVIRONMENT | {"NODE": "here", "ASCEND_RT_VISIBLE_DEVICES": "0"}
    alone = project.cli("run", "k.py", "--cases", 600, "--seed", 1, "--corpus", "alone", env=here).target
    assert sorted(each["seen"] for each in alone["findings"]) == sorted(each["seen"] for each in target["findings"])
    assert [each["status"] for each in project.cli("replay", "--target", "k.py", env=here).json["cases"]] == [
        "failing"
    ] * 2
