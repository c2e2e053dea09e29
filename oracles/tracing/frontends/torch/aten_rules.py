"""The ATen operations that have a rule of their own. torch decomposes most others into these.

A rule takes the operation's arguments, with each tensor as a `Traced`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tilefuzz.oracles.tracing import primitives, windows
from tilefuzz.oracles.tracing.traced import Axes, Traced
from tilefuzz.oracles.tracing.windows import Window


@dataclass(frozen=True)
class Indices:
    """Marks a result that is int64, whatever its operands are."""

    traced: Traced


def _axes(dim: Axes) -> Axes:
    return None if dim == [] else dim


def _scaled(a: Any, alpha: float) -> Any:
    return a if alpha == 1 else a * alpha


def _divide(a: Traced, b: Any, rounding_mode: str | None = None) -> Traced:
    quotient: Traced = a / b
    return quotient if rounding_mode is None else quotient.function(rounding_mode)


def _variance(
    a: Traced, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Traced:
    if isinstance(dim, bool):  # var(x, unbiased)
        return _variance(a, None, dim)
    return a.variance(_axes(dim), keepdim, fewer=int(unbiased) if correction is None else correction)


def _reduction(reduce: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda a, dim=None, keepdim=False: reduce(a, _axes(dim), keepdim)


def _along(primitive: Any) -> Callable[..., Traced]:
    return lambda a, dim, *_: a.along(primitive, dim)


def _extreme(descending: bool, a: Traced, dim: int | None = None, keepdim: bool = False) -> Any:
    values = (a.max if descending else a.min)(dim, keepdim)
    return values if dim is None else (values, Indices(a.argmax(dim, keepdim, descending=descending)))


def _first(a: Traced, dim: int, k: int, descending: bool, is_ordered: bool = True) -> tuple[Traced, Indices]:
    """Returns the first k values in sorted order, and their indices."""
    if not 0 <= k <= a.shape[dim]:
        raise RuntimeError("selected index k out of range")
    values = a.sorted(dim, descending=descending).moved(lambda ids: ids.take(range(k), dim))
    return values, Indices(a.ranked(dim, k, descending=descending, is_ordered=is_ordered))


def _sort(a: Traced, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Traced, Indices]:
    return _first(a, dim, a.shape[dim], descending)


def _kth_value(a: Traced, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Traced, Indices]:
    def last(tensor: Traced) -> Traced:
        return tensor.moved(lambda ids: ids.take([-1] if keepdim else -1, dim))

    values, indices = _first(a, dim, k, descending=False)
    return last(values), Indices(last(indices.traced))


def _median(a: Traced, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(a.reshape(-1), 0)[0]
    return _kth_value(a, (a.shape[dim] + 1) // 2, dim, keepdim)


def _with_unknown_indices(values: Traced) -> tuple[Traced, Indices]:
    return values, Indices(Traced(values.graph, values.graph.constant(0, np.inf)).broadcast_to(values.shape))


def _add_at(gather: Any, a: Traced, dim: int, index: Traced, source: Traced, alpha: float = 1) -> Traced:
    positions = torch.from_numpy(a.graph.plain(index.ids)).long()
    places = gather(torch.arange(a.ids.size).view(a.shape), dim, positions).numpy()
    terms: Traced = _scaled(source[tuple(map(slice, places.shape))], alpha)
    return a + terms.summed_into(places, a.shape)


def _listed(given: int | Sequence[int], rank: int) -> list[int]:
    return list(np.broadcast_to(given, rank).tolist())


def _convolution(
    x: Traced, weight: Traced, bias: Traced | None, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int, *_: Any,
) -> Traced:  # fmt: skip
    rank = weight.ndim - 2
    sides = [(side, side) for side in _listed(padding, rank)]
    window = Window(weight.shape[2:], _listed(stride, rank), sides, _listed(dilation, rank))
    if transposed:
        result = windows.transposed_convolution(x, weight, window, groups, _listed(output_padding, rank))
    else:
        result = windows.convolution(x, weight, window, groups)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _pool_window(rank: int, x: Traced, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Window:
    sizes, strides, sides, dilations = (_listed(given, rank) for given in (size, stride or size, padding, dilation))
    paddings = []
    for length, width, step, side, spacing in zip(x.shape[-rank:], sizes, strides, sides, dilations, strict=True):
        room = length + 2 * side - spacing * (width - 1) - 1
        has_another = ceil_mode and room % step and (room // step + 1) * step < length + side
        paddings.append((side, side + (-room % step if has_another else 0)))
    return Window(sizes, strides, paddings, dilations)


def _max_pool(
    rank: int, x: Traced, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Traced:
    window = _pool_window(rank, x, size, stride, padding, dilation, ceil_mode)
    return windows.windows_of(x, window, -math.inf).max(window.axes)


def _average_pool(
    rank: int, x: Traced, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Traced:  # fmt: skip
    window = _pool_window(rank, x, size, stride, padding, 1, ceil_mode)
    counted = np.pad(
        np.ones(x.shape[-rank:]), [(side, side) for side, _ in window.padding], constant_values=count_include_pad
    )
    beyond = window._replace(padding=[(0, after - side) for side, after in window.padding])
    counts = beyond.over(counted, 0).sum(tuple(window.axes))
    return windows.windows_of(x, window).sum(window.axes) / (divisor_override or counts)


def _adaptive_average_pool(rank: int, x: Traced, sizes: Any) -> Traced:
    elements, counts = windows.adaptive_windows(x, _listed(sizes, rank), 0.0)
    return elements.sum(range(-rank, 0)) / counts


def _adaptive_max_pool(rank: int, x: Traced, sizes: Any) -> tuple[Traced, Indices]:
    return _with_unknown_indices(windows.adaptive_windows(x, _listed(sizes, rank), -math.inf)[0].max(range(-rank, 0)))


def _with_indices(rule: Callable[..., Traced]) -> Callable[..., tuple[Traced, Indices]]:
    return lambda *arguments: _with_unknown_indices(rule(*arguments))


RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: -_scaled(a, alpha) + b,
    "mul": Traced.__mul__,
    "div": _divide,
    "reciprocal": lambda a: 1.0 / a,
    "neg": Traced.__neg__,
    "pow": Traced.__pow__,
    "exp2": lambda a: (a * math.log(2)).function("exp"),
    **{name: partial(Traced.function, name=name) for name in primitives.FUNCTION_PRIMITIVES},
    "sgn": lambda a: a.function("sign"),
    **{name: lambda a, b, name=name: a.compare(name, b) for name in primitives.COMPARISONS},
    **{
        f"{kind}_{name}": lambda a, *others, name=name: a.logic(name, *others)
        for name in primitives.LOGIC for kind in ("logical", "bitwise")
    },
    "where": Traced.choose,
    "masked_fill": lambda a, mask, value: mask.choose(value, a),
    "tril": Traced.lower_triangle,
    "triu": Traced.upper_triangle,
    "maximum": Traced.maximum,
    "minimum": Traced.minimum,
    "clamp": lambda a, min=None, max=None: a.clamp(min, max),
    "relu": lambda a: a.maximum(0.0),
    **{name: _reduction(getattr(Traced, name)) for name in ("any", "all", "sum", "mean")},
    "amax": _reduction(Traced.max),
    "amin": _reduction(Traced.min),
    "prod": _reduction(lambda a, *where: a.reduce(primitives.PRODUCT, *where)),
    "logsumexp": _reduction(lambda a, *where: a.reduce(primitives.LOG_SUM_EXP, *where)),
    "var": _variance,
    "cumsum": _along(primitives.CUMULATIVE_SUM),
    "cumprod": _along(primitives.CUMULATIVE_PRODUCT),
    "logcumsumexp": _along(primitives.CUMULATIVE_LOG_SUM_EXP),
    **dict.fromkeys(("softmax", "_softmax"), _along(primitives.SOFTMAX)),
    **dict.fromkeys(("log_softmax", "_log_softmax"), _along(primitives.LOG_SOFTMAX)),
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": lambda a, dim=None, keepdim=False: Indices(a.argmax(dim, keepdim)),
    "argmin": lambda a, dim=None, keepdim=False: Indices(a.argmax(dim, keepdim, descending=False)),
    "topk": lambda a, k, dim=-1, largest=True, sorted=True: _first(a, dim, k, largest, is_ordered=False),
    "sort": _sort,
    "kthvalue": _kth_value,
    "median": _median,
    "cummax": _with_indices(_along(primitives.CUMULATIVE_MAX)),
    "cummin": _with_indices(lambda a, dim: -(-a).along(primitives.CUMULATIVE_MAX, dim)),
    "index_add": partial(_add_at, torch.index_select),
    "scatter_add": partial(_add_at, torch.gather),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), Traced.__matmul__),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **{
        form.format(rank): rule
        for rank in (1, 2, 3)
        for form, rule in (
            ("max_pool{}d", partial(_max_pool, rank)),
            ("max_pool{}d_with_indices", _with_indices(partial(_max_pool, rank))),
            ("avg_pool{}d", partial(_average_pool, rank)),
            ("adaptive_avg_pool{}d", partial(_adaptive_average_pool, rank)),
            ("_adaptive_avg_pool{}d", partial(_adaptive_average_pool, rank)),
            ("adaptive_max_pool{}d", partial(_adaptive_max_pool, rank)),
        )
    },
}  # fmt: skip
# These only move elements, and so move their ids in the same way. Views are known from their schemas.
MOVES = (
    "clone", "cat", "stack", "repeat", "flip", "roll", "diag_embed", "constant_pad_nd", "_unsafe_view", "index",
    "_unsafe_index", "index_select", "gather", "embedding", "masked_select", "index_put", "index_copy", "scatter",
    "select_scatter", "slice_scatter", "masked_scatter", "repeat_interleave", "take", "pixel_shuffle",
    "channel_shuffle",
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
)  # fmt: skip
FACTORIES = (
    "arange", "linspace", "eye", "scalar_tensor", "empty_strided", "empty_permuted",
    *(form.format(name) for name in ("zeros", "ones", "full", "empty") for form in ("{}", "{}_like", "new_{}")),
)  # fmt: skip
