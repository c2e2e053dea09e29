"""ATen operations in terms of simpler ones, where torch has no decomposition, or one unlike any kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        # As in torch, a query that sees no key gives 0.
        is_empty = (~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf).all(-1, True)
        weights = scores.masked_fill(is_empty, 0.0).softmax(-1).masked_fill(is_empty, 0.0)
    return torch.dropout(weights, dropout_p, True) @ v


def _copysign(x: Tensor, sign: Tensor | float) -> Tensor:
    return torch.where(torch.as_tensor(sign).signbit(), -x.abs(), x.abs())


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float, *_: Any,
) -> Tensor:  # fmt: skip
    dims, per_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    mean, variance = running_mean, running_var
    if training or mean is None or variance is None:
        mean, variance = x.mean(dims), x.var(dims, correction=0).clamp(min=0)
        if running_mean is not None and running_var is not None:
            count = x.numel() / x.shape[1]
            running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
            running_var.copy_(running_var * (1 - momentum) + variance * (momentum * count / max(count - 1, 1)))
    x = (x - mean.view(per_channel)) * (variance + eps).rsqrt().view(per_channel)
    x = x if weight is None else x * weight.view(per_channel)
    return x if bias is None else x + bias.view(per_channel)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped, per_channel = x.unflatten(1, (groups, -1)), (-1, *[1] * (x.ndim - 2))
    x = _layer_norm(grouped, grouped.shape[2:], eps=eps).flatten(1, 2)
    x = x if weight is None else x * weight.view(per_channel)
    return x if bias is None else x + bias.view(per_channel)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    *_: Any,
) -> Tensor:  # fmt: skip
    dims = list(range(-len(shape), 0))
    x = (x - x.mean(dims, True)) * (x.var(dims, correction=0, keepdim=True).clamp(min=0) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    # Without an eps, torch takes that of the dtype which it computes in.
    x = x * (x.square().mean(list(range(-len(shape), 0)), True) + (2.0**-23 if eps is None else eps)).rsqrt()
    return x if weight is None else x * weight


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Computes log(1 + eˣ) as kernels write it, so the error is in units of 1, as gelu's is in units of x."""
    scaled = x * beta
    return torch.where(scaled > threshold, x, (1 + scaled.clamp(max=threshold).exp()).log() / beta)


def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return scale * (x.relu() + alpha * ((x.clamp(max=0) * input_scale).exp() - 1))


def _paired_with_mean(statistic: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def with_mean(x: Tensor, dim: Any = None, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
        keepdim = options.get("keepdim", bool(rest[1:] and rest[1]))
        return statistic(x, dim, *rest, **options), x.mean(None if isinstance(dim, bool) else dim, keepdim)

    return with_mean


def _std(*arguments: Any, **options: Any) -> Tensor:
    return torch.var(*arguments, **options).clamp(min=0).sqrt()


COMPOSED: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "softplus": _softplus,
    "elu": _elu,
    "log_sigmoid": lambda x: x.clamp(max=0) - (1 + (-x.abs()).exp()).log(),
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "std": _std,
    "var_mean": _paired_with_mean(torch.var),
    "std_mean": _paired_with_mean(_std),
    "tan": lambda x: x.sin() / x.cos(),
    "erfc": lambda x: 1 - x.erf(),
    "fmax": torch.maximum,
    "fmin": torch.minimum,
    "copysign": _copysign,
    "clamp_min": lambda x, least: x.clamp(min=least),
    "clamp_max": lambda x, most: x.clamp(max=most),
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "remainder": lambda a, b: a - b * torch.div(a, b, rounding_mode="floor"),
    "fmod": lambda a, b: a - b * torch.div(a, b, rounding_mode="trunc"),
    "fill": lambda x, value: torch.as_tensor(value, dtype=torch.float64).expand(x.shape),
    "zero": torch.zeros_like,
    "copy": lambda x, source, *_: source.expand(x.shape),
}
