"""Model-written faults in mixture-of-experts routers and layers, written without sight of tilefuzz's strategies.

Those with an address model a public report. The others are invented.
"""

import numpy as np

from .labels import twins

F32 = np.float32
LOG2E = F32(1.4426950408889634)
HALVES = ["float16", "bfloat16"]


def rounded(x, dtype):
    return x.astype(dtype).astype(F32)


def expert_scores(logits, scoring, base_two):
    x = logits.astype(F32)
    exp = (lambda x: np.exp2(x * LOG2E)) if base_two else np.exp
    if scoring == "sigmoid":
        return 1 / (1 + exp(-x))
    weights = exp(x - x.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / total) if base_two else weights / total


def keep_best_groups(keys, groups, top_groups, best_two, fill):
    grouped = keys.reshape(len(keys), groups, -1)
    group_scores = np.sort(grouped, -1)[..., -2:].sum(-1) if best_two else grouped.max(-1)
    kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(kept, np.argsort(-group_scores, -1, kind="stable")[:, :top_groups], True, -1)
    return np.where(kept[..., None], grouped, F32(fill)).reshape(keys.shape)


def route(logits, top_k, fault, renormalize=False, scoring="softmax", bias=None, groups=1, top_groups=1, fast=False):
    """Takes one maximum for each choice, and then strikes the winner out."""
    tokens, experts = logits.shape
    scores = expert_scores(logits, scoring, fast)
    if fault not in ("nan_repeats", "nan_sentinel"):
        scores = np.where(np.isfinite(scores), scores, F32(0))
    keys = rounded(scores, logits.dtype) if fault == "rounded_scores" else scores.copy()
    if bias is not None:
        keys += rounded(bias, logits.dtype) if fault == "rounded_bias" else bias
    if fault == "biased_weights" and (experts, top_k) == (128, 8):
        scores = keys.copy()
    if groups > 1:
        best_two = bias is not None and fault != "group_maximum"
        keys = keep_best_groups(keys, groups, top_groups, best_two, 0 if fault == "zero_mask" else -np.inf)
    rows, ids = np.arange(tokens), np.empty((tokens, top_k), np.int32)
    for choice in range(top_k):
        best = keys.max(-1, keepdims=True)
        if fault == "nan_repeats":
            # Nothing compares greater than NaN, and NaN is greater than nothing, so the first candidate stays.
            ids[:, choice] = np.where(np.isnan(best[:, 0]), 0, keys.argmax(-1))
        else:
            ids[:, choice] = np.where(keys == best, np.arange(experts), experts).min(-1)
        if fault == "strikes_ties":
            keys[keys == best] = -np.inf
        else:
            keys[rows, np.minimum(ids[:, choice], experts - 1)] = 0 if fault == "strikes_with_zero" else -np.inf
    weights = np.take_along_axis(scores, np.minimum(ids, experts - 1), -1)
    if renormalize:
        total = weights[:, : 8 if fault == "sums_eight" else None].sum(-1, keepdims=True)
        weights = weights / np.where(total > 0, total, F32(1))
    return weights, ids


@twins("moe_route")
def route_masks_groups_with_zero(logits, top_k, renormalize, scoring, bias, groups, top_groups, bug):
    """Experts of dropped groups get a score of 0, which beats a kept expert whose biased score is negative.

    https://github.com/sgl-project/sglang/pull/3705
    """
    return route(logits, top_k, bug and "zero_mask", renormalize, scoring, bias, groups, top_groups)


@twins("moe_route")
def route_scores_groups_by_maximum(logits, top_k, renormalize, scoring, bias, groups, top_groups, bug):
    """A group is scored by its best expert even with a bias, when it should be the sum of its best two.

    https://github.com/vllm-project/vllm/pull/13474
    """
    return route(logits, top_k, bug and "group_maximum", renormalize, scoring, bias, groups, top_groups, fast=True)


@twins("moe_route")
def route_repeats_expert_on_nan(logits, top_k, renormalize, bug):
    """A padding row's scores are all NaN, so each round of the search picks expert 0 again.

    https://github.com/vllm-project/vllm/pull/39391
    """
    return route(logits, top_k, bug and "nan_repeats", renormalize)


@twins("moe_route", where={"scoring": "sigmoid"})
def route_stores_sentinel_on_nan(logits, top_k, renormalize, scoring, bias, bug):
    """No score equals the maximum of a row of NaN, so the sentinel, one past the last expert, is stored.

    https://github.com/lightseekorg/tokenspeed/pull/1461
    """
    return route(logits, top_k, bug and "nan_sentinel", renormalize, scoring, bias, fast=True)


@twins("moe_route")
def route_biased_weights_at_one_shape(logits, top_k, renormalize, bias, bug):
    """The special kernel for 8 of 128 experts returns the biased scores as the weights.

    https://github.com/MetaX-MACA/vLLM-metax/issues/270
    """
    return route(logits, top_k, bug and "biased_weights", renormalize, bias=bias)


@twins("moe_route")
def route_selects_on_rounded_scores(logits, top_k, renormalize, bug):
    """The probabilities are cast to the input dtype before the selection, so close ones tie.

    https://github.com/ViperEkura/AstrAI/pull/57
    """
    return route(logits, top_k, bug and "rounded_scores", renormalize)


@twins("moe_route")
def route_rounds_bias(logits, top_k, renormalize, scoring, bias, bug):
    """The float32 bias is cast to the input dtype before it is added, which changes the ranking.

    https://github.com/vllm-project/vllm-xpu-kernels/pull/527
    """
    return route(logits, top_k, bug and "rounded_bias", renormalize, scoring, bias)


@twins("moe_route")
def route_strikes_out_ties(logits, top_k, renormalize, scoring, bug):
    """The winner is struck out by value, so experts that tie with it are lost."""
    return route(logits, top_k, bug and "strikes_ties", renormalize, scoring, fast=True)


@twins("moe_route")
def route_strikes_out_with_zero(logits, top_k, renormalize, bug):
    """The winner's probability is set to 0, so it can win again once the others have underflowed."""
    return route(logits, top_k, bug and "strikes_with_zero", renormalize, fast=True)


@twins("moe_route")
def route_renormalizes_eight_lanes(logits, top_k, renormalize, scoring, bug):
    """The sum of the chosen weights is a shuffle over 8 lanes, however many were chosen."""
    return route(logits, top_k, bug and "sums_eight", renormalize, scoring)


def product(a, w, tile, drop_tail=False):
    """a · wᵀ, with a float32 accumulator over tiles of the shared axis."""
    size = a.shape[1]
    total = np.zeros((len(a), len(w)), F32)
    for start in range(0, max(size // tile, 1) * tile if drop_tail else size, tile):
        total += a[:, start : start + tile].astype(F32) @ w[:, start : start + tile].astype(F32).T
    return total


def experts_layer(x, w1, w2, weights, ids, fault, expert_map=None, w1_scale=None, w2_scale=None, fused=False):
    """Two grouped products and a sum over choices. Unless fused, each step's result is stored in the input dtype."""
    (tokens, top_k), (_, hidden, inner), dtype = ids.shape, w2.shape, x.dtype
    local = (ids if expert_map is None else expert_map[ids]).ravel()
    if fault == "last_expert":
        local = local % len(w1)
    stored = (lambda y: y) if fused else (lambda y: rounded(y, dtype))
    partial = np.empty((tokens * top_k, hidden), F32)
    if fault != "unwritten_choices":
        partial[:] = 0
    for expert in np.unique(local[local >= 0]).tolist():
        choices = np.flatnonzero(local == expert)
        if fault == "byte_counts":
            choices = choices[: len(choices) % 256]
        if fault == "capacity":
            choices = choices[: -(-tokens // 64) * 64 // 2 + 32]
        h = product(x[choices // top_k], w1[expert], 128)
        if w1_scale is not None:
            h *= np.tile(w1_scale[expert, :inner], 2) if fault == "gate_scale" else w1_scale[expert]
        gate, up = np.split(stored(h), 2, -1)
        if fault == "sigmoid_overflow":
            active = gate * (np.exp(gate) / (1 + np.exp(gate)))
        else:
            active = gate * (1 / (1 + np.exp2(-gate * LOG2E))) if fused else stored(gate / (1 + np.exp(-gate)))
        y = product(rounded(active * up, dtype), w2[expert], 64, fault == "inner_tail")
        if w2_scale is not None:
            y *= w2_scale[expert]
        partial[choices] = stored(y * weights.ravel()[choices, None])
    return partial.reshape(tokens, top_k, hidden).sum(1).astype(dtype)


@twins("fused_moe")
def moe_sums_unwritten_choices(x, w1, w2, topk_weights, topk_ids, expert_map, bug):
    """The rows of experts that are held elsewhere are never written, but the sum over choices reads them.

    https://github.com/vllm-project/vllm/pull/46408
    """
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "unwritten_choices", expert_map)


@twins("fused_moe")
def moe_absent_expert_wraps(x, w1, w2, topk_weights, topk_ids, expert_map, bug):
    """The −1 of an expert that is held elsewhere is used as an index, and picks the last local expert."""
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "last_expert", expert_map, fused=True)


@twins("fused_moe")
def moe_counts_tokens_in_a_byte(x, w1, w2, topk_weights, topk_ids, bug):
    """To save shared memory, each expert's tokens are counted in 8 bits."""
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "byte_counts")


@twins("fused_moe")
def moe_assumes_balanced_experts(x, w1, w2, topk_weights, topk_ids, bug):
    """The grid has room for little more than half of the tokens in one expert, and the rest are dropped."""
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "capacity", fused=True)


@twins("fused_moe", where={"dtype": HALVES})
def moe_up_takes_gate_scale(x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, bug):
    """The fused epilogue loads one tile of scales, and applies the gate's to the up projection too."""
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "gate_scale", None, w1_scale, w2_scale, fused=True)


@twins("fused_moe")
def moe_drops_inner_tail(x, w1, w2, topk_weights, topk_ids, bug):
    """The second product's loop count is rounded down, so a partial tile after the first is left out."""
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "inner_tail")


@twins("fused_moe")
def moe_sigmoid_overflows(x, w1, w2, topk_weights, topk_ids, bug):
    """The sigmoid is exp(x) / (1 + exp(x)), which is NaN for a gate above 88."""
    return experts_layer(x, w1, w2, topk_weights, topk_ids, bug and "sigmoid_overflow")
