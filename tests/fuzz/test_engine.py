"""What the engine promises whatever the op: it knows no names, wastes no device, and blames the right case."""

import ast
from pathlib import Path

import pytest

import tilefuzz
from tilefuzz.core.ops import OPS

ROOT = Path(tilefuzz.__file__).resolve().parents[1]
ENGINE = sorted(path for folder in ("campaign", "execute", "triage") for path in (ROOT / "fuzz" / folder).rglob("*.py"))
# These strings mean something else there: the run's seed, an attribute of `Precision`, a word, a key and a format.
NAMESAKES = {
    ("resume.py", "seed"), ("changes.py", "scores"), ("explain.py", "scores"),
    ("projection.py", "values"), ("checkpoint.py", "bits"),
    ("checkpoint.py", "x"), ("checkpoint.py", "gaps"), ("threshold.py", "g"), ("cluster.py", "g"),
    ("resume.py", "exact"),
}  # fmt: skip


def test_the_engine_names_no_op_field_or_recipe():
    names = set(OPS)
    for op in OPS.values():
        names |= {field.name for field in op.fields} | set(op.tensors)
        (recipes,) = (field for field in op.fields if field.name == "values")
        names |= {*recipes.default.named, *recipes.opt_in}
    used = {
        (path.name, node.value)
        for path in ENGINE
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert len(ENGINE) > 30 and {"seq_len", "spike", "softmax"} <= names and used <= NAMESAKES


@pytest.mark.parametrize(
    "start_up", ["", "import threading; threading.Timer(1e3, id).start()"], ids=["forks", "threads"]
)
def test_a_file_is_imported_once_for_all_its_targets(project, start_up):
    project.write(f"""
        {start_up}
        print("imported", file=open("calls", "a"))
        for name in "abcd":
            tilefuzz.target("softmax", name=name, where={{"dtype": "float32"}})(lambda x: softmax(x))
        """)
    result = project.run(cases=5)
    assert [target["cases"] for target in result.json["targets"]] == [5] * 4
    assert len(project.lines()) == 1


def test_one_job_goes_on_with_a_target_while_another_shrinks_on_it(project):
    # The first job to meet the bug is held while it shrinks, until the other has made 200 failing calls.
    body = """
        if cols > 40:
            y[:, -1] = 0
            job = open(f"/proc/{os.getppid()}/stat").read().split()[3]
            print(job, file=open("calls", "a"), flush=True)
            calls = open("calls").read().split()
            while calls[0] == job and calls.count(job) > 8 and len(calls) - calls.count(job) < 200:
                time.sleep(0.01)
                calls = open("calls").read().split()
        """
    project.softmax(body, 'where={"dtype": "float32", "rows": range(1, 9), "cols": range(1, 200)}')
    result = project.run("--jobs", 2, "--timeout", 60, cases=1500)
    assert (result.finding["kind"], result.finding["case"]["cols"]) == ("wrong-value", 41)
    assert result.target["cases"] == 1500 and len(set(project.lines())) == 2


def test_a_crash_among_calls_in_flight_is_blamed_on_its_own_case_and_loses_no_other(project):
    project.softmax(
        "if cols == 61: os.abort()", 'where={"dtype": "float32", "rows": range(1, 9), "cols": range(1, 64)}'
    )
    result = project.run(cases=600)
    assert (result.finding["kind"], result.finding["case"]["cols"], result.finding["flaky"]) == ("crash", 61, False)
    assert result.target["cases"] == 600 and result.finding["found_at_case"] > 8


SHARED_WORKER = """
    import threading
    threading.Timer(1e3, id).start()  # as a device's driver does, so that workers cannot be forked
    WHERE, callers = {"dtype": "float32", "rows": 1, "cols": range(1, 9)}, set()

    for name in "abc":
        @tilefuzz.target("softmax", name=name, where=WHERE)
        def kernel(x, name=name):
            callers.add(name)
            print(name, len(callers), file=open("calls", "a"))
            return FAULT if len(callers) > 1 else softmax(x)
    """


def test_what_one_target_leaves_in_a_shared_worker_is_not_blamed_on_the_next(project):
    project.write(SHARED_WORKER.replace("FAULT", "-x"))
    result = project.run("--verbose", cases=5)
    assert result.status == 0 and not project.ids() and result.out.count("is dropped") == 1
    assert "b 2" in project.lines() and "c 2" not in project.lines()


def test_a_crash_that_is_seen_once_in_a_shared_worker_is_kept_and_says_so(project):
    project.write(SHARED_WORKER.replace("FAULT", "os.abort()"))
    first, (finding,), last = (target["findings"] for target in project.run(cases=5).json["targets"])
    assert (first, last, finding["kind"], finding["flaky"]) == ([], [], "crash", True)
    assert "had run other targets" in finding["report"]["cause"]


def test_a_known_dependence_on_earlier_calls_hides_no_steady_bug(project):
    stateful = """
        y[0, 0] += cols < 8 and int(os.environ.get("WIDTH", 0)) > 32
        os.environ["WIDTH"] = str(cols)
        """
    where = 'where={"dtype": "float32", "rows": range(1, 3), "cols": range(1, 65), "values": "ones"}'
    project.softmax(stateful, where)
    project.cli("known", project.run(cases=60).finding["id"], "reported")
    project.softmax(stateful + "y[-1, -1] += cols == 37", where)
    known, steady = project.run(cases=400).target["findings"]
    assert (known["earlier_calls"], steady["earlier_calls"], steady["case"]["cols"]) == (1, 0, 37)
