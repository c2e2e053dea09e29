"""Judges a case of production size on a sample of its rows and tiles, and all of it for values that are not finite."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array, raw
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.answers import family_of
from tilefuzz.oracles.verdict import Judge, Verdict

# The positions that are judged on each of some axes, in ascending order.
Sample = Mapping[str, Array]

_TILES = (128, 64, 256, 32, 16)


def sample_of(size: int, count: int, seed: int) -> Array:
    """Returns about `count` positions on an axis. Up to half are edges, and the others one from each equal stretch."""
    if count >= size:
        return np.arange(size)
    last = size - 1
    starts = [*(last // tile * tile for tile in _TILES), *(2**power for power in range(last.bit_length() - 1, 3, -1))]
    edges = dict.fromkeys([last, 0, *(start - before for start in starts for before in (0, 1) if start)])
    chosen = list(edges)[: (count + 1) // 2]
    ends = np.linspace(0, size, count - len(chosen) + 1).astype(np.int64)
    return np.union1d(chosen, np.random.default_rng(seed).integers(ends[:-1], ends[1:])).astype(np.int64)


def taken(op: Op, inputs: Inputs, optional: Collection[str], sample: Sample) -> Inputs:
    """Returns the inputs of the smaller problem whose results are the sample of this one's."""
    part = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            for position, axis in enumerate(op.named_axes(name, optional, value.ndim)):
                part[name] = part[name].take(sample[axis], position) if axis in sample else part[name]
    family = family_of(op)
    return part | family.sampled(inputs, part, sample) if hasattr(family, "sampled") else part


class SampledJudge(Judge):
    """Its `answers` are those of the sample, and its `inputs` and `buffers` those of the whole case."""

    def __init__(
        self, op: Op, inputs: Inputs, optional: Collection[str], precision: Precision, conventions: Conventions,
        sample: Sample, sizes: Mapping[str, int],
    ) -> None:  # fmt: skip
        """`sizes` has the whole size of each axis in the sample."""
        super().__init__(op, taken(op, inputs, optional, sample), optional, precision, conventions)
        self.inputs, self._sample, self._sizes = inputs, sample, sizes
        self._positions: dict[str, list[Array]] = {}
        for name, (shape, dtype) in self.buffers.items():
            axes = list(zip(op.axes(name, optional, len(shape)), shape, strict=True))
            self._positions[name] = [sample.get(axis, np.arange(size)) for axis, size in axes]
            self.buffers[name] = tuple(sizes[axis] if axis in sample else size for axis, size in axes), dtype

    def _with(self, precision: Precision, sample: Sample) -> "SampledJudge":
        return SampledJudge(self.op, self.inputs, self.optional, precision, self.conventions, sample, self._sizes)

    def under(self, precision: Precision) -> "SampledJudge":
        return self._with(precision, self._sample)

    def position(self, name: str, index: tuple[int, ...]) -> tuple[int, ...]:
        pairs = zip(self._positions[name], index, strict=True)
        return tuple(min(int(positions.searchsorted(at)), len(positions) - 1) for positions, at in pairs)

    def _numbers(self, name: str, got: Array) -> Array:
        return super()._numbers(name, got[np.ix_(*self._positions[name])])

    def _verdict(self, name: str, got: Array) -> Verdict:
        """An element that is not finite may be right, so a few such are judged as a second sample."""
        verdict = self._verdict_on_sample(name, got)
        if verdict.failure or not len(suspects := _suspects(got)):
            return verdict
        coordinates = zip(
            self.op.axes(name, self.optional, got.ndim), np.unravel_index(suspects, got.shape), strict=True
        )
        second = {axis: np.unique(at) for axis, at in coordinates if axis in self._sample}
        other = self._with(self.precision, {**self._sample, **second})._verdict_on_sample(name, got)
        return other if other.failure else verdict

    def _verdict_on_sample(self, name: str, got: Array) -> Verdict:
        verdict = super()._verdict(name, got)
        if (failure := verdict.failure) is None or not failure.index:
            return verdict
        index = tuple(int(positions[at]) for positions, at in zip(self._positions[name], failure.index, strict=False))
        worst = ", ".join(f"{axis}={at}" for axis, at in zip(self.axes(name), index, strict=False))
        where = f"{name}[{worst}] is the worst of a sample: {failure.where.rpartition(': ')[2]}"
        values = failure.worst.partition(", at [")[0]  # the rest is its place in the sample
        return Verdict(replace(failure, index=index, where=where, worst=values))


def _suspects(got: Array) -> Array:
    """Returns the flat positions of the first, a middle and the last element that is poison, and that is not finite."""
    bits = raw(got).ravel()
    masks = bits == np.iinfo(bits.dtype).max, ~np.isfinite(got).ravel()
    found = [np.flatnonzero(mask) for mask in masks if mask.any()]
    return np.array([positions[at] for positions in found for at in (0, len(positions) // 2, -1)], np.int64)
