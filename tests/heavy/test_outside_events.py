"""Pauses, kills and lost files are no fault of a kernel's, and lose none of its findings."""

import os
import signal
import time
from pathlib import Path

import pytest

from helpers import ENVIRONMENT, alive, wait_for
from tilefuzz.targets.worker.processes import others_in_session

WHERE = 'where={"dtype": "float32", "rows": range(1, 4), "cols": range(1, 40)}'
# On its fifth call it writes its pid, its host's and its guardian's, and then waits for the file `go`.
WAITS_ONCE = """
open("calls", "a").write(".")
if os.path.getsize("calls") == 5:
    print(os.getpid(), os.getppid(), os.getsid(0), file=open("pids.tmp", "w"), flush=True)
    os.rename("pids.tmp", "pids")
    while not os.path.exists("go"): time.sleep(0.01)
"""


def started(project, *options, **popen):
    fuzzer = project.start("run", "k.py", "--seed", 1, *options, **popen)
    wait_for((project.folder / "pids").exists)
    return fuzzer, *map(int, (project.folder / "pids").read_text().split())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGSTOP])
@pytest.mark.parametrize("whom", ["worker", "host", "guardian"])
def test_a_signal_from_outside_is_no_finding(project, whom, how):
    project.softmax(WAITS_ONCE, WHERE)
    fuzzer, *pids = started(project, "--cases", 30)
    os.kill(pids[["worker", "host", "guardian"].index(whom)], how)
    time.sleep(0.2)
    (project.folder / "go").touch()
    out, err = fuzzer.communicate()
    assert fuzzer.returncode == 0 and "ok kernel · 30 cases" in out and not project.ids(), out + err
    assert "from outside" in out or (how == signal.SIGSTOP and whom != "worker")


def test_a_kernel_that_kills_itself_every_time_is_a_crash(project):
    project.softmax("if cols > 8: os.kill(os.getpid(), 9)", WHERE)
    result = project.run(cases=10)
    assert (result.finding["kind"], result.finding["case"]["cols"], result.target["notes"]) == ("crash", 9, {})


def test_a_pause_of_the_whole_run_is_no_hang(project):
    project.softmax(WAITS_ONCE, WHERE)
    fuzzer, _, _, guardian = started(project, "--cases", 30, "--timeout", 2)
    everything = [fuzzer.pid, guardian, *others_in_session(guardian)]
    for how, seconds in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0)):
        for pid in everything:
            os.kill(pid, how)
        (project.folder / "go").touch()
        time.sleep(seconds)
    assert "ok kernel · 30 cases" in fuzzer.communicate()[0]


def test_a_stopped_job_does_not_keep_the_run_from_ending(project):
    project.softmax(WAITS_ONCE, WHERE)
    fuzzer, _, _, guardian = started(project, "--time", 3, "--jobs", 2)
    os.kill(int(Path(f"/proc/{guardian}/stat").read_text().split()[3]), signal.SIGSTOP)
    (project.folder / "go").touch()
    assert "was stopped from outside" in fuzzer.communicate(timeout=60)[0] and fuzzer.returncode == 0


def test_kill_9_leaves_no_process_and_no_folder_even_if_the_host_is_the_worker(project):
    child = 'import subprocess; subprocess.Popen(["sleep", "1000"], process_group=0)'
    project.softmax(f"{child}\n{WAITS_ONCE}", WHERE)
    with open(project.folder / "k.py", "a") as file:
        file.write("import threading; threading.Thread(target=time.sleep, args=[1000], daemon=True).start()")
    (temporary := project.folder / "tmp").mkdir()
    fuzzer, _, _, guardian = started(project, env=ENVIRONMENT | {"TMPDIR": str(temporary)})
    family = [guardian, *others_in_session(guardian)]
    assert len(family) == 7 and any(temporary.iterdir())
    os.kill(guardian, signal.SIGSTOP)
    fuzzer.kill()
    wait_for(lambda: not any(map(alive, family)))
    assert not any(temporary.iterdir())


@pytest.mark.parametrize("lost", ["tilefuzz-corpus/.campaigns", "tilefuzz-corpus"])
def test_a_failure_is_saved_though_the_corpus_was_deleted_just_before(project, lost):
    delete_once = f'if not os.path.exists("done"): open("done", "w"); __import__("shutil").rmtree({lost!r})'
    project.softmax(f"if cols > 8:\n    y += 1\n    {delete_once}", WHERE)
    result = project.run(cases=30)
    assert result.status == 1 and project.ids() == [result.finding["id"]]
    assert project.cli("status").json["campaigns"][0]["targets"][0]["cases"] == 30


def test_a_failure_is_printed_and_saved_elsewhere_if_the_corpus_cannot_be_written(project):
    project.softmax('if cols > 8: open("tilefuzz-corpus/kernel", "w"); y += 1', WHERE)
    (temporary := project.folder / "tmp").mkdir()
    result = project.run(env=ENVIRONMENT | {"TMPDIR": str(temporary)}, own_process=True)
    result.assert_refused("cannot write to the corpus")
    assert "FAILED kernel" in result.out and result.finding["case"]["cols"] == 9
    command = next(line for line in result.out.splitlines() if line.startswith("replay")).split()[2:]
    assert project.cli(*command).json["cases"][0]["status"] == "failing"


def test_a_file_that_ignores_sigchld_is_run_and_its_crash_is_found(project):
    project.softmax("if cols > 8: os.abort()", WHERE)
    with open(project.folder / "k.py", "a") as file:
        file.write("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    assert project.run(cases=10).finding["report"]["cause"] == "the worker was killed by SIGABRT"


@pytest.mark.parametrize("imported", ["numpy", "hypothesis"])
def test_ctrl_c_during_the_imports_exits_130(project, imported):
    project.softmax("")
    fuzzer = project.start(
        "run",
        "k.py",
        env=ENVIRONMENT | {"PYTHONPROFILEIMPORTTIME": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    next(line for line in fuzzer.stderr if imported in line)
    fuzzer.send_signal(signal.SIGINT)
    assert "Traceback" not in fuzzer.communicate()[1] and fuzzer.returncode == 130


def test_a_slow_import_inside_the_kernels_is_paid_twice_and_not_by_each_target(project):
    (project.folder / "slow.py").write_text('import time; time.sleep(1.1); open("imports", "a").write(".")')
    project.write(f"""
        for number in range(5):
            tilefuzz.target("softmax", name=f"kernel{{number}}", {WHERE})(lambda x: __import__("slow") and softmax(x))
    """)
    assert project.run(cases=2).status == 0 and (project.folder / "imports").read_text() == ".."


def test_kills_that_keep_coming_are_not_ok(project):
    project.softmax(
        'open("calls", "a").write(".")\nif os.path.getsize("calls") % 4 == 0: os.kill(os.getpid(), 9)', WHERE
    )
    target = project.run(cases=40).target
    assert target["status"] == "inconclusive" and "was killed" in target["inconclusive_because"][0]
