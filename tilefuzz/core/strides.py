"""Where a tensor's elements lie in memory, for each value of the `strides` field."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.formats import Array, raw
from tilefuzz.core.large_index import elements_before
from tilefuzz.core.layout import Layout
from tilefuzz.core.op import Op

STYLES = ("contiguous", "misaligned", "padded_rows", "every_other", "transposed", "padded_outer", "broadcast")
# For cotangents, as `sum()` and `sum(-1)` give them.
BROADCASTS = ("broadcast", "broadcast_rows")
# With the position of an axis, the style of a tensor whose stride is 0 there.
_ALONG = "broadcast along "


@dataclass(frozen=True)
class Placement:
    """Where a tensor's elements lie, counted in elements from an aligned address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    span: int

    def view(self, buffer: Any, start: int, dtype: np.dtype[Any]) -> Array:
        """Returns the tensor inside `buffer`, where the aligned address is `start` bytes in."""
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, buffer, start + self.offset * dtype.itemsize, strides)


def _seed_of(case: Case, name: str) -> int:
    return zlib.crc32(f"{case['seed']} {name}".encode()) if case["seed"] else 1


def broadcast_axis(op: Op, case: Case, name: str, shape: tuple[int, ...]) -> int | None:
    """Returns the axis along which an input is the same throughout, if the case has it broadcast.

    Integers never are, nor tensors whose structure that would spoil.
    """
    if case["strides"] != "broadcast" or _seed_of(case, name) % 3 == 0 or op.tensors[name].is_integer:
        return None
    if op.declaration:
        declared = op.declaration.tensors.get(name)
        if op.declaration.recipes or declared is None or declared.structure not in (None, "weights"):
            return None
    is_cache = op.paging and name in op.paging.caches
    axes = [axis for axis, size in enumerate(shape) if size > 1 and not (is_cache and axis < 2)]
    return axes[_seed_of(case, name) // 3 % len(axes)] if axes else None


def style_for(op: Op, case: Case, name: str, data: Array | None = None, layout: Layout | None = None) -> str:
    """Returns the style of one tensor's strides. `data` is an input that the kernel only reads, in the op's own order.

    Seed 0 strides every tensor. Other seeds leave a third contiguous, so that strides differ.
    """
    if op.gradients and name in op.gradients.cotangents.values():
        own: str = case["cotangent_strides"]
        if own in BROADCASTS and layout and layout.is_tiled:
            return "contiguous"
        if own == "broadcast_rows" and layout and layout.order:  # its values repeat along the op's last axis
            return f"{_ALONG}{list(layout.order).index(len(layout.order) - 1)}"
        return own
    style: str = case["strides"]
    if style == "contiguous" or elements_before(style) or _seed_of(case, name) % 3 == 0:
        return "contiguous"
    if style != "broadcast":
        return style
    axis = None if data is None or (layout and layout.is_tiled) else broadcast_axis(op, case, name, data.shape)
    # Triage may have changed single elements of the inputs.
    if data is None or axis is None or (raw(data) != raw(data).take([0], axis)).any():
        return "contiguous"
    is_reordered = layout is not None and len(layout.order) == data.ndim
    return f"{_ALONG}{list(layout.order).index(axis) if layout and is_reordered else axis}"


@lru_cache(maxsize=1024)
def place(shape: tuple[int, ...], style: str) -> Placement:
    innermost_first = range(len(shape)) if style == "transposed" else reversed(range(len(shape)))
    strides = [0] * len(shape)
    span = 2 if style == "every_other" else 1
    for axis in innermost_first:
        if style in ("broadcast", f"{_ALONG}{axis}") or (style == "broadcast_rows" and axis == len(shape) - 1):
            continue
        if style == "padded_outer" and axis == 0 and len(shape) > 1:  # as a slice along the second axis leaves it
            span *= 2
        strides[axis] = span
        padding = 3 if style == "padded_rows" and axis == len(shape) - 1 else 0
        span *= max(shape[axis], 1) + padding
    offset = int(style == "misaligned")
    return Placement(shape, tuple(strides), offset, offset + span)
