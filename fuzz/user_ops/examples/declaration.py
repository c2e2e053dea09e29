"""From an example's tensors and the axes that were found to a declaration."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilefuzz.core.arrays import to_numpy
from tilefuzz.core.axes import Sizes
from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.domain import Domain
from tilefuzz.core.formats import WIDE_FLOATS, Array
from tilefuzz.core.ops import OPS
from tilefuzz.core.ops.declared import declared_op
from tilefuzz.core.tensor import Tensor
from tilefuzz.fuzz.user_ops.definitions import declining
from tilefuzz.fuzz.user_ops.examples.axes import Axes
from tilefuzz.fuzz.user_ops.examples.values import Arrays, ValueInference, with_unique_indices
from tilefuzz.oracles.tracing.reference import Reference, Trace
from tilefuzz.oracles.tracing.traced import is_float
from tilefuzz.targets.adapters import flattened

# Calls a reference untraced. Returns what it returned, and its arguments as it left them.
RunUntraced = Callable[[Inputs], tuple[Any, Inputs]]


def case_dtype(examples: Arrays) -> str | None:
    """Returns the dtype that the case's dtype stands for: the first of the narrowest among the usual floats."""
    dtypes = [array.dtype for array in examples.values() if array.dtype.name in WIDE_FLOATS]
    return min(dtypes, key=lambda dtype: dtype.itemsize).name if dtypes else None


def with_values(
    tensors: Mapping[str, Tensor], examples: Arrays, probes: Inputs, sizes: Sizes, example_sizes: Sizes,
    reference: Reference, run: RunUntraced,
) -> dict[str, Tensor]:  # fmt: skip
    """Returns the tensors with the values that they may hold. `probes` is a call that the reference takes."""

    def results(arrays: Arrays) -> list[Array] | None:
        try:
            returned, arguments = run(probes | dict(arrays))
        except Exception:
            return None
        updated = [arguments[name] for name, array in arrays.items() if is_float(array.dtype.name)]
        return [to_numpy(result) for result in (*flattened(returned), *updated)]

    def dead_memory(arrays: Arrays) -> list[Arrays]:
        with declining("the reference"):
            trace = Trace(reference, probes | dict(arrays))
        return [
            trace.dead_memory([result])
            for result in (*trace.updated.values(), *(result for _, result in trace.returned))
        ]

    arrays = {name: value for name, value in probes.items() if isinstance(value, np.ndarray)}
    inference = ValueInference(tensors, examples, arrays, sizes, example_sizes, results)
    return inference.tensors | dict(with_unique_indices(inference.tensors, inference.probes, sizes, dead_memory))


def draft_of(name: str, about: str, arguments: Mapping[str, Any], axes: Axes, dtype: str | None) -> Declaration:
    """Returns the declaration of these arguments, with the ranges and limits of their axes."""
    draft = Declaration(f"user.{name}" if name in OPS else name, about, arguments, {})
    defaults = {field.name: field.default for field in declared_op(draft).fields}
    where = {"dtype": Domain((dtype,))} if dtype else {}
    for axis in draft.sizes:
        least, step = axes.ranges.get(axis, (1, 1))
        most = max(defaults[axis].numbers[-1], axes.example.get(axis, 0))
        if (domain := Domain.of(range(least, most + 1, step))) != defaults[axis]:
            where[axis] = domain
    example = {axis: size for axis, size in axes.example.items() if axis in draft.sizes}
    return replace(draft, where=where, limits=tuple(axes.limits), example=example)
