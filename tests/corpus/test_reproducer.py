"""The exported script fails while the kernel is wrong and passes once it is right, without tilefuzz."""

import shutil
from pathlib import Path

import pytest

from helpers import KERNELS, reproduce

SMALL = '"dtype": "float16", "rows": range(1, 5), "cols": range(1, 60)'


def export(project, *arguments, target="k.py", cases=30):
    (found, *_) = project.run(*arguments, target=target, cases=cases).target["findings"]
    assert "repro.py" in project.cli("export", found["id"], "--out", "report").out
    return found


@pytest.mark.parametrize(
    ("right", "fault", "parameters", "words"),
    [
        ("", "y[:, 40:] = 0", "x", "out[0, 40] is 0, expected 0.024"),
        ("", "x[0, 0] = 7", "x", "changed an input"),
        ("", "z = np.empty_like(y); z[:, :9] = y[:, :9]; y = z", "x", "is nan"),
        ("out[...] = y", "ctypes.memset(out.ctypes.data + out.nbytes, 0, 1)", "x, out", "outside a tensor: out"),
        ("", "if cols > 9: ctypes.string_at(0)", "x", "Segmentation fault"),
        ("", "y = y.T", "x", "out is float32"),
        ("", "if os.urandom(1)[0] < 50: y[0] = 0", "x", "elements are wrong"),
        ("", "y = y * (2 if kernel.__dict__.setdefault('rows', rows) != rows else 1)", "x", "elements are wrong"),
    ],
)
def test_each_kind_of_fault(project, right, fault, parameters, words):
    project.softmax(f"{right}\n{fault}", f"where={{{SMALL}}}", parameters)
    export(project)
    status, out = reproduce(project)
    assert status != 0 and words in out
    project.softmax(right, f"where={{{SMALL}}}", parameters, name="fixed.py")
    assert reproduce(project, project.folder / "fixed.py") == (0, "ok: the kernel is right on this case\n")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_layouts_knobs_and_frameworks(project, framework):
    source = f"""
        def halved(y): return y / 2
        def whole(y): return y

        @tilefuzz.target("cast", framework="{framework}", name="it's \\"x\\"\\nimport os", layout={{"x": "col row"}},
                         where={{"dtype": "bfloat16", "to": "float8_e5m2", "rows": 2, "cols": 3}},
                         knobs={{"last": [whole, halved]}})
        def kernel(x, to, last):
            y = last(x.T)
            return y.astype(to) if hasattr(y, "astype") else y.to(getattr(sys.modules["torch"], to))
    """
    project.write(source)
    assert export(project, "--where", "last=halved", cases=2)["case"]["last"] == "halved"
    status, out = reproduce(project)
    assert status == 1 and "6 of 6 elements are wrong" in out
    project.write(source.replace("y / 2", "y"))
    assert reproduce(project)[0] == 0


@pytest.mark.parametrize("target", ["faulty.py::tail_v_times_zero", "rows.py::topk_padding_scores_zero"])
def test_dead_memory_and_selections(project, target):
    export(project, target=f"{KERNELS}/{target}")
    status, out = reproduce(project)
    assert status == 1 and out.startswith("FAIL: ")


def test_a_finding_from_before_reproducers_needs_its_kernel_named(project):
    shutil.copytree(Path(__file__).parent / "frozen/corpus", project.folder / "tilefuzz-corpus")
    project.softmax("y[:, 40:] = 0")
    assert "Name the kernel with --target" in project.cli("export", "40577fc1", "--out", "report").out
    assert project.cli("export", "40577fc1", "--out", "report", "--target", "k.py").status == 0
    assert reproduce(project)[0] == 1
