import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ENVIRONMENT

README = Path(__file__).parents[2] / "README.md"


def test_the_readme_example_works_as_pasted(project):
    _, kernel, test = re.findall(r"```python\n(.*?)```", README.read_text(), re.S)
    (project.folder / "kernels.py").write_text(kernel)
    assert len(kernel.splitlines()) <= 12
    result = project.run(target="kernels.py", cases=200, own_process=True)
    assert result.status == 1 and "smallest    dtype=float16 rows=1 cols=33 values=ones\n" in result.out
    assert "got 0.03125, expected 0.0303, allowed ±7.9e-06 (119×)" in result.out
    assert "fails if    cols > 32 and cols % 32 != 0" in result.out and "passes if   cols=32 or 64;" in result.out
    (project.folder / "test_it.py").write_text(test)
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "test_it.py"], cwd=project.folder).returncode == 0


def test_a_clean_run_exits_0_with_the_contracts_json_and_no_litter(project):
    project.softmax("")
    result = project.run(cases=30, own_process=True)
    assert result.status == 0 and result.json["format"] == 1 and len(result.out.splitlines()) == 2
    wanted = {"name": "kernel", "op": "softmax", "ran_on": "cpu", "cases": 30, "findings": [], "status": "ok"}
    assert result.target | wanted == result.target
    assert {each.name for each in project.folder.iterdir()} - {"__pycache__"} == {
        "k.py",
        "result.json",
        "tilefuzz-corpus",
    }


def test_a_seed_fixes_the_cases(project):
    project.softmax('print(x.shape, hash(x.view("u1").sum()), file=open(os.environ["LOG"], "a"))')
    for log, seed in [("a", 5), ("b", 5), ("c", 6)]:
        project.cli(
            "run", "k.py", "--cases", 40, "--seed", seed, env=ENVIRONMENT | {"LOG": log}, own_process=log == "b"
        )
    a, b, c = ((project.folder / log).read_text() for log in "abc")
    assert a == b != c


def test_time_is_shared_among_targets(project):
    project.write('for n in range(3): tilefuzz.target("softmax", name=f"t{n}", where={"dtype": "float32"})(softmax)')
    result = project.cli("run", "k.py", "--time", "1.5s")
    assert result.status == 0 and [each["cases"] > 0 for each in result.json["targets"]] == [True] * 3


def test_where_narrows_and_force_where_replaces(project):
    project.softmax("if cols > 64: y[0] = 0", 'where={"cols": range(1, 65)}')
    assert project.run("--where", "cols=60..99", "--where", "dtype=bf16, fp32", cases=30).status == 0
    assert project.run("--force-where", "cols=60..99", cases=30).finding["case"]["cols"] == 65


@pytest.mark.parametrize("name", ["k.py::b", "k.py::b*", "k::b", "./k.py::b"])
def test_ways_to_name_a_target(project, name):
    project.write('for name in "ab": tilefuzz.target("softmax", name=name, where={"dtype": "float32"})(softmax)')
    assert project.run(target=name, cases=1).target["name"] == "b"


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["run", "pallas.tpu_paged"], "pallas.tpu_paged_attention"),
        (["run", "nothing.*"], "unknown target"),
        (["run", "missing.py"], "missing.py does not exist"),
        (["run", "k.py::kernal"], "Did you mean 'kernel'"),
        (["run", "k.py", "--where", "colz=3"], "Valid: dtype, rows, cols"),
        (["run", "k.py", "--where", "cols"], "must look like"),
        (["run", "k.py", "--where", "dtype=int8"], "float16, bfloat16, float32"),
        (["run", "k.py", "--where", "cols=999999"], "--force-where"),
        (["run", "k.py", "--force-where", "cols=999999999"], "past the limit"),
        (["run", "k.py", "--time", "soon"], "1h30m"),
        (["run", "k.py", "--corpus", "k.py/corpus"], "cannot write to the corpus"),
        (["run", "k.py", "--json", "k.py/out.json"], "cannot write --json"),
        (["replay"], "no corpus"),
        (["show", "abc"], "unknown finding"),
        (["list", "softmux"], "Did you mean 'softmax'"),
    ],
)
def test_bad_arguments_get_one_clear_message(project, arguments, phrase):
    project.softmax("")
    project.cli(*arguments).assert_refused(phrase)
    assert not (project.folder / "tilefuzz-corpus").exists()


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("def broken(:", "SyntaxError"),
        ("import no_such_module", "No module named 'no_such_module' (k.py, line 9)"),
        ("ctypes.string_at(0)", "killed by SIGSEGV"),
        ("sys.exit(0)", "SystemExit"),
        ("", "declares no target"),
        ('tilefuzz.target("softmax", where={"row": 1})(softmax)', "Did you mean 'rows'"),
        ('for _ in "ab": tilefuzz.target("softmax")(softmax)', "2 targets named softmax"),
        ('tilefuzz.target("softmax", requires=lambda case: case["row"])(softmax)', "Valid: dtype, rows"),
    ],
)
def test_a_broken_kernel_file_is_no_finding(project, source, phrase):
    project.write(source)
    project.run().assert_refused(phrase)
    assert not project.files()


def test_a_missing_framework_gives_an_install_hint(project):
    (project.folder / "sitecustomize.py").write_text("import sys; sys.modules['jax'] = None")
    without_jax = {"env": ENVIRONMENT | {"PYTHONPATH": str(project.folder)}}
    project.cli("run", "pallas.gpu_paged_attention", **without_jax).assert_refused("pip install jax")
    project.write("import jax")
    project.cli("run", "k.py", **without_jax).assert_refused("pip install jax")
    listed = {each["name"]: each for each in project.cli("list", **without_jax).json["targets"]}
    assert listed["torch.sdpa"]["available"] and not listed["pallas.gpu_paged_attention"]["available"]
    assert "pip install jax" in listed["pallas.gpu_paged_attention"]["reason"]


def test_list_needs_no_worker_to_see_that_there_is_no_gpu(project):
    listed = project.cli("list", "matmul", env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}).json["targets"]
    assert "no GPU is visible" in next(each["reason"] for each in listed if each["name"] == "cuda.cublas")


def test_list_and_help_import_no_framework(project):
    script = "import sys, tilefuzz.fuzz.cli as cli\ntry: cli.main()\nfinally: print(sorted(sys.modules))"
    for command in ("list", "--help"):
        done = subprocess.run(
            [sys.executable, "-c", script, command], capture_output=True, text=True, cwd=project.folder
        )
        assert done.returncode == 0 and "'torch'" not in done.stdout and "'jax'" not in done.stdout
    assert [each["name"] for each in project.cli("list", "paged_mla").json["ops"]] == ["paged_mla"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_targets_and_corpus_can_come_from_pyproject(project, encoding):
    project.softmax("y[0] = 0")
    settings = '[tool.tilefuzz]\r\ntargets = ["k.py"]\r\ncorpus = "found"\r\n'
    (project.folder / "pyproject.toml").write_bytes(settings.encode(encoding))
    assert project.cli("run", "--cases", 2).finding["path"].startswith("found/kernel/")
    assert project.cli("replay").status == 1


def test_a_misspelt_setting_gets_a_suggestion(project):
    (project.folder / "pyproject.toml").write_text('[tool.tilefuzz]\ntarget = "k.py"')
    project.cli("run").assert_refused("Did you mean 'targets'")


def test_progress_is_live_on_a_terminal(project):
    project.softmax("time.sleep(0.02)")
    ours, theirs = os.openpty()
    process = project.start(
        "run", "k.py", "--cases", 30, "--json", "r.json", stdout=theirs, env=ENVIRONMENT | {"TERM": "xterm"}
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # how Linux says that it has closed
        while True:
            screen += terminal.read(4096)
    assert process.wait() == 0 and len(set(re.findall(rb"kernel +(\d+) cases .* coverage", screen))) > 1
    assert json.loads((project.folder / "r.json").read_text())["targets"][0]["cases"] == 30


def test_a_failed_import_in_a_kernel_is_no_finding_and_spares_the_others(project):
    project.softmax("import not_installed_anywhere")
    project.write('tilefuzz.target("softmax", where={"dtype": "float32"})(softmax)', "other.py")
    result = project.cli("run", "k.py", "other.py", "--cases", 5)
    result.assert_refused("not_installed_anywhere")
    assert [each["cases"] for each in result.json["targets"]] == [0, 5] and not project.files()


def test_json_never_overwrites_a_source_file(project):
    project.softmax("")
    project.run("--json", "k.py").assert_refused("not JSON")
    assert "def kernel" in (project.folder / "k.py").read_text()


@pytest.mark.parametrize(("module", "page"), [("reporting.op_reference", "reference"), ("cli.api_reference", "api")])
def test_the_generated_pages_are_current(module, page):
    generated = subprocess.run([sys.executable, "-m", f"tilefuzz.fuzz.{module}"], capture_output=True, text=True).stdout
    assert generated == (README.parent / "docs" / f"{page}.md").read_text(), "run `make docs`"


def test_a_value_named_none_can_be_asked_for(project):
    result = project.run(
        "--where", "padding=none", "--where", "tokens=1..4", target="model.torch_kv_cache_write", cases=10
    )
    assert result.status == 0 and result.target["cases"] == 10
