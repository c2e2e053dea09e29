"""Sound backward passes, which differ in their tiles, their roundings and what they save. They are model-written."""

import numpy as np

import tilefuzz

F32 = np.float32


def rounded(x, dtype):
    return x.astype(dtype).astype(F32)


def attention_gradients(q, k, v, scale, causal, d_out, *, tile, saves_output, in_base_2):
    """Flash attention's backward pass, after a forward pass that saves the log-sum-exp."""
    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    q, d_out = q.astype(F32), d_out.astype(F32)
    k, v = (np.repeat(x.astype(F32), group, 1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    exp, log, unit = (np.exp2, np.log2, F32(np.log2(np.e))) if in_base_2 else (np.exp, np.log, F32(1))
    visible = (np.arange(keys) <= np.arange(queries)[:, None] + keys - queries) | (not causal)
    scores = np.where(visible, q @ k.mT * (F32(scale) * unit), F32(-np.inf))
    top = scores.max(-1, keepdims=True)
    total = exp(scores - top).sum(-1, keepdims=True)
    lse = top + log(total)
    if saves_output:
        shared = (rounded(rounded(exp(scores - top), dtype) @ v / total, dtype) * d_out).sum(-1, keepdims=True)
    else:
        shared = (exp(scores - lse) * (d_out @ v.mT)).sum(-1, keepdims=True)
    d_q, d_k, d_v = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    for start in range(0, keys, max(tile, keys // 16)):
        part = slice(start, start + max(tile, keys // 16))
        again = (k[:, :, part] @ q.mT).mT * (F32(scale) * unit)
        p = exp(np.where(visible[:, part], again, F32(-np.inf)) - lse)
        d_scores = rounded(p * (d_out @ v[:, :, part].mT - shared), dtype)
        d_q += d_scores @ k[:, :, part] * F32(scale)
        d_k[:, :, part], d_v[:, :, part] = d_scores.mT @ q * F32(scale), rounded(p, dtype).mT @ d_out
    d_k, d_v = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (d_k, d_v))
    return tuple(x.astype(dtype) for x in (d_q, d_k, d_v))


@tilefuzz.target(tilefuzz.backward("attention"))
def attention_from_saved_output(q, k, v, scale, causal, d_out):
    return attention_gradients(q, k, v, scale, causal, d_out, tile=64, saves_output=True, in_base_2=True)


@tilefuzz.target(tilefuzz.backward("attention"))
def attention_in_two_passes(q, k, v, scale, causal, d_out):
    return attention_gradients(q, k, v, scale, causal, d_out, tile=16, saves_output=False, in_base_2=False)


def sum_rows_in_parts(terms, parts):
    """Sums as atomic additions from several programs do, in float32 and from the last part to the first."""
    return sum(part.sum(0) for part in np.array_split(terms, parts)[::-1])


@tilefuzz.target(tilefuzz.backward("rms_norm"))
def norm_rms_as_liger(x, weight, eps, d_out):
    dtype, (x, weight, d_out) = x.dtype, (array.astype(F32) for array in (x, weight, d_out))
    rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + F32(eps))
    scaled = d_out * weight
    d_x = rstd * scaled - rstd * (rstd * rstd * (scaled * x).mean(-1, keepdims=True) * x)
    return d_x.astype(dtype), sum_rows_in_parts(d_out * rounded(x * rstd, dtype), 7).astype(dtype)


@tilefuzz.target(tilefuzz.backward("rms_norm"))
def norm_rms_from_normalised(x, weight, eps, d_out):
    dtype, (x, weight, d_out) = x.dtype, (array.astype(F32) for array in (x, weight, d_out))
    rstd = ((x * x).sum(-1, keepdims=True) / F32(x.shape[1]) + F32(eps)) ** F32(-0.5)
    normed, scaled = x * rstd, d_out * weight
    return ((scaled - normed * (scaled * normed).mean(-1, keepdims=True)) * rstd).astype(dtype), (d_out * normed).sum(0)


@tilefuzz.target(tilefuzz.backward("layer_norm"))
def norm_layer_as_the_triton_tutorial(x, weight, bias, eps, d_out):
    dtype, (x, weight, d_out) = x.dtype, (array.astype(F32) for array in (x, weight, d_out))
    centred = x - x.mean(-1, keepdims=True)
    rstd = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + F32(eps))
    normed, scaled = centred * rstd, d_out * weight
    d_x = (scaled - (normed * (normed * scaled).mean(-1, keepdims=True) + scaled.mean(-1, keepdims=True))) * rstd
    return tuple(g.astype(dtype) for g in (d_x, sum_rows_in_parts(d_out * normed, 32), sum_rows_in_parts(d_out, 32)))


@tilefuzz.op({"a": "m k", "b": "k n", "bias": "n"})
def matmul(a, b, bias):
    return np.matmul(a, b) + bias


@tilefuzz.target(tilefuzz.backward(matmul))
def matmul_whole(a, b, bias, d_out):
    dtype, (a, b, d_out) = a.dtype, (array.astype(F32) for array in (a, b, d_out))
    return tuple(g.astype(dtype) for g in (d_out @ b.T, a.T @ d_out, d_out.sum(0)))


@tilefuzz.target(tilefuzz.backward(matmul))
def matmul_split(a, b, bias, d_out):
    dtype, (a, b, d_out) = a.dtype, (array.astype(F32) for array in (a, b, d_out))
    d_a = sum(g @ w.T for g, w in zip(np.array_split(d_out, 5, 1), np.array_split(b, 5, 1), strict=True))
    d_b = sum(x.T @ g for x, g in zip(np.array_split(a, 3)[::-1], np.array_split(d_out, 3)[::-1], strict=True))
    return tuple(g.astype(dtype) for g in (d_a, d_b, sum_rows_in_parts(d_out, 4)))


def smoothed_targets(logits, labels, label_smoothing):
    is_label = np.arange(logits.shape[1]) == labels[:, None]
    return (is_label * (1 - label_smoothing) + label_smoothing / logits.shape[1]).astype(F32)


@tilefuzz.target(tilefuzz.backward("cross_entropy"))
def cross_entropy_from_saved_lse(logits, labels, label_smoothing, d_out):
    x = logits.astype(F32)
    lse = x.max(-1, keepdims=True) + np.log(np.exp(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True))
    slopes = np.exp(x - lse) - smoothed_targets(x, labels, label_smoothing)
    return (slopes * np.where(labels < 0, 0, d_out.astype(F32))[:, None]).astype(logits.dtype)


@tilefuzz.target(tilefuzz.backward("cross_entropy"))
def cross_entropy_stored_in_the_forward_pass(logits, labels, label_smoothing, d_out):
    weights = np.exp(logits.astype(F32) - logits.astype(F32).max(-1, keepdims=True))
    slopes = weights / weights.sum(-1, keepdims=True) - smoothed_targets(weights, labels, label_smoothing)
    return (rounded(slopes * (labels >= 0)[:, None], logits.dtype) * d_out.astype(F32)[:, None]).astype(logits.dtype)
