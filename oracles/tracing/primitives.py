"""The primitives that every reference is recorded in. Those that are not pointwise work along the last axis."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import NormalDist

import numpy as np

from tilefuzz.core.formats import Array, Format
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.calculator import Calculator
from tilefuzz.oracles.bounds.interval import Bounded
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.ops.elementwise import FUNCTIONS, Function, relative_error, sigmoid
from tilefuzz.oracles.tracing.graph import Primitive

Exact = Callable[..., Array]
_pointwise = partial(Primitive, is_pointwise=True)
_discrete = partial(Primitive, is_pointwise=True, is_discrete=True)
_row_sum: Exact = partial(np.sum, axis=-1, keepdims=True)
_row_product: Exact = partial(np.multiply.reduce, axis=-1, keepdims=True)
_row_max: Exact = partial(np.max, axis=-1, keepdims=True)


def _function(name: str, function: Function, **shape: float) -> Primitive:
    return _pointwise(name, function.exact, lambda calc, a: calc.apply(function, a, **shape))


def _monotonic(name: str, exact: Exact, **kind: bool) -> Primitive:
    """Returns a primitive that rounds nothing, and whose result cannot fall when an operand rises."""
    return Primitive(name, exact, lambda calc, *operands: calc.extreme(exact, *operands), **kind)  # type: ignore[arg-type]


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))


def _erfinv(x: Array) -> Array:
    def of_one(y: float) -> float:
        if not abs(y) < 1:
            return math.copysign(math.inf, y) if abs(y) == 1 else math.nan
        if abs(y) < 1e-4:  # where 1 - y would lose its digits
            return math.sqrt(math.pi) / 2 * y * (1 + math.pi / 12 * y * y)
        return math.copysign(NormalDist().inv_cdf((1 - abs(y)) / 2) / math.sqrt(2), y)

    return np.fromiter(map(of_one, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))


def _power(calc: Calculator, base: Bounded, exponent: Bounded) -> Bounded:
    """Returns a power, which a kernel computes by multiplying, or else as 2^(y·log x)."""
    y, shape = exponent.value, np.broadcast_shapes(base.value.shape, exponent.value.shape)
    is_small = (y == np.rint(y)) & (y >= 0) & (y <= 8)

    def error(arithmetic: Arithmetic, x: Array, value: Array) -> Array:
        if is_small.all() and not exponent.lineage.inputs and not exponent.error.any():
            return np.asarray(y * EPSILON * np.abs(value))
        log = np.abs(np.log(np.where(x == 0, 1.0, np.abs(x))))
        own = 2 * arithmetic.error_of("exp", "log", "sqrt") * (1 + np.abs(y) * log)
        # Only a whole power of a negative number is real.
        return np.where((x < 0) & (exponent.error > 0), np.inf, np.expm1(own + exponent.error * log) * np.abs(value))

    base = replace(base.moved(lambda x: np.broadcast_to(x, shape)), lineage=base.lineage | exponent.lineage)
    return calc.apply(Function(lambda x: np.power(x, y), error), base, turns_at=0.0)


def _comparison(relation: Exact) -> Primitive:
    def bound(calc: Calculator, a: Bounded, b: Bounded) -> Bounded:
        # A kernel may hold a threshold in the input dtype.
        is_threshold = b.value.size == 1 and not b.lineage.inputs and a.lineage.inputs
        return calc.compare(relation, a, b.rounded_to(calc.storage) if is_threshold else b)

    return _discrete(relation.__name__, relation, bound)


def _logical(function: Exact, **kind: bool) -> Primitive:
    def exact(*operands: Array) -> Array:
        return function(*(operand != 0 for operand in operands))

    def bound(calc: Calculator, *operands: Bounded) -> Bounded:
        value = exact(*(operand.value for operand in operands))
        if len(operands) == 1:
            return Bounded(value, (operands[0].error > 0) * 1.0)
        a, b = ([(operand.value != 0) ^ (flip & (operand.error > 0)) for flip in (False, True)] for operand in operands)
        return Bounded(value, np.any([function(x, y) != value for x in a for y in b], 0) * 1.0)

    return _discrete(function.__name__, exact, bound)


def _exceeds(calc: Calculator, a: Bounded, b: Bounded) -> Bounded:
    result = calc.compare(np.greater, a, b)
    return replace(result, error=np.where(a.value == b.value, 1.0, result.error))


def _first_largest(x: Array) -> Array:
    return np.asarray(np.arange(x.shape[-1]) == x.argmax(-1, keepdims=True))


def _is_largest(calc: Calculator, a: Bounded) -> Bounded:
    a = calc.as_score(a)
    could_be = ~(a.value + a.error < _row_max(a.value - a.error))
    return Bounded(_first_largest(a.value), (could_be & (_row_sum(could_be) > 1)) * 1.0)


def _log_sum_exp(x: Array) -> Array:
    largest = np.nan_to_num(x.max(-1, keepdims=True, initial=-np.inf), nan=0.0, posinf=0.0, neginf=0.0)
    return np.asarray(np.log(_row_sum(np.exp(x - largest))) + largest)


def _log_sum_exp_bound(calc: Calculator, a: Bounded) -> Bounded:
    """Returns the log-sum-exp.

    The scores' errors count once, through the function itself, and not once more through the maximum.
    """
    a, maximum = calc.as_score(a), Bounded(_row_max(a.value), np.zeros(1))
    shifted = calc.add(replace(a, error=np.zeros_like(a.error)), -maximum)
    result = calc.add(calc.apply(FUNCTIONS["log"], calc.sum(_row_sum, calc.exp(shifted))), maximum)
    error = result.error + calc.extreme(_log_sum_exp, a).error
    return Bounded(result.value, error, replace(result.lineage, is_weight=False))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - _row_max(x))
    return np.asarray(weights / _row_sum(weights))


def _running_log_sum_exp(calc: Calculator, a: Bounded) -> Bounded:
    """Returns the running log-sum-exp. Each step is an exponential, a logarithm and an addition."""
    result = calc.extreme(CUMULATIVE_LOG_SUM_EXP.exact, calc.as_score(a))
    step = 2 * calc.arithmetic.error_of("exp", "log") + calc.arithmetic.sum_error(4) + calc.arithmetic.roundoff
    own = step * np.cumsum(np.ones_like(a.value), -1) * (1 + np.maximum.accumulate(result.size, -1))
    return Bounded(result.value, result.error + own, replace(a.lineage, is_computed=True))


def _where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition != 0, a, b)


def _summing(name: str, total: Exact, data: Array | None = None) -> Primitive:
    return Primitive(name, total, lambda calc, a: calc.sum(total, a), data=data)


def _multiplying(name: str, total: Exact) -> Primitive:
    return Primitive(name, total, lambda calc, a: calc.product(total, a))


ADD = _pointwise("add", np.add, Calculator.add)
MULTIPLY = _pointwise("multiply", np.multiply, Calculator.multiply)
DIVIDE = _pointwise("divide", np.divide, Calculator.divide)
POWER = _pointwise("power", np.power, _power)
NEGATE = _pointwise("negate", np.negative, lambda calc, a: -a)
MAXIMUM = _monotonic("maximum", np.maximum, is_pointwise=True)
MINIMUM = _monotonic("minimum", np.minimum, is_pointwise=True)
WHERE = _pointwise("where", _where, Calculator.select)
# The step's `kept_in` does the rounding.
CAST = _pointwise("cast", np.positive, lambda calc, a: a)
IN_RANGE = _pointwise("in_range", np.positive, Calculator.in_range)
STOP_GRADIENT = replace(CAST, name="stop_gradient")

FUNCTION_PRIMITIVES = {
    primitive.name: primitive
    for primitive in (
        _pointwise("abs", np.abs, lambda calc, a: replace(a, value=np.abs(a.value))),
        _pointwise("exp", np.exp, Calculator.exp),
        _pointwise("sigmoid", sigmoid, lambda calc, a: calc.apply(FUNCTIONS["sigmoid"], calc.as_score(a))),
        *(_function(name, FUNCTIONS[name]) for name in ("log", "sqrt", "rsqrt", "tanh")),
        *(_function(name, replace(FUNCTIONS["log"], exact=getattr(np, name))) for name in ("log2", "log10", "log1p")),
        *(_function(name, replace(FUNCTIONS["sin"], exact=getattr(np, name)), slope=1.0) for name in ("sin", "cos")),
        *(
            _function(name, Function(exact, relative_error("erf")))
            for name, exact in (
                ("erf", _erf), ("erfinv", _erfinv), ("asin", np.arcsin), ("acos", np.arccos), ("atan", np.arctan),
                ("asinh", np.arcsinh), ("acosh", np.arccosh), ("atanh", np.arctanh),
            )
        ),
        *(
            _function(name, replace(FUNCTIONS["exp"], exact=getattr(np, name)), turns_at=0.0)
            for name in ("sinh", "cosh", "expm1", "i0")
        ),
        *(
            _monotonic(name, exact, is_pointwise=True, is_discrete=True)
            for name, exact in (
                ("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc), ("round", np.rint), ("sign", np.sign),
            )
        ),
        _discrete("isnan", np.isnan, lambda calc, a: Bounded(np.isnan(a.value), np.isinf(a.error) * 1.0)),
        _discrete("signbit", np.signbit, lambda calc, a: Bounded(np.signbit(a.value), (a.error > a.size) * 1.0)),
    )
}  # fmt: skip
COMPARISONS = {
    name: _comparison(relation)
    for name, relation in (
        ("eq", np.equal), ("ne", np.not_equal), ("lt", np.less), ("le", np.less_equal), ("gt", np.greater),
        ("ge", np.greater_equal),
    )
}  # fmt: skip
LOGIC = {name: _logical(getattr(np, f"logical_{name}")) for name in ("and", "or", "xor", "not")}
# For gradients. At a kink and at a tie, frameworks differ on which side gets the gradient, so either may.
EXCEEDS = _discrete("exceeds", np.greater, _exceeds)
IS_LARGEST = Primitive("is_largest", _first_largest, _is_largest, is_discrete=True)

SUM = _summing("sum", _row_sum)
CUMULATIVE_SUM = _summing("cumsum", partial(np.cumsum, axis=-1))
PRODUCT = _multiplying("prod", _row_product)
CUMULATIVE_PRODUCT = _multiplying("cumprod", partial(np.cumprod, axis=-1))
MAX = _monotonic("max", _row_max)
CUMULATIVE_MAX = _monotonic("cummax", partial(np.maximum.accumulate, axis=-1))
SORTED = _monotonic("sorted", lambda x: np.where(np.isnan(x).any(-1, keepdims=True), np.nan, -np.sort(-x)))
SOFTMAX = Primitive("softmax", _softmax, Calculator.softmax)
LOG_SUM_EXP = Primitive("logsumexp", _log_sum_exp, _log_sum_exp_bound)
LOG_SOFTMAX = Primitive(
    "log_softmax", lambda x: x - _log_sum_exp(x), lambda calc, a: calc.add(a, -_log_sum_exp_bound(calc, a))
)
CUMULATIVE_LOG_SUM_EXP = Primitive("logcumsumexp", partial(np.logaddexp.accumulate, axis=-1), _running_log_sum_exp)
MATMUL = Primitive("matmul", np.matmul, Calculator.matmul)


def segment_sum(places: Array, size: int) -> Primitive:
    """Returns the primitive that adds each element of a vector to its place in one of `size` zeros."""

    def total(x: Array) -> Array:
        return np.bincount(places, x, size).astype(np.float64) if x.ndim == 1 else np.stack(list(map(total, x)))

    return _summing("segment_sum", total, places)


def ranking(k: int, *, is_ordered: bool) -> Primitive:
    """Returns the primitive for the indices of the k largest of each row. Their error says where others would do."""

    def exact(x: Array) -> Array:
        return np.argsort(-x, kind="stable")[..., :k]

    def bound(calc: Calculator, a: Bounded) -> Bounded:
        a, order = calc.as_score(a), np.argsort(-a.value, kind="stable")
        least, most = (np.take_along_axis(a.value + side * a.error, order, -1) for side in (-1, 1))
        after = np.maximum.accumulate(most[..., ::-1], -1)[..., ::-1]
        is_open = ~(np.minimum.accumulate(least, -1)[..., :-1] > after[..., 1:])  # between each place and the next
        ends = np.zeros_like(least[..., :1], bool)
        is_unsure = np.concatenate([ends, is_open], -1) | np.concatenate([is_open, ends], -1)
        return Bounded(order[..., :k], is_unsure[..., :k] * float(order.shape[-1]))

    return Primitive("ordered_ranking" if is_ordered else "ranking", exact, bound, is_discrete=True)


def quantising(format: Format) -> Primitive:
    """Returns the primitive for a cast to 8 bits. Quantising is the point of it, so it is part of the truth."""

    def bound(calc: Calculator, a: Bounded) -> Bounded:
        rounded = calc.extreme(format.round, a)
        error = np.where(rounded.most > format.largest, np.inf, rounded.error)
        return Bounded(rounded.value, error, replace(rounded.lineage, is_computed=False))

    return _discrete("quantise", format.round, bound)


def truncating(least: int, most: int) -> Primitive:
    """Returns the primitive for a cast from a float to an integer of this range. What does not fit is undefined."""

    def fits(x: Array) -> Array:
        return np.asarray((np.trunc(x) >= least) & (np.trunc(x) <= most))

    def bound(calc: Calculator, a: Bounded) -> Bounded:
        return Bounded(exact(a.value), np.where(fits(a.value), calc.extreme(np.trunc, a).error, np.inf))

    def exact(x: Array) -> Array:
        return np.where(fits(x), np.trunc(x), 0.0)

    return _discrete("truncate", exact, bound)


def opaque(value: Array) -> Primitive:
    """Returns a pointwise primitive with this result, which may be anything where an operand is not exact."""

    def bound(calc: Calculator, *operands: Bounded) -> Bounded:
        return Bounded(value, np.where(sum(operand.error for operand in operands) > 0, np.inf, 0.0))

    return _discrete("opaque", lambda *_: value, bound)


def deviation(value: Array) -> Primitive:
    """Returns the primitive for how far its operand is from this, its exact value: zero, with the operand's error."""
    return _pointwise("deviation", lambda x: x - value, lambda calc, a: Bounded(np.zeros_like(value), a.error))
