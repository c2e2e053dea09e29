"""A user's own op, from the command line. test_derived.py covers its bound."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ENVIRONMENT, KERNELS

EXAMPLE = Path(__file__).parents[2] / "examples" / "segment_sum"
TWO_RESULTS = """
import torch

@tilefuzz.op({"x": "m n", "w": tilefuzz.Tensor("n", positive=True), "eps": [1e-6, 1e-5], "skip": range(3)})
def norm(x, w, eps, skip):
    rstd = inverse_root(x, eps)
    return {"y": x * rstd[:, None] * w + skip, "rstd": rstd}

def inverse_root(x, eps):
    return (x.square().mean(-1) + eps).rsqrt()

def both(x, w, eps, skip, stop=None):
    x = x.astype(np.float32)
    rstd = 1 / np.sqrt((x * x)[:, :stop].sum(-1) / x.shape[1] + np.float32(eps))
    return x * rstd[:, None] * w.astype(np.float32) + skip, rstd

@tilefuzz.target(norm)
def returns(x, w, eps, skip):
    return both(x, w, eps, skip)

@tilefuzz.target(norm, layout={"x": "n m", "y": "n m"})
def fills(x, w, eps, skip, y):
    whole, rstd = both(x.T, w, eps, skip)
    y[...] = whole.T
    return rstd

@tilefuzz.target(norm)
def wrong_second(x, w, eps, skip):
    return {"y": both(x, w, eps, skip)[0], "rstd": both(x, w, eps, skip, None if os.path.exists("fixed") else 40)[1]}
"""


def test_several_results_are_judged_shrunk_saved_replayed_and_exported(project):
    project.write(TWO_RESULTS)
    returns, fills, wrong = project.run(cases=40).json["targets"]
    assert [(each["cases"], each["findings"]) for each in (returns, fills)] == [(40, [])] * 2
    (finding,) = wrong["findings"]
    assert (finding["op"], finding["case"]["m"], finding["case"]["n"]) == ("norm", 1, 41)
    assert finding["report"]["where"].startswith("rstd[m=0]") and finding["report"]["fails_if"].startswith("n > 40")
    assert project.cli("list").json["findings"][0]["op"] == "norm" and project.cli("report").status == 0
    project.cli("export", finding["id"]).assert_refused("needs the reference, norm(x, w, eps, skip)", "--target")
    assert project.cli("export", finding["id"], "--target", "k.py", "--out", "bug").status == 0
    for name in ("y", "rstd"):
        shutil.copy(project.folder / f"bug/{name}_expected.bin", project.folder / f"bug/{name}.bin")
    assert project.cli("check", "bug", "--target", "k.py").status == 0

    def verdicts():
        script = subprocess.run(
            [sys.executable, "bug/repro.py"], cwd=project.folder, env=ENVIRONMENT, capture_output=True
        )
        return script.returncode, b"FAIL: " in script.stderr, project.cli("replay", "--target", "k.py").status

    assert verdicts() == (1, True, 1)
    (project.folder / "fixed").touch()
    assert verdicts() == (0, False, 0)


def test_a_reference_declines_what_it_raises_on_and_names_what_it_cannot_bound(project):
    project.write("""
        @tilefuzz.op({"x": "m n"})
        def softmax(x):
            assert x.shape[1] % 2 == 0, "n is odd"
            return x.lgamma()[0] if len(x) > 50 else x.view(len(x), -1, 2).sum(-1).sum(0)

        tilefuzz.target(softmax, name="short", where={"m": range(1, 9)})(lambda x: None)
        tilefuzz.target(softmax, name="tall", where={"m": 51, "n": 2})(lambda x: x[0])
    """)
    result = project.run(cases=20)
    result.assert_refused("op user.softmax: cannot bound aten.lgamma", "(k.py, line 13)")
    short = result.json["targets"][0]
    assert list(short["declined_because"]) == ["the reference raised AssertionError on line 12: n is odd"]
    assert [(each["kind"], each["case"]["n"]) for each in short["findings"]] == [("wrong-shape", 2)]


def test_the_example_of_a_full_op_finds_its_fault_and_keeps_its_inputs(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    finding = project.run("--jobs", 2, target="kernels.py").finding
    assert (finding["kind"], finding["case"]["rows"], finding["case"]["cols"]) == ("wrong-value", 1, 1)
    ops = project.folder / "ops.py"
    ops.write_text(ops.read_text().replace('case["rows"]', 'case["rows"] // (case["rows"] > 1)'))
    assert [each["status"] for each in project.cli("replay", "--target", "kernels.py").json["cases"]] == ["failing"]
    # As a run that was killed between two renames leaves it.
    folder = project.folder / finding["path"]
    (folder / "inputs.safetensors").rename(folder / "inputs.next.safetensors")
    assert project.cli("show", finding["id"]).status == 0
    ops.write_text(
        ops.read_text().replace('"x": "rows cols"', '"x": "rows cols", "more": [1]').replace("ends):", "ends, more):")
    )
    kernels = project.folder / "kernels.py"
    kernels.write_text(kernels.read_text().replace("ends):", "ends, more):"))
    (replayed,) = project.cli("replay", "--target", "kernels.py").json["cases"]
    assert replayed["status"] == "could not run" and "other arguments" in replayed["note"]


def test_an_own_op_is_listed_smoke_tested_and_guarded(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    project.write("""
        from ops import segment_sum

        @tilefuzz.target(segment_sum, where={"dtype": "float32"})
        def overruns(x, ends, out):
            out[...] = segment_sum(x.astype(float), ends)[0]
            np.lib.stride_tricks.as_strided(out, (out.size + 1,), (4,))[-1] = 0
    """)
    (project.folder / "pyproject.toml").write_text('[tool.tilefuzz]\ntargets = ["k.py"]')
    assert "last, one_long_segment" in project.cli("list", "segment_sum").out
    (project.folder / "test_k.py").write_text("import tilefuzz, k\ntest_it = tilefuzz.smoke(k.overruns, cases=1)")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=project.folder, env=ENVIRONMENT, capture_output=True)
    assert b"FAIL overruns \xc2\xb7 segment_sum \xc2\xb7 out-of-bounds" in done.stdout
    assert project.cli("export", "segment_sum", "--set", "rows=5").status == 0
    manifest = json.loads((project.folder / "golden-segment_sum/manifest.json").read_text())
    assert manifest["inputs"]["x"]["shape"] == [5, 1]


@pytest.mark.parametrize(
    ("targets", "cases", "status"), [("sound_[ar][to]*_[st][pi]*", 30, 0), ("matmul_k_tail*", 40, 1)]
)
def test_redeclared_ops(project, targets, cases, status):
    assert project.run(target=f"{KERNELS}/redeclared.py::{targets}", cases=cases).status == status
