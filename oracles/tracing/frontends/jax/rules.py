"""The rules for JAX's primitives."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from tilefuzz.core.formats import Array
from tilefuzz.oracles.tracing import primitives, windows
from tilefuzz.oracles.tracing.graph import CannotBound
from tilefuzz.oracles.tracing.traced import Traced, contract
from tilefuzz.oracles.tracing.windows import Window


def _plain(rule: Any) -> Callable[..., Traced]:
    """Returns a rule that ignores its parameters, which only ask for an accuracy or a placement."""
    return lambda *operands, **_: rule(*operands)


def _scan(primitive: Any) -> Callable[..., Traced]:
    def rule(a: Traced, *, axis: int, reverse: bool) -> Traced:
        def turned(tensor: Traced) -> Traced:
            return tensor.moved(lambda ids: np.flip(ids, axis)) if reverse else tensor

        return turned(turned(a).along(primitive, axis))

    return rule


def _dot_general(a: Traced, b: Traced, *, dimension_numbers: Any, **_: Any) -> Traced:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_axes, b_axes = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for one, other in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        b_axes[other] = one
    free = [label for label in a_axes + b_axes if (label in a_axes) != (label in b_axes)]
    return contract(a, a_axes, b, b_axes, [*a_batch, *free])


def _spread(ids: Array, gaps: Sequence[int], fill: object) -> Array:
    """Returns an array with this many fill values between neighbours along each axis."""
    shape = [max(size + (size - 1) * gap, 0) for size, gap in zip(ids.shape, gaps, strict=True)]
    spread = np.full(shape, fill, ids.dtype)
    spread[tuple(slice(None, None, gap + 1) for gap in gaps)] = ids
    return spread


def _padded(ids: Array, fill: object, config: Sequence[tuple[int, int, int]]) -> Array:
    spread = _spread(ids, [gap for *_, gap in config], fill)
    padded = np.pad(spread, [(max(low, 0), max(high, 0)) for low, high, _ in config] or 0, constant_values=fill)  # type: ignore[call-overload]
    return np.asarray(padded[tuple(slice(max(-low, 0), high if high < 0 else None) for low, high, _ in config)])


def _convolution(x: Traced, weight: Traced, *, dimension_numbers: Any, batch_group_count: int, **given: Any) -> Traced:
    if batch_group_count != 1:
        raise CannotBound("jax.lax.conv_general_dilated with batch groups")
    x_order, weight_order, result_order = dimension_numbers
    spatial = [(*sides, step - 1) for sides, step in zip(given["padding"], given["lhs_dilation"], strict=True)]
    x = x.moved(lambda ids: _padded(ids.transpose(x_order), 0, [(0, 0, 0)] * 2 + spatial))
    weight = weight.moved(lambda ids: ids.transpose(weight_order))
    window = Window(weight.shape[2:], given["window_strides"], [(0, 0)] * len(spatial), given["rhs_dilation"])
    result = windows.convolution(x, weight, window, given["feature_group_count"])
    return result.moved(lambda ids: ids.transpose(np.argsort(result_order)))


def _pool(reduce: Callable[..., Traced], fill: float, x: Traced, **given: Any) -> Traced:
    window = Window(given["window_dimensions"], given["window_strides"], given["padding"], given["window_dilation"])
    spread = x.moved(lambda ids: _spread(ids, [step - 1 for step in given["base_dilation"]], x.lifted(fill).ids))
    return reduce(windows.windows_of(spread, window, fill), window.axes)


def _top_k(a: Traced, *, k: int, axis: int = -1, **_: Any) -> list[Traced]:
    values = a.sorted(axis, descending=True).moved(lambda ids: ids.take(range(k), axis))
    return [values, a.ranked(axis, k, descending=True, is_ordered=False)]


def _sort(keys: Traced, *others: Traced, dimension: int, num_keys: int, **_: Any) -> list[Traced]:
    if num_keys != 1:
        raise CannotBound("jax.lax.sort by several keys")
    order = keys.ranked(dimension, keys.shape[dimension], descending=False)

    def reordered(other: Traced) -> Traced:
        positions = np.indices(keys.shape, sparse=True)[dimension]
        if keys.graph.is_certain(other.ids) and (other.value == positions).all():  # as in argsort
            return order
        return other.moved(lambda ids: np.take_along_axis(ids, _integers(order), dimension))

    return [keys.sorted(dimension, descending=False), *map(reordered, others)]


def _select(which: Traced, *cases: Traced) -> Traced:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = (which if len(cases) == 2 else which.compare("eq", number)).choose(case, result)
    return result


def _round(a: Traced, *, rounding_method: Any) -> Traced:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return a.function("round")
    return a.function("sign") * (a.function("abs") + 0.5).function("floor")


RULES: dict[str, Callable[..., Traced | list[Traced]]] = {
    **{name: _plain(partial(Traced.function, name=name)) for name in primitives.FUNCTION_PRIMITIVES},
    **{name: lambda a, b, name=name: a.compare(name, b) for name in primitives.COMPARISONS},
    **{name: lambda a, *others, name=name: a.logic(name, *others) for name in primitives.LOGIC},
    **{
        name: _plain(rule)
        for name, rule in {
            "add": operator.add, "add_any": operator.add, "sub": operator.sub, "mul": operator.mul,
            "div": operator.truediv, "neg": operator.neg, "pow": operator.pow, "max": Traced.maximum,
            "min": Traced.minimum, "stop_gradient": Traced.without_gradient, "select_n": _select,
            "square": lambda a: a**2.0,
            "logistic": lambda a: a.function("sigmoid"),
            "exp2": lambda a: (a * math.log(2)).function("exp"),
            "tan": lambda a: a.function("sin") / a.function("cos"),
            "erfc": lambda a: 1.0 - a.function("erf"),
            "is_finite": lambda a: a.function("abs").compare("lt", math.inf),
            "clamp": lambda least, a, most: a.clamp(least, most),
        }.items()
    },
    "integer_pow": lambda a, y: a ** float(y),
    "round": _round,
    **{
        f"reduce_{name}": lambda a, axes, reduce=reduce, **_: reduce(a, axes)
        for name, reduce in {
            "sum": Traced.sum, "max": Traced.max, "min": Traced.min, "or": Traced.any, "and": Traced.all,
            "prod": lambda a, axes: a.reduce(primitives.PRODUCT, axes),
        }.items()
    },
    "argmax": lambda a, axes, **_: a.argmax(axes[0], False),
    "argmin": lambda a, axes, **_: a.argmax(axes[0], False, descending=False),
    "cumsum": _scan(primitives.CUMULATIVE_SUM),
    "cumprod": _scan(primitives.CUMULATIVE_PRODUCT),
    "cummax": _scan(primitives.CUMULATIVE_MAX),
    "cumlogsumexp": _scan(primitives.CUMULATIVE_LOG_SUM_EXP),
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_pool, Traced.sum, 0.0),
    "reduce_window_max": partial(_pool, Traced.max, -math.inf),
    "reduce_window_min": partial(_pool, Traced.min, math.inf),
    "top_k": _top_k,
    "sort": _sort,
}  # fmt: skip

ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "max": np.maximum, "min": np.minimum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "sign": np.sign,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b, "select_n": lambda which, *cases: np.choose(which, cases),
}  # fmt: skip


def _integers(tensor: Traced) -> Array:
    return tensor.graph.plain(tensor.ids).astype(np.int32)


def _on_ids(move: Callable[..., Array]) -> Callable[..., Traced]:
    return lambda equation, a: a.moved(lambda ids: move(ids, **equation.params))


def _broadcast(ids: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, ids.shape, strict=True))
    return np.broadcast_to(ids.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(ids: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return ids[tuple(map(slice, start_indices, limit_indices, strides or [1] * ids.ndim))]


def _block(a: Traced, starts: Sequence[Traced], sizes: Sequence[int]) -> tuple[slice, ...]:
    """Returns the block at these starts, moved so that it lies inside the tensor."""
    firsts = (
        np.clip(_integers(start), 0, length - size) for start, size, length in zip(starts, sizes, a.shape, strict=True)
    )
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update_slice(equation: Any, a: Traced, update: Traced, *starts: Traced) -> Traced:
    ids = a.ids.copy()
    ids[_block(a, starts, update.shape)] = update.ids
    return Traced(a.graph, ids)


def _gather(equation: Any, a: Traced, indices: Traced) -> Traced:
    fill, parameters = equation.params["fill_value"], dict(equation.params)
    if fill is not None:
        parameters["fill_value"] = int(a.lifted(fill).ids)
    return a.moved(lambda ids: np.asarray(equation.primitive.bind(ids, _integers(indices), **parameters)))


def _places(equation: Any, a: Traced, indices: Traced, updates: Traced) -> Array:
    """Returns the flat place in `a` of each update of a scatter, or -1 if it is dropped."""
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    single, windows = (*numbers.inserted_window_dims, *numbers.operand_batching_dims), iter(numbers.update_window_dims)
    sizes = tuple(1 if axis in single else updates.shape[next(windows)] for axis in range(a.ndim))
    positions = np.arange(a.ids.size, dtype=np.int32).reshape(a.shape)
    gather = jax.lax.GatherDimensionNumbers(*numbers)
    return np.asarray(jax.lax.gather(positions, _integers(indices), gather, sizes, mode=mode, fill_value=-1))


def _scatter(equation: Any, a: Traced, indices: Traced, updates: Traced) -> Traced:
    ids, places = a.ids.flatten(), _places(equation, a, indices, updates)
    ids[places[places >= 0]] = updates.ids[places >= 0]
    return Traced(a.graph, ids.reshape(a.shape))


def _split(equation: Any, a: Traced) -> list[Traced]:
    parts = np.split(a.ids, np.cumsum(equation.params["sizes"])[:-1], equation.params["axis"])
    return [Traced(a.graph, part) for part in parts]


def _joined(join: Callable[..., Array], axis: str) -> Callable[..., Traced]:
    return lambda equation, *parts: Traced(parts[0].graph, join([part.ids for part in parts], equation.params[axis]))


def _reshape(ids: Array, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> Array:
    return (ids if dimensions is None else ids.transpose(dimensions)).reshape(new_sizes)


def _unstack(equation: Any, a: Traced) -> list[Traced]:
    return [Traced(a.graph, np.asarray(part)) for part in np.moveaxis(a.ids, equation.params["axis"], 0)]


def _scatter_add(equation: Any, a: Traced, indices: Traced, updates: Traced) -> Traced:
    return a + updates.summed_into(_places(equation, a, indices, updates), a.shape)


def _pad(equation: Any, a: Traced, fill: Traced) -> Traced:
    return a.moved(lambda ids: _padded(ids, fill.ids, equation.params["padding_config"]))


_IDENTITIES = ("copy", "name", "device_put", "sharding_constraint", "optimization_barrier")
# These take the equation and its operands, and move elements.
MOVES: dict[str, Callable[..., Traced | list[Traced]]] = {
    **dict.fromkeys(_IDENTITIES, lambda _, *tensors: list(tensors)),
    "reshape": _on_ids(_reshape),
    "squeeze": _on_ids(lambda ids, dimensions: ids.squeeze(tuple(dimensions))),
    "transpose": _on_ids(lambda ids, permutation: ids.transpose(permutation)),
    "rev": _on_ids(lambda ids, dimensions: np.flip(ids, dimensions)),
    "tile": _on_ids(lambda ids, reps: np.tile(ids, reps)),
    "broadcast_in_dim": _on_ids(_broadcast),
    "slice": _on_ids(_slice),
    "split": _split,
    "unstack": _unstack,
    "concatenate": _joined(np.concatenate, "dimension"),
    "stack": _joined(np.stack, "axis"),
    "pad": _pad,
    "dynamic_slice": lambda equation, a, *starts: a[_block(a, starts, equation.params["slice_sizes"])],
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter_add,
}
