"""A corpus on a disk that fills up. `make test-cluster` runs this in a mount namespace."""

import contextlib
import subprocess

import pytest

from helpers import ENVIRONMENT, wait_for


@pytest.fixture
def disk(project):
    folder = project.folder / "tilefuzz-corpus"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "small", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_full_disk_stops_the_run_and_loses_nothing(project, disk, jobs):
    second_fault = 'if rows > 5 and os.path.exists("tilefuzz-corpus/filler"): raise KeyError'
    project.softmax(f"time.sleep(0.005)\nif cols > 40: y[:, -1] = 0\n{second_fault}")
    fuzzer = project.start("run", "k.py", "--time", "10m", "--seed", 1, "--jobs", jobs)
    first = next(line for line in fuzzer.stdout if "found" in line).split()[-1]
    wait_for(lambda: project.cli("status").json["campaigns"][0]["targets"][0]["cases"] > 20)
    with open(disk / "filler", "wb", buffering=0) as filler:
        while fuzzer.poll() is None:
            with contextlib.suppress(OSError):
                filler.write(bytes(4096))
    out, err = fuzzer.communicate()
    assert fuzzer.returncode == 2 and "Make room" in err and "Traceback" not in err and "--resume" in out
    assert first in project.ids() and project.cli("replay", "--target", "k.py").status == 1
    counted = project.cli("status").json["campaigns"][0]["targets"][0]["cases"]
    (disk / "filler").write_bytes(b"")
    result = project.cli("run", "--resume", "--cases", counted + 60)
    assert (result.status, result.target["cases"]) == (1, counted + 60) and f"after {counted} cases" in result.out
    assert sorted(each["kind"] for each in result.target["findings"]) == ["exception", "wrong-value"]
    assert len(project.ids()) == 2


FILL = """
if not os.path.exists("tilefuzz-corpus/filler") and cols > 40:
    os.system("cat /dev/zero > tilefuzz-corpus/filler")
print("x" * 5000)
"""


def test_a_full_temporary_folder_does_not_blame_a_kernel_that_prints(project, disk):
    project.softmax(FILL)
    result = project.run("--corpus", "other", env=ENVIRONMENT | {"TMPDIR": str(disk)}, own_process=True)
    assert (result.status, result.target["status"]) == (0, "ok") and (disk / "filler").exists()


def test_a_failure_is_printed_when_nothing_can_be_written(project, disk):
    project.softmax(f"{FILL}\nif cols > 40: y += 1")
    result = project.run(env=ENVIRONMENT | {"TMPDIR": str(disk)}, own_process=True)
    result.assert_refused("Make room")
    assert "FAILED kernel" in result.out and "not saved" in result.out and "cols=41" in result.out
