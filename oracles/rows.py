"""Oracles for ops over the rows of a matrix. docs/bounds.md derives the bounds."""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import FLUSH
from tilefuzz.core.signature import Conventions
from tilefuzz.oracles.arithmetic import Arithmetic, extra, narrow_sum_error
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.weights import Weights


def softmax(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    """exp(x - max x) / Σ exp(x - max x) along each row."""
    x = inputs["x"].astype(np.float64)
    if x.size == 0:
        return {"out": Expected.zeros(x.shape)}
    operands = arithmetic.operands
    rounding = extra(operands) * np.nan_to_num(np.abs(x), posinf=0.0) + operands.underflow
    # With narrow scores or operands, the exponentials are narrow too.
    exp_error = arithmetic.function_error + (extra(arithmetic.scores) + extra(operands)) / 2
    weights = Weights.of(x, rounding, exp_error, arithmetic)
    p, count = weights.p, weights.count
    growth, least_sum = weights.growth()
    # The sum in any order with a rescale at each step, then the division, or else exp(x - lse).
    lse_error = np.minimum(2 * EPSILON * np.abs(weights.largest), weights.log_sum)
    shared = (2 * count + 4) * EPSILON + (3 + weights.log_sum) * arithmetic.function_error + lse_error
    floor = 2 * (FLUSH + arithmetic.underflow)
    overflows = weights.overflows | (np.abs(x) > operands.largest).any(-1, keepdims=True, where=p > 0)
    for format in arithmetic.narrow_sums:
        rest = 1 / p.max(-1, keepdims=True) - 1
        shared = shared + narrow_sum_error(format, 2 * count, np.ones_like(rest), rest) + format.roundoff
    overflows |= count > arithmetic.accumulator.largest
    bound = p * ((1 + growth) / least_sum * np.exp(np.minimum(shared, 30.0)) - 1) + floor
    # Whatever the errors, a weight that can matter lies between 0 and 1.
    bound = np.where(weights.hopeless & (weights.error > 0), 1.0, np.minimum(bound, 1.0 + count))
    # A row of -inf has no softmax, and kernels differ on it.
    bound = np.where(overflows | (count == 0), np.inf, np.nan_to_num(bound))
    return {"out": Expected(p, bound, p)}
