"""Correct kernels that differ in tiling, order, splitting and rounding. Model-written."""

import functools

import numpy as np

import tilefuzz

from .attention import dense, mla, paged
from .softmaxes import F32, LOG2E, flushed, online, split, two_pass

TILES = {"tile": [1, 3, 16, 64]}


def declare(attend):
    @tilefuzz.target("paged_attention", name=f"paged_{attend.__name__}", knobs=TILES)
    def _(q, k_cache, v_cache, block_table, seq_lens, scale, tile, window, softcap, k_scale, v_scale, q_lens, lse):
        return paged(
            attend, q, k_cache, v_cache, block_table, seq_lens, scale, tile, window, softcap, k_scale, v_scale,
            q_lens, lse,
        )  # fmt: skip

    @tilefuzz.target("attention", name=f"dense_{attend.__name__}", knobs=TILES)
    def _(q, k, v, scale, tile, causal, window, bias, lse):
        return dense(attend, q, k, v, scale, tile, causal, window, bias, lse)

    @tilefuzz.target("paged_mla", name=f"mla_{attend.__name__}", knobs=TILES)
    def _(q_nope, q_rope, k_nope_cache, k_rope_cache, block_table, seq_lens, scale, tile, q_lens):
        caches = k_nope_cache, k_rope_cache, k_nope_cache
        return mla(attend, q_nope, q_rope, *caches, block_table, seq_lens, scale, tile, q_lens=q_lens)


for each in (two_pass, online, split):
    declare(each)


@tilefuzz.target(
    "paged_attention", framework="torch",
    layout={"k_cache": "kv_head page slot dim", "v_cache": "kv_head page dim slot", "out": "head seq dim"},
)  # fmt: skip
def paged_torch(q, k_cache, v_cache, block_table, seq_lens, scale, out):
    import torch

    for seq, length in enumerate(seq_lens.tolist()):
        pages = block_table[seq, : -(-length // k_cache.shape[2])].long()
        k, v = (cache[:, pages].flatten(1, 2)[None, :, :length] for cache in (k_cache, v_cache.mT))
        attended = torch.nn.functional.scaled_dot_product_attention(
            q[seq, None, :, None], k, v, scale=scale, enable_gqa=True
        )
        out[:, seq] = attended[0, :, 0]


@tilefuzz.target("paged_mla", framework="torch")
def mla_torch(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, block_table, seq_lens, scale):
    import torch

    results = []
    for seq, length in enumerate(seq_lens.tolist()):
        pages = block_table[seq, : -(-length // v_cache.shape[1])].long()
        nope, rope, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (k_nope_cache, k_rope_cache, v_cache))
        scores = q_nope[seq].float() @ nope.T * scale + q_rope[seq].float() @ rope.T * scale
        results.append(scores.softmax(-1).to(q_nope.dtype).float() @ v)
    return torch.stack(results)


@functools.cache
def jitted():
    import jax
    import jax.numpy as jnp

    def attend(q, k, v, scale, bias):
        k, v = (jnp.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v))
        scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) * scale + bias
        out = jnp.matmul(jax.nn.softmax(scores).astype(q.dtype), v, preferred_element_type=jnp.float32)
        return out.astype(q.dtype), jax.nn.logsumexp(scores, -1)

    return {"attention": jax.jit(attend), "softmax": jax.jit(lambda x: jax.nn.softmax(x.astype(F32)))}


@tilefuzz.target("attention", framework="jax")
def dense_jax(q, k, v, scale, bias, lse):
    out, lse[...] = jitted()["attention"](q, k, v, scale, bias)
    return out


@tilefuzz.target("softmax")
def softmax_in_order(x, out):
    weights = np.exp(x.astype(F32) - x.astype(F32).max(-1, keepdims=True))
    out[...] = weights * (1 / np.cumsum(weights, -1)[:, -1:])


@tilefuzz.target("softmax", knobs=TILES)
def softmax_online(x, tile):
    scores = x.astype(F32) * LOG2E
    peak, total = np.full((len(x), 1), -np.inf, F32), np.zeros((len(x), 1), F32)
    tile = max(tile, x.shape[1] // 256)
    for start in range(0, x.shape[1], tile):
        part = scores[:, ::-1][:, start : start + tile]
        new_peak = np.maximum(peak, part.max(-1, keepdims=True))
        peak, total = new_peak, total * np.exp2(peak - new_peak) + np.exp2(part - new_peak).sum(-1, keepdims=True)
    return flushed(np.exp2(scores - peak) / total).astype(x.dtype)


@tilefuzz.target("softmax", framework="torch")
def softmax_torch(x):
    return x.softmax(-1)


@tilefuzz.target("softmax", framework="torch")
def softmax_through_lse(x):
    return (x.float() - x.float().logsumexp(-1, keepdim=True)).exp()


@tilefuzz.target("softmax", framework="jax")
def softmax_jax(x):
    return jitted()["softmax"](x)
