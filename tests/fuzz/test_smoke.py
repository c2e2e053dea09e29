"""`tilefuzz.smoke`, under a real pytest."""

import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

from helpers import ENVIRONMENT, LOG_CALL

SMALL = 'where={"dtype": ["float16", "float32"], "rows": range(1, 9), "cols": range(1, 2000)}'


def smoke(project, tests="test_kernel = tilefuzz.smoke(k.kernel, cases=40)"):
    (project.folder / "test_k.py").write_text(f"import tilefuzz, k\n{tests}\n")


def pytest(project, *arguments, **environment):
    """The outcome of each item, in order, and the output."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:hypothesispytest",
        "-ra",
        "--junitxml=r.xml",
        *map(str, arguments),
    ]
    done = subprocess.run(command, cwd=project.folder, env=ENVIRONMENT | environment, capture_output=True, text=True)
    outcomes = {}
    for item in ElementTree.parse(project.folder / "r.xml").iter("testcase"):
        verdicts = [each.get("type", each.tag).removeprefix("pytest.") for each in item if each.tag != "properties"]
        outcomes[item.get("name")] = verdicts[0] if verdicts else "passed"
    assert done.returncode == ("failure" in outcomes.values()), done.stdout
    return outcomes, done.stdout


def test_the_cases_follow_the_seed_and_not_the_workers(project):
    project.softmax(LOG_CALL, SMALL)
    # Hypothesis would draw these literals, but only in the worker that has imported them.
    (project.folder / "literals.py").write_text(f"SIZES = {list(range(101, 1900, 7))}")
    smoke(project, "def test_first(): import literals\ntest_kernel = tilefuzz.smoke(k.kernel, cases=200)")
    assert set(pytest(project, LOG="alone")[0].values()) == {"passed"}
    assert len(pytest(project, "-n", 2, LOG="spread")[0]) == 5
    assert sorted(project.lines("alone")) == sorted(project.lines("spread"))
    assert len(project.lines("alone")) == 200 + 4 * (16 + 5)  # each of the four items reruns 21 of its cases
    pytest(project, "--tilefuzz-seed=2", "--tilefuzz-cases=10", LOG="other")
    assert len(project.lines("other")) == 20 and not set(project.lines("other")) <= set(project.lines("alone"))
    assert not (project.folder / "tilefuzz-corpus").exists()


def test_a_segfault_fails_one_item_and_is_then_replayed_first(project):
    project.softmax("if cols > 20: ctypes.string_at(0)", SMALL)
    smoke(project)
    outcomes, out = pytest(project, "-n", 2)
    assert Counter(outcomes.values()) == {"failure": 1, "xfail": 3} and "crashed" not in out
    assert "rows=1 cols=21" in out and "SIGSEGV" in out and "--target k.py::kernel" in out
    (found,) = project.ids()
    assert list(pytest(project)[0].items())[:2] == [
        (f"test_kernel[saved-{found}]", "failure"), ("test_kernel[fuzz-0]", "xfail"),
    ]  # fmt: skip
    assert list(pytest(project, "-k", "fuzz-1")[0].values()) == ["failure"]
    project.cli("known", found, "ticket 9")
    assert Counter(pytest(project)[0].values()) == {"xfail": 1, "passed": 4}
    project.softmax("", SMALL)
    outcomes, out = pytest(project)
    assert set(outcomes.values()) == {"passed"} and "marked known, but passes now" in out


def test_a_kernel_in_a_test_file_may_import_what_pytest_can(project):
    for folder in ("src", "tests"):
        (project.folder / folder).mkdir()
    project.write("", "src/library.py")
    (project.folder / "pyproject.toml").write_text(
        '[tool.pytest.ini_options]\npythonpath = ["src"]\n[tool.tilefuzz]\ncases = 3\nwhere = {dtype = "fp32"}'
    )
    (project.folder / "tests" / "test_it.py").write_text(
        "import os, tilefuzz, library\n"
        'kernel = tilefuzz.target("softmax")(library.softmax)\n'
        'def test_elsewhere(): os.chdir("/")\n'
        "test_kernel = tilefuzz.smoke(kernel)\n"
        "test_undeclared = tilefuzz.smoke(print)\n"
        'test_bad_budget = tilefuzz.smoke(kernel, time="soon")\n'
    )
    outcomes, out = pytest(project)
    assert list(outcomes.values()) == ["passed"] * 4 + ["failure"] * 2
    assert "@tilefuzz.target" in out and "1h30m" in out


def test_smoke_works_in_a_class_and_is_refused_in_a_function(project):
    project.softmax("", SMALL)
    project.softmax("", 'where={"dtype": "float32"}', name="other.py")
    (project.folder / "pyproject.toml").write_text('[tool.tilefuzz]\ncases = 1\nwhere = {dtype = "fp16"}')
    tests = "class TestK: test_method = tilefuzz.smoke(k.kernel)\ndef test_call(): tilefuzz.smoke(k.kernel)\n"
    smoke(project, f'{tests}test_outside = tilefuzz.smoke("other.py")')
    outcomes, out = pytest(project)
    assert list(outcomes.values()) == ["passed", "failure", "skip"] and "runs nothing" in out


def test_a_target_that_cannot_run_never_passes(project):
    project.softmax('raise tilefuzz.Unsupported("never")', 'where={"dtype": "float32", "rows": 1, "cols": 1}')
    smoke(project, 'test_npu = tilefuzz.smoke("npu.add", cases=1)\ntest_idle = tilefuzz.smoke(k.kernel, time=0.1)')
    outcomes, out = pytest(project)
    assert set(outcomes.values()) == {"skip", "failure"} and outcomes["test_npu[fuzz-0]"] == "skip"
    assert "torch_npu is not installed" in out and "nothing was tested" in out
    assert list(pytest(project, "-k", "npu", "--tilefuzz-require-device")[0].values()) == ["failure"]


def test_workers_take_turns_on_the_devices(project):
    claim = 'name = "busy" + os.environ["CUDA_VISIBLE_DEVICES"]; os.mkdir(name); time.sleep(0.03); os.rmdir(name)'
    project.softmax(f'{claim}; print(name, file=open("calls", "a"))', SMALL)
    smoke(project)
    outcomes, _ = pytest(project, "-n", 3, CUDA_VISIBLE_DEVICES="3,5", TMPDIR=str(project.folder))
    assert set(outcomes.values()) == {"passed"} and set(project.lines()) == {"busy3", "busy5"}


def test_the_plugin_imports_nothing_for_other_projects(project):
    (project.folder / "test_other.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        '    ours = sorted(name for name in sys.modules if name.startswith(("tilefuzz", "numpy", "hypothesis")))\n'
        '    assert ours == ["tilefuzz", "tilefuzz.fuzz", "tilefuzz.fuzz.pytest_plugin"]\n'
    )
    assert pytest(project)[0] == {"test_modules": "passed"}
