"""How one error behaves as the inputs are scaled by a few percent.

Scaling keeps signs, order and ties, so a logic bug's error hardly moves. But it changes the last bits of every
intermediate value, so an error from rounding jumps about.
"""

import contextlib
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure
from tilefuzz.core.formats import BFLOAT16, FORMATS, decoded, format_of, stored_name
from tilefuzz.fuzz.execute.prepared import ZEROED, CallResult
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.oracles.selection import Selection

# Shares of the reach, unevenly spaced so that they keep no step with any format's last place.
_STEPS = (0.083, 0.207, 0.291, 0.419, 0.487, 0.613, 0.727, 0.797, 0.931, 1.0)
# The most by which inputs shrink. It spans several values of bfloat16, or else of an 8-bit format.
_REACH, _REACH_IN_8_BITS = 1 / 16, 1 / 3
# Truncating a result doubles the error of rounding it.
_MARGIN = 2.1
# An error this many times its bound is no tail of errors that otherwise stay within it.
_FAR = 4.0


class Pattern(Enum):
    ERRATIC = auto()  # it jumps up and down by more than sound arithmetic could
    MARGINAL = auto()  # it stays near its bound
    STEADY = auto()  # it stays about as large, on one side
    ISOLATED = auto()  # only these very values show it


@dataclass(eq=False)
class Sample:
    """A call with an output whose error weak arithmetic could explain."""

    experiments: Experiments
    result: CallResult
    output: str

    @property
    def case(self) -> Case:
        return self.result.prepared.case

    @property
    def failure(self) -> Failure:
        failure = self.result.failure_of(self.output)
        assert failure is not None
        return failure

    @property
    def relative_error(self) -> float:
        """The worst element's error over its true value. It is NaN for a selection."""
        judge = self.result.prepared.judge
        answer = judge.answers[self.output]
        if isinstance(answer, Selection):
            return np.nan
        with np.errstate(all="ignore"):
            return float(
                self._error_and_bound(self.result)[0] / answer.value[judge.position(self.output, self.failure.index)]
            )

    @property
    def has_coarse_inputs(self) -> bool:
        """Whether any input is in an 8-bit format. That has so few values that a rounding error may look steady."""
        arrays = (value for value in self.result.prepared.judge.inputs.values() if isinstance(value, np.ndarray))
        return any(array.itemsize == 1 and stored_name(array.dtype) in FORMATS for array in arrays)

    @property
    def is_examined(self) -> bool:
        """Whether `pattern` is known, and so takes no more calls."""
        return "pattern" in vars(self)

    @cached_property
    def pattern(self) -> Pattern:
        pattern = self._pattern_under_scaling()
        # Truncated operands all err to one side, so their sum is steady. But it needs the bits that they lose.
        if pattern is Pattern.STEADY and _FAR < self.failure.ratio < np.inf and self._passes_on_short_inputs():
            return Pattern.ISOLATED
        return pattern

    def _passes_on_short_inputs(self) -> bool:
        """Whether the error goes away on the nearest inputs that every format in use holds exactly."""
        inputs = dict(self.result.prepared.judge.inputs)
        wide = {
            name: x for name, x in inputs.items() if isinstance(x, np.ndarray) and x.dtype in (np.float16, np.float32)
        }
        with np.errstate(all="ignore"):
            inputs |= {name: format_of(x.dtype).encode(BFLOAT16.round(decoded(x))) for name, x in wide.items()}
        result = self._call(inputs) if wide else None
        return result is not None and not result.failure_of(self.output)

    def _pattern_under_scaling(self) -> Pattern:
        inputs = self.result.prepared.judge.inputs
        scaled = [result for step in _STEPS if (result := self._call(_scaled(inputs, step)))]
        failures = [result.failure_of(self.output) for result in scaled]
        if isinstance(self.result.prepared.judge.answers[self.output], Selection):
            # Scaling changes which scores round to one value, but not their order.
            is_same = [failure is not None and failure.where == self.failure.where for failure in failures]
            if all(is_same):
                return Pattern.STEADY
            return Pattern.ERRATIC if any(failures) else Pattern.ISOLATED
        errors, bounds = np.array([self._error_and_bound(result) for result in (self.result, *scaled)]).T
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num(np.abs(errors) / bounds, posinf=np.inf)
        if not any(failures) and ratios[0] > _FAR:
            return Pattern.ISOLATED
        usable = np.isfinite(errors) & np.isfinite(bounds)
        errors, bounds, ratios = errors[usable], bounds[usable], ratios[usable]
        if len(errors) < len(_STEPS) // 2:
            return Pattern.ISOLATED
        largest, spread = float(np.abs(errors).max()), float(np.ptp(errors))
        if 0 < spread < largest / 2 and largest > self._last_place:
            return Pattern.STEADY
        if _reversals(errors.tolist(), max(2 * float(np.median(bounds)), largest / 4)) >= 2:
            return Pattern.ERRATIC
        # An error that lies past its bound now above and now below is not steady.
        middle = np.sort(np.copysign(ratios, errors))[len(errors) // 2]
        if ratios.max() <= _MARGIN or (abs(middle) <= 1 and ratios.max() <= _FAR):
            return Pattern.MARGINAL
        if abs(middle) > 1:
            return Pattern.STEADY
        # Rare errors turn up at other elements each time.
        elements = {failure.index for failure in failures if failure}
        return Pattern.ERRATIC if len(elements) > len(_STEPS) // 2 else Pattern.ISOLATED

    @property
    def _last_place(self) -> float:
        """A unit in the last place of the worst element. Truncating a result can give a steady error up to that."""
        judge, got = self.result.prepared.judge, self.result.outcome.outputs[self.output]
        magnitude = np.abs(decoded(got)[self.failure.index]) * (1 + _REACH)
        return float(judge.result_format(self.output, got.dtype).step(magnitude))

    def _error_and_bound(self, result: CallResult) -> tuple[float, float]:
        errors, bounds = result.prepared.judge.errors(self.output, result.outcome.outputs[self.output])
        at = result.prepared.judge.position(self.output, self.failure.index)
        return float(errors[at]), float(bounds[at])

    def _call(self, inputs: Inputs) -> CallResult | None:
        """Runs the case on other inputs. Returns None unless that gives an output of the same shape."""
        executor, judge = self.experiments.executor, self.result.prepared.judge
        with contextlib.suppress(Unsupported):
            prepared = executor.prepare(self.case, inputs, judge.precision)
            result = executor.call(prepared, ZEROED)
            got = result.outcome.outputs.get(self.output)
            if (
                got is not None
                and prepared.judge.buffers == judge.buffers
                and not judge.shape_problem(self.output, got)
            ):
                return result
        return None


def _scaled(inputs: Inputs, step: float) -> Inputs:
    """Returns the inputs with their numbers a little nearer to zero, so that none overflows. Indices stay."""
    scaled = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and stored_name(value.dtype) in FORMATS:
            factor = 1 - step * (_REACH if value.itemsize > 1 else _REACH_IN_8_BITS)
            with np.errstate(all="ignore"):
                scaled[name] = format_of(value.dtype).encode(decoded(value) * factor)
    return scaled


def _reversals(values: list[float], least_move: float) -> int:
    """Counts how often a series turns from rising to falling, or back, by more than this much."""
    low = high = values[0]
    direction = moves = 0
    for value in values[1:]:
        low, high = min(low, value), max(high, value)
        has_risen, has_fallen = value - low > least_move, high - value > least_move
        if (has_risen and direction <= 0) or (has_fallen and direction >= 0):
            direction, moves, low, high = 1 if has_risen and direction <= 0 else -1, moves + 1, value, value
    return max(moves - 1, 0)
