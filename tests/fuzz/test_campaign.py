"""Long runs: jobs, the sharing of time, state and resuming."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

from helpers import ENVIRONMENT, LOG_CALL, wait_for

SMALL = 'where={"dtype": ["float16", "float32"], "rows": range(1, 9), "cols": range(1, 200)}'
FAULT = "if cols > 40: y[:, -1] = 0"
STATE = "tilefuzz-corpus/.campaigns/state.sqlite"


def cases_so_far(project):
    record = project.cli("status").json
    return record["campaigns"][0]["targets"][0]["cases"] if record and record["campaigns"][0]["targets"] else 0


def test_any_number_of_jobs_runs_the_same_cases(project):
    project.softmax(LOG_CALL, f'{SMALL}, requires=lambda case: case["cols"] % 3')
    for jobs in (1, 3):
        result = project.cli(
            "run", "k.py", "--cases", 800, "--seed", 1, "-j", jobs, env=ENVIRONMENT | {"LOG": str(jobs)}
        )
        assert result.target["cases"] == 800 and result.target["rejected"] > 224  # so there is a second chunk
    assert sorted(project.lines("1")) == sorted(project.lines("3"))


def test_each_job_has_a_device_of_its_own(project):
    project.softmax('print(os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], file=open("calls", "a")); time.sleep(0.02)')
    project.cli("run", "k.py", "--cases", 30, "--jobs", 2, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "4,7,9"})
    assert sorted(line.split()[1] for line in set(project.lines())) == ["4", "7"]
    refused = project.cli("run", "k.py", "--jobs", 3, env=ENVIRONMENT | {"TPU_VISIBLE_CHIPS": "0,1"})
    refused.assert_refused("--jobs 3 is more than the 2")


def test_jobs_and_runs_that_share_a_corpus_file_each_fault_once(project):
    project.softmax(f"{FAULT}\nif rows > 5 and cols < 30: ctypes.string_at(0)", SMALL)
    runs = [project.start("run", "k.py", "--cases", 90, "--seed", n, "-j", n, "--json", f"{n}.json") for n in (1, 3)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 1)] * 2
    assert len(project.ids()) == 2
    for n in (1, 3):
        (target,) = json.loads((project.folder / f"{n}.json").read_text())["targets"]
        assert sorted(each["id"] for each in target["findings"]) == project.ids()
        assert target["cases"] == 90 and all(each["seen"] > 2 for each in target["findings"])


def test_time_goes_to_new_ground_and_not_to_a_broken_target(project):
    project.write("""
        narrow = {"dtype": "float32", "rows": 1, "cols": 2, "values": "ones"}
        tilefuzz.target("softmax", name="broken", where={"dtype": "float32"})(lambda x: ctypes.string_at(0))
        tilefuzz.target("softmax", name="exhausted", where=narrow)(softmax)
        tilefuzz.target("softmax", name="wide", where={"dtype": "float32"})(lambda x: time.sleep(0.03) or softmax(x))
    """)
    broken, exhausted, wide = project.cli("run", "k.py", "--time", 6, "--seed", 1).json["targets"]
    assert wide["seconds"] > max(broken["seconds"], exhausted["seconds"])
    assert len(broken["findings"]) == 1 and broken["findings"][0]["seen"] == broken["cases"]


def test_coverage_names_what_was_never_reached(project):
    project.softmax('if x.dtype == np.float16 and rows == 1: raise tilefuzz.Unsupported("no")', SMALL)
    result = project.run("--verbose", cases=600)
    coverage = result.target["coverage"]
    first, *edges = coverage["never_reached"]  # a cell may have only one case so far, which may be declined
    assert first == "dtype=float16 rows=1" and len(edges) < 8
    assert all("%" in edge or "rows=1" in edge.split() for edge in edges)
    assert coverage["reached"] == coverage["cells"] - 1 - len(edges) and "unreached dtype=float16 rows=1" in result.out


@pytest.mark.parametrize(("how", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2), (signal.SIGKILL, 2)])
def test_resuming_keeps_the_counts_and_runs_only_what_is_left(project, how, jobs):
    hold = 'if os.path.exists("hold") and os.path.getsize("calls") > 4000: time.sleep(1000)'
    project.softmax(f"{LOG_CALL}\n{hold}", SMALL)
    project.cli("run", "k.py", "--cases", 200, "--seed", 1, "--corpus", "other", env=ENVIRONMENT | {"LOG": "whole"})
    (project.folder / "hold").touch()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fuzzer = project.start("run", "k.py", "--cases", 200, "--seed", 1, "--jobs", jobs)
    wait_for(lambda: len(project.lines()) > 100 and cases_so_far(project) >= len(project.lines()) // 2 - jobs - 1)
    assert project.cli("status").json["campaigns"][0]["status"] == "running"
    project.cli("run", "--resume").assert_refused("still running")
    fuzzer.send_signal(how)
    out, _ = fuzzer.communicate()
    assert how == signal.SIGKILL or (fuzzer.returncode == 130 and "tilefuzz run --resume" in out)
    (project.folder / "hold").unlink()
    assert project.cli("status").json["campaigns"][0]["status"] == "stopped"
    result = project.cli("run", "--resume")
    assert (result.status, result.json["seed"], result.target["cases"]) == (0, 1, 200)
    assert set(project.lines()) == set(project.lines("whole"))
    assert len(project.lines()) <= len(project.lines("whole")) + 2 * jobs


def test_resuming_finishes_a_finding_that_was_only_saved(project):
    hold = 'if os.path.exists("hold") and os.path.exists("tilefuzz-corpus/kernel"): time.sleep(1000)'
    project.softmax(f"{hold}\n{FAULT}", SMALL)
    (project.folder / "hold").touch()
    fuzzer = project.start("run", "k.py", "--cases", 60, "--seed", 1)
    wait_for(project.ids)
    fuzzer.kill()
    fuzzer.communicate()
    (project.folder / "hold").unlink()
    saved = project.ids()
    result = project.cli("run", "k.py", "--cases", 60, "--resume")
    assert project.ids() == saved == [result.finding["id"]]
    assert (result.status, result.finding["shrunk"], result.finding["case"]["cols"]) == (1, True, 41)
    undisturbed = project.cli("run", "k.py", "--cases", 60, "--seed", 1, "--corpus", "other").finding
    assert (result.finding["new"], result.finding["seen"]) == (True, undisturbed["seen"])


def test_resuming_a_finished_campaign(project):
    project.softmax(f"{LOG_CALL}\n{FAULT}", SMALL)
    project.cli("run", "--resume").assert_refused("no campaign to resume")
    first = project.run("--resume", cases=30)
    calls = project.lines()
    again = project.cli("run", "--resume")
    assert (again.status, again.finding, project.lines()) == (1, first.finding, calls)
    assert again.out.startswith("No kernel runs now, since campaign 1 (k.py) has used its budget")
    project.cli("run", "k.py", "--resume", "--seed", 2).assert_refused("cannot change --seed")
    longer = project.cli("run", "--resume", "--cases", 60)
    assert longer.target["cases"] == 60 and longer.finding["seen"] > first.finding["seen"]
    assert project.cli("run", "--resume", "--time", 0.5).target["cases"] > 60
    assert len(project.cli("status", "--all").json["campaigns"]) == 1


def test_a_campaign_whose_set_up_breaks_on_the_way_can_be_resumed(project):
    breaks = 'if os.path.getsize("calls") > 300 and not os.path.exists("mended"): import no_such_module'
    project.softmax(f"{LOG_CALL}\n{breaks}", SMALL)
    broken = project.run("--where", "dtype=fp16", "--corpus", "c", cases=40)
    assert broken.status == 2 and 0 < broken.target["cases"] < 40
    assert "`tilefuzz run k.py --resume --corpus c` goes on" in project.cli("status", "--corpus", "c").out
    (project.folder / "mended").touch()
    assert project.cli("run", "--resume", "--where", "dtype=float16", "--corpus", "c").target["cases"] == 40


def test_a_run_outlives_the_reader_of_its_output(project):
    project.softmax("", SMALL)
    fuzzer = project.start("run", "k.py", "--cases", 20, "--json", "run.json")
    fuzzer.stdout.close()
    assert (fuzzer.stderr.read(), fuzzer.wait()) == ("", 0) and (project.folder / "run.json").exists()


def test_a_mark_that_is_set_during_a_run_holds(project):
    project.softmax(f"time.sleep(0.002)\n{FAULT}", SMALL)
    fuzzer = project.start("run", "k.py", "--time", "5m", "--seed", 1)
    found = next(line for line in fuzzer.stdout if "found" in line).split()[-1]
    assert project.cli("known", found, "ticket 3").status == 0
    fuzzer.terminate()
    assert "KNOWN kernel" in fuzzer.communicate()[0] and fuzzer.returncode == 130
    assert project.cli("list").json["findings"][0]["known"] == "ticket 3"


def test_a_job_that_dies_costs_no_case(project):
    kill_the_job = 'os.kill(int(open(f"/proc/{os.getsid(0)}/stat").read().split()[3]), 9)'
    project.softmax(f'if cols > 40 and not os.path.exists("done"): open("done", "w"); {kill_the_job}', SMALL)
    result = project.run("--jobs", 2, cases=40)
    assert (result.status, result.target["cases"]) == (0, 40) and "was killed by SIGKILL" in result.out
    project.softmax(f"{kill_the_job}; time.sleep(1000)", SMALL)
    project.run("--jobs", 2).assert_refused("kernel was given up")


def test_damaged_or_newer_state_is_named_and_left_alone(project):
    project.softmax("")
    project.run(cases=1)
    with closing(sqlite3.connect(project.folder / STATE)) as state:
        state.execute("PRAGMA user_version = 2")
    project.run(cases=1).assert_refused("state.sqlite", "Upgrade tilefuzz")
    (project.folder / STATE).write_text("something else" * 100)
    project.cli("status").assert_refused("state.sqlite is damaged", "no finding")
    assert (project.folder / STATE).read_text() == "something else" * 100


def test_format_1_state_still_resumes(project):
    project.softmax("", SMALL)
    os.makedirs(project.folder / Path(STATE).parent)
    with closing(sqlite3.connect(project.folder / STATE)) as state:
        state.executescript((Path(__file__).parents[1] / "corpus" / "frozen" / "state.sql").read_text())
    before = cases_so_far(project)
    result = project.cli("run", "--resume")
    assert 0 < before < result.target["cases"] == 120 and f"after {before} cases" in result.out


def test_junit_has_an_item_for_each_target_and_keeps_text_as_text(project):
    project.write("""
        where = {"dtype": "float32"}
        tilefuzz.target("softmax", name="sound", where=where)(softmax)
        tilefuzz.target("softmax", name="absent", needs="no_such_module")(softmax)

        @tilefuzz.target("softmax", name="<a> & \\x01", where=where)
        def kernel(x):
            raise ValueError("]]></failure>\\x00\\uffff")
    """)
    assert project.run("--junit", "out/run.xml", cases=5).status == 1
    suite = ElementTree.parse(project.folder / "out/run.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["3", "1", "1", "0"]
    assert {each.get("name"): each[0].tag for each in suite} == {
        "sound": "system-out", "absent": "skipped", "<a> & ": "failure",
    }  # fmt: skip
    assert "]]></failure>" in suite.find("*/failure").text
    assert project.cli("replay", "--target", "k.py", "--junit", "replay.xml").status == 1
    assert ElementTree.parse(project.folder / "replay.xml").find("*/*/failure") is not None
    project.write("import no_such_module")
    for command in (["run", "k.py"], ["replay", "--target", "k.py"]):
        project.cli(*command, "--junit", "replay.xml").assert_refused("no_such_module")
        assert "no_such_module" in ElementTree.parse(project.folder / "replay.xml").find("*/*/error").text
        (project.folder / "replay.xml").unlink()
    project.run("--junit", "k.py").assert_refused("not XML")


def test_a_run_takes_its_settings_from_pyproject(project):
    project.softmax(LOG_CALL)
    settings = 'targets = "k.py"\ncases = 7\nseed = 4\njobs = 2\ntime = "1h30m"\ntimeout = 90\n'
    settings += '[tool.tilefuzz.where]\ndtype = ["fp16"]\ncols = "5..6"\nblock_size = 16\n'
    (project.folder / "pyproject.toml").write_text(f"[tool.tilefuzz]\n{settings}")
    result = project.cli("run", own_process=True)
    assert (result.json["seed"], result.target["cases"]) == (4, 7)
    assert {(line.split()[0], line.split()[2]) for line in project.lines()} == {("float16", "5)"), ("float16", "6)")}
    assert project.cli("run", "--cases", 3, "--where", "dtype=fp32", own_process=True).target["cases"] == 3
    assert project.lines()[-1].startswith("float32")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("jobz = 2", "Did you mean 'jobs'"),
        ("jobs = 0", "whole number from 1"),
        ("time = true", "1h30m"),
        ("time = 1h", "needs quotes"),
        ("device = 'gpu0'", "unknown device"),
        ("where = {dtyp = 'fp16'}", "Did you mean 'dtype'"),
    ],
)
def test_a_bad_setting_is_named(project, line, phrase):
    project.softmax("")
    (project.folder / "pyproject.toml").write_text(f"[tool.tilefuzz]\n{line}")
    project.run().assert_refused(phrase)
