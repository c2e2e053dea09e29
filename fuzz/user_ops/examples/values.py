"""Works out which values each tensor of an example may hold, from those that it has and what the reference takes."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from tilefuzz.core.axes import Sizes, axis_size
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.formats import Array, decoded
from tilefuzz.core.tensor import Offsets, Tensor
from tilefuzz.oracles.tracing.traced import is_float

Arrays = Mapping[str, Array]
# Runs the reference on these tensors. Returns its results and its arrays of floats, or None if it raises.
Run = Callable[[Arrays], list[Array] | None]

# Fewer elements than this may have a sign or a structure by chance.
_ENOUGH = 8
_POSITIVE_NAMES = re.compile(r"scale|(^|_)(var|variance|std|rstd|temperature|dt|delta)($|_)")
_SHARE_NAMES = re.compile(r"(^|_)(beta|betas|probs?|decay|forget|g|topk_weights)($|_)")
_LENGTH_NAMES = re.compile(r"len|size|count|num|used")


def plain_values(name: str, example: Array, shape: tuple[int, ...], largest_index: int | None) -> Array:
    """Returns values for probing a tensor at another shape: the example's own, or small ones if they may be indices."""
    values = np.resize(example.flat[: 2**12], shape) if example.size else np.ones(shape, example.dtype)
    if largest_index is not None and example.dtype.name in ("int32", "int64"):
        values = np.clip(values, 0, 1 if _LENGTH_NAMES.search(name) else largest_index)
    return np.asarray(values, example.dtype)


def ragged_total(example: Array, name: str) -> tuple[int, bool] | None:
    """Returns the total of a tensor that may be offsets or lengths, and whether it is cumulative."""
    if example.ndim != 1 or example.dtype.name not in ("int32", "int64") or not example.size or example.min() < 0:
        return None
    if len(example) > 1 and example[0] == 0 and (np.diff(example) >= 0).all() and example[-1] > 0:
        return int(example[-1]), True
    return (int(example.sum()), False) if _LENGTH_NAMES.search(name) else None


def even_lengths(count: int, total: int, *, cumulative: bool) -> Array:
    offsets = np.arange(count + (not cumulative)) * total // max(count - cumulative, 1)
    return offsets if cumulative else np.diff(offsets)


def structure_of(example: Array) -> str | None:
    """Returns what is plainly no accident about a tensor of floats."""
    if example.size < _ENOUGH or (x := decoded(example[:64] if example.ndim > 2 else example)).min() == x.max():
        return None
    if ((x == 0) | (x == -np.inf)).all():
        return "additive_mask"
    if not np.isfinite(x).all():
        return None
    if ((x == 0) | (x == 1)).all() and not (x.sum(-1) == 1).all():
        return "zeros_and_ones"
    if (np.abs(x) == 1).all():
        return "signs"
    if x.ndim > 1 and min(x.shape[-2:]) > 2:
        for name, holds in (("upper", np.triu(x)), ("lower", np.tril(x)), ("symmetric", x.swapaxes(-1, -2))):
            if np.array_equal(x, holds):
                return name
    if x.size >= 2 * x.shape[-1] > 2:
        if x.min() >= 0 and np.allclose(x.sum(-1), 1, atol=0.02):
            return "probabilities"
        if np.allclose(np.square(x).sum(-1), 1, atol=0.02):
            return "unit_rows"
    return None


class ValueInference:
    """Narrows the declarations of an example's tensors to the values that they may hold."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        examples: Arrays,
        probes: Arrays,
        sizes: Sizes,
        example_sizes: Sizes,
        run: Run,
    ) -> None:
        """`probes` has values at the small `sizes` on which the reference runs."""
        self.tensors, self._examples, self.probes = dict(tensors), examples, dict(probes)
        self._sizes, self._example_sizes, self._run = sizes, example_sizes, run
        self._random = np.random.default_rng(0)
        floats = [name for name in examples if is_float(examples[name].dtype.name)]
        for name in floats:
            self.tensors[name] = replace(self.tensors[name], **self._float_options(name))
        for name, tensor in tensors.items():
            if name not in floats and tensor.dtype != "bool" and not isinstance(tensor, Offsets):
                self.tensors[name] = replace(tensor, **self._integer_options(name))

    def _results(self, name: str, values: Array | int) -> list[Array] | None:
        probe = self.probes[name]
        return self._run(self.probes | {name: np.broadcast_to(values, probe.shape).astype(probe.dtype)})

    def _float_options(self, name: str) -> dict[str, Any]:
        example, probe = self._examples[name], self.probes[name]
        if not example.size or example.dtype.name == "float8_e8m0fnu":
            return {}
        values, axes = decoded(example.flat[: 2**20]), self.tensors[name].axes.split()
        least, most = values.min(), values.max()
        structure = structure_of(example)
        if structure and (structure != "symmetric" or axes[-1] == axes[-2]):
            return {"structure": structure}
        if least > 0 and _POSITIVE_NAMES.search(name.lower()):
            return {"positive": True}
        if least >= 0 and most <= 1 and most > least and _SHARE_NAMES.search(name.lower()):
            return {"low": 0, "high": 1}
        if least < 0 and most <= 0 and np.isfinite(least) and example.size >= _ENOUGH:  # such as the log of a decay
            return {"high": 0}
        # Otherwise only the reference restricts it: `torch.rand` in a test says nothing about a kernel's inputs.
        normal: Array = np.asarray(3 * self._random.standard_normal(probe.shape))
        normal = normal if normal.size > 1 else np.full(probe.shape, -3.0)
        trials: list[tuple[dict[str, Any], Array]] = [({}, normal)]
        if least >= 0:
            trials.append(({"positive": True}, np.abs(normal) + 0.1))
        if least >= -1 and most <= 1:
            trials.append(({"low": 0 if least >= 0 else -1, "high": 1}, np.abs(np.tanh(normal)) * 0.9 + 0.05))
        usual = _count_nan(self._run(self.probes))
        for options, trial in trials:
            if _count_nan(self._results(name, trial)) <= usual:
                self.probes[name] = np.asarray(trial).astype(probe.dtype)
                return options
        return {"low": float(least), "high": float(most)} if np.isfinite([least, most]).all() else {}

    def _integer_options(self, name: str) -> dict[str, Any]:
        example, tensor = self._examples[name], self.tensors[name]
        if not example.size or tensor.dtype != example.dtype.name:
            return {}
        least, most = int(example.min()), int(example.max())
        if tensor.dtype in ("int32", "int64") and most < 2**24:
            if _is_permutation(example) and self._limit(name, most) in (None, {"below": tensor.axes}):
                return {"below": tensor.axes, "unique": True}
            negatives = np.unique(example[example < 0])
            if len(negatives) <= 1 and (limit := self._limit(name, most)):
                return limit | ({"pad": least} if len(negatives) else {"low": min(least, 1)} if "high" in limit else {})
        held = np.iinfo(example.dtype)
        if most - least > (held.max - held.min) / 2:  # packed or quantised numbers
            return {"dtype": "int4_x8"} if tensor.dtype == "int32" else {}
        return {"low": least, "high": most}

    def _limit(self, name: str, most: int) -> dict[str, Any] | None:
        """Returns the axis that integers index or measure: the one past which they no longer make a difference."""
        for axis in self._candidate_axes():
            size, example_size = axis_size(axis, self._sizes), axis_size(axis, self._example_sizes)
            if most > example_size or size < 2 or (last := self._results(name, size - 1)) is None:
                continue
            at_end = self._results(name, size)
            if at_end is None or _count_nan(at_end) > _count_nan(last):
                if most < example_size:
                    return {"below": axis}
            elif _are_equal(at_end, last):  # JAX clamps an index
                if most < example_size and not _are_equal(last, self._results(name, size - 2)):
                    return {"below": axis}
            elif (beyond := self._results(name, size + 1)) is None or _are_equal(beyond, at_end):
                return {"high": axis} if most == example_size or _LENGTH_NAMES.search(name) else {"below": axis}
        return None

    def _candidate_axes(self) -> list[str]:
        axes = list(
            dict.fromkeys(
                axis for tensor in self.tensors.values() for axis in tensor.axes.split() if axis not in ("0", "1")
            )
        )
        factors = [axis if axis.isidentifier() or axis.isdigit() else f"({axis})" for axis in axes]
        products = sorted(
            (f"{a}*{b}" for a, b in combinations(factors, 2)), key=lambda axis: axis_size(axis, self._sizes)
        )
        return [*axes, *products]


def _is_permutation(example: Array) -> bool:
    return example.ndim == 1 and len(example) > 3 and np.array_equal(np.sort(example), np.arange(len(example)))


def _count_nan(results: list[Array] | None) -> float:
    if results is None:
        return np.inf
    return sum(int(np.isnan(decoded(result)).sum()) for result in results if is_float(result.dtype.name))


def _are_equal(first: list[Array] | None, second: list[Array] | None) -> bool:
    if first is None or second is None:
        return False
    return all(
        one.shape == other.shape and one.tobytes() == other.tobytes() for one, other in zip(first, second, strict=True)
    )


def with_unique_indices(
    tensors: Mapping[str, Tensor], probes: Arrays, sizes: Sizes, dead_memory: Callable[[Arrays], list[Arrays]]
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor of indices that must be distinct, since the writes through equal ones overwrite each other.

    `dead_memory` returns, for each result, the elements of the inputs that it does not depend on.
    """
    for name, tensor in tensors.items():
        if not (tensor.below and tensor.axes):
            continue
        probe, own_axis = probes[name], tensor.axes.split()[-1]
        distinct = np.broadcast_to(np.arange(probe.shape[-1]) % axis_size(tensor.below, sizes), probe.shape)
        written = [other for other in tensors if own_axis in tensors[other].axes.split()]
        with contextlib.suppress(Unsupported, UsageError):
            counts = [
                [sum(int(masks[other].sum()) for other in written if other in masks) for masks in dead_memory(arrays)]
                for arrays in ({**probes, name: values.astype(probe.dtype)} for values in (distinct, distinct * 0))
            ]
            is_gathered = any(tensor.below in tensors[other].axes.split() for other in written)
            if any(equal > unequal for unequal, equal in zip(*counts, strict=False)) and not is_gathered:
                yield name, replace(tensor, unique=True)
