"""A tensor of a graph, with the operations that front ends and gradients are written in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefuzz.core.formats import FLOAT32, FORMATS, Array, Format, decoded, numpy_dtype
from tilefuzz.oracles.tracing import primitives
from tilefuzz.oracles.tracing.graph import Graph, Primitive

Axes = int | Sequence[int] | None


def is_float(dtype: str) -> bool:
    return "float" in dtype


def format_for(dtype: str) -> Format:
    """Returns the format that a cast to this dtype rounds a float to."""
    return FORMATS.get(dtype, FLOAT32) if is_float(dtype) else FLOAT32


@dataclass(frozen=True, eq=False)
class Traced:
    """The ids of a tensor's elements. It has no dtype, and a truth value is 0 or 1. Other operands may be numbers."""

    graph: Graph
    ids: Array
    __array_ufunc__ = None  # so that numpy leaves its operators to this class

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ids.shape)

    @property
    def ndim(self) -> int:
        return int(self.ids.ndim)

    @property
    def value(self) -> Array:
        return np.asarray(self.graph.values.take(self.ids))

    def lifted(self, other: Any) -> "Traced":
        """Returns a number or an array as a constant of the same graph."""
        return other if isinstance(other, Traced) else Traced(self.graph, self.graph.constant(other))

    def moved(self, move: Callable[[Array], Array]) -> "Traced":
        return Traced(self.graph, np.asarray(move(self.ids)))

    def reshape(self, *shape: int) -> "Traced":
        return self.moved(lambda ids: ids.reshape(shape))

    def broadcast_to(self, shape: Sequence[int]) -> "Traced":
        return self.moved(lambda ids: np.broadcast_to(ids, shape))

    def __getitem__(self, index: Any) -> "Traced":
        return self.moved(lambda ids: ids[index])

    @property
    def transposed(self) -> "Traced":
        return self.moved(lambda ids: ids.swapaxes(-1, -2))

    def apply(self, primitive: Primitive, *others: Any) -> "Traced":
        """Adds a step whose first operand is this tensor. Its operands are given one rank."""
        operands = [self.ids, *(self.lifted(other).ids for other in others)]
        rank = max(ids.ndim for ids in operands)
        aligned = (ids.reshape((1,) * (rank - ids.ndim) + ids.shape) for ids in operands)
        return Traced(self.graph, self.graph.compute(primitive, *aligned))

    def function(self, name: str) -> "Traced":
        return self.apply(primitives.FUNCTION_PRIMITIVES[name])

    def compare(self, relation: str, other: Any) -> "Traced":
        if relation in ("eq", "ne") and isinstance(other, Traced) and np.array_equal(self.ids, other.ids):
            is_nan = self.function("isnan")  # which no rounding changes, unlike whether two numbers are equal
            return is_nan if relation == "ne" else is_nan.choose(0, 1)
        return self.apply(primitives.COMPARISONS[relation], other)

    def logic(self, name: str, *others: Any) -> "Traced":
        return self.apply(primitives.LOGIC[name], *others)

    def choose(self, if_true: Any, if_false: Any) -> "Traced":
        return self.apply(primitives.WHERE, if_true, if_false)

    def maximum(self, other: Any) -> "Traced":
        return self.apply(primitives.MAXIMUM, other)

    def minimum(self, other: Any) -> "Traced":
        return self.apply(primitives.MINIMUM, other)

    def clamp(self, least: Any = None, most: Any = None) -> "Traced":
        raised = self if least is None else self.maximum(least)
        return raised if most is None else raised.minimum(most)

    def lower_triangle(self, k: int = 0) -> "Traced":
        """Zeros what lies above a diagonal. That is a mask and no move, since a kernel may well read what it hides."""
        return self.lifted(np.tri(self.shape[-2], self.shape[-1], k, bool)).choose(self, 0.0)

    def upper_triangle(self, k: int = 0) -> "Traced":
        return self.lifted(np.tri(self.shape[-2], self.shape[-1], k - 1, bool)).choose(0.0, self)

    def __neg__(self) -> "Traced":
        return self.apply(primitives.NEGATE)

    def __add__(self, other: Any) -> "Traced":
        return self.apply(primitives.ADD, other)

    def __sub__(self, other: Any) -> "Traced":
        return self + (-other if isinstance(other, Traced | float | int) else -self.lifted(other))

    def __rsub__(self, other: Any) -> "Traced":
        return (-self).apply(primitives.ADD, other)

    def __mul__(self, other: Any) -> "Traced":
        return self.apply(primitives.MULTIPLY, other)

    def __truediv__(self, other: Any) -> "Traced":
        return self.apply(primitives.DIVIDE, other)

    def __rtruediv__(self, other: Any) -> "Traced":
        return self.lifted(other) / self

    def __pow__(self, other: Any) -> "Traced":
        return self.apply(primitives.POWER, other)

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, other: "Traced") -> "Traced":
        """Multiplies matrices and vectors as numpy does."""
        a, b = self[None] if self.ndim == 1 else self, other[:, None] if other.ndim == 1 else other
        result = a.apply(primitives.MATMUL, b)
        return result[..., 0 if self.ndim == 1 else slice(None), 0 if other.ndim == 1 else slice(None)]

    def _axes(self, axes: Axes) -> list[int]:
        listed = range(self.ndim) if axes is None else np.ravel(axes).tolist()
        return list(np.lib.array_utils.normalize_axis_tuple(listed, self.ndim)) if self.ndim else []

    def reduce(self, primitive: Primitive, axes: Axes = None, keepdims: bool = False) -> "Traced":
        """Applies a primitive that makes one number of a row, with these axes as the row."""
        reduced = self._axes(axes)
        kept = [axis for axis in range(self.ndim) if axis not in reduced]
        shape = [self.shape[axis] for axis in kept]
        rows = self.moved(lambda ids: ids.transpose(kept + reduced))
        result = rows.reshape(*shape, math.prod(rows.shape[len(kept) :])).apply(primitive)
        with_ones = [1 if axis in reduced else size for axis, size in enumerate(self.shape)]
        return result.reshape(*(with_ones if keepdims else shape))

    def along(self, primitive: Primitive, axis: int) -> "Traced":
        """Applies a primitive that makes a row of a row, along an axis."""
        if not self.ndim:
            return self[None].apply(primitive)[0]
        return self.moved(lambda ids: ids.swapaxes(axis, -1)).apply(primitive).moved(lambda ids: ids.swapaxes(axis, -1))

    def sum(self, axes: Axes = None, keepdims: bool = False) -> "Traced":
        return self.reduce(primitives.SUM, axes, keepdims)

    def mean(self, axes: Axes = None, keepdims: bool = False, *, fewer: float = 0) -> "Traced":
        count = math.prod(self.shape[axis] for axis in self._axes(axes))
        return self.sum(axes, keepdims) / float(max(count - fewer, 0))

    def variance(self, axes: Axes = None, keepdims: bool = False, *, fewer: float = 0) -> "Traced":
        return ((self - self.mean(axes, True)) ** 2.0).mean(axes, keepdims, fewer=fewer)

    def max(self, axes: Axes = None, keepdims: bool = False) -> "Traced":
        return self.reduce(primitives.MAX, axes, keepdims)

    def min(self, axes: Axes = None, keepdims: bool = False) -> "Traced":
        return -(-self).max(axes, keepdims)

    def any(self, axes: Axes = None, keepdims: bool = False) -> "Traced":
        return self.compare("ne", 0.0).max(axes, keepdims)

    def all(self, axes: Axes = None, keepdims: bool = False) -> "Traced":
        return self.compare("ne", 0.0).min(axes, keepdims)

    def sorted(self, axis: int, *, descending: bool) -> "Traced":
        return self.along(primitives.SORTED, axis) if descending else -(-self).along(primitives.SORTED, axis)

    def ranked(self, axis: int, k: int, *, descending: bool, is_ordered: bool = True) -> "Traced":
        """Returns the indices of the first k elements in sorted order."""
        return (self if descending else -self).along(primitives.ranking(k, is_ordered=is_ordered), axis)

    def argmax(self, axis: int | None, keepdims: bool, *, descending: bool = True) -> "Traced":
        if axis is None or not self.ndim:
            return self.reshape(-1).ranked(0, 1, descending=descending).reshape(*[1] * (self.ndim if keepdims else 0))
        indices = self.ranked(axis, 1, descending=descending)
        return indices if keepdims else indices.moved(lambda ids: ids.squeeze(axis))

    def summed_into(self, places: Array, shape: Sequence[int]) -> "Traced":
        """Returns zeros of a shape, with each element added at its flat place. A negative place drops the element."""
        places, ids = (array.ravel() for array in np.broadcast_arrays(places, self.ids))
        if (places < 0).any():
            places, ids = places[places >= 0], ids[places >= 0]
        size = math.prod(shape)
        if np.bincount(places).max(initial=0) > 1:
            return Traced(self.graph, ids).apply(primitives.segment_sum(places, size)).reshape(*shape)
        placed = np.zeros(size, np.int32)
        placed[places] = ids
        return Traced(self.graph, placed.reshape(shape))

    def kept_in(self, format: Format) -> "Traced":
        """Returns the tensor as a kernel may hold it in this format. The exact value is not rounded."""
        steps = [self.graph.steps[source] for source in self.graph.operand(self.ids).sources]
        if format is FLOAT32 or all(step.kept_in is format for step in steps):
            return self
        if not any(step.primitive for step in steps) and (format.round(self.value) == self.value).all():
            return self
        result = self.apply(primitives.CAST)
        self.graph.steps[-1].keep_in(format)
        return result

    def cast(self, source: str, dtype: str) -> "Traced":
        """Returns the tensor, which has the dtype `source`, after a cast."""
        if is_float(dtype):
            format = format_for(dtype)
            if format.dtype.itemsize > 1:
                return self.kept_in(format)
            return self if source == dtype else self.apply(primitives.quantising(format))
        if is_float(source):
            if dtype == "bool":
                return self.compare("ne", 0.0)
            return self.apply(primitives.truncating(np.iinfo(dtype).min, np.iinfo(dtype).max))
        wrapped = self.value.astype(source).astype(dtype)
        if (wrapped == self.value).all():
            return self
        return self.lifted(wrapped) if self.graph.is_certain(self.ids) else self.apply(primitives.opaque(wrapped))

    def bits_as(self, source: str, dtype: str) -> "Traced":
        """Returns the tensor's bytes, read as another dtype."""
        held, wanted = numpy_dtype(source), numpy_dtype(dtype)
        is_pointwise = held.itemsize == wanted.itemsize and not self.graph.is_certain(self.ids)
        value = self.value if is_pointwise else self.graph.plain(self.ids)
        viewed = np.array(value, held, order="C").view(wanted)
        if is_float(dtype):
            viewed = decoded(viewed)
        return self.apply(primitives.opaque(viewed.astype(np.float64))) if is_pointwise else self.lifted(viewed)

    def without_gradient(self) -> "Traced":
        return self.apply(primitives.STOP_GRADIENT) if self.graph.is_differentiated else self


def contract(a: Traced, a_axes: Sequence[Any], b: Traced, b_axes: Sequence[Any], result: Sequence[Any]) -> Traced:
    """Multiplies two tensors with labelled axes, and sums over the shared labels that `result` lacks."""
    shared = [label for label in a_axes if label in b_axes]
    batch, summed = [label for label in shared if label in result], [label for label in shared if label not in result]
    rows, columns = ([label for label in axes if label not in shared] for axes in (a_axes, b_axes))
    sizes = dict(zip(a_axes, a.shape, strict=True))
    sizes |= {label: size for label, size in zip(b_axes, b.shape, strict=True) if sizes.get(label, 1) == 1}

    def arranged(tensor: Traced, axes: Sequence[Any], *groups: list[Any]) -> Traced:
        order = [list(axes).index(label) for group in groups for label in group]
        whole = tensor.broadcast_to([sizes[label] for label in axes]).moved(lambda ids: ids.transpose(order))
        return whole.reshape(*(math.prod(sizes[label] for label in group) for group in groups))

    left, right = arranged(a, a_axes, batch, rows, summed), arranged(b, b_axes, batch, summed, columns)
    labels = batch + rows + columns
    product = (left @ right if summed else left * right).reshape(*(sizes[label] for label in labels))
    return product.moved(lambda ids: ids.transpose([labels.index(label) for label in result]))
