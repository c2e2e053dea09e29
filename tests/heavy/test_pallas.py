import os

import pytest

from helpers import KERNELS
from tilefuzz.targets.frameworks.jax import device_error, tpu_profile

SAMPLES = f"{KERNELS}/pallas_samples.py"
FAULTS = {
    "reads_before_the_wait": "race", "never_waits": "race", "reads_past_the_end": "out-of-bounds",
    "reads_before_the_start": "out-of-bounds", "adds_to_the_output": "unwritten-output",
}  # fmt: skip


def kinds(result):
    return {run["name"]: [each["kind"] for each in run["findings"]] for run in result.json["targets"]}


def test_any_pallas_kernel_meets_the_interpreters_checks(project):
    result = project.run("--device", "cpu", "--where", "values=normal", target=SAMPLES, cases=2)
    sound = {
        f"sound_{name}": [] for name in ("through_views", "for_a_gpu", "in_partial_blocks", "with_interpret_left_on")
    }
    assert kinds(result) == sound | {name: [kind] for name, kind in FAULTS.items()}
    labels = [run["ran_on"] for run in result.json["targets"]]
    assert labels == [f"cpu (Pallas {each}interpreter)" for each in ["TPU "] * 6 + ["", "TPU ", ""]]
    assert all(run["cases"] == 2 for run in result.json["targets"])
    assert "ref[-1:0, 0:128] at pallas_samples.py:" in result.out


def test_an_unknown_version_keeps_the_stock_checks(project):
    project.write(f"""
        import jax
        jax.__version__ = "9.0.0"
        sys.path.insert(0, {str(KERNELS)!r})
        import pallas_samples
    """)
    names = ("never_waits", "reads_past_the_end")
    result = project.cli("run", *(f"k.py::{each}" for each in names), "--cases", 1, "--where", "values=normal")
    assert kinds(result) == {name: [FAULTS[name]] for name in names}


@pytest.mark.parametrize(
    ("chip", "profile"),
    [("TPU v4", "v4"), ("TPU v5 lite", "v5e"), ("TPU v5", "v5p"), ("TPU v6 lite", "v6e"), ("TPU7x", "7x")],
)
def test_each_chip_gets_its_generations_profile(chip, profile):
    assert tpu_profile(chip) == f"tpu_{profile}"


@pytest.mark.parametrize(
    ("message", "meaning"),
    [
        ("INTERNAL: Core halted unexpectedly: BoundsCheck 2 [deref of %s9] for dma.hbm_to_vmem", "crash"),
        ("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered", "crash"),
        ("INTERNAL: Mosaic failed to compile TPU kernel: unsupported shape cast", "compile-error"),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem", "compile-error"),
        ("UNIMPLEMENTED: While rewriting computation to not contain X64 element types", "compile-error"),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm", "Unsupported"),
    ],
)
def test_what_an_error_on_an_accelerator_means(message, meaning):
    import jax

    explained = device_error(jax.errors.JaxRuntimeError(message))
    assert getattr(explained, "kind", type(explained).__name__) == meaning
    typo = NameError("name 'x_vmem' is not defined")
    assert device_error(typo) is typo


def test_the_interpreter_does_not_deadlock_on_one_core(project):
    sizes = "--where", "rows=95", "--where", "cols=422", "--where", "dtype=float32"
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    result = project.cli("run", "pallas.tpu_divide", *sizes, "--cases", 1, "--timeout", 15, **one_core)
    assert result.status == 0, result.out
