"""Model-written models of public bug reports, each with a fixed twin, written without sight of the strategies."""

import ml_dtypes
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import tilefuzz

from .labels import twins

HALVES = ["float16", "bfloat16"]


def f32(x):
    return x.astype(np.float32)


@twins("attention", where={"dtype": HALVES, "group": 1, "head_dim": [16, 32, 64, 128]})
def base_two_attention(q, k, v, scale, bias, bug):
    """The softmax works in base 2, and the factor log2(e) is applied to the products but not to the bias.

    https://github.com/meta-pytorch/segment-anything-fast/pull/71
    """
    log2_e = np.float32(np.log2(np.e))
    scores = f32(q) @ f32(k).swapaxes(2, 3) * np.float32(scale) + (f32(bias) / log2_e if bug else f32(bias))
    weights = np.exp2((scores - scores.max(-1, keepdims=True)) * log2_e)
    return (weights / weights.sum(-1, keepdims=True) @ f32(v)).astype(q.dtype)


@twins("topk", where={"k": range(1, 2049)})
def filtered_topk(x, k, bug):
    """Candidates from the threshold bin of the coarse histogram are dropped once the buffer of 16384 is full.

    https://github.com/flashinfer-ai/flashinfer/issues/2604
    """
    values = f32(x)
    if bug:
        bits = (x if x.itemsize == 2 else x.astype(np.float16)).view(np.uint16)
        bins = np.where(bits >> 15, ~bits, bits | 0x8000) >> 8
        in_threshold = bins == np.partition(bins, -k, -1)[:, -k, None]
        values = np.where(in_threshold & (in_threshold.cumsum(-1) > 16384), -np.inf, values)
    return np.argpartition(values, -k, -1)[:, -k:].astype(np.int32)


def loss_and_gradient(logits, labels, smoothing):
    shifted = f32(logits) - f32(logits).max(-1, keepdims=True)
    weights = np.exp(shifted)
    total = weights.sum(-1, keepdims=True)
    log_probs = shifted - np.log(total)
    live, rows = labels != -100, np.arange(len(labels))
    chosen = np.where(live, labels, 0)
    loss = -log_probs[rows, chosen] * np.float32(1 - smoothing)
    if smoothing:
        loss -= (log_probs * np.float32(smoothing / logits.shape[1])).sum(-1)
    gradient = weights / total - np.float32(smoothing / logits.shape[1])
    gradient[rows, chosen] -= np.float32(1 - smoothing)
    return np.where(live, loss, 0), np.where(live[:, None], gradient, 0)


@twins(tilefuzz.backward("cross_entropy"))
def unreduced_loss_backward(logits, labels, label_smoothing, d_out, bug):
    """The upstream gradient is loaded as one scalar, so with no reduction every row is scaled by the first row's.

    https://github.com/linkedin/Liger-Kernel/pull/680
    """
    upstream = f32(d_out[:1] if bug else d_out)
    return (loss_and_gradient(logits, labels, label_smoothing)[1] * upstream[:, None]).astype(logits.dtype)


@twins("cross_entropy", knobs={"requires_grad": [False, True]})
def eager_gradient_loss(logits, labels, label_smoothing, requires_grad, bug):
    """The forward pass stores the gradient over the logits, which an earlier op may have saved for its own backward.

    https://github.com/linkedin/Liger-Kernel/pull/1251
    """
    loss, gradient = loss_and_gradient(logits, labels, label_smoothing)
    if requires_grad:
        saved = logits if bug else logits.copy()
        saved[...] = gradient.astype(logits.dtype)
    return loss.astype(logits.dtype)


def to_float8(x, limit=448):
    return np.clip(x, -limit, limit).astype(ml_dtypes.float8_e4m3fn)


def largest(x):
    return np.maximum(np.abs(f32(x)).max(-1, keepdims=True), np.float32(1e-10))


SCALED = {
    "out": tilefuzz.Tensor("token group size", dtype="float8_e4m3fn"),
    "scales": tilefuzz.Tensor("token group", dtype="float32"),
}


@tilefuzz.op({"x": "token group size"}, results=SCALED)
def group_quant(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return {"out": (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn), "scales": scales[..., 0].float()}


@twins(group_quant)
def fixed_limit_quant(x, bug):
    """The largest code is fixed at 224, as for e4m3fnuz, on a device whose format is e4m3fn and reaches 448.

    https://github.com/sgl-project/sglang/pull/30900
    """
    limit = 224 if bug else 448
    scales = largest(x) / np.float32(limit)
    return {"out": to_float8(f32(x) / scales, limit), "scales": scales[..., 0]}


@twins(group_quant)
def shuffle_quant(x, bug):
    """A group's maximum is reduced by shuffles among 32 lanes of 16 bytes, which do not span a larger group.

    https://github.com/vllm-project/vllm-xpu-kernels/pull/521
    """
    size, vector = x.shape[2], 16 // x.itemsize
    lanes = size // vector
    vectorised = size % vector == 0 and lanes & (lanes - 1) == 0 and (bug or lanes <= 32)
    parts = f32(x).reshape(*x.shape[:2], -1, min(lanes, 32) * vector if vectorised else size)
    scales = largest(parts) / np.float32(448)
    return {"out": to_float8(parts / scales).reshape(x.shape), "scales": scales[:, :, 0, 0]}


@tilefuzz.op({"x": "token group size"}, results=SCALED)
def power_of_two_quant(x):
    scales = torch.exp2(torch.ceil(torch.log2(x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448)))
    return {"out": (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn), "scales": scales[..., 0].float()}


@twins(power_of_two_quant, where={"dtype": HALVES, "size": [16, 32, 64, 128]})
def packed_multiplier_quant(x, bug):
    """The inverse of the UE8M0 scale is held in the input dtype, and overflows float16 for a group of small values.

    https://github.com/sgl-project/sglang/pull/33533
    """
    fraction, exponent = np.frexp(largest(x) / np.float32(448))
    scales = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
    multiplier = f32((1 / scales).astype(x.dtype)) if bug else 1 / scales
    return {"out": to_float8(f32(x) * multiplier), "scales": scales[..., 0]}


@tilefuzz.op({"x": "row col"})
def row_cumsum(x):
    return x.cumsum(1)


def scan_slabs(x, out, index, first):
    """Scans each x[i] along its first axis, at an offset that is worked out in the type `index`."""
    size = x[0].size
    sources, results = (sliding_window_view(t.reshape(-1), size, writeable=t is out) for t in (x, out))
    for start in range(first, len(x), 1024):
        offsets = np.arange(start, min(start + 1024, len(x)), dtype=index) * index(size)
        sums = f32(sources[offsets]).reshape(-1, *x.shape[1:]).cumsum(1)
        results[offsets] = sums.reshape(-1, size).astype(out.dtype)


@twins(row_cumsum)
def innermost_scan(x, out, bug, first_program=0):
    """A row's number times its length is a uint32, so rows past 2**32 elements land on the first ones.

    https://github.com/pytorch/pytorch/issues/143486
    """
    scan_slabs(x, out, np.uint32 if bug else np.int64, first_program)


@tilefuzz.op({"x": "outer scan inner"})
def axis_cumsum(x):
    return x.cumsum(1)


@twins(axis_cumsum, where={"dtype": "float32"})
def grid_scan(x, out, bug):
    """Each scan gets a block on the grid's second axis, and past 65535 of them the launch fails unchecked.

    https://github.com/PaddlePaddle/Paddle/pull/43777
    """
    scans = x.shape[0] * x.shape[2]
    grid = (1, scans) if bug else (scans, 1)
    if grid[0] < 2**31 and grid[1] <= 65535:
        out[...] = x.cumsum(1)


@twins(axis_cumsum)
def outer_scan(x, out, bug, first_program=0):
    """Each of the three sizes is checked to fit a uint32, but the kernel forms their product in that type.

    https://github.com/pytorch/pytorch/issues/167086
    """
    assert max(x.shape) < 2**32
    scan_slabs(x, out, np.uint32 if bug else np.int64, first_program)
