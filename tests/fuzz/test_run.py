"""`tilefuzz.run`."""

import contextlib
import subprocess
import sys

import pytest

import tilefuzz
from helpers import ENVIRONMENT
from tilefuzz.fuzz.campaign import progress


def run(project, *arguments, **options):
    with contextlib.chdir(project.folder):
        return tilefuzz.run(*arguments, **options)


def test_run_returns_what_the_command_line_prints_and_prints_nothing(project, capfd):
    project.softmax("print('noise'); y[:, 32:] = 0")
    result = run(project, "k.py", cases=40, seed=1, corpus="from-python")
    assert capfd.readouterr() == ("", "")
    (target,), (finding,) = result.targets, result.findings
    assert (result.ok, result.seed, result.problems) == (False, 1, [])
    assert (target.name, target.op, target.cases, target.ran_on) == ("kernel", "softmax", 40, "cpu")
    assert (finding.kind, finding.output, finding.case["cols"], finding.known) == ("wrong-value", "out", 33, None)
    assert (project.folder / finding.path / "case.json").exists() and project.ids("from-python") == [finding.id]
    printed = project.run(cases=40)
    assert printed.finding["id"] == finding.id and "fails if    cols > 32" in str(finding)
    assert result.to_json()["targets"][0].keys() == printed.target.keys()


def test_run_is_ok_once_where_excludes_the_bug_or_it_is_known(project):
    project.softmax("y[:, 32:] = 0")
    assert run(project, "k.py", cases=30, where={"cols": range(1, 33), "rows": [1, 2]}).ok
    (finding,) = run(project, "k.py", cases=30, seed=1).findings
    assert project.cli("known", finding.id, "reported").status == 0
    result = run(project, ["k.py::kernel"], cases=30, seed=2)
    assert result.ok and [finding.known for finding in result.findings] == ["reported"]


def test_a_run_that_tested_nothing_is_not_ok(project, monkeypatch):
    monkeypatch.setattr(progress, "_MOST_REFUSALS", 200)
    project.softmax("raise tilefuzz.Unsupported('never')")
    result = run(project, "k.py", cases=5, where={"rows": 1, "cols": range(1, 9)})
    assert not result.ok and "nothing was tested" in result.problems[0]


@pytest.mark.parametrize(
    ("targets", "options", "phrase"),
    [
        ("missing.py", {}, "missing.py does not exist"),
        ([], {}, "at least one target"),
        (len, {}, "a function under @tilefuzz.target"),
        ("k.py", {"cases": 0}, "cases"),
        ("k.py", {"time": "soon"}, "time"),
        ("k.py", {"where": {"colums": 3}}, "Did you mean 'cols'"),
    ],
)
def test_run_refuses_bad_arguments(project, targets, options, phrase):
    project.softmax("")
    with pytest.raises(tilefuzz.UsageError, match=phrase):
        run(project, targets, **options)


@pytest.mark.parametrize(
    ("guard", "expected"), [('if __name__ == "__main__": ', "[33]"), ("", 'under `if __name__ == "__main__":`')]
)
def test_a_script_can_fuzz_its_own_function(project, guard, expected):
    project.softmax("y[:, 32:] = 0")
    with (project.folder / "k.py").open("a") as script:
        script.write(f"{guard}print([f.case['cols'] for f in tilefuzz.run(kernel, cases=30, seed=1).findings])\n")
    ended = subprocess.run(
        [sys.executable, "k.py"], cwd=project.folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert expected in (ended.stdout if guard else ended.stderr)
