"""A target is ok only if it was judged, and the summary says what needs action."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tilefuzz
from helpers import ENVIRONMENT, QUICK_WHERE
from tilefuzz.oracles import assert_correct

HALF_JUDGED = """
    @tilefuzz.custom_op({"x": "m n"}, results={"first": "m n", "second": "m n"}, where={"m": 4, "n": range(1, 9)})
    def both(x):
        return {"first": (x, 0 * x), "second": (-x, np.where(np.arange(4)[:, None] < 1, 0 * x, np.inf))}

    @tilefuzz.target(both, where={"dtype": "float32"})
    def kernel(x):
        return x.copy(), -x

    test_kernel = tilefuzz.smoke("k.py", cases=12)
"""


def test_a_mostly_undecided_output_is_inconclusive_everywhere(project):
    project.write(HALF_JUDGED.rpartition("test_kernel")[0])
    result = project.run("--junit", "report.xml", cases=12)
    assert (result.status, result.target["status"]) == (0, "inconclusive")
    assert [(each["name"], each["undecided"]) for each in result.target["outputs"]] == [("first", 0), ("second", 0.75)]
    assert "INCONCLUSIVE kernel" in result.out and "75% of second is undecided" in result.out
    assert "75% of second" in ElementTree.parse(project.folder / "report.xml").find(".//skipped").get("message")
    project.cli("report")
    assert ">inconclusive<" in (project.folder / "tilefuzz-report.html").read_text()
    project.cli("run", "--resume", "--strict", "--junit", "report.xml").assert_refused("kernel is inconclusive")
    assert ElementTree.parse(project.folder / "report.xml").find(".//error") is not None


def test_pytest_skips_an_inconclusive_target_and_fails_it_if_strict(project):
    project.write(HALF_JUDGED)
    for options, outcome in (([], "1 skipped"), (["--tilefuzz-strict"], "1 failed")):
        command = [sys.executable, "-m", "pytest", "-q", "-rs", "k.py::test_kernel[fuzz-0]", *options]
        out = subprocess.run(command, cwd=project.folder, env=ENVIRONMENT, capture_output=True, text=True).stdout
        assert outcome in out and "75% of second is undecided" in out


def test_a_handful_of_cases_is_inconclusive_unless_no_more_were_asked_for(project):
    project.softmax("time.sleep(0.1)")
    assert project.run(cases=2).target["status"] == "ok"
    result = project.cli("run", "k.py", "--time", "0.3")
    assert result.target["status"] == "inconclusive" and "Give it more time" in result.out


def test_a_target_that_declines_everything_is_an_error_beside_one_that_ran(project):
    project.write("""
        declare = tilefuzz.target("softmax", where={"dtype": "float32", "rows": 1, "cols": 1})
        sound = declare(softmax)
        tilefuzz.target("softmax", name="rejects", where={"dtype": "float32"}, requires=lambda case: False)(softmax)
        tilefuzz.target("softmax", name="absent", needs="no_such_module")(softmax)
    """)
    result = project.run(cases=10)
    result.assert_refused("no case ran on rejects")
    assert [target["status"] for target in result.json["targets"]] == ["ok", "not-run", "not-run"]


def test_a_known_finding_takes_one_line_unless_verbose(project):
    project.softmax("if cols > 8: raise KeyError")
    project.cli("known", project.run(cases=20).finding["id"], "by design")
    _, known, summary = project.run(cases=20).out.splitlines()
    assert known.startswith("KNOWN kernel · exception") and known.endswith("by design") and summary.startswith("ok ")
    assert {"smallest", "coverage"} <= set(project.run("--verbose", cases=20).out.split())


def test_overflows_that_pass_are_counted_and_nan_passes_like_infinity(project):
    project.write("""
        @tilefuzz.target("exp", where={"dtype": "float16", "rows": range(1, 9), "cols": range(1, 9)})
        def kernel(x):
            y = np.exp(x.astype(np.float32)).astype(np.float16)
            return np.where(np.isinf(y) & (x < 700), np.float16(np.nan), y)
    """)
    result = project.run(cases=30)
    assert result.status == 0 and result.target["outputs"][0]["overflowed"] and "overflows excused" in result.out


def test_nan_is_still_wrong_where_the_truth_can_be_held_and_in_a_cast():
    nan = np.full((1, 1), np.nan, np.float16)
    for op, inputs in (("exp", {"x": np.ones_like(nan)}), ("cast", {"x": np.full((1, 1), 1e9, "f"), "to": "float16"})):
        with pytest.raises(AssertionError, match="wrong-value"):
            assert_correct(op, inputs, nan)


def test_assert_correct_warns_if_it_judged_little():
    @tilefuzz.custom_op({"x": "n"}, results="n")
    def vague(x):
        return x, np.where(np.arange(len(x)) < 1, 0, np.inf)

    x = np.ones(4, np.float32)
    with pytest.warns(UserWarning, match="75% of out is undecided"):
        assert_correct(vague, {"x": x}, x)


def test_an_axis_whose_size_is_a_formula_is_labelled_by_its_position(project):
    project.write("""
        @tilefuzz.custom_op({"x": "n 2*t+rest"}, results="n 2*t+rest", where={"dtype": "float32"})
        def same(x):
            return x, 0 * x

        tilefuzz.target(same, name="kernel")(lambda x: x * 0)
    """)
    assert project.run(cases=1).finding["report"]["where"].startswith("out[n=0, axis1=")


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("y = sofmax(x)", "NameError: name 'sofmax' is not defined (k.py, line 13)"),
        ("y = np.sofmax(x)", "AttributeError"),
        ("y = softmax(x, axis=1)", "unexpected keyword argument 'axis' (k.py, line 13)"),
        ("raise OSError(28, os.strerror(28))", "a disk is full"),
    ],
)
def test_a_mistake_in_a_wrapper_is_a_set_up_error(project, body, phrase):
    project.softmax(body)
    project.run().assert_refused(phrase)
    assert not project.ids()


@pytest.mark.parametrize("body", ["if cols % 8: z = y\ny = z", "y = (y if cols % 8 else (y,)).copy()"])
def test_a_variable_that_only_some_sizes_spoil_is_a_finding(project, body):
    project.softmax(body, f"where={QUICK_WHERE}")
    assert project.run(cases=40).finding["kind"] == "exception"


def test_an_op_that_cannot_be_built_is_named_at_its_line_and_stops_no_other(project):
    project.write("""
        @tilefuzz.custom_op({"x": "n"}, results="n")
        def broken(x):
            return x[0, 0], 0

        tilefuzz.target(broken, name="first")(lambda x: x)
        tilefuzz.target("softmax", name="second", where={"dtype": "float32", "rows": 1})(softmax)
    """)
    result = project.run(cases=10)
    result.assert_refused("first cannot run", "IndexError on line 12")
    assert (result.target["name"], result.target["status"]) == ("second", "ok")
    assert project.run(target="k.py::second", cases=1).status == 0
