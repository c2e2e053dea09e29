"""--compile-for with Triton's real compiler. Nothing runs on a GPU."""

import pytest

KERNEL = """
import torch, triton, triton.language as tl

def make_helper():
    @triton.jit
    def scaled(x):
        return x * FACTOR
    return scaled

FACTOR, scaled = tl.constexpr(1.0), make_helper()

DECORATOR
@triton.jit
def product(a, b, out, m, n, k, TILE: tl.constexpr, TILE_K: tl.constexpr):
    side, total = tl.arange(0, TILE), tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, TILE_K):
        terms = start + tl.arange(0, TILE_K)
        left = tl.load(a + side[:, None] * k + terms, (side[:, None] < m) & (terms < k), 0.0)
        right = tl.load(b + terms[:, None] * n + side, (terms[:, None] < k) & (side < n), 0.0)
        total += tl.dot(left, right)
    BODY
    tl.store(out + side[:, None] * n + side, scaled(total) + 0 * side.sum(), (side[:, None] < m) & (side < n))

where = {"dtype": "float16", "m": 16, "n": 16, "k": [32, 48], "values": "normal"}

@tilefuzz.target("matmul", framework="triton", where=where)
def kernel(a, b, out):
    product[(1,)](a, b, out, len(a), b.shape[1], len(b), LAUNCH)
"""
FITS = "TILE=16, TILE_K=16"
# Each stage of the pipeline holds a tile of a and one of b, which is 16 KiB.
NEEDS_200_KIB = "TILE=64, TILE_K=64, num_stages=13"
TOO_DEEP = "triton.Config({'TILE': 64, 'TILE_K': 64}, num_stages=16)"


def run(project, generation, launch=FITS, body="", decorator=""):
    project.write(KERNEL.replace("LAUNCH", launch).replace("BODY", body).replace("DECORATOR", decorator))
    return project.run("--compile-for", generation, cases=4)


@pytest.mark.parametrize("generation", ["sm80", "sm90", "sm100"])
def test_a_sound_kernel_compiles_and_is_still_judged(project, generation):
    target = run(project, generation).target
    assert (target["status"], target["cases"], target["declined"]) == ("ok", 4, 0)
    assert target["ran_on"] == f"cpu (Triton interpreter; compiled for {generation}, not run on a GPU)"


def test_what_only_the_compiler_refuses_is_a_finding_that_replays(project):
    result = run(project, "sm90", body="if m > 99: total = total.to(tl.float16)")
    assert result.finding["kind"] == "compile-error" and "k.py:29: " in result.finding["report"]["cause"]
    assert project.cli("replay", "--target", "k.py").status == 1
    assert project.run("--corpus", "other", cases=4).status == 0


@pytest.mark.parametrize(("generation", "causes"), [("sm80", 1), ("sm90", 0)])
def test_shared_memory_is_held_to_the_limit_of_each_generation(project, generation, causes):
    findings = run(project, generation, NEEDS_200_KIB).target["findings"]
    assert ["shared memory" in finding["report"]["cause"] for finding in findings] == [True] * causes


def test_an_autotuner_passes_over_a_configuration_that_does_not_fit_but_not_over_one_that_is_broken(project):
    def tuned(*configs):
        return f"@triton.autotune([triton.Config({{'TILE': 16, 'TILE_K': 16}}), {', '.join(configs)}], key=[])"

    assert run(project, "sm80", "", decorator=tuned(TOO_DEEP)).target["status"] == "ok"
    broken = run(project, "sm80", "", decorator=tuned("triton.Config({'TILE': 16, 'TILE_K': 16}, num_warps=3)"))
    assert broken.finding["kind"] == "compile-error"


def test_helpers_reach_the_compiler_and_the_interpreter_however_they_are_named(project):
    (project.folder / "late.py").write_text("""
import triton
from triton.language.extra.libdevice import copysign

@triton.jit
def same(x):
    return copysign(x, x)
""")
    project.write("""
        import triton, triton.language as tl

        @triton.jit
        def same(x):
            return x

        @triton.jit
        def through(x, F: tl.constexpr = same):
            return F(x)

        def kernel_with(enclosed):
            @triton.jit
            def add(x, y, out, several, LATE: tl.constexpr, F: tl.constexpr = same):
                tl.store(out, enclosed(several[0](LATE(F(through(tl.load(x)))))) + tl.load(y))
            return add

        add = kernel_with(same)

        @tilefuzz.target("add", framework="triton", where={"dtype": "float32", "rows": 1, "cols": 1})
        def kernel(x, y, out):
            import late
            add[(1,)](x, y, out, (same, same), late.same)
    """)
    result = project.run("--compile-for", "sm90", cases=2)
    assert (result.target["status"], result.target["declined"]) == ("ok", 0), result.out


def test_the_built_in_example_compiles(project):
    target = project.run("--compile-for", "sm90", target="triton.paged_attention", cases=3).target
    assert (target["status"], target["cases"]) == ("ok", 3)
