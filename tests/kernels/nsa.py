"""The stages of Native Sparse Attention, sound and with one fault each. Model-written.

Several of the faults are those of PyPTO's golden-data script: a repeated first block, a negative window start,
duplicate indices, and a newest key that is in no block.
"""

import numpy as np

from .labels import DEAD, VALUE, variants
from .softmaxes import F32, online, rounded, split, two_pass


def windows(x, length, block, stride):
    """[kv_head block position dim]"""
    return x[:, np.arange(0, length - block + 1, stride)[:, None] + np.arange(block)].astype(F32)


def zeros_for_blocks(x, block, stride):
    return np.zeros((*x.shape[:2], (x.shape[2] - block) // stride + 1, x.shape[3]), F32)


@variants(
    "nsa_compress", [("repeats_first_block", "shape against tile", VALUE), ("partial_block", "unused memory", DEAD)]
)
def compress(x, weight, seq_lens, compress_block, compress_stride, bug=None):
    out = zeros_for_blocks(x, compress_block, compress_stride)
    for seq, length in enumerate(seq_lens):
        length = min(length + compress_stride - 1, x.shape[2]) if bug == "partial_block" else length
        means = (windows(x[seq], length, compress_block, compress_stride) / F32(compress_block)).sum(2) * weight.astype(
            F32
        )
        out[seq, :, : means.shape[1]] = means[:, :1] if bug == "repeats_first_block" else means
    return out


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@variants(
    "nsa_compress_mlp", [("rope_not_interleaved", "layout", VALUE), ("rope_in_place", "layout", {"input-modified"})]
)
def compress_mlp(x, w1, w2, seq_lens, compress_block, compress_stride, cos, sin, bug):
    out, rope = zeros_for_blocks(x, compress_block, compress_stride), cos.shape[1]
    order = np.arange(rope) if bug == "rope_not_interleaved" else np.arange(rope).reshape(-1, 2).T.ravel()
    for seq, length in enumerate(seq_lens):
        blocks = windows(x[seq], length, compress_block, compress_stride)
        part = blocks[..., x.shape[3] - rope :][..., order]
        turned = np.concatenate([-part[..., rope // 2 :], part[..., : rope // 2]], -1)
        blocks[..., x.shape[3] - rope :] = part * cos.astype(F32) + turned * sin.astype(F32)
        if bug == "rope_in_place" and blocks.shape[1]:
            x[seq, :, :compress_block] = blocks[:, 0]
        out[seq, :, : blocks.shape[1]] = sigmoid(np.tensordot(blocks, w1.astype(F32), 2)) @ w2.astype(F32)
    return out


def attend(softmax, q, k, v, keys, scale):
    """For one sequence. `keys` is what each KV head sees."""
    rows = q.reshape(len(k), -1, q.shape[-1]).astype(F32)
    results = [
        softmax(own @ k[head, seen].astype(F32).T * F32(scale), v[head, seen].astype(F32), q.dtype, 32)[0]
        for head, (own, seen) in enumerate(zip(rows, keys, strict=True))
    ]
    return np.concatenate(results)


def compressed_count(length, block, stride):
    return max(0, (length - block) // stride + 1)


@variants("nsa_compressed_attention", [("count_truncates_towards_zero", "empty work", DEAD | VALUE)])
def compressed_attention(q, k_compressed, v_compressed, seq_lens, scale, compress_block, compress_stride, bug=None):
    counts = [compressed_count(n, compress_block, compress_stride) for n in seq_lens]
    if bug:
        counts = [max(0, int((n - compress_block) / compress_stride) + 1) for n in seq_lens]
    sequences = zip(q, k_compressed, v_compressed, counts, strict=True)
    return np.stack([attend(split, own, k, v, [slice(count)] * len(k), scale) for own, k, v, count in sequences])


@variants(
    "nsa_block_scores",
    [("fixed_overlap_of_two", "option mishandled", VALUE), ("sums_over_the_batch", "layout", VALUE)],
    conventions={"block_scores": "paper"},
)
def block_scores(probs, seq_lens, max_len, compress_block, compress_stride, select_block, bug=None):
    out = np.zeros((*probs.shape[:2], -(-max_len // select_block)), F32)
    r, c = select_block // compress_stride, 2 if bug == "fixed_overlap_of_two" else compress_block // compress_stride
    for seq, length in enumerate(seq_lens):
        weights = probs[seq, ..., : compressed_count(length, compress_block, compress_stride)].astype(F32).sum(1)
        blocks = np.arange(-(-length // select_block))
        at = (r * blocks[:, None, None] - np.arange(r)[:, None] - np.arange(c)).reshape(len(blocks), r * c)
        at[(at < 0) | (at >= weights.shape[1])] = -1
        out[seq, :, blocks] = np.pad(weights, ((0, 0), (0, 1)))[:, at].sum(-1).T
    return np.broadcast_to(out.sum(0), out.shape) if bug == "sums_over_the_batch" else out


@variants(
    "nsa_select",
    [
        ("duplicates_when_short", "ties", VALUE),
        ("newest_key_in_no_block", "shape against tile", VALUE),
        ("selects_past_the_length", "unused memory", DEAD | VALUE),
        ("no_free_slots_selects_the_best", "empty work", VALUE),
    ],
)
def select(scores, seq_lens, select_block, top_k, first_blocks, last_blocks, bug=None):
    out = np.full((*scores.shape[:2], top_k), -1)
    for seq, length in enumerate(seq_lens):
        count = max(1, length // select_block) if bug == "newest_key_in_no_block" else -(-length // select_block)
        ranked = scores[seq, :, : None if bug == "selects_past_the_length" else count].astype(F32)
        if bug != "no_free_slots_selects_the_best" or first_blocks + last_blocks < top_k:
            ranked[:, : min(first_blocks, count)] = ranked[:, max(0, count - last_blocks) : count] = np.inf
        best = np.argsort(-ranked, kind="stable")[:, : min(top_k, count)]
        out[seq, :, : best.shape[1]] = best
        if bug == "duplicates_when_short":
            out[seq, :, best.shape[1] :] = 0
    return out


@variants(
    "nsa_selected_attention",
    [
        ("whole_last_block", "unused memory", DEAD),
        ("minus_one_is_block_zero", "empty work", DEAD | VALUE),
        ("first_heads_indices", "layout", DEAD | VALUE),
    ],
)
def selected_attention(q, k, v, indices, seq_lens, scale, select_block, bug=None):
    def keys(blocks, length):
        blocks = np.maximum(blocks, 0) if bug == "minus_one_is_block_zero" else blocks[blocks >= 0]
        every = (blocks[:, None] * select_block + np.arange(select_block)).ravel()
        return every[every < (k.shape[2] if bug == "whole_last_block" else length)]

    listed = indices[:, [0] * k.shape[1]] if bug == "first_heads_indices" else indices
    sequences = zip(q, k, v, listed, seq_lens, strict=True)
    return np.stack([attend(online, *qkv, [keys(each, n) for each in own], scale) for *qkv, own, n in sequences])


@variants("nsa_window_attention", [("negative_start", "shape against tile", VALUE)])
def window_attention(q, k, v, seq_lens, scale, window, bug=None):
    seen = [np.arange(n)[n - window if bug else max(0, n - window) :] for n in seq_lens]
    return np.stack(
        [attend(two_pass, *qkv, [own] * k.shape[1], scale) for *qkv, own in zip(q, k, v, seen, strict=True)]
    )


@variants("nsa_gate", [("head_major", "layout", VALUE)])
def gate(x, w1, w2, bug=None):
    columns = rounded(sigmoid(x.astype(F32) @ w1.astype(F32)), x.dtype) @ w2.astype(F32)
    return columns.reshape(len(x), -1, 3) if bug else columns.reshape(len(x), 3, -1).mT


@variants("nsa_gate_simple", [("exp_overflows", "extreme values", VALUE)])
def gate_simple(x, w, bug):
    logits = (x.astype(F32)[:, ::-1] @ w.astype(F32)[::-1]).reshape(len(x), -1, 3)
    return np.exp(logits) / (1 + np.exp(logits)) if bug else sigmoid(logits)


@variants("nsa_combine", [("gates_of_first_token", "layout", VALUE)])
def combine(compressed, selected, windowed, gates, bug=None):
    first, second, third = np.moveaxis((gates[:1] if bug else gates).astype(F32)[..., None], 2, 0)
    return third * windowed.astype(F32) + second * selected.astype(F32) + first * compressed.astype(F32)


def branches(
    q, k, v, k_compressed, v_compressed, gates, seq_lens, scale, compress_block, compress_stride, select_block, top_k,
    first_blocks, last_blocks, window, bug,
):  # fmt: skip
    """All that follows compression. Unlike the built-in models, this rounds no stage's result."""
    sizes = compress_block, compress_stride
    scores = q.reshape(*k.shape[:2], -1, q.shape[-1]).astype(F32) @ k_compressed.mT * F32(scale)
    counts = np.array([compressed_count(n, *sizes) for n in seq_lens])
    scores = np.where(np.arange(scores.shape[-1]) < counts[:, None, None, None], scores, -np.inf)
    probs = np.exp(scores - scores.max(-1, keepdims=True))
    probs = (probs / probs.sum(-1, keepdims=True))[:, :, : 1 if bug == "scores_from_first_head" else None]
    scores = block_scores(probs, seq_lens, k.shape[2], *sizes, select_block)
    indices = select(
        scores, seq_lens, select_block, top_k, first_blocks, last_blocks * (bug != "last_blocks_not_forced"), bug
    )
    return combine(
        compressed_attention(q, k_compressed, v_compressed, seq_lens, scale, *sizes),
        selected_attention(q, k, v, indices, seq_lens, scale, select_block),
        window_attention(q, k, v, seq_lens, scale, window, bug == "negative_start"),
        gates,
    )


@variants(
    "nsa",
    [
        ("repeats_first_block", "shape against tile", VALUE),
        ("negative_start", "shape against tile", VALUE),
        ("duplicates_when_short", "ties", VALUE),
        ("scores_from_first_head", "layout", VALUE),
        ("last_blocks_not_forced", "option mishandled", VALUE),
    ],
    conventions={"block_scores": "paper"},
)
def whole(
    q, k, v, k_weight, v_weight, x, w1, w2, seq_lens, scale, compress_block, compress_stride, select_block, top_k,
    first_blocks, last_blocks, window, bug,
):  # fmt: skip
    sizes = compress_block, compress_stride
    k_compressed, v_compressed = (compress(*each, seq_lens, *sizes, bug) for each in ((k, k_weight), (v, v_weight)))
    selection = select_block, top_k, first_blocks, last_blocks
    return branches(
        q, k, v, k_compressed, v_compressed, gate(x, w1, w2), seq_lens, scale, *sizes, *selection, window, bug
    )


def each_query(seq_lens, q_lens, bug):
    """The sequence of each query, and how many keys it sees."""
    seq = np.repeat(np.arange(len(q_lens)), q_lens)
    position = np.concatenate([np.arange(count) for count in q_lens])
    if bug == "all_see_all_keys":
        return seq, seq_lens[seq]
    return seq, position + 1 + (0 if bug == "aligned_to_the_start" else (seq_lens - q_lens)[seq])


NOT_CAUSAL = ("all_see_all_keys", "option mishandled", DEAD | VALUE)


@variants("nsa_compressed_attention", [NOT_CAUSAL])
def compressed_queries(q, k_compressed, v_compressed, seq_lens, scale, compress_block, compress_stride, q_lens, bug):
    seq, lengths = each_query(seq_lens, q_lens, bug)
    return compressed_attention(
        q, k_compressed[seq], v_compressed[seq], lengths, scale, compress_block, compress_stride
    )


@variants("nsa_selected_attention", [NOT_CAUSAL, ("last_querys_indices", "layout", VALUE)])
def selected_queries(q, k, v, indices, seq_lens, scale, select_block, q_lens, bug):
    seq, lengths = each_query(seq_lens, q_lens, bug)
    indices = indices[np.cumsum(q_lens)[seq] - 1] if bug == "last_querys_indices" else indices
    return selected_attention(q, k[seq], v[seq], indices, lengths, scale, select_block)


@variants("nsa_window_attention", [NOT_CAUSAL, ("aligned_to_the_start", "option mishandled", DEAD | VALUE)])
def window_queries(q, k, v, seq_lens, scale, window, q_lens, bug):
    seq, lengths = each_query(seq_lens, q_lens, bug)
    return window_attention(q, k[seq], v[seq], lengths, scale, window)


@variants(
    "nsa",
    [NOT_CAUSAL, ("rope_not_interleaved", "layout", VALUE), ("values_averaged", "option mishandled", VALUE)],
    conventions={"block_scores": "paper"},
)
def whole_mlp_queries(
    q, k, v, k_weight, v_weight, x, w1, w2, seq_lens, k_w1, k_w2, v_w1, v_w2, cos, sin, scale, compress_block,
    compress_stride, select_block, top_k, first_blocks, last_blocks, window, q_lens, bug,
):  # fmt: skip
    sizes, (seq, lengths) = (compress_block, compress_stride), each_query(seq_lens, q_lens, bug)
    k_compressed = compress_mlp(k, k_w1, k_w2, seq_lens, *sizes, cos, sin, bug)
    v_compressed = compress_mlp(v, v_w1, v_w2, seq_lens, *sizes, cos[:, :0], sin[:, :0], None)
    if bug == "values_averaged":
        v_compressed = compress(v, v_weight, seq_lens, *sizes)
    own = (each[seq] for each in (k, v, k_compressed, v_compressed))
    selection = select_block, top_k, first_blocks, last_blocks
    return branches(q, *own, gate(x, w1, w2), lengths, scale, *sizes, *selection, window, None)
