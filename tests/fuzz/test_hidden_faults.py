"""Faults that no result shows on an ordinary call: reads past a tensor, state, and production sizes."""

import subprocess

import pytest

from helpers import reproduce

COPY = """
#include <xmmintrin.h>
volatile float unused;
void past(float *x, float *out, long n) { for (long i = 0; i < n; i++) out[i] = 2 * x[i]; unused = x[(n - 1) | 3]; }
void before(float *x, float *out, long n) { for (long i = 0; i < n; i++) out[i] = 2 * x[i]; unused = x[-1]; }
void aligned(float *x, float *out, long n) {
    long i = 0;
    for (; i + 4 <= n; i += 4) _mm_store_ps(out + i, _mm_add_ps(_mm_load_ps(x + i), _mm_load_ps(x + i)));
    for (; i < n; i++) out[i] = 2 * x[i];
}
void both(float *x, float *out, long n) { aligned(x, out, n); unused = x[n + 40]; }
"""


def in_c(project, function, framework="numpy", options=""):
    (project.folder / "copy.c").write_text(COPY)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "copy.so", "copy.c"], cwd=project.folder, check=True)
    project.write(f"""
        library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "copy.so"))

        @tilefuzz.op({{"x": "n"}}, where={{"dtype": "float32", "n": range(1, 500)}})
        def double(x):
            return np.multiply(x, 2)

        @tilefuzz.target(double, framework={framework!r}, {options})
        def kernel(x, out):
            x_at, out_at = (ctypes.c_void_p(t.ctypes.data if hasattr(t, "ctypes") else t.data_ptr()) for t in (x, out))
            library.{function}(x_at, out_at, ctypes.c_long(len(x)))
        """)
    return project.run(cases=30)


@pytest.mark.parametrize(
    ("function", "framework", "cause"),
    [("past", "numpy", "past the end of x"), ("past", "torch", "past the end of x"),
     ("before", "numpy", "before the start of x"), ("both", "numpy", "past the end of x")],
)  # fmt: skip
def test_a_read_that_changes_nothing_is_found_replayed_and_exported(project, function, framework, cause):
    finding = in_c(project, function, framework).finding
    assert (finding["kind"], finding["case"]["n"]) == ("out-of-bounds", 1) and cause in finding["report"]["cause"]
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "failing"
    project.cli("export", finding["id"], "--target", "k.py", "--out", "report")
    status, printed = reproduce(project, project.folder / "k.py")
    assert status and "Segmentation fault" in printed
    assert in_c(project, "aligned", framework).target["now_passing"] == [finding["id"]]
    assert reproduce(project, project.folder / "k.py")[0] == 0


def test_declared_padding_may_be_read_and_no_more(project):
    assert in_c(project, "past", options="readable_padding=12").status == 0
    assert "more than 8 bytes past" in in_c(project, "past", options="readable_padding=8").finding["report"]["cause"]


def test_a_matrix_librarys_own_short_read_is_not_blamed(project):
    in_c(project, "aligned")
    (project.folder / "copy.so").rename(project.folder / "libopenblas.so")
    source = (project.folder / "k.py").read_text()
    (project.folder / "k.py").write_text(source.replace("copy.so", "libopenblas.so").replace(".aligned", ".past"))
    assert project.run(cases=30).status == 0


def test_a_large_case_is_now_and_then_the_first_call(project):
    project.write("""
        tables = []

        @tilefuzz.target("softmax", where={"dtype": "float32"})
        def kernel(x):
            if x.size <= 65536:
                tables.append("set up")
            return softmax(x) if tables else np.zeros_like(x)
        """)
    result = project.run("--time", 30, cases=150)
    assert "the first call of a process" in result.out
    assert 65536 < result.finding["case"]["rows"] * result.finding["case"]["cols"] < 80_000
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "failing"


def test_attention_of_production_size_is_judged_on_its_edges_and_checked_whole_for_poison(project):
    project.write("""
        import torch
        where = {"dtype": "float32", "batch": 1, "kv_heads": 32, "group": 1, "head_dim": 128, "seq_len": 1024,
                 "scale": "default", "values": "normal", "causal": True}
        for name in ("sound", "last_row", "unwritten"):
            @tilefuzz.target("attention", name=name, framework="torch", where=where | {"seed": 0})
            def _(q, k, v, causal, out, name=name):
                kept = out[0, 17, 300, 5].clone()
                out[...] = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                out[0, :, -1] *= 2 if name == "last_row" else 1
                out[0, 17, 300, 5] = kept if name == "unwritten" else out[0, 17, 300, 5]
        """)
    targets = project.run("--time", 3, cases=1).json["targets"]
    assert [[finding["kind"] for finding in target["findings"]] for target in targets] == [
        [], ["wrong-value"], ["unwritten-output"],
    ]  # fmt: skip
    assert targets[0]["sampled"] == 1 and "head=17, query=300, dim=5" in targets[2]["findings"][0]["report"]["where"]


def test_torch_compile_is_a_knob_on_request(project):
    project.write("""
        import torch

        @tilefuzz.target("add", framework="torch", torch_compile=True, where={"dtype": "float32", "rows": 2, "cols": 3})
        def kernel(x, y):
            return x - y if torch.compiler.is_compiling() else x + y
        """)
    finding = project.run(cases=40).finding
    assert finding["case"]["torch.compile"] is True and "torch.compile=False" in finding["report"]["passes_if"]
    project.cli("export", finding["id"], "--target", "k.py", "--out", "report")
    assert "elements are wrong" in reproduce(project, project.folder / "k.py")[1]


def test_the_largest_of_several_listed_sizes_meet(project):
    project.write("""
        @tilefuzz.target("add", where={"dtype": "float32", "rows": [4, 2048], "cols": [8, 2048], "seed": 0})
        def kernel(x, y):
            assert x.shape != (2048, 2048)
            return x + y
        """)
    assert project.run("--time", 20, cases=120).finding["case"]["rows"] == 2048
