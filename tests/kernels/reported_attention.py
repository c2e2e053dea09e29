"""Faulty attention kernels: model-written models of public bug reports, written without sight of the strategies.

Each fault keeps the cause and the trigger that its report gives. With `bug=None`, each kernel is sound.
"""

import numpy as np

from .labels import DEAD, VALUE, variants

F32 = np.float32


def round_up(n, multiple):
    return -(-n // multiple) * multiple


def gather(cache, pages, positions):
    """A sequence's cache entries at these positions, in float32."""
    block_size = cache.shape[1]
    return cache[pages[positions // block_size], positions % block_size].astype(F32)


def finite(top):
    return np.where(top == -np.inf, F32(0), top)


def partial_softmax(scores, v):
    """The state of an online softmax after these keys: the top score, the sum of weights and the weighted sum."""
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - finite(top))
    return top, weights.sum(-1, keepdims=True), weights @ v


def merge(a, b, guard_empty=True):
    top = np.maximum(a[0], b[0])
    base = finite(top) if guard_empty else top
    share_a, share_b = np.exp(a[0] - base), np.exp(b[0] - base)
    return top, share_a * a[1] + share_b * b[1], share_a * a[2] + share_b * b[2]


def normalise(state):
    _, total, weighted = state
    return weighted / total


@variants(
    "paged_attention",
    [
        # https://github.com/vllm-project/vllm/pull/30887
        # In the first tile of a sliding window, scores behind the window are masked but V is not, and 0·NaN is NaN.
        ("v_behind_window", "unused memory", DEAD),
        # https://github.com/vllm-project/vllm/issues/56578
        # The soft cap's tanh is a ratio of exponentials, which is inf / inf once |score / cap| passes about 88.
        ("softcap_overflow", "extreme values", VALUE),
        # https://github.com/sgl-project/sgl-kernel-xpu/pull/491
        # The soft cap runs after the causal, window and remainder masks, and turns their -inf into -cap.
        ("softcap_after_mask", "option mishandled", VALUE),
    ],
    knobs={"tile": [16, 32, 64]},
)
def reported_prefill(q, k_cache, v_cache, block_table, seq_lens, scale, q_lens, window, softcap, tile, out, bug=None):
    kv_heads, dim = k_cache.shape[2:]
    query_tile = 64

    def cap(scores):
        if softcap is None:
            return scores
        z = scores / F32(softcap)
        return F32(softcap) * (np.sinh(z) / np.cosh(z) if bug == "softcap_overflow" else np.tanh(z))

    token = 0
    for pages, length, q_len in zip(block_table, seq_lens.tolist(), q_lens.tolist(), strict=True):
        reach = window or length
        for start in range(length - q_len, length, query_tile):
            stop = min(start + query_tile, length)
            first = max(start - reach + 1, 0)
            queries = np.arange(start, stop)[:, None]
            keys = np.arange(first // tile * tile, round_up(stop, tile))
            k, v = (gather(cache, pages, np.minimum(keys, stop - 1)) for cache in (k_cache, v_cache))
            v[keys >= stop] = 0
            if bug != "v_behind_window":
                v[keys < first] = 0

            rows = slice(token, token + stop - start)
            grouped = q[rows].astype(F32).reshape(stop - start, kv_heads, -1, dim).transpose(1, 2, 0, 3)
            scores = grouped @ k.transpose(1, 2, 0)[:, None] * F32(scale)
            visible = (keys <= queries) & (keys > queries - reach)
            if bug == "softcap_after_mask":
                scores = cap(np.where(visible, scores, -np.inf))
            else:
                scores = np.where(visible, cap(scores), -np.inf)
            result = normalise(partial_softmax(scores, v.transpose(1, 0, 2)[:, None]))
            out[rows] = result.transpose(2, 0, 1, 3).reshape(stop - start, -1, dim)
            token = rows.stop


@variants(
    "paged_attention",
    [
        # https://github.com/vllm-project/vllm/pull/40792 (found in review)
        # Tiles of 16 query heads run on across KV heads, so a group above 16 must be a multiple of 16.
        ("head_tile_crosses_group", "shape against tile", VALUE),
        # https://github.com/ROCm/ATOM/issues/702
        # Page ids from the block table are cut to 16 bits.
        ("page_id_16_bits", "index width", VALUE | DEAD),
        # https://github.com/vllm-project/vllm/pull/14597
        # The table's width is assumed to be a multiple of the pages in a tile, so the last row's tile runs off it.
        ("table_over_read", "table over-read", {"exception", "out-of-bounds"}),
    ],
    knobs={"pages_per_tile": [1, 4, 16]},
)
def reported_decode(q, k_cache, v_cache, block_table, seq_lens, scale, pages_per_tile, out, bug=None):
    _, block_size, kv_heads, dim = k_cache.shape
    heads, width = q.shape[1], block_table.shape[1]
    group = heads // kv_heads
    if bug == "head_tile_crosses_group":
        group = round_up(group, min(group, 16))

    for seq, length in enumerate(seq_lens.tolist()):
        columns = np.arange(round_up(length, block_size * pages_per_tile) // block_size)
        if bug != "table_over_read":
            columns = np.minimum(columns, width - 1)
        pages = block_table.reshape(-1)[seq * width + columns]
        if bug == "page_id_16_bits":
            pages = pages & 0xFFFF
        k, v = (gather(cache, pages, np.arange(length)) for cache in (k_cache, v_cache))

        queries = np.zeros((kv_heads * group, dim), F32)
        queries[:heads] = q[seq]
        scores = queries.reshape(kv_heads, group, dim) @ k.transpose(1, 2, 0) * F32(scale)
        out[seq] = normalise(partial_softmax(scores, v.transpose(1, 0, 2))).reshape(-1, dim)[:heads]


@variants(
    "attention",
    [
        # https://github.com/pytorch/pytorch/issues/127055
        # A band mask hides a row's whole first tile of keys, and the online softmax takes -inf minus -inf.
        ("masked_first_tile", "empty work", VALUE),
        # https://github.com/flashinfer-ai/flashinfer/issues/4267
        # The running maximum of the unscaled scores starts at -5e4, so a row that lies wholly below it gives zeros.
        ("finite_minus_inf", "extreme values", VALUE),
    ],
)
def reported_dense(q, k, v, scale, causal, window, out, bug=None):
    batch, kv_heads, length, dim = k.shape
    q_len, tile = q.shape[2], 512
    grouped = q.astype(F32).reshape(batch, kv_heads, -1, q_len, dim)
    k, v = k.astype(F32)[:, :, None], v.astype(F32)[:, :, None]
    queries = np.arange(length - q_len, length)[:, None]

    floor = F32(-5e4 * scale if bug == "finite_minus_inf" else -np.inf)
    state = floor, F32(0), F32(0)
    for start in range(0, length, tile):
        stop = min(start + tile, length)
        scores = grouped @ k[..., start:stop, :].swapaxes(-1, -2) * F32(scale)
        if causal:
            keys = np.arange(start, stop)
            scores = np.where((keys <= queries) & (keys > queries - (window or length)), scores, -np.inf)
        state = merge(state, partial_softmax(scores, v[..., start:stop, :]), guard_empty=bug != "masked_first_tile")
    out[...] = np.where(state[0] == floor, 0, normalise(state)).reshape(q.shape)


@variants(
    "paged_mla",
    [
        # https://github.com/vllm-project/vllm/issues/27491
        # The batch shares its context chunks. Where a sequence has no keys in two, their merge takes -inf minus -inf.
        ("merges_empty_chunks", "empty work", VALUE),
        # https://github.com/ROCm/aiter/pull/3046
        # The float8 kernel for 128 heads has no causal variant, which shows with more than one query in a sequence.
        ("not_causal_at_128_heads", "option mishandled", VALUE),
    ],
    where={"kv_dtype": ["float16", "bfloat16", "float32", "float8_e4m3fn"]},
    knobs={"chunk": [256, 1024, 8192]},
)
def reported_mla(
    q_nope, q_rope, k_nope_cache, k_rope_cache, block_table, seq_lens, scale, q_lens, chunk, out, bug=None
):
    heads, dim = q_nope.shape[1:]
    q = np.concatenate([q_nope.astype(F32), q_rope.astype(F32)], -1)
    longest_context = int((seq_lens - q_lens).max())
    causal = not (bug == "not_causal_at_128_heads" and heads == 128 and k_nope_cache.itemsize == 1)

    token = 0
    for pages, length, q_len in zip(block_table, seq_lens.tolist(), q_lens.tolist(), strict=True):
        rows = slice(token, token + q_len)
        queries = q[rows].transpose(1, 0, 2)
        k = np.concatenate([gather(cache, pages, np.arange(length)) for cache in (k_nope_cache, k_rope_cache)], -1)
        context, new = k[: length - q_len], k[length - q_len :]

        past = None
        # After two empty chunks, further ones change nothing.
        for start in range(0, min(longest_context, len(context) + 2 * chunk), chunk):
            keys = context[start : start + chunk]
            part = partial_softmax(queries @ keys.T * F32(scale), keys[:, :dim])
            past = part if past is None else merge(past, part, guard_empty=bug != "merges_empty_chunks")

        scores = queries @ new.T * F32(scale)
        if causal:
            scores = np.where(np.tri(q_len, dtype=bool), scores, -np.inf)
        state = partial_softmax(scores, new[:, :dim])
        out[rows] = normalise(state if past is None else merge(past, state)).transpose(1, 0, 2)
        token = rows.stop
