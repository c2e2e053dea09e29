"""Oracles for elementwise ops. docs/bounds.md derives the bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import FLOAT32, FLUSH, FORMATS, HIFLOAT8, INT8, Array, decoded, nan_to_num
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.precision import DEFAULT_ULPS
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.expected import EPSILON, Expected

_erfc = np.frompyfunc(math.erfc, 1, 1)
# The functions whose operands go into an exponential or a comparison.
_TAKE_SCORES = ("exp", "tanh", "sigmoid", "silu", "maximum", "minimum")


def sigmoid(x: Array) -> Array:
    value: Array = 1 / (1 + np.exp(-x))
    return value


def sigmoid_error(arithmetic: Arithmetic, x: Array, value: Array) -> Array:
    """Returns the error of an exponential, perhaps in base 2 and perhaps overflowing, and then a division."""
    relative = arithmetic.error_of("sigmoid") + arithmetic.error_of("reciprocal") + 4 * arithmetic.roundoff
    change_of_base = 2 * EPSILON * nan_to_num(np.abs(x) * (1 - value), posinf=0.0)
    error: Array = (relative + change_of_base) * value + max(2 / arithmetic.largest, 2 * arithmetic.underflow)
    return error


@dataclass(frozen=True)
class Function:
    exact: Callable[..., Array]
    # From the arithmetic, the operands and the exact value. Without one, the op is correctly rounded.
    error: Callable[..., Array | float] = lambda *_: 0.0


def relative_error(name: str) -> Callable[..., Array]:
    return lambda arithmetic, x, value: arithmetic.error_of(name) * np.abs(value)


def _with_zero(name: str) -> Callable[..., Array]:
    """Returns the error rule of a function that crosses zero, where crude versions have an absolute error."""

    def error(arithmetic: Arithmetic, x: Array, value: Array) -> Array:
        crude = max(arithmetic.precision.ulps - DEFAULT_ULPS, 0.0) * 2 * EPSILON
        # Of the published figures only those for log, on the older TPUs, are known to hide an absolute error.
        published = arithmetic.error_of(name) if name == "log" and arithmetic.error_of(name) > 2**-16 else 0.0
        absolute = max(crude, published) / 4 + 4 * arithmetic.roundoff
        return np.asarray(arithmetic.error_of(name) * np.abs(value) + absolute)

    return error


def _exp_error(arithmetic: Arithmetic, x: Array, value: Array) -> Array:
    """Returns the error of exp. Taken in base 2, the exponent is rounded, and that error grows with it."""
    error: Array = (arithmetic.error_of("exp") + 2 * EPSILON * np.minimum(np.abs(x), 128)) * np.abs(value)
    return error


def _divide_error(arithmetic: Arithmetic, x: Array, y: Array, value: Array) -> Array:
    """Returns the error of x · (1 / y), where a reciprocal below the normal range may be flushed."""
    lost = np.abs(x) * arithmetic.underflow * (np.isfinite(y) & (np.abs(y) > arithmetic.largest / 8))
    error: Array = (arithmetic.error_of("reciprocal") + EPSILON) * np.abs(value) + lost
    return error


def _gelu_error(arithmetic: Arithmetic, x: Array, value: Array) -> Array:
    """Returns the error of gelu. 1 + erf cancels for negative x, so the error is in units of x."""
    error: Array = (arithmetic.error_of("erf") / 2 + 3 * EPSILON + 3 * arithmetic.roundoff) * np.abs(x)
    return error


def _times_x(x: Array, factor: Array) -> Array:
    return np.where(factor == 0, 0.0, x * factor)


FUNCTIONS = {
    "add": Function(np.add),
    "subtract": Function(np.subtract),
    "multiply": Function(np.multiply),
    "divide": Function(np.divide, _divide_error),
    "maximum": Function(np.maximum),
    "minimum": Function(np.minimum),
    "exp": Function(np.exp, _exp_error),
    "log": Function(np.log, _with_zero("log")),
    "sqrt": Function(np.sqrt, relative_error("sqrt")),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), relative_error("rsqrt")),
    "sin": Function(np.sin, _with_zero("sin")),
    "tanh": Function(np.tanh, _with_zero("tanh")),
    "sigmoid": Function(sigmoid, sigmoid_error),
    "silu": Function(
        lambda x: _times_x(x, sigmoid(x)),
        lambda arithmetic, x, value: np.abs(x) * sigmoid_error(arithmetic, x, sigmoid(x)) + EPSILON * np.abs(value),
    ),
    "gelu": Function(lambda x: _times_x(x, _erfc(-x / math.sqrt(2)).astype(np.float64) / 2), _gelu_error),
}  # fmt: skip


def _expect(function: Function, operands: list[Array], arithmetic: Arithmetic) -> Expected:
    value = function.exact(*operands)
    bound = function.error(arithmetic, *operands, value) + np.zeros_like(value)
    if roundoff := arithmetic.roundoff:
        # Each step is rounded to a narrow format, which is as if the operands had been a little off.
        moved = [[x + side * (2 * roundoff * np.abs(x) + arithmetic.underflow) for side in (-1, 1)] for x in operands]
        changes = [np.abs(function.exact(*corner) - value) for corner in product(*moved)]
        bound += np.fmax.reduce(changes) + 2 * roundoff * np.abs(value) + arithmetic.underflow
    bound = np.where(np.isfinite(value), nan_to_num(bound, posinf=0.0), 0.0)
    if arithmetic.roundoff:
        for x in operands:
            bound = np.where(np.isfinite(x) & (np.abs(x) > arithmetic.largest), np.inf, bound)
    return Expected(value, bound, np.abs(value), only_nan=True)


def _readings(x: Array) -> Iterator[Array]:
    """Yields an operand as it is, and then with its subnormals flushed to either zero."""
    yield x
    if (subnormal := (x != 0) & (np.abs(x) < FLUSH)).any():
        yield from (np.where(subnormal, zero, x) for zero in (0.0, -0.0))


def function(name: str, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    operands = {key: decoded(value) for key, value in inputs.items()}
    x, y = operands["x"], operands.get("y")
    functions = [FUNCTIONS[name]]
    if rule := conventions.get("nan_operand"):
        ignoring = [Function(np.fmax if name == "maximum" else np.fmin)]
        functions = {"propagate": functions, "ignore": ignoring}.get(rule, functions + ignoring)
    readings = list(product(*map(_readings, operands.values())))
    first, *others = (_expect(variant, list(reading), arithmetic) for variant in functions for reading in readings)

    def also_accept(where: Array, value: float) -> None:
        if where.any():
            others.append(replace(first, value=np.where(where, value, first.value)))

    if name in ("silu", "gelu"):
        also_accept(x == -np.inf, np.nan)  # -inf times 0
    if name == "gelu":
        also_accept(x > FLOAT32.largest / 2, np.inf)  # x · (1 + erf), before it is halved
    if name == "divide" and y is not None:
        also_accept(np.isinf(x) & (np.abs(y) > 1 / FLUSH), np.nan)  # inf times a flushed reciprocal
    return {"out": replace(first, others=others, operands=operands)}


def cast(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    x, to = decoded(inputs["x"]), FORMATS[inputs["to"]]
    value, bound = to.round(x), np.zeros_like(x)
    if to is INT8:  # what does not fit an integer is undefined
        bound[~((value >= -128) & (value <= 127))] = np.inf
    expected = Expected(value, bound, np.abs(value), only_nan=True, final=True)
    others = [replace(expected, value=np.where(np.abs(x) < FLUSH, 0.0, value))]
    if to is HIFLOAT8:  # its hardware rounds ties away from zero
        others.append(replace(expected, value=to.round(np.nextafter(x, x * np.inf))))
    if (narrow := arithmetic.operands) is not FLOAT32:  # by way of a narrow format, and so rounded twice
        overflows = np.isfinite(x) & (np.abs(x) > narrow.largest)
        others.append(replace(expected, value=to.round(narrow.round(x)), bound=np.where(overflows, np.inf, bound)))
    return {"out": replace(expected, others=others, operands={"x": x})}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    if op.name == "cast":
        return cast(inputs, arithmetic, conventions)
    steps = arithmetic.without_sums
    return function(op.name, inputs, steps if op.name in _TAKE_SCORES else steps.without_scores, conventions)
