"""The bound for references so deep that the worst case decides nothing.

The graph is run again a few times with noise in each step, of the size that rounding may have there. The bound is a
multiple of the spread of the results. Unlike worst-case errors, noise shrinks again where a computation contracts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array, Format
from tilefuzz.oracles.bounds.interval import Bounded, magnitude
from tilefuzz.oracles.tracing.graph import Operand, Step
from tilefuzz.oracles.tracing.primitives import IN_RANGE, MATMUL
from tilefuzz.oracles.tracing.worst_case import WorstCase

RUNS = 6
# The bound, in spreads. docs/bounds.md describes it.
MARGIN = 24.0
# Truncation and the errors of functions lean one way in a whole tensor, so this share of the noise does too.
_LEANING = 0.25
# The operand at whose zero each of these has a pole, and how many spreads from it count as near.
_POLES, _NEAR_POLE = {"divide": 1, "power": 0, "rsqrt": 0, "log": 0, "log2": 0, "log10": 0}, 4
_NOISE_TABLE = 2**16 + 1


def statistical_errors(worst_case: WorstCase, results: Sequence[Operand]) -> list[Array]:
    """Returns a bound for each result."""
    runs = _NoisyRuns(worst_case)
    for number in worst_case.graph.ancestors(results):
        runs.run(number)
    return [MARGIN * _pooled(runs.spread(result)) for result in results]


def _spread(deviations: Array | float) -> Array:
    """Returns the root mean square over the runs."""
    squares = np.square(deviations, dtype=np.float64)
    return np.asarray(np.nan_to_num(np.sqrt(squares.mean(0)), nan=np.inf, posinf=np.inf))


def _pooled(spread: Array) -> Array:
    """Raises each spread to the mean of its row, since a few runs may give one that is far too low."""
    if not (spread.ndim and spread.size):
        return spread
    is_finite = spread < np.inf
    total, count = np.where(is_finite, spread, 0.0).sum(-1, keepdims=True), is_finite.sum(-1, keepdims=True)
    return np.asarray(np.maximum(spread, total / np.maximum(count, 1)))


class _NoisyRuns:
    """All runs at once. It holds how far each element is from its exact value in each run."""

    def __init__(self, worst_case: WorstCase) -> None:
        self._worst_case, self._graph = worst_case, worst_case.graph
        self._calculator = replace(worst_case.calculator, is_typical=True)
        self._deviations = np.zeros((RUNS, self._graph.size), np.float32)
        self._exact: set[int] = set()  # the steps without noise, among them the weights, which are most of a network
        self._random = np.random.default_rng(0)  # so that a case always has the same bound
        self._table = self._random.uniform(-0.7, 0.7, _NOISE_TABLE).astype(np.float32)

    def spread(self, operand: Operand) -> Array:
        return _spread(self._deviations.take(operand.ids, 1))

    def run(self, number: int) -> None:
        step, format = self._graph.steps[number], self._worst_case.kept_in[number]
        value = self._graph.values[step.start : step.stop].reshape(step.shape)
        deviations: Array | float = 0.0
        if step.primitive is None:
            amplitude = self._worst_case.errors[step.start : step.stop].reshape(step.shape)
        elif step.primitive.is_discrete or step.is_whole:
            deviations, amplitude = self._jumps(step), np.zeros(())
        else:
            deviations, amplitude = self._smooth(step, value)
            amplitude = amplitude + step.error
        if format is not FLOAT32:
            amplitude = amplitude + _rounding(value, format)
        narrowest = self._calculator.storage if step.primitive is IN_RANGE else format
        if narrowest is not FLOAT32 and np.ndim(deviations):
            # An overflow is a jump, which a few runs may all stop short of.
            may_overflow = magnitude(value) + MARGIN * _spread(deviations) > narrowest.largest
            amplitude = np.where(may_overflow, np.inf, amplitude)
        if amplitude.any():
            deviations = deviations + self._noise(value) * amplitude
        elif not np.any(deviations):
            self._exact.add(number)
            return
        self._deviations[:, step.start : step.stop] = np.broadcast_to(deviations, (RUNS, *step.shape)).reshape(RUNS, -1)

    def _jumps(self, step: Step) -> Array:
        """Returns the deviations of a step that jumps. It does so wherever the bound of its operands could tip it."""
        assert step.primitive is not None
        operands = [self._bounded(operand, MARGIN * self.spread(operand)) for operand in step.operands]
        if step.is_whole and not any(operand.error.any() for operand in operands):
            return np.zeros(())
        jumps = np.broadcast_to(step.primitive.bound(self._calculator, *operands).error, step.shape)
        return np.asarray(np.multiply.outer((-1.0) ** np.arange(RUNS), jumps))

    def _smooth(self, step: Step, value: Array) -> tuple[Array, Array]:
        """Returns the deviations that a step carries on, and the size of the error that it adds."""
        assert step.primitive is not None
        operands, noisy = [self._bounded(operand, np.zeros(())) for operand in step.operands], []
        for position, (operand, exact) in enumerate(zip(step.operands, operands, strict=True)):
            is_exact = self._exact.issuperset(operand.sources)
            noisy.append(exact.value[None] if is_exact else exact.value + self._deviations.take(operand.ids, 1))
            # The roundings of a product's operands are independent, so they are not lumped with its own error.
            if step.primitive is MATMUL and (rounding := self._calculator.operand_rounding(exact, -1 - position)).any():
                noisy[-1] = noisy[-1] + self._noise(exact.value) * rounding
        results = step.primitive.exact(*noisy)
        if (at := _POLES.get(step.primitive.name)) is not None and (
            at or len(operands) == 1 or (operands[1].value < 0).any()
        ):
            # Near a pole, less noise can make a larger error, so the runs say nothing.
            results = np.where(_NEAR_POLE * self.spread(step.operands[at]) > operands[at].size, np.nan, results)
        return np.where(results == value, 0.0, results - value), step.primitive.bound(self._calculator, *operands).error

    def _bounded(self, operand: Operand, error: Array) -> Bounded:
        value = np.asarray(self._graph.values.take(operand.ids))
        return Bounded(value, np.broadcast_to(error, value.shape), self._worst_case.lineage_of(operand))

    def _noise(self, value: Array) -> Array:
        """Returns [run ...] noise of about ±1.

        Half of it follows from the value alone, since equal numbers are rounded alike and so do not average out.
        """
        starts = self._random.integers(0, _NOISE_TABLE, (2, RUNS, 1))
        keys = (value.ravel().view(np.uint64) >> 24) * np.uint64(0x9E3779B97F4A7C15) >> 48
        by_value = self._table.take(keys.astype(np.int32) + starts[0], mode="wrap")
        by_position = self._table.take(self._random.integers(0, _NOISE_TABLE, value.size) + starts[1], mode="wrap")
        leaning = self._random.uniform(-_LEANING, _LEANING, (RUNS, 1)) * np.sign(value.ravel())
        return np.asarray((by_value + by_position + leaning).reshape(RUNS, *value.shape))


def _rounding(value: Array, format: Format) -> Array:
    size = magnitude(value)
    return np.where(size > format.largest, np.inf, np.minimum(format.rounding_error(size), size))
