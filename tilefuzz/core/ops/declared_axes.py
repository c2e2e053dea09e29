"""The axes of a declared op that may grow past 2³¹ elements, or be judged on a sample.

A declaration says too little to be sure of either, so these are candidates, which the reference is asked about.
"""

import math
from collections.abc import Iterator, Mapping

from tilefuzz.core.axes import axis_names
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.field import Field
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields
from tilefuzz.core.separable import Separable
from tilefuzz.core.tensor import BlockTable, Offsets, Size, Tensor

_LEAST_ENTRY = 128


def _plain_axes(declaration: Declaration) -> list[str]:
    """Returns the axes that no formula, limit or raggedness involves, and that no tensor has twice."""
    tensors = [*declaration.tensors.values(), *declaration.results.values()]
    formulas = [*declaration.formulas, *(axis for result in declaration.results.values() for axis in result.formulas)]
    tied = {name for formula in formulas if not formula.isidentifier() for name in axis_names(formula)}
    for tensor in tensors:
        axes = tensor.axes.split()
        tied |= {axis for axis in axes if axes.count(axis) > 1}
        tied |= {tensor.high} if isinstance(tensor.high, str) else set()
        if isinstance(tensor, Offsets):
            tied |= {tensor.count, tensor.total}
        elif isinstance(tensor, BlockTable):
            tied |= {axes[1], tensor.page_size}
    return [name for name in declaration.sizes if name not in tied]


def large_indices(declaration: Declaration, fields: Mapping[str, Field]) -> Iterator[LargeIndex]:
    """Yields how each indexed axis grows, and then each leading one."""
    tensors, is_first = declaration.tensors, True
    indexed = [tensor.below for tensor in tensors.values() if tensor.below]
    leading = [axis for tensor in tensors.values() for axis in tensor.axes.split()[:1]]
    for axis in dict.fromkeys(axis for axis in (*indexed, *leading) if axis in _plain_axes(declaration)):
        holders = {name: tensor for name, tensor in tensors.items() if axis in tensor.axes.split()}
        integers = {name: tensor for name, tensor in holders.items() if _zeros_may_be_invalid(tensor)}
        if integers.keys() == holders.keys() or any(tensor.unique for tensor in integers.values()):
            continue
        if integers.keys() & declaration.results.keys():
            continue
        widest = max((holders[name] for name in holders if name not in integers), key=lambda tensor: len(tensor.names))
        sizes = tuple(name for name in reversed(widest.axes.split()) if name != axis and name in declaration.sizes)
        shifted = [(name, tensor.pad) for name, tensor in tensors.items() if tensor.below == axis]
        shifted += [
            (name, None) for name, given in declaration.arguments.items() if given == Size(axis) or name == axis
        ]
        least = min(_LEAST_ENTRY, math.prod(fields[name].default.numbers[-1] for name in sizes))
        yield LargeIndex(
            axis, axis, sizes, least, is_indexed=axis in indexed, shifted=tuple(shifted), repeated=tuple(integers),
            is_certain=False, is_first=is_first,
        )  # fmt: skip
        is_first = False


def _zeros_may_be_invalid(tensor: Tensor) -> bool:
    return tensor.held_as in ("int32", "int64") and tensor.dtype == tensor.held_as


def separable(declaration: Declaration) -> Separable | None:
    """Returns the axes that every result has. Inputs that take the whole reference to make leave none."""
    if declaration.recipes or declaration.has_dead_memory or not declaration.results:
        return None
    tensors = declaration.tensors.values()
    given = {size.axis for size in declaration.arguments.values() if isinstance(size, Size)}
    taken = {*given, *declaration.arguments, *(tensor.below for tensor in tensors)}
    axes = [
        axis
        for axis in _plain_axes(declaration)
        if axis not in taken and all(axis in result.axes.split() for result in declaration.results.values())
    ]
    sized = [*tensors, *(result for result in declaration.results.values() if {*result.names} <= {*declaration.sizes})]

    def elements(case: Fields) -> float:
        return sum(math.prod(tensor.shape(case)) for tensor in sized)

    return Separable.along({axis: axis for axis in axes}, elements, is_certain=False) if axes else None
