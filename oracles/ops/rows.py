"""Oracles for ops over the rows of a matrix. docs/bounds.md derives the bounds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import FLUSH, Array, decoded, nan_to_num
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff, narrow_sum_error
from tilefuzz.oracles.bounds.softmax import Weights
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.selection import Selection

Oracle = Callable[[Inputs, Arithmetic, Conventions], dict[str, Expected]]

# The elements whose temporaries fit a CPU's cache together.
_BLOCK = 2**14


def _in_blocks(oracle: Oracle) -> Oracle:
    """Makes an oracle work on a few rows at a time. It is not called for an empty matrix."""

    def whole(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
        x = inputs["x"]
        if x.size == 0:
            return {"out": Expected.zeros(x.shape)}
        if len(x) <= (step := max(1, _BLOCK // x.shape[1])):
            return oracle(inputs, arithmetic, conventions)
        blocks = (inputs | {"x": x[start : start + step]} for start in range(0, len(x), step))
        parts = [oracle(block, arithmetic, conventions)["out"] for block in blocks]
        arrays = [part.arrays if part.under is None else (*part.arrays, part.under) for part in parts]
        value, bound, size, *under = map(np.concatenate, zip(*arrays, strict=True))
        return {"out": Expected(value, bound, size, under[0] if under else None)}

    return whole


def row_weights(x: Array, arithmetic: Arithmetic, error: Array | float = 0.0) -> Weights:
    """Returns the softmax of each row. `error` is what the kernel's scores have before they reach it."""
    operands = arithmetic.operands
    error = error + operands.underflow
    if extra_roundoff(operands):
        error = error + extra_roundoff(operands) * nan_to_num(np.abs(x), posinf=0.0)
    # With narrow scores or operands, the exponentials are narrow too.
    exp_error = arithmetic.function_error + (extra_roundoff(arithmetic.scores) + extra_roundoff(operands)) / 2
    weights = Weights.of(x, error, exp_error, arithmetic)
    # A row of -inf has no softmax, and kernels differ on it.
    unbounded = (weights.count > arithmetic.accumulator.largest) | (weights.count == 0)
    if (too_large := np.abs(x) > operands.largest).any():
        unbounded |= too_large.any(-1, keepdims=True, where=weights.p > 0)
    return replace(weights, overflows=weights.overflows | unbounded) if unbounded.any() else weights


@_in_blocks
def softmax(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    x = decoded(inputs["x"])
    return {"out": row_weights(x, arithmetic).expected(arithmetic, arithmetic.function_error)}


@_in_blocks
def log_softmax(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    x = decoded(inputs["x"])
    weights = row_weights(x, arithmetic)
    value = x - weights.largest - weights.log_sum
    magnitude = nan_to_num(np.abs(x), posinf=0.0) + np.abs(weights.largest) + weights.log_sum
    own = (4 * EPSILON + 3 * arithmetic.without_sums.roundoff) * magnitude + 2 * arithmetic.underflow
    log_error = arithmetic.error_of("log") * (1 + weights.log_sum)
    # The log of the sum is off by no more than the sum is, and lies between 0 and the log of the count.
    of_sum = np.log1p((weights.p * weights.growth()[0]).sum(-1, keepdims=True))
    of_sum = np.where(weights.hopeless, np.log(weights.count) + own.max(-1, keepdims=True), of_sum)
    bound = own + of_sum + weights.sum_error(arithmetic) + 3 * arithmetic.function_error + log_error
    unbounded = weights.overflows | (np.isfinite(x) & (magnitude > arithmetic.largest))
    return {"out": Expected(value, np.where(unbounded, np.inf, nan_to_num(bound)), np.abs(value) + 1)}


def _mean_error(terms: Array, arithmetic: Arithmetic) -> Array:
    """Returns the error of the mean of these magnitudes, taken in any order."""
    count, mean = terms.shape[-1], terms.mean(-1, keepdims=True)
    error: Array = np.expm1((count + 4) * EPSILON) * mean + 2 * arithmetic.underflow
    for format in arithmetic.narrow_sums:
        rest = mean - terms.max(-1, keepdims=True) / count
        error += narrow_sum_error(format, np.asarray(count + 2), mean, rest) + count * format.underflow
    return error


@_in_blocks
def norm(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    """Judges `layer_norm` if there is a bias, and otherwise `rms_norm`."""
    x, weight = decoded(inputs["x"]), decoded(inputs["weight"])
    arithmetic = arithmetic.without_scores
    step, is_centred = EPSILON + arithmetic.without_sums.roundoff, "bias" in inputs
    bias = decoded(inputs["bias"]) if is_centred else 0.0
    mean = x.mean(-1, keepdims=True) if is_centred else 0.0
    shift = _mean_error(np.abs(x), arithmetic) + step * np.abs(x).mean(-1, keepdims=True) if is_centred else 0.0
    centred = x - mean
    squares = np.square(centred)
    variance = squares.mean(-1, keepdims=True)
    # A wrong mean adds its square. Welford's running form is first order in that error, so it gets 2·σ more.
    spread = variance + inputs["eps"]
    spread_error = _mean_error(squares, arithmetic) + 6 * step * spread + shift * (shift + 2 * np.sqrt(variance))
    root = 1 / np.sqrt(spread)
    least_spread = np.maximum(spread - spread_error, inputs["eps"] * (1 - step) - arithmetic.underflow)
    root_functions = arithmetic.error_of("sqrt", "rsqrt") + arithmetic.error_of("reciprocal")
    most_root = (1 + root_functions + 2 * step) / np.sqrt(least_spread)
    root_error = np.maximum(most_root - root, root - 1 / np.sqrt(spread + spread_error))
    normalised = centred * root
    # x·root − mean·root rounds both products before they cancel.
    error = np.abs(centred) * root_error + (shift + 3 * step * (np.abs(x) + np.abs(mean))) * most_root
    error += arithmetic.underflow * most_root
    error += extra_roundoff(arithmetic.input) * (np.abs(normalised) + error) + arithmetic.input.underflow
    scaled = np.abs(normalised * weight)
    bound = error * np.abs(weight) + 2 * step * (scaled + np.abs(bias))
    bound += FLUSH * (most_root + np.abs(x)) + arithmetic.underflow * (np.abs(normalised) + 2)
    overflows = ~(squares.sum(-1, keepdims=True) + np.abs(x).sum(-1, keepdims=True) <= arithmetic.largest)
    size = scaled + np.abs(weight) * is_centred + np.abs(bias)
    return {"out": Expected(normalised * weight + bias, np.where(overflows | np.isnan(bound), np.inf, bound), size)}


def topk(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Selection]:
    return {"out": Selection.among(decoded(inputs["x"]), inputs["k"], arithmetic, np.array(True), np.array(False))}


def slice_copy(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    bits = inputs["x"][:, inputs["start"] : inputs["stop"]]
    value = decoded(bits)
    return {"out": Expected(value, np.zeros_like(value), np.abs(value), bits=bits, final=True)}


_ORACLES: dict[str, Callable[[Inputs, Arithmetic, Conventions], Answers]] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "rms_norm": norm,
    "layer_norm": norm,
    "topk": topk,
    "slice_copy": slice_copy,
}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    return _ORACLES[op.name](inputs, arithmetic, conventions)
