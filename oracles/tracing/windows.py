"""Convolutions and pooling. Windows are moves, so these need no primitives of their own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.formats import Array
from tilefuzz.oracles.tracing.graph import MOST_ELEMENTS, ZERO
from tilefuzz.oracles.tracing.traced import Traced


class Window(NamedTuple):
    """How a window slides over a tensor's last axes. The padding is before and after each axis."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dilation: Sequence[int]

    def over(self, array: Array, fill: object) -> Array:
        """Returns [... *positions *size]."""
        rank = len(self.size)
        padded = np.pad(array, [(0, 0)] * (array.ndim - rank) + list(self.padding), constant_values=fill)  # type: ignore[call-overload]
        spans = [dilation * (size - 1) + 1 for size, dilation in zip(self.size, self.dilation, strict=True)]
        windows: Any = sliding_window_view(padded, spans, tuple(range(-rank, 0)))
        strided: Array = windows[(..., *(slice(None, None, step) for step in (*self.stride, *self.dilation)))]
        if strided.size > MOST_ELEMENTS:
            raise Unsupported(f"the windows of the reference have more than {MOST_ELEMENTS:,} elements")
        return strided

    @property
    def axes(self) -> list[int]:
        return list(range(-len(self.size), 0))


def windows_of(x: Traced, window: Window, fill: float = 0.0) -> Traced:
    # A stride may skip elements, but no kernel is expected to keep away from them.
    x.graph.read_whole.append(x.ids.copy())
    return x.moved(lambda ids: window.over(ids, x.lifted(fill).ids if fill else ZERO))


def convolution(x: Traced, weight: Traced, window: Window, groups: int) -> Traced:
    """Convolves x [batch channel ...] with weight [output channel/groups ...]."""
    rank, (batch, channels), outputs = len(window.size), x.shape[:2], weight.shape[0]
    if channels != groups * weight.shape[1] or outputs % groups:
        raise ValueError(f"a weight of shape {weight.shape} in {groups} groups does not fit {channels} channels")
    windows = windows_of(x, window)
    positions = windows.shape[2 : 2 + rank]
    grouped = windows.reshape(batch, groups, channels // groups, math.prod(positions), math.prod(window.size))
    terms = math.prod(weight.shape[1:])
    rows = grouped.moved(lambda ids: ids.transpose(1, 0, 3, 2, 4)).reshape(groups, -1, terms)
    result = (rows @ weight.reshape(groups, -1, terms).transposed).reshape(groups, batch, -1, outputs // groups)
    return result.moved(lambda ids: ids.transpose(1, 0, 3, 2)).reshape(batch, outputs, *positions)


def transposed_convolution(x: Traced, weight: Traced, window: Window, groups: int, extra: Sequence[int]) -> Traced:
    """Spreads x [batch channel ...] with weight [channel output/groups ...]. `extra` lengthens each axis."""
    (batch, channels), positions, outputs = x.shape[:2], x.shape[2:], groups * weight.shape[1]
    sizes = [
        (count - 1) * stride + dilation * (size - 1) + 1 - sum(padding) + more
        for count, size, stride, padding, dilation, more in zip(positions, *window, extra, strict=True)
    ]
    if min(sizes) < 1 or channels != weight.shape[0]:
        raise ValueError(f"a weight of shape {weight.shape} does not fit an input of shape {x.shape}")
    shape = (batch, outputs, *sizes)
    places = window.over(np.arange(math.prod(shape)).reshape(shape), -1)
    places = places[(slice(None), slice(None), *map(slice, positions))]
    rows = x.reshape(batch, groups, channels // groups, -1).transposed
    terms = (rows @ weight.reshape(groups, channels // groups, -1)).reshape(*rows.shape[:3], outputs // groups, -1)
    return terms.moved(lambda ids: ids.swapaxes(2, 3)).reshape(*places.shape).summed_into(places, shape)


def adaptive_windows(x: Traced, sizes: Sequence[int], fill: float) -> tuple[Traced, Array]:
    """Returns [... *sizes *window] for adaptive pooling, padded with `fill`, and the count of each window."""
    rank, indices, is_inside = len(sizes), [], np.ones((), bool)
    for axis, (length, size) in enumerate(zip(x.shape[-rank:], sizes, strict=True)):
        starts, ends = np.arange(size) * length // size, -(-np.arange(1, size + 1) * length // size)
        inside = starts[:, None] + np.arange((ends - starts).max())
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = inside.shape
        indices.append(np.minimum(inside, length - 1).reshape(shape))
        is_inside = is_inside & (inside < ends[:, None]).reshape(shape)
    filler = x.lifted(fill).ids
    index: Any = (..., *indices)
    windows = x.moved(lambda ids: np.where(is_inside, ids[index], filler))
    return windows, is_inside.sum(tuple(range(-rank, 0)))
