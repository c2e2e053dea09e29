"""`tilefuzz.run`, and what a run says of each output and of each comparison."""

import contextlib
import subprocess
import sys

import pytest

import tilefuzz
from helpers import ENVIRONMENT

TWO_OUTPUTS = """
    WHERE = {"dtype": "float32", "m": range(1, 9), "n": range(1, 65)}

    @tilefuzz.custom_op({"x": "m n"}, results={"first": "m n", "second": "m n"}, where=WHERE)
    def both_signs(x):
        return {"first": (x, 0 * x), "second": (-x, SECOND_BOUND + 0 * x)}

    @tilefuzz.target(both_signs)
    def kernel(x):
        return x + np.float32(1e30) * (x.shape[1] > FIRST_LIMIT), -x + np.float32(1e30) * (x.shape[1] > 20)
    """


def two_outputs(project, first_limit=8, second_bound="0"):
    project.write(TWO_OUTPUTS.replace("FIRST_LIMIT", str(first_limit)).replace("SECOND_BOUND", second_bound))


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


def test_a_run_that_tested_nothing_is_not_ok(project):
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


def test_findings_name_their_output_and_verbose_says_why_they_differ(project):
    two_outputs(project)
    quiet, verbose = project.run("--corpus", "other", cases=60), project.run("--verbose", cases=60)
    findings = {finding["output"]: finding for finding in verbose.target["findings"]}
    assert {output: finding["case"]["n"] for output, finding in findings.items()} == {"first": 9, "second": 21}
    reasons = f"is not the bug of {findings['first']['id']}: it is second that is wrong, not first", "repeats "
    assert all(reason in verbose.out and reason not in quiet.out for reason in reasons), verbose.out
    replayed = project.cli("replay", "--target", "k.py").json["cases"]
    assert sorted((case["output"], case["status"]) for case in replayed) == [
        ("first", "failing"),
        ("second", "failing"),
    ]


def test_fixing_one_output_or_marking_it_known_leaves_the_others_finding(project):
    two_outputs(project)
    ids = {finding["output"]: finding["id"] for finding in project.run(cases=60).target["findings"]}
    project.cli("known", ids["first"], "reported")
    assert project.run(cases=60).status == 1
    two_outputs(project, first_limit=64)
    replayed = project.cli("replay", "--target", "k.py").json["cases"]
    assert {case["id"]: case["status"] for case in replayed} == {ids["first"]: "fixed", ids["second"]: "failing"}


def test_a_second_output_that_no_bound_decides_is_counted(project):
    two_outputs(project, first_limit=64, second_bound="np.inf")
    result = project.run(cases=30)
    assert result.target["vacuous"] == 30 and "30 cases, where the bound of second is too wide" in result.out
