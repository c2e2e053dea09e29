"""Calls a kernel on huge tensors, of which only the ends are staged, filled and checked."""

import math
import mmap
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.formats import Array
from tilefuzz.targets.spec import Spec

# For each tensor that grows, the position of the axis in its layout, and the entries that come before its own.
Growth = Mapping[str, Sequence[int]]

# What numpy, torch and jax raise on the CPU.
OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|RESOURCE_EXHAUSTED")
_MAP_NORESERVE = 0x4000
# An offset that has wrapped points this many elements before the tensor at most.
_WRAP = 2**31


def growth_for(spec: Spec, case: Case, inputs: Inputs) -> tuple[Growth, Inputs]:
    """With the inputs as they are once the tensors have grown. Raises Unsupported."""
    op = spec.space.op
    if not (op.large_index and (skipped := op.large_index.skipped(case))):
        return {}, inputs
    growth = {}
    for name in [each.name for each in op.arguments if each.axes] + [each.name for each in op.outputs]:
        axes = op.axes(name, spec.space.optional)
        laid_out = spec.layout[name].axes(axes) if name in spec.layout else axes
        if op.large_index.axis in axes:
            if f"{op.large_index.axis}_tile" in laid_out:
                raise Unsupported(f"{name} cannot grow along {op.large_index.axis}, which its layout tiles")
            growth[name] = laid_out.index(op.large_index.axis), skipped
    if name := op.large_index.shifted:
        inputs = inputs | {name: np.where(inputs[name] < 0, inputs[name], inputs[name] + skipped)}
    return growth, inputs


def out_of_memory(spec: Spec, case: Case) -> UsageError:
    return UsageError(
        f"with strides={case['strides']}, {spec.name} took more memory than --memory or the machine allows, as any "
        "copy of a whole tensor may. Raise the limit, or run it on a device."
    )


def lazy_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Only the pages that are written take memory. More zeros lie before it, for wrapped offsets to land in."""
    before = _WRAP * dtype.itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        return np.ndarray(tuple(shape), dtype, mmap.mmap(-1, before + math.prod(shape) * dtype.itemsize, flags), before)
    except OSError as error:
        raise Unsupported(f"the system maps no huge tensor ({error.strerror})") from None


def end_of(axis: int, skipped: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(skipped, None))


def grown_shape(shape: Sequence[int], axis: int, skipped: int) -> list[int]:
    return [size + skipped * (at == axis) for at, size in enumerate(shape)]


def call_grown(
    kernel: Callable[..., Any], grow: Callable[[Any, int, int], Any], growth: Growth, written: set[str], /,
    **arguments: Any,
) -> Any:  # fmt: skip
    """Behaves as the kernel would on the small tensors. Those that it may have `written` are copied back."""
    huge = {name: grow(arguments[name], *growth[name]) for name in growth if name in arguments}
    result = kernel(**arguments | huge)
    for name in written & huge.keys():
        arguments[name][...] = huge[name][end_of(*growth[name])]
    is_huge = "out" in growth and len(getattr(result, "shape", ())) > growth["out"][0]
    return result[end_of(*growth["out"])] if is_huge else result
