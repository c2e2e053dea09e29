"""PRIVATE API: makes Triton's interpreter check every address, and run only the last programs of a huge grid."""

import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import Array
from tilefuzz.targets.frameworks.base import Fault
from tilefuzz.targets.frameworks.triton.patching import wrap
from tilefuzz.targets.worker.arena import TensorSlot

# A grid over huge tensors that has more programs than the first figure runs only as many as the second.
_LARGEST_WHOLE_GRID, _LAST_PROGRAMS = 1024, 64
_LONGEST_LATER_AXIS = 65_535  # of a grid

_Extent = tuple[int, int, str]  # the first address, the one past the last, and a name
_staged: dict[int, _Extent] = {}  # by the address of the storage, which goes on into the guard
_extents: list[_Extent] = []
_kernel_name = ""
_readable = 0  # the bytes around a tensor that a load may touch
_makes_pointers = _mixes_pointers = False
_is_huge = False
# Of the current launch: the whole grid, and how many programs are left out at the start of each axis.
_grid: tuple[int, ...] = ()
_left_out: tuple[int, ...] = (0, 0, 0)
has_left_out_programs = False  # in the last call


class WrappedOffset(Fault):
    """An access that would lie inside its tensor but for an offset that has wrapped around in 32 bits."""


@contextmanager
def staged(slots: list[TensorSlot], memory: Array, *, is_huge: bool) -> Iterator[None]:
    global _readable, _is_huge, has_left_out_programs
    _is_huge, has_left_out_programs = is_huge, False
    base = memory.ctypes.data
    for slot in slots:
        _readable = slot.readable
        stop = slot.stop if all(slot.shape) else slot.first
        _staged[base + slot.first] = (base + slot.first, base + stop, slot.name)
    try:
        with np.errstate(all="ignore"):  # a GPU does not warn
            yield
    finally:
        _staged.clear()


def _extents_of(value: Any, name: str) -> Iterator[_Extent]:
    if isinstance(value, tuple):
        for item in value:
            yield from _extents_of(item, name)
    elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):  # descriptors and reinterpreted tensors
        storage = tensor.untyped_storage()
        yield _staged.get(storage.data_ptr(), (storage.data_ptr(), storage.data_ptr() + storage.nbytes(), name))


def _launch(original: Callable[..., Any], executor: Any, *arguments: Any, **named: Any) -> Any:
    global _kernel_name, _makes_pointers, _mixes_pointers
    given = dict(zip(executor.arg_names, arguments, strict=False)) | named
    _extents[:] = [extent for name, value in given.items() for extent in _extents_of(value, name)]
    _kernel_name, _makes_pointers, _mixes_pointers = executor.fn.__name__, False, False
    executor.grid, grid = partial(_last_programs, executor.grid, given), executor.grid
    try:
        return original(executor, *arguments, **named)
    finally:
        executor.grid = grid


def _last_programs(asked: Any, given: dict[str, Any], converted: dict[str, Any]) -> tuple[int, ...]:
    """Returns the grid to run. A case lies at the end of its huge tensors, and the rest would take hours."""
    global _grid, _left_out, has_left_out_programs
    # On a GPU, a function for the grid sees the arguments as they were given, and not as the kernel gets them.
    grid = asked(converted | given) if callable(asked) else asked
    _grid, _left_out = (*grid, 1, 1)[:3], (0, 0, 0)
    if all(_grid) and max(_grid[1:]) > _LONGEST_LATER_AXIS:
        sizes_text = ", ".join(str(int(size)) for size in _grid)
        raise RuntimeError(f"CUDA refuses the grid ({sizes_text}) of {_kernel_name}: only axis 0 may exceed 65,535")
    if not _is_huge or math.prod(sizes := list(map(int, _grid))) <= _LARGEST_WHOLE_GRID:
        return tuple(grid)
    while math.prod(sizes) > _LAST_PROGRAMS:
        sizes[sizes.index(max(sizes))] -= max(sizes) // 2
    _left_out, has_left_out_programs = tuple(int(whole) - size for whole, size in zip(_grid, sizes, strict=True)), True
    return tuple(sizes)


def _set_program(original: Callable[..., Any], builder: Any, *position: int) -> Any:
    builder.grid_dim = _grid
    return original(builder, *(at + left_out for at, left_out in zip(position, _left_out, strict=True)))


def _make_pointer(original: Callable[..., Any], *arguments: Any) -> Any:
    global _makes_pointers
    if not _makes_pointers:  # a table of pointers can name any tensor, not only an argument
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
        _extents.extend(extent for tensor in tensors for extent in _extents_of(tensor, "a tensor"))
    _makes_pointers = True
    return original(*arguments)


def _select(original: Callable[..., Any], builder: Any, condition: Any, chosen: Any, other: Any) -> Any:
    global _mixes_pointers
    _mixes_pointers |= chosen.dtype.scalar.is_ptr()
    return original(builder, condition, chosen, other)


def check(verb: str, pointers: Any, mask: Any = None) -> None:
    """Raises Fault if an active lane points outside the tensors of this launch."""
    addresses = pointers.data.astype(np.int64)
    if mask is not None:
        addresses, active = np.broadcast_arrays(addresses, mask.data)
        addresses = addresses[active.astype(bool)]
    if not addresses.size:
        return
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    lowest, highest = int(addresses.min()), int(addresses.max()) + size
    padding = _readable if verb == "loads" else 0
    if any(start - padding <= lowest and highest <= end + padding for start, end, _ in _extents):
        return
    # Lanes that start in one tensor must not run on into its neighbour.
    first = [extent for extent in _extents if extent[0] <= lowest < extent[1]][:1]
    allowed = _extents if _makes_pointers or _mixes_pointers else first
    inside = np.logical_or.reduce([(start <= addresses) & (addresses + size <= end) for start, end, _ in allowed])
    if np.all(inside) and allowed:
        return
    nearest = min(_extents, key=lambda extent: max(extent[0] - highest, lowest - extent[1]), default=(0, 0, "null"))
    unwrapped = lowest + 2**32 * size
    wrapped_in = [extent for extent in _extents if _is_huge and extent[0] + 2**31 * size <= unwrapped < extent[1]]
    start, end, name = wrapped_in[0] if wrapped_in else nearest
    outside = addresses[(addresses < start) | (addresses + size > end)]
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith(("triton.", str(__package__))):
        frame = frame.f_back
    line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    cause = (
        f"program {interpreter.interpreter_builder.grid_idx} of {_kernel_name} {verb} outside {name} at {line}: "
        f"{outside.size} of {addresses.size} lanes, first element {(int(outside.flat[0]) - start) // size} "
        f"of {(end - start) // size}"
    )
    if wrapped_in:
        raise WrappedOffset(Kind.OUT_OF_BOUNDS, line, f"{cause}, so an offset has wrapped in int32")
    raise Fault(Kind.OUT_OF_BOUNDS, line, cause)


def _checked(verb: str, mask_at: int | None, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if mask_at is not None and arguments[mask_at].data.dtype != bool:  # as after `mask & (i < n)` with a scalar
        mask = TensorHandle(arguments[mask_at].data.astype(bool), tl.int1)
        arguments = (*arguments[:mask_at], mask, *arguments[mask_at + 1 :])
    check(verb, arguments[1], None if mask_at is None else arguments[mask_at])
    return original(*arguments, **named)


def check_accesses() -> None:
    wrap(interpreter.GridExecutor, "__call__", _launch)
    wrap(InterpreterBuilder, "set_grid_idx", _set_program)
    wrap(InterpreterBuilder, "create_int_to_ptr", _make_pointer)
    wrap(InterpreterBuilder, "create_select", _select)
    wrap(InterpreterBuilder, "create_masked_load", partial(_checked, "loads", 2))
    wrap(InterpreterBuilder, "create_masked_store", partial(_checked, "stores", 3))
    wrap(InterpreterBuilder, "create_atomic_cas", partial(_checked, "updates", None))
