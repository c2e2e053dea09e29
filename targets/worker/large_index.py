"""Calls a kernel on huge tensors, of which only the ends are staged, filled and checked."""

import math
import mmap
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilefuzz.core.arrays import by_name
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Limit
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import elements_before
from tilefuzz.core.layout import Layout
from tilefuzz.core.op import Buffers, Op
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import allocator
from tilefuzz.targets.worker.messages import Growth

# What numpy, torch and jax raise on the CPU.
_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|RESOURCE_EXHAUSTED")
_MAP_NORESERVE = 0x4000
# An offset that has wrapped points this many elements before the tensor at most.
_WRAP = 2**31
_MOST_REPEATED, _LARGEST_SHIFT = 2**25, 2**30


class Grown(NamedTuple):
    """How the tensors of a case grow.

    Attributes:
        skipped: the entries that come before the problem's.
        axes: the position of the axis in each tensor that gets zeros, in the op's own order.
        written: the bytes of those zeros in outputs. The others are only read, which takes no memory on the CPU.
    """

    skipped: int
    axes: dict[str, int]
    written: int


def grown(op: Op, case: Case, inputs: Inputs, buffers: Buffers) -> Grown | None:
    """Returns how a case's tensors grow, if they do. Raises Unsupported if they cannot."""
    if (growth := op.large_index(case)) is None:
        return None
    tensors = {**buffers, **{name: (x.shape, x.dtype) for name, x in inputs.items() if isinstance(x, np.ndarray)}}
    axes, entries = {}, {}
    for name, (shape, _) in tensors.items():
        if growth.axis in (names := op.named_axes(name, case.optional, len(shape))):
            axes[name] = names.index(growth.axis)
            entries[name] = math.prod(size for at, size in enumerate(shape) if at != axes[name])
    entry = entries[growth.measured] if growth.measured else max(entries.values())
    skipped = -(-elements_before(case["strides"]) // max(entry, 1))
    repeated = sum(skipped * entries.pop(name) for name in growth.repeated if name in entries)
    is_empty = not entry or any(tensors[name][0][axis] == 0 for name, axis in axes.items())
    if (
        is_empty
        or repeated > _MOST_REPEATED
        or (growth.shifted and skipped * case.get(growth.slots, 1) > _LARGEST_SHIFT)
    ):
        raise Unsupported(f"its entries along {growth.axis} are too small for huge tensors")
    written = sum(skipped * entries[name] * buffers[name][1].itemsize for name in entries.keys() & buffers.keys())
    return Grown(skipped, {name: axes[name] for name in entries}, written)


def with_moved_integers(op: Op, case: Case, inputs: Inputs, skipped: int) -> Inputs:
    """Returns the inputs with the indices, sizes and lengths that go with so many entries before the problem's."""
    growth, inputs = op.large_index(case), dict(inputs)
    assert growth is not None
    for name, pad in growth.shifted:
        x, shift = inputs[name], skipped * case.get(growth.slots, 1)
        inputs[name] = np.where((x < 0) | (x == pad), x, x + shift) if isinstance(x, np.ndarray) else x + shift
    for name in inputs.keys() & growth.repeated:
        x, axis = inputs[name], op.axes(name, case.optional).index(growth.axis)
        inputs[name] = np.concatenate([x.take([0], axis).repeat(skipped, axis), x], axis)
    return inputs


def laid_out(spec: Spec, growth: Grown, shapes: Mapping[str, tuple[int, ...]]) -> Growth:
    """Returns how each tensor grows in the target's layout. Raises Unsupported."""
    positions = {}
    for name, axis in growth.axes.items():
        layout = spec.layout.get(spec.updated_arguments.get(name, name), Layout())
        order = layout.axes(list(map(str, range(len(shapes[name])))))
        if f"{axis}_tile" in order:
            raise Unsupported(f"{name} cannot grow along an axis that its layout tiles")
        positions[name] = order.index(str(axis)), growth.skipped
    return positions


def is_out_of_memory(failure: Failure) -> bool:
    return failure.limit is Limit.MEMORY or bool(_OUT_OF_MEMORY.search(failure.cause))


def available_memory() -> int:
    """Returns the bytes that the machine could give a process now."""
    with open("/proc/meminfo") as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable:"))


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
    with allocator.filled_with(None):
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
