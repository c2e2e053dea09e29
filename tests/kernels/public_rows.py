"""Model-written models of public bug reports, written without sight of tilefuzz's strategies.

Matmuls, norms, softmax and top-k.
"""

import numpy as np
import torch
import torch.nn.functional as F

import tilefuzz

from .labels import twins

ANY_STRIDES = ["contiguous", "misaligned", "padded_rows", "every_other", "transposed", "padded_outer", "broadcast"]
TOPK_VALUES = [
    "ones",
    "normal",
    "spike",
    "negative",
    "offset",
    "rising",
    "falling",
    "peaked",
    "ties",
    "huge",
    "tiny",
    "wild",
    "few_winners",
    "close",
]


def cdiv(a, b):
    return -(-a // b)


def softmax32(x):
    x = x.astype(np.float32)
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def best_columns(x, k):
    """Those of the k largest values in each row, in order. NaN counts as the largest."""
    x = x.astype(np.float32)
    return np.argsort(np.where(np.isnan(x), -np.inf, -x), axis=-1, kind="stable")[:, :k]


@twins("grouped_matmul", where={"dtype": ["float16", "bfloat16"]})
def moe_column_major(x, w, group_sizes, out, bug):
    """The column-major schedule takes a program's row tile modulo the number of column tiles, so tiles are missed.

    https://github.com/meta-pytorch/applied-ai/issues/25
    """
    m, (experts, _, n) = len(x), w.shape
    tile_m, tile_n = (16, 32) if m <= experts else (64, 64)
    grid_m, grid_n = cdiv(m + experts * (tile_m - 1), tile_m), cdiv(n, tile_n)
    program = np.arange(grid_m * grid_n)
    visited = np.zeros((max(grid_m, grid_n), grid_n), bool)
    visited[program % (grid_n if bug else grid_m), program // grid_m] = True
    start = first_tile = 0
    for expert, size in enumerate(group_sizes.tolist()):
        if size:
            rows = slice(start, start + size)
            product = x[rows].astype(np.float32) @ w[expert].astype(np.float32)
            stored = visited[first_tile + np.arange(size) // tile_m][:, np.arange(n) // tile_n]
            np.copyto(out[rows], product.astype(out.dtype), where=stored)
        start, first_tile = start + size, first_tile + cdiv(size, tile_m)


@twins("layer_norm", where={"dtype": "float32", "strides": ANY_STRIDES})
def layer_norm_raw_moments(x, weight, bias, eps, bug):
    """The variance is the mean square less the squared mean, which cancels when the mean is large beside the spread.

    https://github.com/pytorch/pytorch/issues/81090
    """
    x = np.ascontiguousarray(x)
    mean = x.mean(-1, keepdims=True)
    if bug:
        variance = np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
    else:
        variance = np.square(x - mean).mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + np.float32(eps)) * weight + bias


@twins("layer_norm", where={"cols": range(1, 65537), "strides": ANY_STRIDES})
def layer_norm_masked_lanes(x, weight, bias, eps, bug):
    """The mean is also subtracted from the zeros that fill the power-of-two block, and they enter the variance.

    https://github.com/linkedin/Liger-Kernel/pull/519
    """
    rows, cols = x.shape
    block = np.zeros((rows, 1 << (cols - 1).bit_length()), np.float32)
    block[:, :cols] = x
    centred = block - block.sum(-1, keepdims=True) / np.float32(cols)
    if not bug:
        centred[:, cols:] = 0
    variance = np.square(centred).sum(-1, keepdims=True) / np.float32(cols)
    normed = centred[:, :cols] / np.sqrt(variance + np.float32(eps))
    return (normed * weight.astype(np.float32) + bias.astype(np.float32)).astype(x.dtype)


@tilefuzz.op({"a": "m k", "b": "k n"})
def matmul(a, b):
    return a @ b


@twins(matmul)
def partition_k_scratch(a, b, bug):
    """Offsets into the [m, n, 32] buffer of partial sums are int32, and wrap once it passes 2**31 elements.

    https://github.com/meta-pytorch/tritonbench/pull/872
    """
    (m, k), n = a.shape, b.shape[1]
    parts = 32 if bug else min(32, max(1, (2**31 - 1) // (m * n)))
    row_ends = np.arange(m, dtype=np.int32) * np.int32(n * parts) + np.int32(n * parts - 1)
    if row_ends.min() < 0:  # the buffer itself, of 8 GiB or more by now, is not allocated
        raise RuntimeError("illegal memory access: a store lies before the buffer of partial sums")
    share = cdiv(k, parts)
    total = np.zeros((m, n), np.float32)
    for start in range(0, k, share):
        total += a[:, start : start + share].astype(np.float32) @ b[start : start + share].astype(np.float32)
    return total.astype(a.dtype)


@tilefuzz.op(
    {"x": "row col", "labels": tilefuzz.Tensor("row col", dtype="int32", low=0, high=65535), "k": range(1, 2049)},
)
def labelled_topk(x, labels, k):
    return labels.gather(-1, x.topk(k).indices)


@twins(labelled_topk, where={"dtype": ["bfloat16", "float32"]}, requires=lambda case: case["k"] <= case["col"])
def topk_ignores_labels(x, labels, k, bug):
    """The single-core path always generates its own indices, and never reads the tensor of them that it was given.

    https://github.com/tenstorrent/tt-metal/pull/54168
    """
    cols = x.shape[1]
    multi_core = 8192 <= cols < 65535 and cols & (cols - 1) == 0 and k <= 64
    if bug and not multi_core:
        labels = np.broadcast_to(np.arange(cols, dtype=np.int32), x.shape)
    return np.take_along_axis(labels, best_columns(x, k), -1)


@twins("topk", where={"strides": ANY_STRIDES, "values": [*TOPK_VALUES, "minus_inf"]})
def topk_placeholder_index(x, k, bug):
    """The sub-group path starts from (-inf, -1) slots and compares values alone, so -inf and NaN never displace one.

    https://github.com/intel/torch-xpu-ops/issues/4839
    """
    rows, cols = x.shape
    if bug and k <= 8 and cols >= 32 and rows >= 512:
        values = np.concatenate([np.full((rows, k), -np.inf, np.float32), x.astype(np.float32)], -1)
        indices = np.concatenate([np.full(k, -1), np.arange(cols)])
        return indices[np.argsort(-values, axis=-1, kind="stable")[:, :k]].astype(np.int32)
    return best_columns(x, k).astype(np.int32)


@twins("topk", where={"dtype": "float32"})
def topk_float_modulo(x, k, bug):
    """Indices into the whole batch are cast to float32 before the modulo by the row length, and round past 2**24.

    https://github.com/apache/mxnet/issues/12197
    """
    rows, cols = x.shape
    flat = (np.arange(rows)[:, None] * cols + best_columns(x, k)).astype(np.int32)
    if bug:
        flat = flat.astype(np.float32)
    return (flat % cols).astype(np.int32)


@twins(tilefuzz.backward("softmax"))
def softmax_grad_lane_buffer(x, d_out, bug):
    """Each of 32 lanes keeps its share of a row in arrays of 8, so past 256 columns one array runs into the next.

    https://github.com/hpcaitech/FastFold/pull/83
    """
    rows, cols = x.shape
    share = cdiv(cols, 32)
    room = 8 if bug else share

    def by_lane(values):
        return np.pad(values.astype(np.float32), [(0, 0), (0, 32 * share - cols)]).reshape(rows, 32, share)

    frame = np.zeros((rows, 32, room + share), np.float32)
    y, dy = frame[..., :share], frame[..., room:]
    dy[...] = by_lane(d_out)
    y[...] = by_lane(softmax32(x))
    dot = (y * dy).sum((1, 2), keepdims=True)
    return ((dy - dot) * y).reshape(rows, -1)[:, :cols].astype(x.dtype)


@twins(tilefuzz.backward("softmax"), where={"strides": ANY_STRIDES})
def softmax_grad_carried_sum(x, d_out, bug):
    """For rows of over 8192 columns, each of the 40 cores clears its dot product once, and not for each of its rows.

    https://github.com/linkedin/Liger-Kernel/pull/1139
    """
    rows, cols = x.shape
    y, dy = softmax32(np.ascontiguousarray(x)), np.ascontiguousarray(d_out, np.float32)
    dot = (y * dy).sum(-1, keepdims=True)
    if bug and cols > 8192:
        programs = min(40, rows)
        for program in range(programs):
            dot[program::programs] = dot[program::programs].cumsum(0)
    return (y * (dy - dot)).astype(x.dtype)


@tilefuzz.op({"x": "pixel channel"}, results="pixel 4*cdiv(channel,4)")
def softmax_in_slices(x):
    return F.pad(torch.softmax(x, -1), (0, -x.shape[1] % 4))


@twins(softmax_in_slices, where={"dtype": ["float16", "float32"]})
def softmax_padded_channels(x, bug):
    """The last pass does not mask the padding of the last slice of 4 channels, which gets exp(-max) / sum, not 0.

    https://github.com/tensorflow/tensorflow/pull/108244
    """
    channels = x.shape[1]
    slices = np.pad(x.astype(np.float32), [(0, 0), (0, -channels % 4)])
    weights = np.exp(slices - slices[:, :channels].max(-1, keepdims=True))
    result = weights / weights[:, :channels].sum(-1, keepdims=True)
    if not bug:
        result[:, channels:] = 0
    return result.astype(x.dtype)
