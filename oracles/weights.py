"""Softmax along the last axis, and what errors in its scores can do to it."""

from dataclasses import dataclass

import numpy as np

from tilefuzz.core.formats import FLUSH, Array
from tilefuzz.oracles.arithmetic import Arithmetic, extra, narrow_sum_error
from tilefuzz.oracles.expected import EPSILON, Expected

# A score this far below the largest, errors included, has no weight in float32.
_NEGLIGIBLE = 120.0
# Beyond this error in a score, its weight could be anything; stopping here keeps exp finite.
HOPELESS = 30.0


@dataclass(frozen=True)
class Weights:
    """Per-row arrays keep their last axis. A row in which nothing is visible has all weights zero."""

    p: Array
    largest: Array  # the largest score
    log_sum: Array  # of exp(score - largest)
    count: Array  # of visible scores
    error: Array  # how far each log weight may be off, before normalising
    overflows: Array  # rows that a declared narrow format cannot hold

    @staticmethod
    def of(scores: Array, score_error: Array | float, exp_error: float, arithmetic: Arithmetic) -> "Weights":
        """`scores` is -inf where masked."""
        visible = scores != -np.inf
        count = visible.sum(-1, keepdims=True)
        largest = np.where(count > 0, scores.max(-1, keepdims=True), 0.0)
        shifted = scores - largest
        p = np.exp(shifted)
        total = np.maximum(p.sum(-1, keepdims=True), 1.0)
        p /= total
        magnitude = np.where(visible, np.abs(scores), 0.0)
        # Scaling, subtracting the maximum and changing to base 2 each round, in whatever order.
        relative = 4 * EPSILON + 3 * extra(arithmetic.scores)
        error = score_error + relative * (magnitude + np.abs(largest)) + arithmetic.scores.underflow
        lowest_top = (shifted - error).max(-1, keepdims=True)
        matters = visible & (shifted + error > lowest_top - _NEGLIGIBLE)
        # A lone score cancels in the normalisation, however wrong it is.
        alone = matters.sum(-1, keepdims=True) == 1
        # A weight goes through two exponentials: its own, and the one that merges its tile with the others.
        error = np.where(matters, error + 2 * exp_error, 0.0)
        overflows = (magnitude * matters).max(-1, keepdims=True) * 1.5 > arithmetic.scores.largest
        return Weights(p, largest, np.log(total), count, error * ~alone, overflows)

    @property
    def hopeless(self) -> Array:
        rows: Array = self.error.max(-1, keepdims=True) > HOPELESS
        return rows

    def growth(self) -> tuple[Array, Array]:
        """How much each weight may grow, and the least that their sum may fall to."""
        growth = np.expm1(np.minimum(self.error, HOPELESS))
        return growth, np.maximum((self.p / (1 + growth)).sum(-1, keepdims=True), 1e-30)

    def sum_error(self, arithmetic: Arithmetic) -> Array:
        """The relative error of the denominator's sum, in any order and with a rescale at each step."""
        error: Array = (2 * self.count + 4) * EPSILON
        for format in arithmetic.narrow_sums:
            rest = 1 / self.p.max(-1, keepdims=True) - 1
            error = error + narrow_sum_error(format, 2 * self.count, np.ones_like(rest), rest) + format.roundoff
        return error

    def expected(self, arithmetic: Arithmetic, function_error: float) -> Expected:
        """The weights themselves, as a result."""
        p, (growth, least_sum) = self.p, self.growth()
        # The sum, and then the division, or else exp(x - lse).
        lse_error = np.minimum(2 * EPSILON * np.abs(self.largest), self.log_sum)
        shared = np.exp(np.minimum(self.sum_error(arithmetic) + (3 + self.log_sum) * function_error + lse_error, 30.0))
        most = p * (1 + growth) / least_sum * shared
        least = p / ((1 + growth) * (p * (1 + growth)).sum(-1, keepdims=True) * shared)
        # Whatever the errors in the scores, a weight that can matter lies between 0 and 1.
        anything = self.hopeless & (self.error > 0)
        most = np.where(anything, 2.0, np.minimum(most, shared * (1 + 2 * arithmetic.roundoff)))
        floor = 2 * (FLUSH + arithmetic.underflow)
        over, under = most - p + floor, np.where(anything, p, p - least) + floor
        over, under = (np.where(self.overflows, np.inf, np.nan_to_num(each)) for each in (over, under))
        return Expected(p, over, p, under)
