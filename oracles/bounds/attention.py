"""Attention for a block of queries, with its error bound. docs/bounds.md derives each term."""

from dataclasses import dataclass, replace

import numpy as np

from tilefuzz.core.formats import FLUSH, Array, nan_to_num
from tilefuzz.core.op import Conventions
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff, narrow_sum_error
from tilefuzz.oracles.bounds.softmax import Weights
from tilefuzz.oracles.expected import EPSILON, Expected

# Kernels for 16-bit inputs use fast exponentials.
FAST_EXP_ERROR = 2.0**-13
_EMPTY_LSE = {"either_inf": -np.inf, "-inf": -np.inf, "+inf": np.inf, "zero": 0.0, "any": 0.0}


@dataclass(frozen=True)
class Operand:
    """A float64 matrix, and how far the kernel's copy of it may be off."""

    value: Array
    relative: float = 0.0
    absolute: float = FLUSH
    error: Array | None = None  # for each element, if the kernel computed the matrix itself


@dataclass(frozen=True)
class Extras:
    """What else goes into a softmax. Each array has a last axis of keys, or of one.

    Attributes:
        bias: added to the scores, with `bias_error`, how far the kernel's own may be off.
        sinks: one more score, whose value is 0.
    """

    bias: Array | None = None
    bias_error: Array | None = None
    sinks: Array | None = None


@dataclass(frozen=True)
class Attention:
    """softmax(cap(scale·q·kᵀ) + bias)·v."""

    scale: float
    softcap: float | None
    arithmetic: Arithmetic
    conventions: Conventions

    def __call__(
        self, q: Array, k: Operand, v: Operand, visible: Array | None, extras: Extras | None
    ) -> tuple[Expected, Expected]:
        """Returns the result and the log-sum-exp for q [... row dim] over k and v [... key dim]."""
        arithmetic = self.arithmetic
        weights, score_error, overflows = self._weights(q, k, visible, extras)
        if extras and extras.sinks is not None:
            v = replace(v, value=np.concatenate([v.value, np.zeros_like(v.value[..., :1, :])], -2))
        exp_error = self.exp_error
        # What all weights of a row may be off by together: the denominator's sum, the division, and
        # weights that come from a log-sum-exp and are not normalised again.
        shared = (weights.count + 4) * EPSILON + 2 * exp_error + 2 * extra_roundoff(arithmetic.scores)
        shared += weights.log_sum * arithmetic.error_of("exp", "log")
        # However coarse the log-sum-exp is, it is no less than any score.
        lse_error = 4 * EPSILON * np.abs(weights.largest)
        out, out_overflows = self._result(weights, v, shared + np.minimum(lse_error, 1 + np.log1p(weights.count)))
        lse = self._lse(weights, score_error, shared + lse_error)
        # 0 × NaN may or may not reach a result, so non-finite keys and values decide nothing.
        has_non_finite = ~np.isfinite(k.value.sum((-1, -2), keepdims=True) + v.value.sum((-1, -2), keepdims=True))
        undecided = overflows | weights.overflows | out_overflows | has_non_finite
        for expected in (out, lse):
            expected.bound = np.where(undecided, np.inf, nan_to_num(expected.bound, posinf=np.inf))
        if not weights.count.all():
            self.apply_empty_rows(out, lse, weights.count[..., 0] == 0)
        return out, lse

    def probabilities(self, q: Array, k: Operand, visible: Array) -> Expected:
        """Returns the normalised weights, which may have been rounded as they are for the result."""
        weights, _, overflows = self._weights(q, k, visible, None)
        exact, input = weights.expected(self.arithmetic, self.exp_error), self.arithmetic.input
        bound = np.maximum(exact.bound, exact.bound if exact.under is None else exact.under)
        bound += 3 * extra_roundoff(input) * (weights.p + bound) + input.underflow * (2 + weights.count * weights.p)
        return Expected(weights.p, np.where(visible, np.where(overflows, np.inf, bound), 0.0), weights.p)

    @property
    def exp_error(self) -> float:
        return max(self.arithmetic.function_error, FAST_EXP_ERROR if self.arithmetic.input.bits < 24 else 0.0)

    def _weights(
        self, q: Array, k: Operand, visible: Array | None, extras: Extras | None
    ) -> tuple[Weights, Array, Array | bool]:
        extras = extras or Extras()
        scores, score_error, overflows = self._scores(q, k, extras.bias)
        if extras.bias_error is not None:
            score_error = score_error + extras.bias_error
        if visible is not None:
            scores = np.where(visible, scores, -np.inf)
        if extras.sinks is not None:
            scores = np.concatenate([scores, extras.sinks], -1)
            score_error = np.concatenate([score_error, np.zeros_like(extras.sinks)], -1)
        exp_error = self.exp_error + extra_roundoff(self.arithmetic.scores) / 2
        return Weights.of(scores, score_error, exp_error, self.arithmetic), score_error, overflows

    def apply_empty_rows(self, out: Expected, lse: Expected, empty: Array | slice) -> None:
        rows, lse_rule = self.conventions["empty_rows"], self.conventions.get("empty_lse", "any")
        out.value[empty] = np.nan if rows == "nan" else 0.0
        out.bound[empty] = np.inf if rows == "any" else 0.0
        lse.value[empty] = _EMPTY_LSE[lse_rule]
        lse.bound[empty] = np.inf if lse_rule == "any" else 0.0

    def _scores(self, q: Array, k: Operand, bias: Array | None) -> tuple[Array, Array, Array | bool]:
        arithmetic, scale, dim = self.arithmetic, abs(self.scale), q.shape[-1]
        operands, accumulator = arithmetic.operands, arithmetic.accumulator
        q_size, k_size = np.abs(q), np.abs(k.value).mT
        scores = self.scale * (q @ k.value.mT)
        products = q_size @ k_size
        relative = (dim + 4) * EPSILON + k.relative + 2 * extra_roundoff(operands) + dim * extra_roundoff(accumulator)
        # Either operand may be flushed, before or after the scale is folded into it.
        flushed = operands.underflow * max(scale, 1.0)
        error = np.expm1(min(relative, 30.0)) * scale * products + dim * accumulator.underflow * max(scale, 1.0)
        error += flushed * k_size.sum(-2, keepdims=True)
        error += (flushed + k.absolute * scale) * q_size.sum(-1, keepdims=True)
        if k.error is not None:
            error += scale * (1 + relative) * (q_size @ k.error.mT)
        overflows: Array | bool = False
        if (largest_score := min(arithmetic.scores.largest, accumulator.largest)) < 2.0**100:
            overflows = products.max(-1, keepdims=True) * max(scale, 1.0) > largest_score
        if operands.largest < 2.0**100:
            largest = np.maximum(q_size.max(-1, keepdims=True), k_size.max((-1, -2), keepdims=True))
            overflows = overflows | (largest * max(scale, 1.0) > operands.largest)
        if self.softcap or bias is not None:
            error += (2 * EPSILON + 2 * extra_roundoff(arithmetic.scores)) * np.abs(scores)
        if cap := self.softcap:
            # tanh flattens errors. Kernels build it from exp, so its own error is absolute.
            steepest = 1 - np.tanh(np.maximum(np.abs(scores) - error, 0.0) / cap) ** 2
            error = error * steepest + cap * (arithmetic.error_of("exp", "tanh") + 2 * EPSILON)
            scores = cap * np.tanh(scores / cap)
            error += arithmetic.fast_tanh_error * np.abs(scores)
        return scores if bias is None else scores + bias, error, overflows

    def _result(self, weights: Weights, v: Operand, shared: Array) -> tuple[Expected, Array | bool]:
        arithmetic, p, count = self.arithmetic, weights.p, weights.count
        operands, v_size = arithmetic.operands, np.abs(v.value)
        out, size = p @ v.value, p @ v_size
        out_size = np.abs(out)
        # Normalising cancels what all weights share, so errors in them act on v's spread about the result.
        second_moment = p @ np.square(v.value)
        spread = np.sqrt(np.maximum(second_moment - np.square(out), 0.0) + 1e-15 * second_moment)

        growth, least_sum = weights.growth()
        moved = p * growth
        bound = np.minimum(
            moved @ v_size + moved.sum(-1, keepdims=True) * out_size,
            np.sqrt((moved * growth).sum(-1, keepdims=True)) * spread,
        )
        # Whatever the scores, the result is an average of the values.
        hull = v_size.max(-2, keepdims=True) + out_size
        bound = np.where(weights.hopeless, hull, np.minimum(bound / least_sum, hull))
        if v.error is not None:
            carried = np.minimum((p + moved) / least_sum, 1.0) @ v.error
            bound += np.where(weights.hopeless, v.error.max(-2, keepdims=True), carried)
        from_scores, size_bound = bound.copy(), size + bound

        # Weights are rounded before they meet v. The denominator may sum either kind.
        roundoff = extra_roundoff(arithmetic.input) + extra_roundoff(operands)
        underflow = np.minimum(p + moved, 2 * max(arithmetic.input.underflow, arithmetic.underflow))
        rounding = roundoff * (np.maximum(size, np.minimum(size + out_size, spread)) + bound)
        largest = p.max(-1, keepdims=True)
        without_largest = (p * (p < largest)) @ v_size + ((p == largest).sum(-1, keepdims=True) > 1) * size
        # A weight that is all but 1 rounds to 1, which makes a truncated result visible.
        nearly_one = 4 * (1 - largest) + 2 * weights.error.max(-1, keepdims=True) * (1 - largest) + shared
        rounding = np.minimum(rounding, nearly_one * size_bound + roundoff * without_largest + bound)
        bound += rounding + underflow @ v_size + underflow.sum(-1, keepdims=True) * out_size

        relative = shared + (count + 4) * EPSILON + v.relative + extra_roundoff(operands)
        bound += np.expm1(np.minimum(relative, 30.0)) * size_bound
        bound += v.absolute + operands.underflow + (count + 2) * FLUSH

        overflows: Array | bool = False
        if operands.largest < 2.0**100:
            overflows = v_size.max((-1, -2), keepdims=True) > operands.largest
        for format in arithmetic.narrow_sums:
            # Once for the numerator, once for the denominator, and a few times to merge and divide.
            rest = (without_largest + (1 - largest) * size) / largest + 2 * from_scores
            bound += 2 * narrow_sum_error(format, count + 2, size_bound, rest) + (count + 2) * format.underflow
        if arithmetic.accumulator.largest < 2.0**100:
            # A sum that is normalised as it goes stays within its values, so any other overflow is the kernel's fault.
            largest_term = np.maximum(v_size.max((-1, -2), keepdims=True), count)
            overflows = overflows | (largest_term > arithmetic.accumulator.largest)
        return Expected(out, bound, size), overflows

    def _lse(self, weights: Weights, score_error: Array, shared: Array) -> Expected:
        arithmetic, p = self.arithmetic, weights.p
        # Nothing cancels here, so the error of a lone score counts in full.
        error = np.where(p > 0, np.maximum(weights.error, score_error), weights.error)
        worst = error.max(-1, keepdims=True)
        average = np.log((p * np.exp(np.minimum(error, 30.0))).sum(-1, keepdims=True))
        value = weights.largest + weights.log_sum
        bound = np.where(worst > 30.0, worst, np.abs(average)) + shared
        bound += weights.count * (EPSILON + max(arithmetic.input.underflow, arithmetic.underflow))
        bound += extra_roundoff(arithmetic.input) + extra_roundoff(arithmetic.operands) + 4 * EPSILON * np.abs(value)
        bound += 3 * extra_roundoff(arithmetic.scores) * (np.abs(weights.largest) + weights.log_sum)
        for format in arithmetic.narrow_sums:
            rest = 1 / p.max(-1, keepdims=True) - 1
            bound += narrow_sum_error(format, 2 * weights.count, np.ones_like(rest), rest)
            bound += format.roundoff * np.abs(value)
        return Expected(value, bound, np.ones_like(value))
