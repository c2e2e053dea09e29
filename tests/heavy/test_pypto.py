"""Kernels in PyPTO's Python API, in its verification interpreter. Run by `make test-pypto`, which installs PyPTO."""

from pathlib import Path

import pytest

import tilefuzz.targets.builtin
from helpers import ENVIRONMENT
from tutorials import follow

BUILTIN = Path(tilefuzz.targets.builtin.__file__).parent
SMALL = ("--where", "head_dim=16,32", "--where", "rope_dim=16", "--where", "heads=16", "--where", "block_size=16")
ADD = """
import pypto, torch

@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def add(x: pypto.Tensor(), y: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 16)
    for row in pypto.loop(ROWS):
        total = pypto.view(x, [1, x.shape[1]], [row, 0]) + pypto.view(y, [1, x.shape[1]], [row, 0])
        pypto.assemble(total, [row, 0], WRITTEN)

where = {"dtype": "float32", "rows": range(2, 4), "cols": range(1, 20), "values": "normal"}

@tilefuzz.target("add", framework="pypto", where=where)
def kernel(x, y, out):
    add(x, y, out)
"""


def test_paged_mla_is_clean_on_unaligned_lengths_and_shuffled_tables(project):
    unaligned = ("--where", "seq_len=17..99:2", "--where", "table=shuffled")
    result = project.run(*SMALL, *unaligned, target="pypto.paged_mla", cases=20)
    assert (result.target["status"], result.target["cases"], result.target["declined"]) == ("ok", 20, 0), result.out
    assert result.target["ran_on"] == "cpu (PyPTO's verification interpreter)"


def test_a_page_count_that_is_rounded_down_is_found_and_shrunk(project):
    kernel, wrapper = ((BUILTIN / f"pypto_{name}.py").read_text() for name in ("paged_mla", "kernels"))
    (project.folder / "rounded_down.py").write_text(kernel.replace("(length + block_size - 1) //", "length //"))
    wrapper = wrapper.replace("from tilefuzz.targets.builtin import", "import rounded_down as")
    (project.folder / "k.py").write_text(wrapper.replace('name="pypto.paged_mla", ', ""))
    finding = project.run(*SMALL, "--where", "seq_len=16..99", cases=8).finding
    assert (finding["kind"], finding["case"]["seq_len"], finding["case"]["block_size"]) == ("wrong-value", [17], 16)


@pytest.mark.parametrize(
    ("rows", "written", "kinds"),
    [
        ("x.shape[0]", "out", set()),
        ("x.shape[0] - 1", "out", {"unwritten-output"}),
        ("x.shape[0]", "x", {"compile-error"}),
    ],
)
def test_a_users_kernel_runs_unedited_and_leaves_no_files(project, rows, written, kinds):
    project.write(ADD.replace("ROWS", rows).replace("WRITTEN", written))
    home = project.folder / "home"
    home.mkdir()
    cache = ENVIRONMENT.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    run = project.run(cases=6, env=ENVIRONMENT | {"HOME": str(home), "XDG_CACHE_HOME": cache}).target
    assert ({finding["kind"] for finding in run["findings"]}, run["cases"]) == (kinds, 6)
    assert not list(home.iterdir()) and not (project.folder / "output").exists()


def test_an_example_is_known_for_pypto_and_a_call_must_launch_a_kernel(project):
    project.write(
        ADD.replace("ROWS", "x.shape[0]").replace("WRITTEN", "out").replace("def kernel(", "def plain(")
        + """
def from_an_example(x, y):
    out = torch.empty_like(x)
    add(x, y, out)
    return out

tilefuzz.from_example(from_an_example, torch.add, (torch.randn(3, 5), torch.randn(3, 5)),
    where={"x_0": range(1, 9), "x_1": range(1, 9)})

@pypto.frontend.jit
def add_into(out: pypto.Tensor(), x: pypto.Tensor(), y: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 16)
    out[:] = x + y

@tilefuzz.target("add", framework="pypto", where=where, inplace="x")
def one_tensor_twice(x, y):
    add_into(x, x, y)

@tilefuzz.target("add", framework="pypto", where=where)
def never_launches(x, y):
    return x + y

tilefuzz.target("add", framework="torch", where=where, name="as_torch")(plain)
"""
    )
    result = project.run(cases=4)
    assert {run["name"]: run["status"] for run in result.json["targets"]} == {
        "plain": "ok", "from_an_example": "ok", "one_tensor_twice": "ok", "never_launches": "inconclusive",
        "as_torch": "not-run",
    }  # fmt: skip
    assert 'framework="pypto"' in result.err and "never launched a PyPTO kernel" in result.out


def test_the_tutorial_works_as_pasted(tmp_path):
    assert "ok add" in follow("tutorial-ascend.md", tmp_path)[-1]


def test_without_a_compiler_the_target_is_skipped_with_the_remedy(project):
    environment = ENVIRONMENT | {"XDG_CACHE_HOME": str(project.folder / "cache"), "CXX": "no-such-compiler"}
    result = project.run(target="pypto.paged_mla", env=environment)
    assert result.status == 2 and "needs a C++ compiler" in result.target["skipped"]
