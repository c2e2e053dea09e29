"""A paged attention kernel with switchable faults, and faulty MLA and dense kernels. Model-written."""

import inspect
import os

import numpy as np
from numpy.lib.stride_tricks import as_strided

import tilefuzz

from .attention import dense, mla
from .labels import DEAD, FAULTS, UNWRITTEN, VALUE, fault
from .softmaxes import F32, finish, online, or_zero, peak_of, rounded

_remembered = {}


def decode(faults, q, k_cache, v_cache, block_table, seq_lens, scale, out, lse=None, **options):
    """Sound when `faults` is empty."""
    window, softcap, splits = options.get("window"), options.get("softcap"), options.get("splits", 1)
    k_scale, v_scale = options.get("k_scale", 1.0), options.get("v_scale", 1.0)
    _, block_size, kv_heads, dim = k_cache.shape
    heads = q.shape[1]
    kv_of_head = np.arange(heads) % kv_heads if "gqa_interleaved" in faults else np.arange(heads) * kv_heads // heads
    if "plan_cached_by_shape" in faults:
        seq_lens = _remembered.setdefault((block_table.shape, k_cache.shape), seq_lens.copy())
    if "scale_cached_by_head_size" in faults:
        scale = _remembered.setdefault(dim, scale)
    if "v_scale_only_for_e4m3" in faults and v_cache.dtype.name == "float8_e5m2":
        v_scale = 1.0
    if "assumes_unit_stride" in faults:
        q = as_strided(q, strides=(*q.strides[:2], q.itemsize))
    if "table_read_in_pairs" in faults:
        pairs = as_strided(block_table, (len(block_table), -(-block_table.shape[1] // 2) * 2), block_table.strides)
        k_cache[pairs[:, -1], 0]  # the prefetch
    if "page_ids_in_int16" in faults:
        block_table = block_table.astype(np.int16)
    for seq in range(min(len(q), 256) if "grid_limit_256" in faults else len(q)):
        length = int(seq_lens[seq])
        if length == 0 and "skips_empty_sequences" in faults:
            continue
        first = max(0, length - window - ("window_one_too_wide" in faults)) if window else 0
        last = min(length, 16384) if "partition_limit" in faults else length
        if "drops_lone_tail" in faults and length - first > 1 and length > block_size > 1 == length % block_size:
            last -= 1
        whole_pages = faults & {"tail_v_times_zero", "additive_mask", "padding_scores_zero", "mask_is_minus_1e4"}
        start = first // block_size * block_size if "behind_window_times_zero" in faults else first
        positions = np.arange(start, -(-last // block_size) * block_size if whole_pages else last)
        live = (positions >= first) & (positions < last)
        pages = block_table[seq, positions // block_size]
        if "assumes_consecutive_pages" in faults and len(pages):
            pages = (pages[0] + positions // block_size - start // block_size) % len(k_cache)
        k, v = (cache[pages, positions % block_size].astype(F32) for cache in (k_cache, v_cache))
        k, v = (k * F32(k_scale))[:, kv_of_head], (v * F32(v_scale))[:, kv_of_head]
        if not faults & {"tail_v_times_zero", "behind_window_times_zero"}:
            v[~live] = 0
        used = dim // 32 * 32 if "head_tail_dropped" in faults and dim > 32 else dim
        scores = q[seq, :, None, :used].astype(F32) @ k[..., :used].transpose(1, 2, 0)
        if softcap and "softcap_before_scale" in faults:
            scores = F32(softcap) * np.tanh(scores / F32(softcap)) * F32(scale)
        else:
            scores = F32(softcap) * np.tanh(scores * F32(scale / softcap)) if softcap else scores * F32(scale)
        masked = 0 if "padding_scores_zero" in faults else -1e4 if "mask_is_minus_1e4" in faults else -np.inf
        scores = np.where(live, scores, (scores if "additive_mask" in faults else 0) + F32(masked))
        result, own_lse = _split_and_merge(faults, scores, v.transpose(1, 0, 2), q.dtype, splits)
        if "race" in faults and heads > 4 and os.urandom(1)[0] < 80:
            result[-1] = result[0]
        if "truncates_result" in faults and q.dtype.name == "bfloat16":
            result = (result.view(np.uint32) & 0xFFFF0000).view(F32)
        out[seq] = result[:, 0] + (out[seq].astype(F32) if "adds_to_output" in faults else 0)
        if lse is not None:
            lse[seq] = own_lse[:, 0] * F32(1.442695 if "lse_in_base_2" in faults else 1)
    if "stores_whole_vectors" in faults:
        as_strided(out[-1, -1], (-(-dim // 8) * 8,))[dim:] = 0
    if "scales_q_in_place" in faults and scale != 1:
        q *= q.dtype.type(scale)


def _split_and_merge(faults, scores, v, dtype, splits):
    step = -(-scores.shape[-1] // splits)
    parts = [(scores[..., at * step : (at + 1) * step], v[:, at * step : (at + 1) * step]) for at in range(splits)]
    merged, total, peak = np.zeros((len(v), 1, v.shape[-1]), F32), F32(0), peak_of(scores[..., :0])
    for part, values in reversed(parts):
        own = peak_of(part)
        if "no_max_subtraction" in faults or "max_starts_at_zero" in faults:
            own = np.maximum(own, 0) if "max_starts_at_zero" in faults else np.zeros_like(own)
        new_peak = np.maximum(peak, own)
        base = new_peak if "merges_two_empty_splits" in faults else or_zero(new_peak)
        weights, shrink = np.exp(part - base), np.exp(peak - base)
        partial = rounded(weights, dtype) @ values
        if "unnormalised_sum_in_float16" in faults and dtype == np.float16:
            partial = np.where(np.abs(partial) > 65504, F32(np.inf), partial)
        merged = merged * (1 if "accumulator_not_rescaled" in faults else shrink) + partial
        total, peak = total * shrink + weights.sum(-1, keepdims=True), new_peak
    return finish(merged, total + F32(0.01 if "epsilon_in_denominator" in faults else 0), peak)


def paged_target(name, faults, optional=(), **declaration):
    def kernel(**arguments):
        with np.errstate(all="ignore"):
            decode(set(faults), **arguments)

    names = ["q", "k_cache", "v_cache", "block_table", "seq_lens", "scale", "out", *optional]
    kernel.__signature__ = inspect.Signature(
        [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in names]
    )
    knobs = {"splits": [1, 2, 4, 8]} if "splits" in optional else None
    tilefuzz.target("paged_attention", name=name, knobs=knobs, **declaration)(kernel)


def paged_fault(name, bug_class, kinds, *optional, **declaration):
    FAULTS[name] = bug_class, kinds
    paged_target(name, [name], optional, **declaration)


paged_fault("tail_v_times_zero", "unused memory", DEAD)
paged_fault("additive_mask", "unused memory", DEAD)
paged_fault("behind_window_times_zero", "unused memory", DEAD, "window")
paged_fault("merges_two_empty_splits", "empty work", VALUE, "splits")
paged_fault("skips_empty_sequences", "empty work", UNWRITTEN, where={"seq_len": range(200)})
paged_fault("padding_scores_zero", "extreme values", VALUE)
paged_fault("mask_is_minus_1e4", "extreme values", VALUE)
paged_fault("no_max_subtraction", "extreme values", VALUE)
paged_fault("max_starts_at_zero", "extreme values", VALUE)
paged_fault("unnormalised_sum_in_float16", "extreme values", VALUE)
paged_fault("epsilon_in_denominator", "extreme values", VALUE)
paged_fault("drops_lone_tail", "shape against tile", VALUE)
paged_fault("head_tail_dropped", "shape against tile", VALUE)
paged_fault("accumulator_not_rescaled", "shape against tile", VALUE, "splits")
paged_fault("stores_whole_vectors", "shape against tile", {"out-of-bounds"})
paged_fault("page_ids_in_int16", "index width", DEAD | VALUE)
paged_fault("grid_limit_256", "index width", UNWRITTEN)
paged_fault("partition_limit", "index width", VALUE)
paged_fault("gqa_interleaved", "option mishandled", VALUE)
paged_fault("v_scale_only_for_e4m3", "option mishandled", VALUE, "k_scale", "v_scale")
paged_fault("softcap_before_scale", "option mishandled", VALUE, "softcap")
paged_fault("window_one_too_wide", "option mishandled", DEAD | VALUE, "window")
paged_fault("lse_in_base_2", "option mishandled", VALUE, "lse")
paged_fault("assumes_consecutive_pages", "layout", DEAD | VALUE)
paged_fault("assumes_unit_stride", "layout", {"out-of-bounds"}, where={"strides": ["contiguous", "every_other"]})
paged_fault("scales_q_in_place", "layout", {"input-modified"})
paged_fault("table_read_in_pairs", "table over-read", {"out-of-bounds"})
paged_fault("race", "race", {"nondeterministic"})
paged_fault("plan_cached_by_shape", "earlier calls", DEAD | VALUE)
paged_fault("scale_cached_by_head_size", "earlier calls", VALUE)
paged_fault("adds_to_output", "earlier calls", UNWRITTEN)
paged_fault("truncates_result", "cast rounding", {"precision"})
paged_target("no_fault", [], ["window", "softcap", "k_scale", "v_scale", "lse", "splits"])


@fault("paged_mla", "option mishandled", VALUE)
def mla_ignores_v_cache(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, block_table, seq_lens, scale):
    return mla(online, q_nope, q_rope, k_nope_cache, k_rope_cache, k_nope_cache, block_table, seq_lens, scale)


@fault("paged_mla", "shape against tile", VALUE)
def mla_key_tile_of_512(q_nope, q_rope, k_nope_cache, k_rope_cache, block_table, seq_lens, scale):
    if q_nope.shape[1] > 64:
        q_rope = np.where(np.arange(q_rope.shape[-1]) < 512 - q_nope.shape[-1], q_rope, 0).astype(q_rope.dtype)
    return mla(online, q_nope, q_rope, k_nope_cache, k_rope_cache, k_nope_cache, block_table, seq_lens, scale)


@fault("attention", "option mishandled", VALUE)
def causal_from_the_start(q, k, v, scale, causal):
    keys = q.shape[2] if causal else None
    return dense(online, q, k[:, :, :keys], v[:, :, :keys], scale, causal=causal)


@fault("attention", "empty work", VALUE)
def first_tile_all_masked(q, k, v, scale, causal, window):
    def attend(scores, *rest):
        out, lse = online(scores, *rest)
        return np.where(peak_of(scores[..., :64]) == -np.inf, F32(np.nan), out), lse

    return dense(attend, q, k, v, scale, causal=causal, window=window)


@fault("attention", "layout", VALUE)
def bias_of_first_batch(q, k, v, scale, bias):
    return dense(online, q, k, v, scale, bias=bias[:1])


@fault("attention", "ties", VALUE)
def tied_maximum_counted_once(q, k, v, scale):
    def attend(scores, v, dtype, tile):
        peak = peak_of(scores)
        total = 1 + np.where(scores < peak, np.exp(scores - peak), F32(0)).sum(-1, keepdims=True)
        return finish(np.exp(scores - peak) @ v, total, peak)

    return dense(attend, q, k, v, scale)


@fault("attention", "shape against tile", UNWRITTEN)
def query_tail_never_stored(q, k, v, scale):
    out = np.empty_like(q)
    stored = q.shape[2] // 16 * 16 or q.shape[2]
    out[:, :, :stored] = dense(online, q, k, v, scale)[:, :, :stored]
    return out


PAIRS = [
    ("gqa_interleaved", "drops_lone_tail"),
    ("tail_v_times_zero", "gqa_interleaved"),
    ("head_tail_dropped", "softcap_before_scale"),
    ("no_max_subtraction", "gqa_interleaved"),
    ("window_one_too_wide", "v_scale_only_for_e4m3"),
    ("lse_in_base_2", "head_tail_dropped"),
    ("scales_q_in_place", "accumulator_not_rescaled"),
]
for pair in PAIRS:
    paged_target("+".join(pair), pair, ["window", "softcap", "k_scale", "v_scale", "lse", "splits"])
