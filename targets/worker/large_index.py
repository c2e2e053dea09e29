"""Calls a kernel on huge tensors, of which only the ends are staged, filled and checked."""

import math
import mmap
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilefuzz.core.arrays import by_name
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure, Limit
from tilefuzz.core.formats import Array
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.messages import Growth

# What numpy, torch and jax raise on the CPU.
_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|RESOURCE_EXHAUSTED")
_MAP_NORESERVE = 0x4000
# An offset that has wrapped points this many elements before the tensor at most.
_WRAP = 2**31


def growth_for(spec: Spec, case: Case, inputs: Inputs) -> tuple[Growth, Inputs]:
    """Returns how each tensor grows, and the inputs with their indices shifted to match. Raises Unsupported."""
    op = spec.space.op
    if not (op.large_index and (skipped := op.large_index.skipped(case))):
        return {}, inputs
    growth = {}
    for name in op.tensors:
        axes = op.axes(name, spec.space.optional)
        laid_out = spec.layout[name].axes(axes) if name in spec.layout else axes
        if op.large_index.axis in axes:
            if f"{op.large_index.axis}_tile" in laid_out:
                raise Unsupported(f"{name} cannot grow along {op.large_index.axis}, which its layout tiles")
            growth[name] = laid_out.index(op.large_index.axis), skipped
    if name := op.large_index.shifted:
        inputs = inputs | {name: np.where(inputs[name] < 0, inputs[name], inputs[name] + skipped)}
    return growth, inputs


def is_out_of_memory(failure: Failure) -> bool:
    return failure.limit is Limit.MEMORY or bool(_OUT_OF_MEMORY.search(failure.cause))


def out_of_memory_error(spec: Spec, case: Case) -> UsageError:
    return UsageError(
        f"with strides={case['strides']}, {spec.name} took more memory than --memory or the machine allows, as any "
        "copy of a whole tensor may. Raise the limit, or run it on a device."
    )


def lazy_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Returns zeros that take memory only where they are written. More lie before them, for wrapped offsets."""
    before = _WRAP * dtype.itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        return np.ndarray(tuple(shape), dtype, mmap.mmap(-1, before + math.prod(shape) * dtype.itemsize, flags), before)
    except OSError as error:
        raise Unsupported(f"the system maps no huge tensor ({error.strerror})") from None


def end_of(axis: int, skipped: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(skipped, None))


def grown_shape(shape: Sequence[int], axis: int, skipped: int) -> list[int]:
    return [size + skipped if at == axis else size for at, size in enumerate(shape)]


def call_grown(
    kernel: Callable[..., Any], grow: Callable[[Any, int, int], Any], growth: Growth, written: set[str],
    returned: list[str], /,
    **arguments: Any,
) -> Any:  # fmt: skip
    """Calls the kernel on huge tensors, and returns the ends of its results.

    The ends of the tensors that it may have `written` are copied back into the small ones.
    """
    huge = {name: grow(arguments[name], *growth[name]) for name in growth if name in arguments}
    result = kernel(**arguments | huge)
    for name in written & huge.keys():
        arguments[name][...] = huge[name][end_of(*growth[name])]
    results = by_name(result, returned) if returned else None
    if results is None:
        return result
    for name in results.keys() & growth.keys():
        if len(getattr(results[name], "shape", ())) > growth[name][0]:
            results[name] = results[name][end_of(*growth[name])]
    return results if len(returned) > 1 else results[returned[0]]
