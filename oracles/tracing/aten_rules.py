"""The ATen operations that have a rule of their own. torch decomposes most others into these.

A rule takes the calculator and the operation's arguments, with each tensor as a `Bounded`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tilefuzz.core.formats import Array
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.calculator import Calculator
from tilefuzz.oracles.bounds.interval import Bounded
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.ops.elementwise import FUNCTIONS, Function, relative_error

Rule = Callable[..., Bounded]
Dims = int | Sequence[int] | None
aten = torch.ops.aten
_number = Bounded.constant


def _on_arrays(function: Callable[..., Any], *rest: Any, **options: Any) -> Callable[..., Array]:
    """Returns a torch function as one on numpy arrays, with these further arguments bound."""
    return lambda *arrays: function(*map(torch.tensor, arrays), *rest, **options).numpy()


def _along(reduction: Callable[..., Any], dim: Dims, keepdim: bool) -> Callable[[Array], Array]:
    axis: int | tuple[int, ...] | None = None
    if isinstance(dim, int):
        axis = dim
    elif dim:
        axis = tuple(dim)
    return lambda x: np.asarray(reduction(x, axis if x.ndim else None, keepdims=keepdim))


def _scaled(calc: Calculator, a: Any, alpha: float) -> Bounded:
    return _number(a) if alpha == 1 else calc.multiply(_number(a), _number(alpha))


def _divide(calc: Calculator, a: Any, b: Any, rounding_mode: str | None = None) -> Bounded:
    a, b = _number(a), _number(b)
    quotient = calc.divide(a, b)
    if rounding_mode is None:
        return quotient
    return _stepped(np.floor if rounding_mode == "floor" else np.trunc, calc, quotient)


def _stepped(function: Callable[[Array], Array], calc: Calculator, a: Bounded) -> Bounded:
    return calc.extreme(function, a)


def _power(calc: Calculator, base: Any, exponent: Any) -> Bounded:
    """Returns a power, which a kernel computes by multiplying, or else as 2^(y·log x)."""
    base, exponent = _number(base), _number(exponent)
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


def _function(function: Function, **shape: float) -> Rule:
    return lambda calc, a: calc.apply(function, a, **shape)


def _like(name: str, exact: Callable[..., Array], **shape: float) -> Rule:
    """Returns the rule for a function that has the error of the built-in function `name`."""
    return _function(replace(FUNCTIONS[name], exact=exact), **shape)


def _relative(name: str, exact: Callable[..., Array], **shape: float) -> Rule:
    return _function(Function(exact, relative_error(name)), **shape)


def _wave(exact: Callable[..., Array]) -> Rule:
    return _function(replace(FUNCTIONS["sin"], exact=exact), slope=1.0)


def _compare(relation: Callable[[Array, Array], Array], calc: Calculator, a: Bounded, b: Any) -> Bounded:
    """Compares a tensor with `b`. A kernel may hold a threshold in the input dtype."""
    return calc.compare(relation, a, _number(b, calc.storage))


def _logical(function: Callable[..., Array], calc: Calculator, *operands: Bounded) -> Bounded:
    unsure = sum(operand.error for operand in operands) > 0
    value = np.asarray(function(*(operand.value != 0 for operand in operands)))
    return Bounded(value, np.broadcast_to(unsure, value.shape).astype(np.float64))


def _any(
    reduction: Callable[..., Any], calc: Calculator, a: Bounded, dim: Dims = None, keepdim: bool = False
) -> Bounded:
    return Bounded(_along(reduction, dim, keepdim)(a.value != 0), _along(np.any, dim, keepdim)(a.error > 0) * 1.0)


def _clamp(calc: Calculator, a: Bounded, min: Any = None, max: Any = None) -> Bounded:
    for limit, pick in ((min, np.maximum), (max, np.minimum)):
        if limit is not None:
            a = calc.extreme(pick, a, _number(limit))
    return a


def _sum(calc: Calculator, a: Bounded, dim: Dims = None, keepdim: bool = False) -> Bounded:
    return calc.sum(_along(np.sum, dim, keepdim), a)


def _mean(calc: Calculator, a: Bounded, dim: Dims = None, keepdim: bool = False, *, fewer: float = 0) -> Bounded:
    total = _sum(calc, a, dim, keepdim)
    return calc.divide(total, _number(max(a.value.size / max(total.value.size, 1) - fewer, 0)))


def _variance(
    calc: Calculator, a: Bounded, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *,
    correction: float | None = None,
) -> Bounded:  # fmt: skip
    if isinstance(dim, bool):  # var(x, unbiased)
        return _variance(calc, a, None, dim)
    squares = _power(calc, calc.add(a, -_mean(calc, a, dim, True)), 2)
    return _mean(calc, squares, dim, keepdim, fewer=int(unbiased) if correction is None else correction)


def _softmax(calc: Calculator, a: Bounded, dim: int, *_: Any) -> Bounded:
    return calc.softmax(a.moved(lambda x: x.swapaxes(dim, -1))).moved(lambda x: x.swapaxes(dim, -1))


def _log_sum_exp(calc: Calculator, a: Bounded, dim: Dims, keepdim: bool = False) -> Bounded:
    """Returns the log-sum-exp.

    The scores' errors count once, through the function itself, and not once more through the maximum.
    """

    def exact(x: Array) -> Array:
        return _along(np.logaddexp.reduce, dim, True)(x)

    a, maximum = calc.as_score(a), Bounded(_along(np.max, dim, True)(a.value), np.zeros(1))
    shifted = calc.add(replace(a, error=np.zeros_like(a.error)), -maximum)
    result = calc.add(RULES["log"](calc, _sum(calc, calc.exp(shifted), dim, True)), maximum)
    error = result.error + calc.extreme(exact, a).error
    return Bounded(result.value, error, replace(result.lineage, is_weight=False)).moved(_along(np.max, dim, keepdim))


def _log_cumulative_sum_exp(calc: Calculator, a: Bounded, dim: int) -> Bounded:
    """Returns the running log-sum-exp. Each step is an exponential, a logarithm and an addition."""
    result = calc.extreme(partial(np.logaddexp.accumulate, axis=dim), calc.as_score(a))
    step = 2 * calc.arithmetic.error_of("exp", "log") + calc.arithmetic.sum_error(4) + calc.arithmetic.roundoff
    own = step * np.cumsum(np.ones_like(a.value), dim) * (1 + np.maximum.accumulate(result.size, dim))
    return Bounded(result.value, result.error + own, replace(a.lineage, is_computed=True))


def _scatter_add(
    function: Any, calc: Calculator, a: Bounded, dim: int, index: Bounded, source: Bounded, alpha: float = 1
) -> Bounded:
    zeros, places = torch.zeros(a.value.shape, dtype=torch.float64), torch.tensor(index.value).long()
    total = calc.sum(lambda x: function(zeros, dim, places, torch.tensor(x)).numpy(), _scaled(calc, source, alpha))
    return calc.add(a, replace(total, error=total.error + (np.inf if index.error.any() else 0.0)))


def _convolution(calc: Calculator, a: Bounded, weight: Bounded, bias: Bounded | None, *rest: Any) -> Bounded:
    result = calc.bilinear(_on_arrays(aten.convolution, None, *rest), a, weight)
    return result if bias is None else calc.add(result, bias.moved(lambda x: x.reshape(-1, *[1] * (a.value.ndim - 2))))


def _vector_product(calc: Calculator, a: Bounded, b: Bounded) -> Bounded:
    result = calc.matmul(a.moved(np.atleast_2d), b.moved(lambda x: x[:, None]))
    return result.moved(lambda x: x.reshape(a.value.shape[:-1]))


_RELATIONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_LOGIC = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not}
_STEPS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint, "sign": np.sign, "sgn": np.sign}

RULES: dict[str, Rule] = {
    "add": lambda calc, a, b, alpha=1: calc.add(_number(a), _scaled(calc, b, alpha)),
    "sub": lambda calc, a, b, alpha=1: calc.add(_number(a), -_scaled(calc, b, alpha)),
    "rsub": lambda calc, a, b, alpha=1: calc.add(_number(b), -_scaled(calc, a, alpha)),
    "mul": lambda calc, a, b: calc.multiply(_number(a), _number(b)),
    "div": _divide,
    "reciprocal": lambda calc, a: calc.divide(_number(1), a),
    "neg": lambda calc, a: -a,
    "abs": lambda calc, a: replace(a, value=np.abs(a.value)),
    "pow": _power,
    "exp": Calculator.exp,
    "exp2": lambda calc, a: calc.exp(calc.multiply(a, _number(math.log(2)))),
    "sigmoid": lambda calc, a: calc.apply(FUNCTIONS["sigmoid"], calc.as_score(a)),
    **{name: _function(FUNCTIONS[name]) for name in ("log", "sqrt", "rsqrt", "tanh")},
    **{name: _like("log", getattr(np, name)) for name in ("log2", "log10", "log1p")},
    **{name: _wave(getattr(np, name)) for name in ("sin", "cos")},
    **{name: _relative("erf", _on_arrays(getattr(torch, name))) for name in ("erf", "atan", "asinh")},
    **{name: _like("exp", getattr(np, name), turns_at=0.0) for name in ("sinh", "cosh")},
    "expm1": _like("exp", np.expm1),
    **{name: partial(_stepped, function) for name, function in _STEPS.items()},
    **{name: partial(_compare, relation) for name, relation in _RELATIONS.items()},
    **{f"{kind}_{name}": partial(_logical, ufunc) for name, ufunc in _LOGIC.items() for kind in ("logical", "bitwise")},
    "isnan": lambda calc, a: Bounded(np.isnan(a.value), np.isinf(a.error) * 1.0),
    "any": partial(_any, np.any),
    "all": partial(_any, np.all),
    "where": lambda calc, condition, a, b: calc.select(condition, _number(a), _number(b)),
    "masked_fill": lambda calc, a, mask, value: calc.select(mask, _number(value), a),
    "maximum": lambda calc, a, b: calc.extreme(np.maximum, a, b),
    "minimum": lambda calc, a, b: calc.extreme(np.minimum, a, b),
    "clamp": _clamp,
    "relu": lambda calc, a: _clamp(calc, a, 0),
    "amax": lambda calc, a, dim=None, keepdim=False: calc.extreme(_along(np.max, dim, keepdim), a),
    "amin": lambda calc, a, dim=None, keepdim=False: calc.extreme(_along(np.min, dim, keepdim), a),
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "cumsum": lambda calc, a, dim: calc.sum(partial(np.cumsum, axis=dim), a),
    "prod": lambda calc, a, dim=None, keepdim=False: calc.product(_along(np.prod, dim, keepdim), a),
    "cumprod": lambda calc, a, dim: calc.product(partial(np.cumprod, axis=dim), a),
    "logcumsumexp": _log_cumulative_sum_exp,
    "index_add": partial(_scatter_add, torch.index_add),
    "scatter_add": partial(_scatter_add, torch.scatter_add),
    "softmax": _softmax,
    "_softmax": _softmax,
    "logsumexp": _log_sum_exp,
    "mm": Calculator.matmul,
    "bmm": Calculator.matmul,
    "mv": _vector_product,
    "dot": _vector_product,
    "convolution": _convolution,
}  # fmt: skip
# These give values and their indices. Ties have several right indices, so only the values can be judged.
SELECTIONS = ("max", "min", "sort", "topk", "cummax", "cummin", "kthvalue", "median")
INDICES = ("argmax", "argmin", "argsort")
# These only move elements, and so move their errors in the same way. Views are known from their schemas.
MOVES = (
    "clone", "cat", "stack", "repeat", "flip", "roll", "tril", "triu", "diag_embed", "constant_pad_nd", "_unsafe_view",
    "index", "index_select", "gather", "embedding", "masked_select", "index_put", "index_copy", "scatter",
    "select_scatter", "slice_scatter", "reflection_pad1d", "replication_pad1d", "repeat_interleave",
)  # fmt: skip
FACTORIES = (
    "arange", "linspace", "eye", "scalar_tensor", "empty_strided", "empty_permuted",
    *(form.format(name) for name in ("zeros", "ones", "full", "empty") for form in ("{}", "{}_like", "new_{}")),
)  # fmt: skip
