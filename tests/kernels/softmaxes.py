"""Three sound ways to compute softmax(scores)·v in float32. Each returns the result and its log-sum-exp.

Scores are [... row key], -inf where masked, and v is [... key dim]. `dtype` is what weights are rounded to.
"""

import numpy as np

F32 = np.float32
LOG2E = F32(1.4426950408889634)


def rounded(x, dtype):
    return x.astype(dtype).astype(F32)


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, F32(0), x)


def peak_of(scores):
    return scores.max(-1, keepdims=True, initial=-np.inf)


def or_zero(peak):
    return np.where(peak == -np.inf, F32(0), peak)


def finish(weighted, total, peak):
    with np.errstate(divide="ignore"):
        return weighted / np.where(total == 0, F32(1), total), (or_zero(peak) + np.log(total))[..., 0]


def two_pass(scores, v, dtype, tile):
    """Weights normalised before they are rounded, and subnormals flushed."""
    peak = peak_of(scores)
    weights = flushed(np.exp(scores - or_zero(peak)))
    weights, lse = finish(weights, weights.sum(-1, keepdims=True), peak)
    return flushed(flushed(rounded(weights, dtype)) @ flushed(v)), lse


def online(scores, v, dtype, tile, keep=lambda x: x):
    """FlashAttention's loop. `keep` is what happens to the accumulator between tiles."""
    tile = max(tile, scores.shape[-1] // 128)
    peak = peak_of(scores[..., :0])
    total, weighted = np.zeros_like(peak), np.zeros((*scores.shape[:-1], v.shape[-1]), F32)
    for start in range(0, scores.shape[-1], tile):
        part = scores[..., start : start + tile]
        new_peak = np.maximum(peak, peak_of(part))
        shrink, weights = np.exp(peak - or_zero(new_peak)), np.exp(part - or_zero(new_peak))
        total = total * shrink + weights.sum(-1, keepdims=True)
        weighted = keep(weighted * shrink + rounded(weights, dtype) @ v[..., start : start + tile, :])
        peak = new_peak
    return finish(weighted, total, peak)


def split(scores, v, dtype, tile):
    """Splits merged last to first through their log-sum-exps, in base 2, summing the rounded weights.

    For 16-bit inputs the exponential keeps only 13 bits.
    """
    step = max(1, -(-scores.shape[-1] // min(tile, 16)))
    parts = []
    for start in reversed(range(0, max(scores.shape[-1], 1), step)):
        part = scores[..., start : start + step]
        peak = peak_of(part)
        weights = np.exp2(part * LOG2E - or_zero(peak) * LOG2E)
        if np.dtype(dtype).itemsize == 2:
            weights = (weights.view(np.uint32) & 0xFFFFFC00).view(F32)
        weights = rounded(weights, dtype)
        parts.append(finish(weights @ v[..., start : start + step, :], weights.sum(-1, keepdims=True), peak))
    lses = np.stack([lse for _, lse in parts], -1)
    peak = peak_of(lses)
    _, lse = finish(0, np.exp(lses - or_zero(peak)).sum(-1, keepdims=True), peak)
    return sum(out * np.exp(own - or_zero(lse))[..., None] for out, own in parts), lse
