"""The rules for numpy's ufuncs and functions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tilefuzz.oracles.tracing import primitives
from tilefuzz.oracles.tracing.frontends.numpy.array import (
    TracedArray,
    common_dtype,
    traced_arrays_in,
    with_plain_arrays,
)
from tilefuzz.oracles.tracing.graph import CannotBound, Graph
from tilefuzz.oracles.tracing.traced import Traced, contract, format_for, is_float

_RELATIONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_RENAMED = {"absolute": "abs", "fabs": "abs", "rint": "round", "expit": "sigmoid"}
_RENAMED |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_ON_BITS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


def _pair(a: Traced, b: Traced) -> Traced:
    return Traced(a.graph, np.stack(np.broadcast_arrays(a.ids, b.ids), -1))


_UFUNCS: dict[str, Callable[..., Traced]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "negative": operator.neg, "power": operator.pow, "float_power": operator.pow, "matmul": operator.matmul,
    "positive": lambda a: a,
    "square": lambda a: a**2.0,
    "reciprocal": lambda a: 1.0 / a,
    "exp2": lambda a: (a * math.log(2)).function("exp"),
    "tan": lambda a: a.function("sin") / a.function("cos"),
    "erfc": lambda a: 1.0 - a.function("erf"),
    "hypot": lambda a, b: (a * a + b * b).function("sqrt"),
    "floor_divide": lambda a, b: (a / b).function("floor"),
    "remainder": lambda a, b: a - b * (a / b).function("floor"),
    "logaddexp": lambda a, b: _pair(a, b).reduce(primitives.LOG_SUM_EXP, -1),
    "copysign": lambda a, b: b.function("signbit").choose(-a.function("abs"), a.function("abs")),
    "isinf": lambda a: a.function("abs").compare("eq", math.inf),
    "isfinite": lambda a: a.function("abs").compare("lt", math.inf),
    **dict.fromkeys(("maximum", "fmax"), Traced.maximum),
    **dict.fromkeys(("minimum", "fmin"), Traced.minimum),
    **{name: partial(Traced.function, name=name) for name in primitives.FUNCTION_PRIMITIVES},
    **{name: partial(Traced.function, name=own) for name, own in _RENAMED.items()},
    **{name: lambda a, b, own=own: a.compare(own, b) for name, own in _RELATIONS.items()},
    **{f"logical_{name}": lambda a, *others, name=name: a.logic(name, *others) for name in primitives.LOGIC},
}  # fmt: skip
_UFUNC_METHODS = {
    ("add", "reduce"): "sum", ("multiply", "reduce"): "prod", ("maximum", "reduce"): "max",
    ("minimum", "reduce"): "min",
    ("add", "accumulate"): "cumsum", ("multiply", "accumulate"): "cumprod",
}  # fmt: skip


def _is_certain(graph: Graph, values: Any) -> bool:
    return all(not array.is_float and graph.is_certain(array.ids) for array in traced_arrays_in(values))


def call_ufunc(graph: Graph, ufunc: Any, method: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    name, (out,) = ufunc.__name__, options.pop("out", (None,))
    if (name, method) in _UFUNC_METHODS:
        result = getattr(np, _UFUNC_METHODS[name, method])(*operands, **{"axis": 0, **options})
    elif (name, method) == ("add", "at") and isinstance(into := operands[0], TracedArray):
        places = np.arange(into.size).reshape(into.shape)[with_plain_arrays(operands[1])]
        into.ids[...] = (
            into.traced + TracedArray.lifted(graph, operands[2]).traced.summed_into(places, into.shape)
        ).ids
        return None
    elif method == "outer":
        result = ufunc(np.reshape(operands[0], np.shape(operands[0]) + (1,) * np.ndim(operands[1])), operands[1])
    elif method == "__call__":
        result = _called(graph, ufunc, operands, options.get("dtype"))
    else:
        raise CannotBound(f"numpy.{name}.{method}")
    if out is None:
        return result
    out[...] = np.where(options["where"], result, out) if "where" in options else result
    return out


def _called(graph: Graph, ufunc: Any, operands: Sequence[Any], dtype: Any) -> Any:
    ones = [np.ones((1, 1), operand.dtype) if hasattr(operand, "dtype") else operand for operand in operands]
    dtype = np.dtype(dtype or ufunc(*ones).dtype)
    name = _ON_BITS.get(ufunc.__name__, ufunc.__name__) if dtype.kind == "b" else ufunc.__name__
    has_floats = any(is_float(np.asarray(one).dtype.name) for one in ones)
    is_whole = not (has_floats or is_float(dtype.name))
    if is_whole and (name not in _UFUNCS or _is_certain(graph, operands)):
        return TracedArray.lifted(graph, ufunc(*with_plain_arrays(operands)))
    if name not in _UFUNCS:
        raise CannotBound(f"numpy.{name}")
    traced = [TracedArray.lifted(graph, operand).traced for operand in operands]
    if graph.rounds_as_written and "power" not in name:  # numpy gives a Python number the array's dtype
        format = format_for(dtype.name)
        traced = [x.kept_in(format) if type(given) is float else x for x, given in zip(traced, operands, strict=True)]
    with graph.in_integers(is_whole):
        return TracedArray.of(_UFUNCS[name](*traced), dtype)


def _reduction(reduce: Callable[..., Traced], *, has_dtype: bool = True) -> Callable[..., Traced]:
    def rule(a: Traced, axis: Any = None, *rest: Any, keepdims: bool = False, dtype: Any = None) -> Traced:
        return reduce(a, axis, keepdims or any(rest[1 + has_dtype :]))

    return rule


def _extreme(reduce: Callable[..., Traced], combine: Callable[..., Traced]) -> Callable[..., Traced]:
    def rule(a: Traced, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None) -> Traced:
        return reduce(a, axis, keepdims) if initial is None else combine(reduce(a, axis, keepdims), initial)

    return rule


def _variance(a: Traced, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    return a.variance(axis, keepdims, fewer=ddof)


def _scan(primitive: Any) -> Callable[..., Traced]:
    return lambda a, axis=None, dtype=None: (a.reshape(-1) if axis is None else a).along(primitive, axis or 0)


def _norm(a: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    if ord not in (None, "fro") and not (ord in (1, 2) and (isinstance(axis, int) or a.ndim == 1)):
        raise CannotBound(f"numpy.linalg.norm with ord={ord}")
    return a.function("abs").sum(axis, keepdims) if ord == 1 else (a**2.0).sum(axis, keepdims).function("sqrt")


def _tensordot(a: Traced, b: Any, axes: Any = 2) -> Traced:
    b = a.lifted(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    a_axes, b_axes = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for one, other in zip(left, right, strict=True):
        b_axes[other] = a_axes[one]
    return contract(
        a, a_axes, b, b_axes, [label for label in a_axes + b_axes if (label in a_axes) != (label in b_axes)]
    )


def _einsum(subscripts: str, tensors: list[Traced]) -> Traced:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = list(zip(given.split(","), tensors, strict=True))

    def labels_of(term: str, ellipsis: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-ellipsis, 0) if dots else ()), *after]

    labelled = [(tensor, labels_of(term, tensor.ndim - len(term) + 3)) for term, tensor in terms]
    if any(len(set(labels)) != tensor.ndim for tensor, labels in labelled):
        raise CannotBound(f"numpy.einsum with {subscripts!r}", "it repeats a label in one operand")
    once = "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    dotted = {label for _, labels in labelled for label in labels if isinstance(label, int)}
    output = labels_of(wanted if arrow else f"...{once}", len(dotted))
    result, labels = labelled[0]
    for position, (tensor, own) in enumerate(labelled[1:], 2):
        later = {*output, *(label for _, others in labelled[position:] for label in others)}
        kept = [label for label in dict.fromkeys(labels + own) if label in later or (label in labels) != (label in own)]
        result, labels = contract(result, labels, tensor, own, kept), kept
    if unwanted := [axis for axis, label in enumerate(labels) if label not in output]:
        result, labels = result.sum(unwanted), [label for label in labels if label in output]
    return result.moved(lambda ids: ids.transpose([labels.index(label) for label in output]))


def _round(a: Traced, decimals: int = 0) -> Traced:
    return (a * 10.0**decimals).function("round") / 10.0**decimals if decimals else a.function("round")


def _difference(a: Traced, *, axis: int = -1) -> Traced:
    return a.moved(lambda ids: np.delete(ids, 0, axis)) - a.moved(lambda ids: np.delete(ids, -1, axis))


def _nan_to_num(a: Traced, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    for value, replacement in ((math.inf, posinf), (-math.inf, neginf)):
        a = a if replacement is None else a.compare("eq", value).choose(replacement, a)
    return a.function("isnan").choose(nan, a)


# Each takes its function's arguments, with the first and every other traced array as a `Traced`.
_FUNCTIONS: dict[str, Callable[..., Traced]] = {
    "sum": _reduction(Traced.sum),
    "mean": _reduction(Traced.mean),
    "prod": _reduction(lambda a, *where: a.reduce(primitives.PRODUCT, *where)),
    "any": _reduction(Traced.any, has_dtype=False),
    "all": _reduction(Traced.all, has_dtype=False),
    **dict.fromkeys(("max", "amax"), _extreme(Traced.max, Traced.maximum)),
    **dict.fromkeys(("min", "amin"), _extreme(Traced.min, Traced.minimum)),
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).maximum(0.0).function("sqrt"),
    "norm": _norm,
    "cumsum": _scan(primitives.CUMULATIVE_SUM),
    "cumprod": _scan(primitives.CUMULATIVE_PRODUCT),
    "argmax": lambda a, axis=None, keepdims=False: a.argmax(axis, keepdims),
    "argmin": lambda a, axis=None, keepdims=False: a.argmax(axis, keepdims, descending=False),
    "argsort": lambda a, axis=-1, kind=None, stable=None: a.ranked(axis, a.shape[axis], descending=False),
    "argpartition": lambda a, kth, axis=-1: a.ranked(axis, a.shape[axis], descending=False, is_ordered=False),
    "sort": lambda a, axis=-1, kind=None, stable=None: a.sorted(axis, descending=False),
    "where": Traced.choose,
    "clip": lambda a, a_min=None, a_max=None, min=None, max=None: a.clamp(a_min, a_max).clamp(min, max),
    **dict.fromkeys(("round", "around"), _round),
    "nan_to_num": _nan_to_num,
    "tril": Traced.lower_triangle,
    "triu": Traced.upper_triangle,
    "diff": _difference,
    "trace": lambda a: a.moved(np.diagonal).sum(-1),
    "dot": lambda a, b: _tensordot(a, b, ([-1], [-min(a.lifted(b).ndim, 2)])),
    "inner": lambda a, b: _tensordot(a, b, ([-1], [-1])),
    "outer": lambda a, b: a.reshape(-1, 1) * a.lifted(b).reshape(-1),
    "tensordot": _tensordot,
}  # fmt: skip
_GIVE_INDICES = ("argmax", "argmin", "argsort", "argpartition")
_GIVE_FLOATS = ("mean", "var", "std", "norm")
# These only move the elements of their first argument.
_MOVES = (
    "reshape", "transpose", "permute_dims", "matrix_transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims",
    "ravel",
    "copy", "broadcast_to", "tile", "repeat", "flip", "roll", "take", "take_along_axis", "diag", "diagonal", "split",
    "array_split", "unstack", "delete", "atleast_1d", "atleast_2d", "sliding_window_view", "pad",
)  # fmt: skip
_JOINS = ("concatenate", "concat", "stack", "vstack", "hstack", "dstack", "column_stack")
_LIKE = ("zeros_like", "ones_like", "full_like", "empty_like")


def call_function(graph: Graph, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name in ("shape", "ndim", "size"):
        return function(args[0].ids, *args[1:])
    if name in _LIKE:
        like = np.empty(args[0].shape, args[0].dtype)
        return made_by(graph, function, (like, *args[1:]), kwargs)
    if name in _MOVES or name in _JOINS:
        return _moved(graph, function, args, kwargs)
    if name == "put_along_axis" and isinstance(args[0], TracedArray):
        ids = TracedArray.lifted(graph, args[2]).astype(args[0].dtype).ids
        return np.put_along_axis(args[0].ids, with_plain_arrays(args[1]), ids, *args[3:], **kwargs)
    if name == "astype":
        return args[0].astype(args[1])
    arrays = [arg for arg in args[name == "where" :] if hasattr(arg, "dtype") or (name == "where" and np.isscalar(arg))]
    dtype = np.dtype(kwargs.get("dtype") or common_dtype(arrays or [bool]))
    has_floats = any(array.is_float for array in traced_arrays_in(args)) or is_float(dtype.name) or name in _GIVE_FLOATS
    is_known = name == "einsum" or (name in _FUNCTIONS and (name != "where" or len(args) == 3))
    if not has_floats and (not is_known or _is_certain(graph, args)):
        return function(*with_plain_arrays(args), **kwargs)
    if not is_known:
        raise CannotBound(f"numpy.{name}")
    with graph.in_integers(not has_floats):
        if name == "einsum":
            result = _einsum(args[0], [TracedArray.lifted(graph, arg).traced for arg in args[1:]])
        else:
            first, *rest = (getattr(arg, "traced", arg) for arg in (TracedArray.lifted(graph, args[0]), *args[1:]))
            result = _FUNCTIONS[name](first, *rest, **{key: getattr(arg, "traced", arg) for key, arg in kwargs.items()})
    if name in _GIVE_INDICES or (name in ("sum", "cumsum") and not has_floats):
        dtype = np.dtype(np.int64)
    elif name in _GIVE_FLOATS and not is_float(dtype.name):
        dtype = np.dtype(np.float64)
    return TracedArray.of(result, np.dtype(bool) if name in ("any", "all") else dtype)


def _moved(graph: Graph, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_join = function.__name__ in _JOINS
    parts = [TracedArray.lifted(graph, part) for part in (args[0] if is_join else args[:1])]
    options = {key: with_plain_arrays(value) for key, value in kwargs.items()}
    if "constant_values" in options:
        options["constant_values"] = graph.constant(options["constant_values"])
    if function.__name__ == "pad" and [*args[2:], kwargs.get("mode")][0] in (
        "linear_ramp",
        "maximum",
        "mean",
        "median",
        "minimum",
    ):
        raise CannotBound("numpy.pad in that mode")
    ids = function([part.ids for part in parts] if is_join else parts[0].ids, *with_plain_arrays(args[1:]), **options)
    dtype = reduce(lambda one, other: common_dtype([one, other]), (part.dtype for part in parts))
    return (
        [TracedArray(graph, part, dtype) for part in ids]
        if isinstance(ids, list | tuple)
        else TracedArray(graph, ids, dtype)
    )


def made_by(graph: Graph, constructor: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls one of numpy's constructors. An array of floats comes back traced, so that it can be assigned to."""
    name = constructor.__name__
    if "array" in name and traced_arrays_in(args[:1]):
        given = TracedArray.lifted(graph, args[0])
        dtype = [*args[1:2], kwargs.get("dtype")][0] or given.dtype
        return given if name != "array" and given.dtype == dtype else given.astype(dtype)
    if name.startswith("full") and traced_arrays_in(args[1:2]):
        result = made_by(graph, constructor, (args[0], np.zeros((), args[1].dtype), *args[2:]), kwargs)
        result[...] = args[1]
        return result
    array = constructor(*args, **kwargs)
    if not is_float(array.dtype.name):
        return array
    ids = graph.constant(0.0, np.inf) if "empty" in name else graph.constant(array.astype(np.float64))
    return TracedArray.of(Traced(graph, ids).broadcast_to(array.shape), array.dtype)
