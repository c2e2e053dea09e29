"""`from_example` as a user meets it: a run, its report, the replay, the reproducer and the smoke test."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ENVIRONMENT, reproduce

ROOT = Path(__file__).parents[2]
FIXED = 'os.path.exists(os.path.join(os.path.dirname(__file__), "fixed"))'
TRITON = f"""
import torch, triton, triton.language as tl

@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)

def scaled(x, factor, blocks):
    assert x.is_cuda and torch.cuda.get_device_capability() >= (8, 0)
    out = torch.zeros(x.shape, dtype=x.dtype).cuda()
    scale_kernel[(max(blocks, 1),)](x.contiguous(), out, x.numel(), factor, BLOCK=256)
    return out

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return scaled(x, factor, triton.cdiv(x.numel(), 256))

    @staticmethod
    def backward(ctx, dy):
        return scaled(dy, ctx.factor, (dy.numel() + 255 * {FIXED}) // 256), None

tilefuzz.from_example(Scale.apply, lambda x, factor: x * factor, (torch.randn(512), 0.5), backward=True,
                      where={{"x_0": range(1, 2000)}})
"""
JAX = f"""
import jax, jax.numpy as jnp

@jax.custom_vjp
def squares(x):
    return (x * x).sum()

squares.defvjp(lambda x: (squares(x), x), lambda x, g: (2 * x * (g if {FIXED} else 1),))
tilefuzz.from_example(squares, lambda x: (x * x).sum(), (jnp.arange(8.0) - 3,), backward=True, where={{"x_0": [1, 8]}})
"""
MODULE = f"""
import torch

class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = torch.nn.Parameter(torch.zeros(3, 8)), torch.nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return x @ self.w.T + self.b * (len(x) < 10 or {FIXED})

tilefuzz.from_example(Affine(), torch.nn.Linear(8, 3), (torch.randn(4, 8),))
"""
INDICES = f"""
def best(x):
    return np.argmax(x[:, : None if {FIXED} else 20], -1)

tilefuzz.from_example(best, lambda x: np.argmax(x, -1), (np.linspace(-1, 1, 32, dtype="f4").reshape(4, 8),))
"""
IN_PLACE = f"""
def add_rows(table, rows, values):
    np.add.at(table, rows, values) if {FIXED} else table.__setitem__(rows, table[rows] + values)

ramp = np.linspace(-1, 1, 16, dtype="f4")
tilefuzz.from_example(add_rows, lambda table, rows, values: np.add.at(table, rows, values),
                      (ramp, np.array([3, 9, 0]), ramp[6:9]))
"""


@pytest.mark.parametrize(
    ("source", "output", "smallest", "unlike_the_example"),
    [
        (TRITON, "d_x", {"x_0": 257}, True),
        (JAX, "d_x", {"x_0": 1}, False),
        (MODULE, "out", {"input_0": 10}, True),
        (INDICES, "out", {"x_0": 1, "x_1": 21}, True),
        (IN_PLACE, "table", {"table_0": 1, "rows_0": 2}, False),
    ],
    ids=["triton", "jax", "module", "indices", "in place"],
)
def test_a_fault_is_found_replayed_and_exported(project, source, output, smallest, unlike_the_example):
    project.write(source)
    result = project.run(cases=25)
    finding = result.finding
    assert (finding["output"], finding["case"] | smallest) == (output, finding["case"]), result.out
    assert finding["needs_other_shape"] is unlike_the_example and result.target["inferred"].split("(")[0] in result.out
    assert project.cli("export", finding["id"], "--target", "k.py", "--out", "report").status == 0
    status, out = reproduce(project)
    assert (status, project.cli("replay", "--target", "k.py").status) == (1, 1) and "FAIL" in out, out
    (project.folder / "fixed").touch()
    assert reproduce(project)[0] == 0
    assert project.cli("replay", "--target", "k.py").status == 0


def test_a_limit_that_the_kernel_asserts_is_named_with_its_line_and_its_where(project):
    source = """
        def double(x):
            assert x.shape[1] % 16 == 0, "whole tiles only"
            return x + x

        tilefuzz.from_example(double, lambda x: 2 * x, (np.linspace(-1, 1, 128, dtype="f4").reshape(4, 32),), where={})
    """
    project.write(source)
    result = project.run(cases=60)
    assert result.status == 0 and "k.py, line 11" in result.out and "whole tiles only" in result.out, result.out
    project.write(source.replace("where={}", *result.target["suggested_where"].values()))
    again = project.run(cases=60).target
    assert (again["status"], again["declined_because"]) == ("ok", {})


@pytest.mark.parametrize(
    ("check", "status"),
    [("not np.isnan(x * (np.nan if len(x) % 2 else 1)).any()", "failed"), ("len(x) != 32", "inconclusive")],
    ids=["of its result", "that the example fails"],
)
def test_some_assertions_are_no_limit(project, check, status):
    project.write(f"""
        def double(x):
            assert {check}
            return x + x

        tilefuzz.from_example(double, lambda x: 2 * x, (np.linspace(-1, 1, 32, dtype="f4"),))
    """)
    assert project.run(cases=60).target["status"] == status


def test_a_result_that_the_statistical_bound_decided_says_so(project):
    project.write("""
        def layers(x, w):
            for _ in range(12):
                x = np.tanh(x @ w) + x
            return x

        random = np.random.default_rng(0)
        example = random.normal(size=(4, 32)).astype("f4"), random.normal(size=(32, 32)).astype("f4")
        tilefuzz.from_example(layers, layers, example, where={"x_0": [4], "x_1": [32], "values": "normal"})
    """)
    result = project.run(cases=10)
    assert result.status == 0 and result.target["outputs"][0]["statistical"] > 0 and "statistical" in result.out


def test_it_can_be_smoke_tested(project):
    project.write(INDICES.replace("tilefuzz.from_example", "target = tilefuzz.from_example"))
    (project.folder / "test_k.py").write_text("import tilefuzz, k\ntest_it = tilefuzz.smoke(k.target)")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=project.folder, env=ENVIRONMENT, capture_output=True)
    assert done.returncode == 1 and b"FAIL best" in done.stdout, done.stdout.decode()


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_readmes_first_example_works_as_pasted(project):
    (project.folder / "rms.py").write_text(blocks("README.md")[0])
    result = project.run("--where", "x_0=1..64", target="rms.py", cases=10)
    assert result.status == 1 and re.search("smallest.*?ran on", blocks("README.md", "text")[0], re.S)[0] in result.out


@pytest.mark.parametrize(("page", "number"), [("examples", 0), ("gradients", 0), ("gradients", 1), ("own-ops", 0)])
def test_the_manuals_examples_run_clean(project, page, number):
    (project.folder / "k.py").write_text(blocks(f"docs/{page}.md")[number])
    assert project.run(cases=10).target["status"] == "ok"
