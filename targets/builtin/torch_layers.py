"""tilefuzz's own eager torch versions of the ops for which no library has a kernel that runs on a CPU.

They share no code with the oracles, and round to the input dtype where a model in torch does.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from tilefuzz.targets.declare import Kernel, target

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _model(op: str, **options: Any) -> Callable[[Kernel], Kernel]:
    return target(
        op, name=f"model.torch_{op}", framework="torch", device="cpu", runs_as="a model of a kernel", **options
    )


def _spans(offsets: Any) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(offsets.tolist()))


def _each(scales: Any, block: int, count: int, axis: int) -> Any:
    return scales.float().repeat_interleave(block, axis).narrow(axis, 0, count)


def _largest_in_blocks(x: Any, block: int) -> Any:
    from torch.nn.functional import pad

    return pad(x.float().abs(), (0, -x.shape[1] % block)).unflatten(1, (-1, block)).amax(-1)


@_model("varlen_attention")
def varlen_attention(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, scale: float, causal: bool) -> Any:
    """torch's scaled_dot_product_attention, called once for each sequence"""
    import torch

    results = []
    for queries, keys in zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True):
        query, key, value = (x.transpose(0, 1)[None] for x in (q[queries], k[keys], v[keys]))
        rows, cols = query.shape[2], key.shape[2]
        mask = torch.ones(rows, cols, dtype=torch.bool).tril(cols - rows) if causal else None
        attended = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        )
        results.append(attended[0].transpose(0, 1))
    return torch.cat(results)


@_model("merge_attention_states")
def merge_attention_states(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
    """two parts of attention, merged by a softmax"""
    import torch

    weights = torch.stack([lse_a, lse_b]).softmax(0).nan_to_num()[..., None]
    return (weights[0] * out_a + weights[1] * out_b).to(out_a.dtype), lse_a.logaddexp(lse_b)


@_model("sparse_mla")
def sparse_mla(q_nope: Any, q_rope: Any, k_nope_cache: Any, k_rope_cache: Any, indices: Any, scale: float) -> Any:
    """latent attention over gathered slots"""
    is_listed = indices >= 0
    nope, rope = (x.flatten(0, 1)[indices].float().where(is_listed[..., None], 0) for x in (k_nope_cache, k_rope_cache))
    scores = (q_nope.float() @ nope.mT + q_rope.float() @ rope.mT) * scale
    weights = scores.where(is_listed[:, None], float("-inf")).softmax(-1)
    return (weights.to(q_nope.dtype).float() @ nope).to(q_nope.dtype)


@_model("block_scaled_matmul")
def block_scaled_matmul(a: Any, b: Any, a_scale: Any, b_scale: Any, block_k: int, block_n: int) -> Any:
    """one product for each block of k, which is scaled afterwards"""
    blocks = zip(a.float().split(block_k, 1), b.float().split(block_k), a_scale.T, b_scale, strict=True)
    return sum(x @ w * rows[:, None] * _each(cols, block_n, w.shape[1], 0) for x, w, rows, cols in blocks)


@_model("fp4_matmul")
def fp4_matmul(a: Any, b: Any, a_scale: Any, b_scale: Any, alpha: float) -> Any:
    """a float32 product of the scaled numbers"""
    import torch

    numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)])
    block = 16 if a_scale.dtype == torch.float8_e4m3fn else 32
    left, right = (
        numbers[torch.stack([x & 15, x >> 4], -1).flatten(1).long()] * _each(scales, block, 2 * x.shape[1], 1)
        for x, scales in ((a, a_scale), (b, b_scale))
    )
    return left @ right.T * alpha


@_model("quantize", where={"scheme": ["per_token", "per_tensor", "per_group"]})
def quantize(x: Any, scheme: str, to: str, group_size: int) -> Any:
    """a division by each block's scale"""
    import torch

    dtype, block = getattr(torch, to), group_size if scheme == "per_group" else x.shape[1]
    limit = torch.finfo(dtype).max if dtype.is_floating_point else 127
    largest = _largest_in_blocks(x, block)
    scales = (largest.amax((0, 1), True) if scheme == "per_tensor" else largest).clamp(min=1e-10) / limit
    codes = (x.float() / _each(scales, block, x.shape[1], 1)).clamp(-limit, limit)
    return (codes if dtype.is_floating_point else codes.round()).to(dtype), scales


@_model("quantize_fp4", where={"scheme": "nvfp4"})
def quantize_fp4(x: Any, global_scale: float) -> Any:
    """NVFP4, by comparisons with the midpoints between codes"""
    import torch

    scales = (_largest_in_blocks(x, 16) * global_scale / 6).clamp(max=448).to(torch.float8_e4m3fn)
    each = _each(scales, 16, x.shape[1], 1)
    scaled = (x.float() * global_scale / each).where(each > 0, 0)
    # A tie goes to the even code.
    codes = 8 * scaled.signbit() + sum(
        scaled.abs() >= (low + high) / 2 if code % 2 else scaled.abs() > (low + high) / 2
        for code, (low, high) in enumerate(pairwise(_E2M1))
    )
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales


@_model("kv_cache_write", inplace=["k_cache", "v_cache"])
def kv_cache_write(key: Any, value: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> None:
    """index_copy_ into each cache"""
    is_written = slot_mapping >= 0
    for cache, new in ((k_cache, key), (v_cache, value)):
        cache.flatten(0, 1).index_copy_(0, slot_mapping[is_written], new[is_written])


@_model("moe_route")
def moe_route(logits: Any, top_k: int, renormalize: bool, scoring: str) -> Any:
    """torch.topk of the scores"""
    weights, ids = (logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()).topk(top_k)
    return weights / weights.sum(-1, True) if renormalize else weights, ids


@_model("fused_moe")
def fused_moe(x: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any) -> Any:
    """a loop over the experts"""
    import torch

    out = torch.zeros(x.shape)
    for expert in topk_ids.unique():
        token, choice = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = (x[token] @ w1[expert].T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
        out = out.index_add(0, token, result * topk_weights[token, choice, None])
    return out.to(x.dtype)


@_model("causal_conv1d", inplace="states")
def causal_conv1d(
    x: Any, weight: Any, states: Any, cu_seqlens: Any, state_indices: Any, has_initial_state: Any, bias: Any, silu: bool
) -> Any:
    """torch's conv1d, called once for each sequence"""
    import torch

    results = []
    for tokens, slot, has_state in zip(_spans(cu_seqlens), state_indices, has_initial_state, strict=True):
        row = torch.cat([states[slot] if has_state else torch.zeros_like(states[slot]), x[:, tokens]], 1)
        states[slot] = row[:, -states.shape[2] :]
        results.append(torch.nn.functional.conv1d(row.float(), weight[:, None].float(), bias.float(), groups=len(x)))
    out = torch.cat(results, 1)
    return (torch.nn.functional.silu(out) if silu else out).to(x.dtype)


@_model("selective_state_update", inplace="state")
def selective_state_update(
    state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, dt_softplus: bool
) -> Any:
    """one step of Mamba, in float32"""
    import torch

    step = torch.nn.functional.softplus(dt + dt_bias) if dt_softplus else dt + dt_bias
    b, c = (groups.float().repeat_interleave(x.shape[1] // groups.shape[1], 1) for groups in (B, C))
    new = state * (step[..., None] * A).exp() + torch.einsum("bhd,bhn->bhdn", step * x, b)
    state.copy_(new)
    return (torch.einsum("bhdn,bhn->bhd", new, c) + D * x).to(x.dtype)
