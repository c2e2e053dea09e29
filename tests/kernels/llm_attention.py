"""Faults in ragged and sparse attention, merging, sinks and ALiBi. Model-written, without sight of the strategies.

Those with an address model a public report. The rest are invented.
"""

import numpy as np

from .labels import twins

F32 = np.float32
LOG2E, LN2 = F32(np.log2(np.e)), F32(np.log(2))


def cdiv(a, b):
    return -(-a // b)


def online_softmax(scores, v, tile, base2=False, sinks=None, rounded=True, guarded=True):
    """The result and its log-sum-exp, for scores [... query key]. With `base2`, all logarithms are in base 2."""
    exp, log = (np.exp2, np.log2) if base2 else (np.exp, np.log)
    top = np.full((*scores.shape[:-1], 1), -np.inf, F32)
    total, result = np.zeros_like(top), np.zeros((*scores.shape[:-1], v.shape[-1]), F32)
    if sinks is not None:
        top[...], total[...] = sinks, sinks > -np.inf
    for at in range(0, scores.shape[-1], tile):
        part = scores[..., at : at + tile]
        new_top = np.maximum(top, part.max(-1, keepdims=True))
        shift = np.where(new_top == -np.inf, F32(0), new_top) if guarded else new_top
        weights, rescale = exp(part - shift), exp(top - shift)
        total = total * rescale + weights.sum(-1, keepdims=True)
        if rounded:
            weights = weights.astype(v.dtype).astype(F32)
        result, top = result * rescale + weights @ v[..., at : at + tile, :].astype(F32), new_top
    return result * np.where(total == 0, F32(0), 1 / total), (top + log(total))[..., 0]


def by_group(x, k):
    """A number for each head, shaped to meet the scores."""
    return x.reshape(k.shape[1], -1, 1, 1)


def scores_of(q, k, scale):
    """Scores [kv_head group query key], from q [query head dim] and k [key kv_head dim]."""
    q = q.astype(F32).reshape(len(q), k.shape[1], -1, q.shape[-1]).transpose(1, 2, 0, 3)
    return q @ values_of(k).astype(F32).swapaxes(-1, -2) * F32(scale)


def values_of(v):
    return v.swapaxes(0, 1)[:, None]


def by_token(x):
    """[kv_head group query ...] as [query head ...]."""
    return x.reshape(-1, *x.shape[2:]).swapaxes(0, 1)


def distances(q, k, offset=None):
    """How far each key lies before each query."""
    return np.arange(len(q))[:, None] + (len(k) - len(q) if offset is None else offset) - np.arange(len(k))


def masked(scores, distance, causal, window=None):
    if not causal:
        return scores
    return np.where((distance >= 0) & (distance < (window or np.inf)), scores, F32(-np.inf))


def ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, score, lse=None, **softmax):
    out = np.empty(q.shape, q.dtype)
    for seq in range(len(cu_seqlens_q) - 1):
        rows, keys = slice(*cu_seqlens_q[seq : seq + 2]), slice(*cu_seqlens_k[seq : seq + 2])
        result, logs = online_softmax(score(q[rows], k[keys]), values_of(v[keys]), **softmax)
        out[rows] = by_token(result)
        if lse is not None:
            lse[rows] = by_token(logs) * (LN2 if softmax.get("base2") else 1)
    return out


@twins("varlen_attention")
def diagonal_from_longest(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal, bug):
    """The causal diagonal of every sequence is placed by the longest lengths in the batch, not by its own.

    https://github.com/ROCm/rocm-libraries/pull/10999
    """
    offset = np.diff(cu_seqlens_k).max() - np.diff(cu_seqlens_q).max() if bug else None

    def score(q, k):
        return masked(scores_of(q, k, scale * LOG2E), distances(q, k, offset), causal)

    return ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, score, tile=64, base2=True)


@twins("varlen_attention")
def window_starts_a_key_late(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal, window, lse, bug):
    """The first tile of keys that a tile of queries visits is worked out one key late, though the mask is right."""

    def score(q, k):
        scores = masked(scores_of(q, k, scale), distances(q, k), causal, window)
        if window:
            first = np.arange(len(q))[:, None] // 64 * 64 + len(k) - len(q) - window + (2 if bug else 1)
            scores = np.where(np.arange(len(k)) >= first // 64 * 64, scores, F32(-np.inf))
        return scores

    return ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, score, lse, tile=64)


@twins("varlen_attention")
def alibi_inside_softcap(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal, softcap, alibi_slopes, bug):
    """The ALiBi term is taken off before the soft cap, and so is capped too."""

    def cap(scores):
        return F32(softcap) * np.tanh(scores * F32(1 / softcap)) if softcap else scores

    def score(q, k):
        scores, distance = scores_of(q, k, scale), distances(q, k)
        alibi = by_group(alibi_slopes, k) * np.abs(distance).astype(F32)
        return masked(cap(scores - alibi) if bug else cap(scores) - alibi, distance, causal)

    return ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, score, tile=128)


@twins("varlen_attention")
def sink_left_in_base_e(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal, sinks, lse, bug):
    """The scores are multiplied by log₂e for exp2, but the sink is not."""

    def score(q, k):
        return masked(scores_of(q, k, scale) * LOG2E, distances(q, k), causal)

    sinks = by_group(sinks if bug else sinks * LOG2E, k)
    return ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, score, lse, tile=32, base2=True, sinks=sinks)


def merge(out_a, lse_a, out_b, lse_b, base2=False, fault=None):
    exp, log = (np.exp2, np.log2) if base2 else (np.exp, np.log)
    top = lse_a if fault == "first" else np.maximum(lse_a, lse_b)
    if fault == "first":
        top = np.where(top == -np.inf, lse_b, top)
    if fault != "empty":
        top = np.where(top == -np.inf, F32(0), top)
    weights = exp(lse_a - top), exp(lse_b - top)
    total = weights[0] + weights[1]
    out = np.zeros(out_a.shape, F32)
    for part, weight in zip((out_a, out_b), weights, strict=True):
        out += np.where(weight[..., None] == 0, F32(0), part.astype(F32) * (weight / total)[..., None])
    return out, top + (np.log if fault == "natural" else log)(total)


@twins("merge_attention_states")
def merge_of_two_empty_parts(out_a, lse_a, out_b, lse_b, bug):
    """Where both parts are empty, −∞ is subtracted from −∞, and the result is NaN.

    https://github.com/vllm-project/vllm/pull/39148
    """
    out, lse = merge(out_a, lse_a, out_b, lse_b, fault=bug and "empty")
    return out.astype(out_a.dtype), lse


@twins("merge_attention_states")
def merge_shifts_by_first(out_a, lse_a, out_b, lse_b, bug):
    """The weights are taken relative to the first part and not the larger, so a much heavier second one overflows."""
    out, lse = merge(out_a, lse_a, out_b, lse_b, fault=bug and "first")
    return out.astype(out_a.dtype), lse


@twins("merge_attention_states", conventions={"lse_base": "2"})
def merge_mixes_bases(out_a, lse_a, out_b, lse_b, bug):
    """The weights are in base 2, but the merged log-sum-exp takes the natural logarithm of their sum."""
    out, lse = merge(out_a, lse_a, out_b, lse_b, base2=True, fault=bug and "natural")
    return out.astype(out_a.dtype), lse


def sparse(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, live, scale, zeroed=True, **softmax):
    """The result, and its log-sum-exp in base 2."""
    place = np.divmod(indices, k_nope_cache.shape[1])
    latent, rotary = k_nope_cache[place], k_rope_cache[place]
    if zeroed:
        latent[~live], rotary[~live] = 0, 0
    scores = q_nope.astype(F32) @ latent.astype(F32).swapaxes(1, 2)
    scores += q_rope.astype(F32) @ rotary.astype(F32).swapaxes(1, 2)
    scores = np.where(live[:, None], scores * F32(scale * LOG2E), F32(-np.inf))
    out, lse = online_softmax(scores, latent, base2=True, **softmax)
    return out.astype(q_nope.dtype), lse


@twins("sparse_mla")
def leading_picks_all_masked(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, scale, bug):
    """If the first 16 picks are all −1, the running maximum stays −∞, and rescaling by it gives NaN for good.

    https://github.com/vllm-project/vllm/issues/48364
    """
    return sparse(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, indices >= 0, scale, tile=16, guarded=not bug)[0]


@twins("sparse_mla")
def padded_pick_is_gathered(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, scale, lse, bug):
    """The row at −1 is loaded and only its score is masked, so a weight of 0 can meet a value that is not finite.

    The row is the pool's last here, and the one before the pool in the report.

    https://github.com/radixark/miles/pull/2079
    """
    live = indices >= 0
    out, lse[...] = sparse(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, live, scale, zeroed=not bug, tile=64)
    return out


@twins("sparse_mla")
def slot_zero_taken_for_padding(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, scale, bug):
    """A pick counts only if it is above 0, so the pool's first slot is dropped."""
    live = indices > 0 if bug else indices >= 0
    return sparse(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, live, scale, tile=128, rounded=False)[0]


@twins("sparse_mla", conventions={"lse_base": "e"})
def picks_counted_not_located(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, scale, lse, bug):
    """The loop covers as many tiles as the valid picks would fill, as if all the padding came last."""
    live = indices >= 0
    if bug:
        live &= np.arange(live.shape[1]) < cdiv(live.sum(1, keepdims=True), 64) * 64
    out, logs = sparse(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, live, scale, tile=64)
    lse[...] = logs * LN2
    return out


def dense(q, k, v, attend):
    """Runs `attend` on each sequence, with tokens before heads."""
    results = [by_token(attend(*(x.swapaxes(0, 1) for x in one))) for one in zip(q, k, v, strict=True)]
    return np.stack(results).swapaxes(1, 2).astype(q.dtype)


@twins("attention", knobs={"splits": [1, 2, 4]})
def sink_in_two_splits(q, k, v, scale, causal, window, sinks, splits, bug):
    """If a window leaves the first split empty, both it and the first split with work count the sink.

    https://github.com/ROCm/rocm-libraries/issues/12227
    """

    def attend(q, k, v):
        scores = masked(scores_of(q, k, scale), distances(q, k), causal, window)
        step = cdiv(cdiv(len(k), 64), splits) * 64
        first_key = np.arange(len(q))[:, None] // 64 * 64 + len(k) - len(q) - (window or len(k)) + 1
        state = None
        for split, at in enumerate(range(0, len(k), step)):
            seeded = (split == 0) | (bug & (first_key // step == split))
            seed = np.where(seeded, by_group(sinks, k), F32(-np.inf))
            part = online_softmax(scores[..., at : at + step], values_of(v[at : at + step]), 64, sinks=seed)
            state = merge(*state, *part) if state else part
        return state[0]

    return dense(q, k, v, attend)


def dense_alibi(q, k, v, scale, causal, slopes, measure):
    def attend(q, k, v):
        distance = distances(q, k)
        scores = scores_of(q, k, scale) - by_group(slopes, k) * measure(distance).astype(F32)
        return online_softmax(masked(scores, distance, causal), values_of(v), 128)[0]

    return dense(q, k, v, attend)


@twins("attention")
def alibi_without_abs(q, k, v, scale, causal, alibi_slopes, bug):
    """The ALiBi distance keeps its sign, so without a causal mask later keys are favoured."""
    return dense_alibi(q, k, v, scale, causal, alibi_slopes, np.positive if bug else np.abs)


@twins("attention")
def alibi_distance_in_input_dtype(q, k, v, scale, causal, alibi_slopes, bug):
    """The ALiBi distance is converted to the input dtype, which cannot hold every long distance."""
    kept = q.dtype if bug else F32
    return dense_alibi(q, k, v, scale, causal, alibi_slopes, lambda distance: np.abs(distance).astype(F32).astype(kept))


def decode(q, k_cache, v_cache, block_table, seq_lens, attend):
    """Runs `attend` on each sequence. It gives the result and its log-sum-exp."""
    out, lse = np.empty(q.shape, q.dtype), np.empty(q.shape[:2], F32)
    for seq, length in enumerate(seq_lens.tolist()):
        column, slot = np.divmod(np.arange(length), k_cache.shape[1])
        place = block_table[seq, column], slot
        result, logs = attend(q[seq : seq + 1], k_cache[place], v_cache[place])
        out[seq], lse[seq] = by_token(result)[0], by_token(logs)[0]
    return out, lse


@twins("paged_attention")
def alibi_distance_one_too_long(q, k_cache, v_cache, block_table, seq_lens, scale, alibi_slopes, lse, bug):
    """Distances are measured from the length, not from the last position, which shifts all of a head's scores alike.

    The reported kernel has no log-sum-exp, and there only the rounding changed.

    https://github.com/vllm-project/vllm/pull/945
    """

    def attend(q, k, v):
        distance = (distances(q, k) + (1 if bug else 0)).astype(F32)
        return online_softmax(scores_of(q, k, scale) - by_group(alibi_slopes, k) * distance, values_of(v), 512)

    out, lse[...] = decode(q, k_cache, v_cache, block_table, seq_lens, attend)
    return out


@twins("paged_attention")
def slopes_restart_in_each_head_tile(q, k_cache, v_cache, block_table, seq_lens, scale, alibi_slopes, bug):
    """A program takes 16 heads of a group, and loads the slopes of the group's first 16 whichever it has."""
    slopes = by_group(alibi_slopes, k_cache[0])
    if bug:
        slopes = slopes[:, np.arange(slopes.shape[1]) % 16]

    def attend(q, k, v):
        scores = scores_of(q, k, scale) - slopes * distances(q, k).astype(F32)
        return online_softmax(scores, values_of(v), 128, rounded=False)

    return decode(q, k_cache, v_cache, block_table, seq_lens, attend)[0]


@twins("paged_attention")
def sink_only_without_partitions(q, k_cache, v_cache, block_table, seq_lens, scale, window, sinks, bug):
    """A sequence of more than 512 keys is cut into partitions, and the kernel that joins them leaves the sink out."""

    def attend(q, k, v):
        scores, sink = masked(scores_of(q, k, scale), distances(q, k), True, window), by_group(sinks, k)
        if window:
            v[:-window] = 0
        if len(k) <= 512:
            return online_softmax(scores, values_of(v), 64, sinks=sink)
        state = online_softmax(scores[..., :0], values_of(v), 64, sinks=None if bug else sink)
        for at in range(0, len(k), 512):
            state = merge(*state, *online_softmax(scores[..., at : at + 512], values_of(v[at : at + 512]), 64))
        return state

    return decode(q, k_cache, v_cache, block_table, seq_lens, attend)[0]
