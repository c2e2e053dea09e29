"""Arithmetic on bounded arrays: each step carries its operands' errors on, and adds its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

import numpy as np

from tilefuzz.core.formats import FLOAT32, WIDE_FLOATS, Array, Format, nan_to_num
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.bounds.attention import FAST_EXP_ERROR
from tilefuzz.oracles.bounds.dot import product
from tilefuzz.oracles.bounds.interval import Bounded, magnitude
from tilefuzz.oracles.bounds.softmax import HOPELESS
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.ops.elementwise import FUNCTIONS, Function
from tilefuzz.oracles.ops.rows import row_weights

Reduction = Callable[[Array], Array]


@dataclass
class Calculator:
    """The rules for the errors of one kernel's arithmetic.

    Attributes:
        largest: the largest magnitude in each input of floats.
        recomputes: whether a softmax may be taken again from its saved log-sum-exp, as in a backward pass.
        is_typical: whether a sum has the error of independent roundings, and not the worst. The rounding of a product's
            operands is then left to the caller.
    """

    precision: Precision
    input: Format
    largest: Mapping[str, float]
    recomputes: bool = False
    is_typical: bool = False

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.precision, self.input)

    @cached_property
    def _matrix_unit(self) -> Arithmetic:
        return Arithmetic.of(self.precision, self.input, matrix_unit=True)

    @cached_property
    def storage(self) -> Format:
        """The format in which a kernel may keep a finished value. For 8-bit inputs it is not the input dtype."""
        return self.input if self.input.name in WIDE_FLOATS else FLOAT32

    def _step(
        self, value: Array, carried: Array, own: Array | float, *operands: Bounded, can_be_exact: bool = False,
        only_scales: bool = False,
    ) -> Bounded:  # fmt: skip
        """Returns the result of one step. Its error is that `carried` from the operands, its `own`, and rounding."""
        narrow, size = self.arithmetic.operands, magnitude(value)
        lineage = reduce(or_, (operand.lineage for operand in operands))
        error = carried + own + extra_roundoff(narrow) * (size + carried)
        error = error + np.minimum(size + error, narrow.underflow)
        if can_be_exact and not lineage.inputs:
            error = np.where((carried == 0) & (narrow.round(value) == value), 0.0, error)
        unbounded = np.isnan(error) | (size > narrow.largest)
        if not (finite := np.isfinite(value)).all():
            # An infinity is exact only if it was passed on.
            passed_on = any(np.isinf(operand.value).any() for operand in operands)
            unbounded = unbounded | (np.isnan(value) if passed_on else ~finite)
        is_computed = bool(lineage.inputs) and (lineage.is_computed or not only_scales)
        return Bounded(
            np.asarray(value),
            np.where(unbounded, np.inf, error),
            replace(lineage, is_computed=is_computed, terms=lineage.terms * only_scales),
        )

    def add(self, a: Bounded, b: Bounded) -> Bounded:
        """Adds two values.

        The error is in proportion to the terms, not the sum: a kernel may scale them first, or add them in another
        order. It may also start a sum of products from the other value, as from a bias, and round it each time.
        """
        own = (4 * EPSILON + extra_roundoff(self.arithmetic.operands)) * (a.size + b.size)
        for summed, start in ((a, b), (b, a)):
            if terms := summed.lineage.terms:
                own = own + self._matrix_unit.sum_error(np.sqrt(terms) if self.is_typical else terms) * start.size
        return self._step(a.value + b.value, a.error + b.error, own, a, b, can_be_exact=True)

    def multiply(self, a: Bounded, b: Bounded) -> Bounded:
        value = a.value * b.value
        carried = a.most * b.error + b.size * a.error
        own = 2 * EPSILON * magnitude(value) + self._factor_rounding_error(a, b, magnitude(value) + carried)
        only_scales = any(factor.value.size == 1 and not factor.lineage.inputs for factor in (a, b))
        return self._step(value, carried, own, a, b, can_be_exact=True, only_scales=only_scales)

    def _factor_rounding_error(self, a: Bounded, b: Bounded, most: Array) -> Array | float:
        """Returns the error from rounding a computed factor to the input dtype before it meets another input.

        Kernels may do that, as in a norm or a gate.
        """
        a_inputs, b_inputs = ({part for part in factor.lineage.inputs if part[0] in self.largest} for factor in (a, b))
        if self.storage is FLOAT32 or not (a_inputs and b_inputs) or a_inputs == b_inputs:
            return 0.0
        if not (computed := [factor for factor in (a, b) if factor.lineage.is_computed]):
            return 0.0
        rounded = max(computed, key=lambda factor: factor.value.size)
        gain = np.maximum((b if rounded is a else a).most, max(self.largest[name] for name, _ in a_inputs ^ b_inputs))
        error = np.minimum(self.storage.roundoff * most + self.storage.underflow * gain, most)
        return np.where(rounded.most > self.storage.largest, np.inf, error)

    def divide(self, a: Bounded, b: Bounded) -> Bounded:
        value, least = a.value / b.value, np.abs(b.value) - b.error
        carried = np.where(least > 0, (a.error + magnitude(value) * b.error) / least, np.inf)
        own = FUNCTIONS["divide"].error(self.arithmetic.without_sums, a.size, b.value, magnitude(value) + carried)
        return self._step(value, carried, own, a, b, only_scales=not b.lineage.inputs)

    def apply(self, function: Function, a: Bounded, *, turns_at: float | None = None, slope: float = 0.0) -> Bounded:
        """Applies a function that is monotonic on either side of `turns_at`, or else no steeper than `slope`."""
        value = function.exact(a.value)
        own = function.error(self.arithmetic.without_sums, a.size if slope else a.value, value) + np.zeros_like(value)
        carried = slope * a.error if slope else np.zeros_like(value)
        if not slope and a.error.any():
            ends = [a.value - a.error, a.value + a.error]
            points = ends if turns_at is None else [*ends, np.clip(turns_at, *ends)]
            for x in points:
                moved = function.exact(x)
                carried = np.maximum(carried, np.where(moved == value, 0.0, np.abs(moved - value)))
                own = np.maximum(own, function.error(self.arithmetic.without_sums, x, moved))
        own = np.where(np.isinf(a.value), 0.0, np.where(np.isinf(value), np.inf, own))
        return self._step(value, np.where(a.error < np.inf, carried, np.inf), own, a)

    def as_score(self, a: Bounded) -> Bounded:
        return a.rounded_to(self.arithmetic.scores)

    def exp(self, a: Bounded) -> Bounded:
        """Returns the exponential. A kernel may take it in two steps, as when it merges tiles."""
        once = FUNCTIONS["exp"]
        twice = Function(
            np.exp, lambda *operands: 2 * once.error(*operands) + extra_roundoff(self.arithmetic.scores) * operands[2]
        )
        result = self.apply(twice, self.as_score(a))
        error = np.where(result.most > self.arithmetic.largest, np.inf, result.error)
        return Bounded(result.value, error, replace(result.lineage, is_weight=True))

    def select(self, condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
        chosen = condition.value != 0
        value, error = np.where(chosen, a.value, b.value), np.where(chosen, a.error, b.error)
        if (unsure := condition.error > 0).any():
            other = np.where(a.value == b.value, 0.0, np.abs(a.value - b.value)) + np.where(chosen, b.error, a.error)
            error = np.where(unsure, np.maximum(error, nan_to_num(other, nan=np.inf, posinf=np.inf)), error)
        return Bounded(value, error, a.lineage | b.lineage)

    def compare(self, relation: Callable[[Array, Array], Array], a: Bounded, b: Bounded) -> Bounded:
        a, b = self.as_score(a), self.as_score(b)
        joint_error = a.error + b.error
        unsure = (joint_error == np.inf) | ((joint_error > 0) & (np.abs(a.value - b.value) <= joint_error))
        return Bounded(np.asarray(relation(a.value, b.value)), unsure.astype(np.float64), a.lineage | b.lineage)

    def extreme(self, pick: Callable[..., Array], *operands: Bounded) -> Bounded:
        """Applies a `pick` whose result cannot fall when an operand rises: a maximum, a clamp, a sorted row."""
        value = pick(*(operand.value for operand in operands))
        error = np.zeros_like(value)
        if any(operand.error.any() for operand in operands):
            for side in (-1, 1):
                # NaN stands for "anything", and every pick passes it on.
                ends = (
                    np.where(operand.error < np.inf, operand.value + side * operand.error, np.nan)
                    for operand in operands
                )
                moved = pick(*ends)
                error = np.maximum(error, np.where(moved == value, 0.0, np.abs(moved - value)))
        lineage = reduce(or_, (operand.lineage for operand in operands))
        return Bounded(np.asarray(value), np.where(np.isnan(error) | np.isnan(value), np.inf, error), lineage)

    def sum(self, total: Reduction, a: Bounded) -> Bounded:
        """Sums with `total`, which may group the elements in any way. A sum of weights may be rescaled at each step."""
        arithmetic, most = self.arithmetic, a.most
        size, terms = total(most), total((most > 0).astype(np.float64))
        roundings = terms * (1 + a.lineage.is_weight)
        own = arithmetic.sum_error((np.sqrt(roundings) if self.is_typical else roundings) + 2) * size
        own = own + terms * max(arithmetic.accumulator.underflow, arithmetic.partials.underflow)
        own = np.where(size > min(arithmetic.accumulator.largest, arithmetic.partials.largest), np.inf, own)
        return self._step(total(a.value), total(a.error), own, a, can_be_exact=True)

    def product(self, total: Reduction, a: Bounded) -> Bounded:
        """Multiplies elements with `total`. In some order the large ones come together, and the small ones too."""
        most, large = total(a.most), total(np.maximum(a.most, 1.0))
        count = np.log(total(np.full_like(a.most, 1 + 2.0**-20))) * 2**20
        own = np.expm1((count + 1) * (2 * EPSILON + self.arithmetic.roundoff)) * most
        own = np.where(large > self.arithmetic.largest, np.inf, own + count * self.arithmetic.underflow * large)
        return self._step(total(a.value), most - total(a.size), own, a)

    def softmax(self, a: Bounded) -> Bounded:
        """Returns the softmax along the last axis."""
        unknown = (a.error == np.inf).any(-1, keepdims=True) | ~np.isfinite(a.value.max(-1, keepdims=True))
        weights = row_weights(a.value, self.arithmetic, magnitude(a.error))
        expected = weights.expected(self.arithmetic, self.arithmetic.function_error)
        assert expected.under is not None
        error = np.where(a.value == -np.inf, 0.0, np.maximum(expected.bound, expected.under))
        if self.recomputes:  # the errors of a score and of the log-sum-exp then no longer cancel
            score_error = self.as_score(a).error + 4 * EPSILON * a.size
            of_lse = (weights.p * score_error).sum(-1, keepdims=True) + 4 * EPSILON * weights.log_sum
            error = error + np.expm1(np.minimum(score_error + of_lse, HOPELESS)) * (weights.p + error)
        lineage = replace(a.lineage, is_computed=True, is_weight=True)
        return Bounded(weights.p, np.where(unknown | weights.overflows, np.inf, error), lineage)

    def _operand(self, a: Bounded, axis: int) -> Bounded:
        """Adds the rounding of an operand on its way into a matrix unit, which takes the input dtype."""
        if a.lineage.is_computed:
            rounding = np.minimum(extra_roundoff(self.storage) * a.most + self.storage.underflow, a.most)
            a = replace(a, error=np.where(a.most > self.storage.largest, np.inf, a.error + rounding))
        if a.lineage.is_weight and self.storage is not FLOAT32:
            # The denominator may sum the rounded weights, and both come from a fast exponential.
            count = 1 if self.is_typical else a.value.shape[axis]
            relative = self.storage.roundoff + 4 * FAST_EXP_ERROR + count * self.storage.underflow
            a = replace(a, error=a.error + relative * a.most)
        return a

    def in_range(self, a: Bounded) -> Bounded:
        """Adds the overflow and the underflow of the input dtype, for a rounding that is counted at another scale."""
        underflow = np.minimum(self.storage.underflow, a.most)
        return replace(a, error=np.where(a.most > self.storage.largest, np.inf, a.error + underflow))

    def operand_rounding(self, a: Bounded, axis: int) -> Array:
        """Returns the error with which an exact operand may enter a product that sums along this axis."""
        return self._operand(a, axis).rounded_to(self._matrix_unit.operands).error

    def matmul(self, a: Bounded, b: Bounded) -> Bounded:
        arithmetic, terms = self._matrix_unit, a.value.shape[-1]
        if self.is_typical:
            value, size = a.value @ b.value, a.size @ b.size
            error = arithmetic.sum_error(np.sqrt(terms) + 2) * size + terms * arithmetic.accumulator.underflow
            error = np.where(size > arithmetic.accumulator.largest, np.inf, error)
        else:
            a, b = self._operand(a, -1), self._operand(b, -2)
            summed = product(a.value, b.value, arithmetic, a_error=a.error)
            value, error = summed.value, summed.bound
            if b.error.any():
                error = error + (a.most @ b.error) * (1 + arithmetic.sum_error(terms))
        result = self._step(value, error, 0.0, a, b)
        return replace(result, lineage=replace(result.lineage, is_weight=False, terms=terms))
