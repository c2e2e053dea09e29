"""Any elementwise function as a Pallas kernel for one TensorCore."""

from collections.abc import Callable
from typing import Any


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `function(x, y, ...)` into a jitted Pallas TPU kernel with the same arguments.

    The kernel copies each whole argument from HBM to VMEM by DMA, applies `function`, and copies the result back.
    So the arguments and the result must fit VMEM together. In a target it is interpreted where there is no TPU;
    elsewhere on a CPU, call it under `pltpu.force_tpu_interpret_mode()`.
    """
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def kernel(*arguments: Any) -> Any:
        result, count = jax.eval_shape(function, *arguments), len(arguments)

        def body(*refs: Any) -> None:
            *hbm, result_hbm = refs[: count + 1]
            *vmem, result_vmem, semaphore = refs[count + 1 :]
            for source, destination in zip(hbm, vmem, strict=True):
                pltpu.async_copy(source, destination, semaphore).wait()
            result_vmem[...] = function(*(ref[...] for ref in vmem))
            pltpu.async_copy(result_vmem, result_hbm, semaphore).wait()

        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        scratch = [pltpu.VMEM(x.shape, x.dtype) for x in (*arguments, result)]
        # Without a grid, a pallas_call runs once, on one core.
        return pl.pallas_call(
            body, jax.ShapeDtypeStruct(result.shape, result.dtype), in_specs=[in_hbm] * count, out_specs=in_hbm,
            scratch_shapes=[*scratch, pltpu.SemaphoreType.DMA], name="elementwise",
        )(*arguments)  # fmt: skip

    return jax.jit(kernel)
