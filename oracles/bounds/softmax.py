"""Softmax along the last axis, and what errors in its scores can do to it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilefuzz.core.formats import FLUSH, Array, nan_to_num
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff, narrow_sum_error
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
        """Returns the softmax of scores that are -inf where masked."""
        visible = scores != -np.inf
        is_masked = not visible.all()
        count = visible.sum(-1, keepdims=True) if is_masked else np.full((*scores.shape[:-1], 1), scores.shape[-1])
        largest = np.where(count > 0, scores.max(-1, keepdims=True), 0.0)
        shifted = scores - largest
        p = np.exp(shifted)
        total = np.maximum(p.sum(-1, keepdims=True), 1.0)
        p /= total
        magnitude = np.where(visible, np.abs(scores), 0.0) if is_masked else np.abs(scores)
        # Scaling, subtracting the maximum and changing to base 2 each round, in whatever order.
        relative = 4 * EPSILON + 3 * extra_roundoff(arithmetic.scores)
        error = relative * magnitude
        error += relative * np.abs(largest) + arithmetic.scores.underflow
        error += score_error
        if shifted.min(initial=0.0) > -_NEGLIGIBLE:
            alone = count == 1
            error += 2 * exp_error  # its own exponential, and the one that merges its tile with the others
        else:
            lowest_top = (shifted - error).max(-1, keepdims=True)
            matters = visible & (shifted + error > lowest_top - _NEGLIGIBLE)
            alone = matters.sum(-1, keepdims=True) == 1
            error, magnitude = np.where(matters, error + 2 * exp_error, 0.0), magnitude * matters
        if alone.any():  # a lone score cancels in the normalisation, however wrong it is
            error *= ~alone
        overflows = magnitude.max(-1, keepdims=True) * 1.5 > arithmetic.scores.largest
        return Weights(p, largest, np.log(total), count, error, overflows)

    @cached_property
    def hopeless(self) -> Array:
        rows: Array = self.error.max(-1, keepdims=True) > HOPELESS
        return rows

    def growth(self) -> tuple[Array, Array]:
        """Returns how much each weight may grow, and the least that their sum may fall to."""
        growth = np.expm1(np.minimum(self.error, HOPELESS))
        return growth, np.maximum((self.p / (1 + growth)).sum(-1, keepdims=True), 1e-30)

    def sum_error(self, arithmetic: Arithmetic) -> Array:
        """Returns the relative error of the denominator's sum, in any order and with a rescale at each step."""
        error: Array = (2 * self.count + 4) * EPSILON
        for format in arithmetic.narrow_sums:
            rest = 1 / self.p.max(-1, keepdims=True) - 1
            error = error + narrow_sum_error(format, 2 * self.count, np.ones_like(rest), rest) + format.roundoff
        return error

    def expected(self, arithmetic: Arithmetic, function_error: float) -> Expected:
        """Returns the weights themselves as a result, with their bounds."""
        p, (growth, least_sum) = self.p, self.growth()
        # The sum, and then the division, or else exp(x - lse).
        lse_error = np.minimum(2 * EPSILON * np.abs(self.largest), self.log_sum)
        shared = np.exp(np.minimum(self.sum_error(arithmetic) + (3 + self.log_sum) * function_error + lse_error, 30.0))
        growth += 1
        grown = p * growth
        most = np.minimum(grown * (shared / least_sum), shared * (1 + 2 * arithmetic.roundoff))
        least = p / (growth * (grown.sum(-1, keepdims=True) * shared))
        if self.hopeless.any():  # whatever the errors in the scores, a weight that can matter lies between 0 and 1
            anything = self.hopeless & (self.error > 0)
            most[anything], least[anything] = 2.0, 0.0
        floor = 2 * (FLUSH + arithmetic.underflow)
        over, under = nan_to_num(most - p + floor), nan_to_num(p - least + floor)
        if self.overflows.any():
            over, under = (np.where(self.overflows, np.inf, bound) for bound in (over, under))
        return Expected(p, over, p, under)
