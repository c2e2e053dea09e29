"""The three attention ops, around any of the ways in softmaxes.py."""

import numpy as np

from .softmaxes import F32, flushed, rounded, split, two_pass


def visible(queries, keys, window):
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (age >= 0) & (age < (window or keys + 1))


def paged(
    attend, q, k_cache, v_cache, block_table, seq_lens, scale, tile=16, window=None, softcap=None, k_scale=1.0,
    v_scale=1.0, q_lens=None, lse=None,
):  # fmt: skip
    block_size, kv_heads = k_cache.shape[1:3]
    out = np.empty((*q.shape[:2], v_cache.shape[-1]), F32)
    q_lens = np.ones_like(seq_lens) if q_lens is None else q_lens
    for seq, end in enumerate(np.cumsum(q_lens)):
        length, queries = int(seq_lens[seq]), int(q_lens[seq])
        if not queries:
            continue
        positions = np.arange(max(0, length - queries + 1 - window) if window else 0, length)
        where = block_table[seq, positions // block_size], positions % block_size
        k, v = k_cache[where].astype(F32) * F32(k_scale), v_cache[where].astype(F32) * F32(v_scale)
        own = q[end - queries : end].astype(F32).reshape(queries, kv_heads, -1, q.shape[-1]).transpose(1, 2, 0, 3)
        if attend is two_pass:
            scores = flushed(own * F32(scale)) @ flushed(k).transpose(1, 2, 0)[:, None]
        else:
            k, v = rounded(k, q.dtype), rounded(v, q.dtype)
            scores = own[..., ::-1] @ k[..., ::-1].transpose(1, 2, 0)[:, None] * F32(scale)
        if softcap and attend is split:
            with np.errstate(over="ignore"):
                scores = F32(softcap) * (2 / (1 + np.exp(-2 * scores / F32(softcap))) - 1)
        elif softcap:
            scores = F32(softcap) * np.tanh(scores / F32(softcap))
        scores = np.where(visible(queries, len(positions), window), scores, F32(-np.inf))
        result, own_lse = attend(scores, v.transpose(1, 0, 2)[:, None], q.dtype, tile)
        out[end - queries : end] = result.transpose(2, 0, 1, 3).reshape(queries, *out.shape[1:])
        if lse is not None:
            lse[end - queries : end] = own_lse.transpose(2, 0, 1).reshape(queries, -1)
    return out.astype(q.dtype)


def dense(attend, q, k, v, scale, tile=16, causal=False, window=None, bias=None, lse=None):
    k, v = (np.repeat(each.astype(F32), q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    scores = q.astype(F32) @ k.mT * F32(scale)
    if bias is not None:
        scores += bias.astype(F32)
    if causal:
        scores = np.where(visible(*scores.shape[-2:], window), scores, F32(-np.inf))
    out, own_lse = attend(scores, v, q.dtype, tile)
    if lse is not None:
        lse[...] = own_lse
    return out.astype(q.dtype)


def mla(attend, q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, *addresses, **options):
    q, k_cache = np.concatenate([q_nope, q_rope], -1), np.concatenate([k_nope_cache, k_rope_cache], -1)
    return paged(attend, q, k_cache[:, :, None], v_cache[:, :, None], *addresses, **options)
