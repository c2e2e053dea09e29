"""Model-written faults in KV cache writes, rotary embeddings and the RMS norm with a residual.

They were written without sight of tilefuzz's strategies. Those with an address model a public report. The others are
invented.
"""

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

import tilefuzz

from .labels import twins

F32 = np.float32
HALVES = ["float16", "bfloat16"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
ROW_STRIDES = ["contiguous", "padded_rows", "padded_outer"]


def rounded(x, dtype):
    return x.astype(dtype).astype(F32)


def restrided(x, strides):
    """What a kernel sees from x's first element if it believes in these strides."""
    return as_strided(x.view(f"u{x.itemsize}"), strides=strides).view(x.dtype)


def store(cache, rows, slots, fault=None, scale=None, reciprocal=False):
    _, block_size, heads, dim = cache.shape
    if cache.itemsize == 1:
        rows = rows.astype(F32) * (1 / F32(scale)) if reciprocal else rows.astype(F32) / F32(scale)
        if fault != "no_clamp":
            limit = F32(448 if fault == "e4m3_limit" else ml_dtypes.finfo(cache.dtype).max)
            rows = np.clip(rows, -limit, limit)
        rows = rows.astype(cache.dtype)
    if fault == "dense_cache":
        cache = restrided(cache, [cache.itemsize * n for n in (block_size * heads * dim, heads * dim, dim, 1)])
    if fault == "padding_to_zero":
        slots = np.maximum(slots, 0)
    live = slots > 0 if fault == "skips_zero" else slots >= 0
    rows, slots = rows[live], slots[live]
    if fault == "int32_offset" and ((slots * heads * dim).astype(np.int32) < 0).any():
        raise IndexError("a store before the start of the cache")
    if fault == "int32_offset":
        slots = (slots * heads * dim).astype(np.int32) // (heads * dim)
    pages, places = slots // block_size, slots & (block_size - 1) if fault == "masked_slot" else slots % block_size
    if fault == "vector_tail":
        lanes = 16 // rows.itemsize
        dim = dim // lanes * lanes or dim
    cache[pages, places, :, :dim] = rows[..., :dim]


def write(key, value, k_cache, v_cache, slots, fault, k_scale=None, v_scale=None, reciprocal=False):
    store(k_cache, key, slots, fault, k_scale, reciprocal)
    store(v_cache, value, slots, fault, v_scale, reciprocal)


@twins("kv_cache_write", where={"strides": ROW_STRIDES})
def cache_assumed_contiguous(key, value, k_cache, v_cache, slot_mapping, bug):
    """Offsets into the cache come from its shape, and not from its strides.

    https://github.com/flashinfer-ai/flashinfer/pull/527
    """
    write(key, value, k_cache, v_cache, slot_mapping, bug and "dense_cache")


@twins("kv_cache_write")
def cache_padding_goes_to_slot_zero(key, value, k_cache, v_cache, slot_mapping, bug):
    """A padding token's slot is clamped to 0, and its store is not masked."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "padding_to_zero")


@twins("kv_cache_write")
def cache_skips_slot_zero(key, value, k_cache, v_cache, slot_mapping, bug):
    """The test for padding also skips slot 0."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "skips_zero")


@twins("kv_cache_write")
def cache_masks_slot(key, value, k_cache, v_cache, slot_mapping, bug):
    """The place in a page is found with a bit mask, which needs a page size that is a power of two."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "masked_slot")


@twins("kv_cache_write")
def cache_drops_vector_tail(key, value, k_cache, v_cache, slot_mapping, bug):
    """A head is copied 16 bytes at a time, and what follows the last whole vector is left out."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "vector_tail")


@twins("kv_cache_write")
def cache_int32_offset(key, value, k_cache, v_cache, slot_mapping, bug):
    """A slot's offset in elements is held in 32 bits."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "int32_offset")


@twins("kv_cache_write", where={"kv_dtype": FLOAT8})
def cache_value_takes_key_scale(key, value, k_cache, v_cache, slot_mapping, k_scale, v_scale, bug):
    """The values are divided by the keys' scale."""
    write(key, value, k_cache, v_cache, slot_mapping, None, k_scale, k_scale if bug else v_scale)


@twins("kv_cache_write", where={"kv_dtype": FLOAT8})
def cache_does_not_saturate(key, value, k_cache, v_cache, slot_mapping, k_scale, v_scale, bug):
    """Nothing clamps before the cast to 8 bits, so a large value is stored as NaN or infinity."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "no_clamp", k_scale, v_scale, reciprocal=True)


@twins("kv_cache_write", where={"kv_dtype": FLOAT8})
def cache_clamps_both_formats_alike(key, value, k_cache, v_cache, slot_mapping, k_scale, v_scale, bug):
    """The clamp is at 448 for e5m2 too."""
    write(key, value, k_cache, v_cache, slot_mapping, bug and "e4m3_limit", k_scale, v_scale)


def rotate(x, positions, cos_sin, interleaved, fault=None, narrow=False, seconds_from=None):
    """If narrow, each product is rounded to the input dtype, as in a kernel that computes in that type."""
    half, dim = cos_sin.shape[1] // 2, x.shape[-1]
    if fault == "short_positions":
        positions = positions.astype(np.uint16)
    cos, sin = np.split(cos_sin[positions].astype(F32)[:, None], 2, -1)
    if interleaved and fault != "always_halves":
        firsts, seconds = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        gap = dim // 2 if fault == "half_of_head" else half
        firsts, seconds = slice(0, half), slice(gap, gap + half)
    low = (lambda y: rounded(y, x.dtype)) if narrow else (lambda y: y)
    a, b = x[..., firsts].astype(F32), (x if seconds_from is None else seconds_from)[..., seconds].astype(F32)
    out = np.empty_like(x) if fault == "no_copy" else x.copy()
    out[..., firsts] = low(a * cos) - low(b * sin)
    out[..., seconds] = low(b * cos) + low(a * sin)
    if fault == "one_pass":
        missed = (np.arange(x.shape[1] * half) >= 1024).reshape(-1, half)
        for channels in (firsts, seconds):
            np.copyto(out[..., channels], x[..., channels], where=missed)
    return out


@twins("rope")
def rope_always_pairs_halves(q, k, positions, cos_sin, interleaved, bug):
    """The kernel pairs the two halves even when neighbours should pair.

    https://github.com/vllm-project/vllm/issues/49290
    """
    return tuple(rotate(x, positions, cos_sin, interleaved, bug and "always_halves") for x in (q, k))


@twins("rope", where={"strides": ROW_STRIDES})
def rope_key_takes_query_stride(q, k, positions, cos_sin, bug):
    """The second half of each key is addressed with the queries' token stride.

    https://github.com/hpcaitech/ColossalAI/pull/6444
    """
    seen = restrided(k, (q.strides[0], *k.strides[1:])) if bug else k
    return rotate(q, positions, cos_sin, False), rotate(k, positions, cos_sin, False, seconds_from=seen)


@twins("rope", inplace=["q", "k"], precision=tilefuzz.Precision(operands="input"))
def rope_pairs_across_whole_head(q, k, positions, cos_sin, interleaved, bug):
    """A channel's partner is half a head away, even when only part of the head rotates."""
    for x in (q, k):
        x[...] = rotate(x, positions, cos_sin, interleaved, bug and "half_of_head", narrow=True)


@twins("rope")
def rope_leaves_unrotated_unwritten(q, k, positions, cos_sin, interleaved, bug):
    """A kernel that once worked in place does not copy the channels that do not rotate."""
    return tuple(rotate(x, positions, cos_sin, interleaved, bug and "no_copy") for x in (q, k))


@twins("rope", inplace=["q", "k"])
def rope_one_pair_for_each_thread(q, k, positions, cos_sin, interleaved, bug):
    """A token's block is capped at 1,024 threads, and they do not loop over further pairs."""
    for x in (q, k):
        x[...] = rotate(x, positions, cos_sin, interleaved, bug and "one_pass")


@twins("rope")
def rope_positions_in_16_bits(q, k, positions, cos_sin, interleaved, bug):
    """Positions are staged in 16 bits, so they wrap at 65,536."""
    return tuple(rotate(x, positions, cos_sin, interleaved, bug and "short_positions") for x in (q, k))


def add_and_norm(x, residual, weight, eps, fault, round_sum=False, round_normed=False, tile=4096):
    dtype, cols = x.dtype, x.shape[1]
    total = x.astype(F32) + residual.astype(F32)
    if round_sum:
        total = rounded(total, dtype)
    squares = np.zeros((len(x), 1), F32)
    for start in range(0, cols, tile):
        part = np.square(total[:, start : start + tile])
        part = (rounded(part, dtype) if fault == "narrow_squares" else part).sum(-1, keepdims=True)
        squares = part if fault == "last_tile" else squares + part
    mean = squares * (1 / F32(-(-cols // 8) * 8 if fault == "padded_count" else cols))
    inverse = 1 / (np.sqrt(mean) + F32(eps)) if fault == "eps_outside" else 1 / np.sqrt(mean + F32(eps))
    normed = rounded(total * inverse, dtype) if round_normed else total * inverse
    return (normed * weight.astype(F32)).astype(dtype), total.astype(dtype)


@twins("add_rms_norm", where={"dtype": HALVES}, inplace=["x", "residual"])
def norm_squares_in_input_dtype(x, residual, weight, eps, bug):
    """The squares are taken with packed 16-bit multiplies, which overflow in float16."""
    x[...], residual[...] = add_and_norm(x, residual, weight, eps, bug and "narrow_squares", True, True)


@twins("add_rms_norm")
def norm_keeps_last_tile(x, residual, weight, eps, bug):
    """In a row of several tiles, each tile's sum of squares replaces the running one."""
    return add_and_norm(x, residual, weight, eps, bug and "last_tile", tile=16384)


@twins("add_rms_norm")
def norm_divides_by_padded_length(x, residual, weight, eps, bug):
    """The mean square divides by the row's length rounded up to a vector of 8."""
    return add_and_norm(x, residual, weight, eps, bug and "padded_count", round_sum=True)


@twins("add_rms_norm")
def norm_eps_outside_root(x, residual, weight, eps, bug):
    """Epsilon is added after the square root."""
    return add_and_norm(x, residual, weight, eps, bug and "eps_outside", round_normed=True)
