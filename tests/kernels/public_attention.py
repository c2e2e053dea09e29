"""Attention kernels with faults from public bug reports, each with a fixed twin.

The kernels are model-written models of public reports, written without sight of tilefuzz's strategies.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

import tilefuzz

from .labels import twins

HALVES = ["float16", "bfloat16"]
STRIDES = ["contiguous", "misaligned", "padded_rows", "every_other", "transposed", "padded_outer", "broadcast"]
FLASH = {"dtype": HALVES, "head_dim": range(8, 257, 8)}
MLA = {"dtype": HALVES, "head_dim": 512, "rope_dim": 64}


def gather(cache, pages, length):
    """The first `length` rows of a sequence, in float32."""
    page, slot = np.divmod(np.arange(length), cache.shape[1])
    return cache[pages[page], slot].astype(np.float32)


def attend(q, k, v, scale, last_seen, key_index=None, first_max=-np.inf):
    """q [query head dim] over k and v [key kv_head dim]. Query i sees the keys whose index is at most last_seen[i]."""
    queries, heads, _ = q.shape
    keys, kv_heads, dim = v.shape
    out = np.zeros((queries, heads, dim), np.float32)
    if keys == 0:
        return out
    key_index = np.arange(keys) if key_index is None else key_index
    k, v = k.transpose(1, 2, 0), v.transpose(1, 0, 2)
    step = max(1, 2**22 // (heads * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        tile = q[rows].astype(np.float32)
        count = len(tile)
        tile = tile.reshape(count, kv_heads, heads // kv_heads, -1).transpose(1, 0, 2, 3)
        scores = (tile.reshape(kv_heads, -1, tile.shape[-1]) @ k).reshape(kv_heads, count, -1, keys)
        seen = key_index <= last_seen[rows, None, None]
        scores = np.where(seen, scores * np.float32(scale), np.float32(-np.inf))
        weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), np.float32(first_max)))
        total = weights.sum(-1, keepdims=True)
        weights /= np.where(total == 0, np.float32(1), total)
        mixed = (weights.reshape(kv_heads, -1, keys) @ v).reshape(kv_heads, count, -1, dim)
        out[rows] = mixed.transpose(1, 0, 2, 3).reshape(count, heads, dim)
    return out


def sequences(seq_lens, q_lens=None):
    """Each sequence's number, length, rows of q, and the last key that each of its queries sees."""
    start = 0
    for seq, length in enumerate(seq_lens.tolist()):
        count = 1 if q_lens is None else int(q_lens[seq])
        if count:
            yield seq, length, slice(start, start + count), np.arange(length - count, length)
        start += count


def latent_keys(k_nope_cache, k_rope_cache, pages, length):
    parts = [gather(cache, pages, length) for cache in (k_nope_cache, k_rope_cache)]
    return np.concatenate(parts, -1)[:, None]


@twins("paged_attention", where={"dtype": HALVES, "head_dim": [64, 128, 256], "group": [1, 2, 3, 4, 8]})
def finite_max_sentinel(q, k_cache, v_cache, block_table, seq_lens, scale, bug):
    """The running maximum starts at -5e4 in base 2, so a row whose scores all lie below that comes out as zeros.

    https://github.com/flashinfer-ai/flashinfer/issues/4450
    """
    first_max = -5e4 * np.log(2) if bug else -np.inf
    out = np.empty_like(q)
    for seq, length, rows, last_seen in sequences(seq_lens):
        k, v = (gather(cache, block_table[seq], length) for cache in (k_cache, v_cache))
        out[rows] = attend(q[rows], k, v, scale, last_seen, first_max=first_max)
    return out


@twins("paged_attention", where={"dtype": ["float16", "float32"]})
def prefill_ignores_pages(q, k_cache, v_cache, block_table, seq_lens, q_lens, scale, bug):
    """The prefill branch is taken before the page table is looked at, so it reads the pool from its start.

    https://github.com/golang-design/accel/issues/10
    """
    out = np.empty_like(q)
    prefill = q_lens.max() > 1
    for seq, length, rows, last_seen in sequences(seq_lens, q_lens):
        pages = np.arange(block_table.shape[1]) if bug and prefill else block_table[seq]
        k, v = (gather(cache, pages, length) for cache in (k_cache, v_cache))
        out[rows] = attend(q[rows], k, v, scale, last_seen)
    return out


@twins("paged_mla", where=MLA)
def mla_page_bound_in_tokens(q_nope, q_rope, k_nope_cache, k_rope_cache, block_table, seq_lens, q_lens, scale, bug):
    """Page numbers are bounded by the count of tokens, so the last tile of 64 keys loads pages past the sequence's.

    https://github.com/flashinfer-ai/flashinfer/pull/810
    """
    page_size, dim = k_nope_cache.shape[1:]
    q, out = np.concatenate([q_nope, q_rope], -1), np.empty_like(q_nope)
    for seq, length, rows, last_seen in sequences(seq_lens, q_lens):
        own_pages = -(-length // page_size)
        bound = length if bug else own_pages
        position = np.arange(-(-length // 64) * 64)
        column, slot = np.divmod(position, page_size)
        # The unused end of the sequence's own last page is left out in both twins: it is not this report's fault.
        load = (column < bound) & ((position < length) | (column >= own_pages))
        pages = as_strided(block_table[seq], (column[load].max() + 1,), block_table.strides[1:])[column[load]]
        k = np.zeros((len(position), 1, q.shape[-1]), np.float32)
        k[load, 0, :dim], k[load, 0, dim:] = k_nope_cache[pages, slot[load]], k_rope_cache[pages, slot[load]]
        out[rows] = attend(q[rows], k, k[..., :dim], scale, last_seen)
    return out


@twins("paged_mla", where={**MLA, "head_dim": [64, 128, 256, 512]})
def mla_mask_tile_size(q_nope, q_rope, k_nope_cache, k_rope_cache, block_table, seq_lens, q_lens, scale, bug):
    """The mask numbers keys by the query tile's size, 64, though the key tile has only 16 at a head size of 512.

    https://github.com/vectorch-ai/ScaleLLM/pull/408
    """
    dim = q_nope.shape[-1]
    block_m, block_n = 64, 64 if dim <= 256 else 16
    q, out = np.concatenate([q_nope, q_rope], -1), np.empty_like(q_nope)
    for seq, length, rows, last_seen in sequences(seq_lens, q_lens):
        k = latent_keys(k_nope_cache, k_rope_cache, block_table[seq], length)
        tile, within = np.divmod(np.arange(length), block_n)
        key_index = tile * (block_m if bug else block_n) + within
        out[rows] = attend(q[rows], k, k[..., :dim], scale, last_seen, key_index)
    return out


@twins("paged_mla", where=MLA)
def mla_ignores_scale(q_nope, q_rope, k_nope_cache, k_rope_cache, block_table, seq_lens, q_lens, scale, bug):
    """The MLA back ends ignore their scale argument and always use the default one.

    https://github.com/NVIDIA/TensorRT-LLM/pull/12089
    """
    q, out = np.concatenate([q_nope, q_rope], -1), np.empty_like(q_nope)
    if bug:
        scale = q.shape[-1] ** -0.5
    for seq, length, rows, last_seen in sequences(seq_lens, q_lens):
        k = latent_keys(k_nope_cache, k_rope_cache, block_table[seq], length)
        out[rows] = attend(q[rows], k, k[..., : q_nope.shape[-1]], scale, last_seen)
    return out


@twins(
    "paged_attention",
    where={**FLASH, "block_size": range(256, 1025, 256), "q_len": range(2049), "seq_len": range(65537)},
)
def varlen_decode_fold(q, k_cache, v_cache, block_table, seq_lens, q_lens, scale, bug):
    """A longest query length of 1 is taken to mean one query in every sequence when groups are folded into rows.

    https://github.com/Dao-AILab/flash-attention/issues/1537
    """
    batch, (tokens, heads, dim), kv_heads = len(seq_lens), q.shape, k_cache.shape[2]
    fold = q_lens.max() == 1 and heads > kv_heads and (bug or tokens == batch)
    out = np.empty(q.shape, q.dtype)
    if fold:
        folded, folded_out = (x.reshape(batch, kv_heads, heads // kv_heads, dim).swapaxes(1, 2) for x in (q, out))
    for seq, length, rows, last_seen in sequences(seq_lens, q_lens):
        k, v = (gather(cache, block_table[seq], length) for cache in (k_cache, v_cache))
        if fold:
            folded_out[seq] = attend(folded[seq], k, v, scale, last_seen.repeat(heads // kv_heads))
        else:
            out[rows] = attend(q[rows], k, v, scale, last_seen)
    return out


GRAPHS = {}


@twins("paged_attention", where={**FLASH, "block_size": range(16, 1025, 16)})
def graph_keeps_max_length(q, k_cache, v_cache, block_table, seq_lens, scale, bug):
    """Key tiles are counted from the host's longest length, which a CUDA graph freezes at its first call.

    https://github.com/vllm-project/flash-attention/pull/18
    """
    dim = q.shape[-1]
    block_n = 256 if dim <= 64 else 128 if dim <= 128 else 64
    # One graph for each model and batch size, as in a server. Tensors are read anew on replay, and scalars are not.
    max_length = GRAPHS.setdefault((bug, q.dtype, q.shape, k_cache.shape[1:]), int(seq_lens.max()))
    out = np.empty_like(q)
    for seq, length, rows, last_seen in sequences(seq_lens):
        tiles = -(-(max_length if bug else length) // block_n)
        k, v = (gather(cache, block_table[seq], min(length, tiles * block_n)) for cache in (k_cache, v_cache))
        out[rows] = attend(q[rows], k, v, scale, last_seen)
    return out


@twins("paged_attention", where={**FLASH, "strides": STRIDES})
def page_stride_assumed(q, k_cache, v_cache, block_table, seq_lens, q_lens, scale, bug):
    """A page is taken to start a page's worth of rows after the one before, whatever the cache's first stride is.

    https://github.com/flagos-ai/FlagGems/pull/3410
    """
    if any(x.strides[-1] != x.itemsize for x in (q, k_cache, v_cache)):
        raise tilefuzz.Unsupported("the last axis must be contiguous")
    caches = [k_cache, v_cache]
    if bug:
        bits = [cache.view(np.uint16) for cache in caches]
        caches = [as_strided(x, x.shape, (x.shape[1] * x.strides[1], *x.strides[1:])).view(q.dtype) for x in bits]
    out = np.empty(q.shape, q.dtype)
    for seq, length, rows, last_seen in sequences(seq_lens, q_lens):
        k, v = (gather(cache, block_table[seq], length) for cache in caches)
        out[rows] = attend(q[rows], k, v, scale, last_seen)
    return out
