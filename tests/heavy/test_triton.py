import pytest

from helpers import KERNELS, reproduce

SAMPLES = f"{KERNELS}/triton_samples.py"
ON_CPU = ("--device", "cpu")


def test_sound_kernels_pass_in_the_dtypes_that_the_stock_interpreter_gets_wrong(project):
    result = project.run(*ON_CPU, target=f"{SAMPLES}::sound_*", cases=24)
    assert result.status == 0, result.out
    for each in result.json["targets"]:
        assert (each["cases"], each["declined"], each["ran_on"]) == (24, 0, "cpu (Triton interpreter)")


def test_a_stray_load_or_store_is_reported_with_its_program(project):
    result = project.run(*ON_CPU, "--where", "rows=3", target=f"{SAMPLES}::*_too_many", cases=5)
    found = [(each["kind"], each["report"]["cause"]) for run in result.json["targets"] for each in run["findings"]]
    assert [kind for kind, _ in found] == ["out-of-bounds"] * 2
    assert found[0][1].startswith("program (2, 0, 0) of softmax loads outside x at triton_samples.py:")
    assert found[1][1].startswith("program (2, 0, 0) of softmax stores outside out at triton_samples.py:")


def test_an_unknown_version_is_not_patched_and_its_broken_dtypes_are_declined(project):
    project.write(f"""
        import triton
        triton.__version__ = "9.0.0"
        sys.path.insert(0, {str(KERNELS)!r})
        import triton_samples
    """)
    run = project.run(*ON_CPU, target="k.py::sound_softmax", cases=20).target
    assert (run["cases"], run["findings"]) == (20, []) and "unrepaired" in run["ran_on"]
    assert ["self-test in bfloat16" in reason for reason in run["declined_because"]] == [True]


def test_what_the_interpreter_cannot_do_is_not_blamed_on_the_kernel(project):
    result = project.cli("run", f"{SAMPLES}::needs_*", f"{SAMPLES}::declared_as_torch", *ON_CPU, "--time", 1)
    assert result.status == 2 and not project.files()
    assert "cannot run it: inline_asm" in result.out and 'framework="triton"' in result.err
    assert result.out.count("its Python code needs a GPU") == 1


def test_a_wrapper_may_take_a_gpu_for_granted_but_must_launch_a_kernel(project):
    target = project.run(*ON_CPU, target=f"{SAMPLES}::takes_a_gpu_for_granted", cases=10).target
    assert (target["cases"], target["without_launch"], target["status"]) == (10, 10, "inconclusive")


@pytest.mark.parametrize(("pattern", "count"), [("triton.[pl]*", 10), ("triton.fla_*", 4)])
def test_the_builtin_triton_kernels_run_clean(project, pattern, count):
    result = project.cli("run", pattern, "--cases", 6, "--seed", 1, "--where", "batch=1,2")
    assert result.status == 0 and [each["cases"] for each in result.json["targets"]] == [6] * count, result.out


LOOPS = """
    import triton
    import triton.language as tl

    @triton.jit
    def add(x, y, out, size, BLOCK: tl.constexpr):
        for start in range(0, size, BLOCK):
            offsets = {offset} + tl.arange(0, BLOCK)
            mask = offsets < size
            tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)

    @tilefuzz.target("add", framework="triton", where={{"dtype": "float32", "rows": 2, "cols": range(1, 40)}})
    def kernel(x, y, out):
        add[(1,)](x, y, out, x.numel(), 16)
"""


def test_a_loop_variable_can_be_converted_and_other_gaps_are_declined(project):
    has_scalar_comparison = "tl.sum(((tl.arange(0, 4) < 0) & (start.to(tl.float32) < 2.0)).to(tl.int32))"
    project.write(LOOPS.format(offset=f"(start + 0).to(tl.int64) + {has_scalar_comparison}"))
    assert project.run(*ON_CPU, cases=10).target["status"] == "ok"
    project.write(LOOPS.format(offset="start.broadcast_to((BLOCK,))"))
    result = project.cli("run", "k.py", *ON_CPU, "--time", 1)
    assert not result.target["findings"] and "interpreter cannot run k.py:16" in result.out


AUTOTUNED = """
    import torch, triton, triton.language as tl

    @triton.autotune([triton.Config({{"BLOCK": block}}) for block in (16, 32, 4, 64, 128, 256)], key=["n"])
    @triton.jit
    def add(x, y, out, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 4)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n and BLOCK != {bad}, other=0), at < n)

    @tilefuzz.target("add", framework="triton", where={{"dtype": "float32", "rows": range(1, 4), "cols": range(1, 99)}})
    def kernel(x, y, out):
        add[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel())
"""


def test_every_autotuner_configuration_is_drawn_shrunk_saved_and_replayed(project):
    project.write(AUTOTUNED.format(bad=128))
    finding = project.run(cases=12).finding
    assert finding["case"]["triton.config"] == 4 and finding["report"]["config"].startswith("add: BLOCK=128")
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "failing"
    project.cli("export", finding["id"], "--target", "k.py", "--out", "report")
    assert "elements are wrong" in reproduce(project, project.folder / "k.py")[1]
    project.write(AUTOTUNED.format(bad=0))
    result = project.run(cases=12)
    assert result.status == 0 and result.target["triton_configs"] == {"add": {"ran": 5, "of": 6}}


@pytest.mark.parametrize("row", ["tl.program_id(0)", "tl.program_id(0).to(tl.int64)"])
def test_a_row_offset_that_wraps_is_found_unasked_in_the_last_programs(project, row):
    project.write(f"""
        import torch, triton, triton.language as tl

        @triton.jit
        def add(x, y, out, n, BLOCK: tl.constexpr):
            at, is_inside = {row} * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
            tl.store(out + at, tl.load(x + at, is_inside) + tl.load(y + at, is_inside), is_inside)

        @tilefuzz.target("add", framework="triton", where={{"dtype": "float16"}})
        def kernel(x, y):
            out = torch.empty_like(x)
            add[(len(x),)](x, y, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
            return out
        """)
    target = project.run("--time", 60, cases=30).target
    assert target["huge_tensors"] == {"row": {"ran": True, "because": None}}
    causes = [finding["report"]["cause"] for finding in target["findings"]]
    assert len(causes) == ("int64" not in row) and all("wrapped in int32" in cause for cause in causes)


def test_a_backward_kernel_gets_the_chosen_configuration_and_its_inputs_layout(project):
    project.write("""
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 64)], key=["n"])
        @triton.jit
        def scaled(x, out, n, IS_BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, at < n) * (3 if IS_BACKWARD and BLOCK == 64 else 2), at < n)

        def launch(x, is_backward):
            out = torch.empty(x.shape, dtype=x.dtype)
            grid = lambda meta: (triton.cdiv(meta["x"].numel(), meta["BLOCK"]),)  # as on a GPU, it sees the tensor
            scaled[grid](x.contiguous(), out, x.numel(), is_backward)
            return out

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda context, x: launch(x, False))
            backward = staticmethod(lambda context, gradient: launch(gradient, True))

        @tilefuzz.op({"x": "m n"}, where={"dtype": "float32", "m": range(1, 4), "n": range(1, 99)})
        def double(x):
            return 2 * x

        @tilefuzz.target(double, framework="triton", backward=True, layout={"x": "n m", "out": "n m"})
        def kernel(x):
            return Double.apply(x)
        """)
    finding = project.run(cases=12).finding
    assert finding["case"]["triton.config"] == 2 and finding["kind"] == "wrong-value"


def test_a_grid_that_cuda_would_refuse_is_a_finding(project):
    project.write("""
        import triton, triton.language as tl

        @triton.jit
        def add(x, y, out):
            row = tl.program_id(1)
            tl.store(out + row, tl.load(x + row) + tl.load(y + row))

        @tilefuzz.target("add", framework="triton", where={"dtype": "float32", "rows": [2, 65_536], "cols": 1})
        def kernel(x, y, out):
            add[1, len(x)](x, y, out)
    """)
    finding = project.run(*ON_CPU, "--where", "rows=65536", cases=1).finding
    assert finding["kind"] == "exception" and "CUDA refuses the grid (1, 65536, 1)" in finding["report"]["cause"]


@pytest.mark.parametrize(
    ("turns", "launch", "kinds"),
    [
        ("20", "add[(len(x),)](x, y, out)", []),
        ("20", "for row in range(len(x)): add[(1,)](x[row], y[row], out[row])", []),
        ("1 - 2 * (row == 2)", "add[(len(x),)](x, y, out)", ["hang"]),
    ],
    ids=["programs", "launches", "endless"],
)
def test_many_slow_programs_are_no_hang_but_one_endless_program_is(project, turns, launch, kinds):
    project.write(f"""
        import triton, triton.language as tl

        @triton.jit
        def add(x, y, out):
            row = tl.program_id(0)
            left = {turns}
            while left != 0:
                tl.store(out + row, tl.load(x + row) + tl.load(y + row))
                left -= 1

        @tilefuzz.target("add", framework="triton", where={{"dtype": "float32", "rows": [3, 9000], "cols": 1}})
        def kernel(x, y, out):
            {launch}
    """)
    rows = "rows=3" if kinds else "rows=9000"
    result = project.cli("run", "k.py", *ON_CPU, "--where", rows, "--timeout", 2, "--time", 6, "--cases", 1)
    assert [finding["kind"] for finding in result.target["findings"]] == kinds
    assert kinds or "too slow" in result.out
