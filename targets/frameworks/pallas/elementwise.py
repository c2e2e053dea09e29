"""Any elementwise function as a Pallas kernel for one TensorCore. It has run only in the interpreter."""

from collections.abc import Callable
from typing import Any

from tilefuzz.core.errors import unknown

FORMS = ("pallas_call", "mesh")


def elementwise(
    function: Callable[..., Any],
    *,
    form: str = "pallas_call",
    disable_bounds_checks: bool = False,
    disable_semaphore_checks: bool = False,
) -> Callable[..., Any]:
    """Turns `function(x, y, ...)` into a jitted Pallas TPU kernel with the same arguments.

    The kernel copies each whole argument from HBM to VMEM by DMA, applies `function`, and copies the result back.
    So the arguments and the result must fit VMEM together. In a target it is interpreted where there is no TPU;
    elsewhere on a CPU, call it under `pltpu.force_tpu_interpret_mode()`.

    Args:
        function: takes the arguments as arrays, and returns one array.
        form: "pallas_call", or "mesh" for a `pl.kernel` on a mesh of one TensorCore, in a `shard_map` over one device.
        disable_bounds_checks: tells the TPU's compiler to leave out its bounds checks. The interpreter keeps its own.
        disable_semaphore_checks: the same for its checks of semaphores.
    """
    if form not in FORMS:
        raise unknown("form", form, FORMS)
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    options: dict[str, Any] = {"name": "elementwise"}
    if disable_bounds_checks or disable_semaphore_checks:
        options["compiler_params"] = pltpu.CompilerParams(
            disable_bounds_checks=disable_bounds_checks, disable_semaphore_checks=disable_semaphore_checks
        )

    def kernel(*arguments: Any) -> Any:
        result, count = jax.eval_shape(function, *arguments), len(arguments)

        def body(*refs: Any) -> None:
            *hbm, result_hbm = refs[: count + 1]
            *vmem, result_vmem, semaphore = refs[count + 1 :]
            for source, destination in zip(hbm, vmem, strict=True):
                pltpu.async_copy(source, destination, semaphore).wait()
            result_vmem[...] = function(*(ref[...] for ref in vmem))
            pltpu.async_copy(result_vmem, result_hbm, semaphore).wait()

        out = jax.ShapeDtypeStruct(result.shape, result.dtype)
        scratch = [*(pltpu.VMEM(x.shape, x.dtype) for x in (*arguments, result)), pltpu.SemaphoreType.DMA]
        if form == "mesh":
            one_core = pltpu.create_tensorcore_mesh("core", num_cores=1)
            return pl.kernel(body, out, mesh=one_core, scratch_types=scratch, **options)(*arguments)
        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        # Without a grid, a pallas_call runs once, on one core.
        return pl.pallas_call(
            body, out, in_specs=[in_hbm] * count, out_specs=in_hbm, scratch_shapes=scratch, **options
        )(*arguments)

    def on_one_device(*arguments: Any) -> Any:
        # Inside a caller's shard_map, such as compile_for's, the device is already chosen.
        if jax.sharding.get_abstract_mesh().manual_axes:
            return kernel(*arguments)
        mesh = jax.sharding.AbstractMesh((1,), ("device",))
        return jax.shard_map(kernel, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(*arguments)

    return jax.jit(on_one_device if form == "mesh" else kernel)
