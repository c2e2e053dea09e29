"""Model-written models of public bug reports, each with a fixed twin, written without sight of the strategies."""

import ctypes
import itertools

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import tilefuzz
from tilefuzz import Tensor

from .labels import twins

HALVES = ["float16", "bfloat16"]


def f32(x):
    return x.astype(np.float32)


def cdiv(a, b):
    return -(-a // b)


def memory(x, start, count):
    """`count` elements from `start` elements past the pointer of x, with no check of bounds."""
    address = x.ctypes.data + int(start) * x.itemsize
    return np.frombuffer((ctypes.c_char * (int(count) * x.itemsize)).from_address(address), np.uint8).view(x.dtype)


def runs(x, offsets, length):
    """A view and an index into it, which select `length` elements at each offset from the pointer of x."""
    offsets = offsets.astype(np.int64)
    span = memory(x, offsets.min(), offsets.max() - offsets.min() + length)
    return sliding_window_view(span, length, writeable=True), offsets - offsets.min()


def load(x, offsets, length):
    view, index = runs(x, offsets, length)
    return view[index]


def softmax(scores, axis=-1):
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@tilefuzz.op({"x": "m k", "w": "n k"})
def linear(x, w):
    return x @ w.T


@twins(linear, where={"k": range(32, 32769, 32)})
def stream_k_matmul(x, w, bug):
    """Stream-k shares are rounded to 128 values over all tiles, not within a row, so neighbouring shares overlap.

    https://github.com/ggml-org/llama.cpp/pull/8311
    """
    processors, step, blocks = 108, 4, x.shape[1] // 32
    corners = [(i, j) for i in range(0, len(x), 128) for j in range(0, len(w), 128)]
    total = len(corners) * blocks
    edges = np.arange(processors + 1) * total // processors
    edges = np.minimum(cdiv(edges, step) * step, total) if bug else edges - edges % blocks % step
    visits = np.zeros((len(corners), blocks), np.float32)
    for at, end in itertools.pairwise(edges):
        while at < end:
            tile, start = divmod(at, blocks)
            count = min(blocks - start, end - at)
            visits[tile, start : start + cdiv(count, step) * step] += 1  # rows are padded with zeros
            at += count
    left, right, out = f32(x), f32(w), np.empty((len(x), len(w)), np.float32)
    for (i, j), times in zip(corners, visits, strict=False):
        out[i : i + 128, j : j + 128] = left[i : i + 128] * times.repeat(32) @ right[j : j + 128].T
    return out.astype(x.dtype)


@twins("rms_norm", where={"cols": range(1, 65537)})
def row_rms_norm(x, weight, eps, out, bug, first_program=0):
    """The program's row number times the row stride is an int32, which wraps past 2**31 elements.

    https://github.com/linkedin/Liger-Kernel/issues/803
    """
    index = np.int32 if bug else np.int64
    for start in range(first_program, len(x), 1024):
        rows = np.arange(start, min(start + 1024, len(x)), dtype=index)
        values = f32(load(x, rows * np.int64(x.strides[0] // x.itemsize).astype(index), len(weight)))
        normed = values / np.sqrt((values * values).mean(-1, keepdims=True) + np.float32(eps)) * f32(weight)
        view, at = runs(out, rows * np.int64(out.strides[0] // out.itemsize).astype(index), len(weight))
        view[at] = normed.astype(out.dtype)


@twins("attention", where={"dtype": "float32", "group": 1, "head_dim": range(1, 129), "scale": "default"})
def tile_row_attention(q, k, v, bug):
    """A thread takes its output column as the row of the key tile, which has only 4 rows.

    https://github.com/paiml/realizar/issues/32
    """
    keys, dim = k.shape[2:]
    scale = np.float32(dim**-0.5)
    if not bug:
        return softmax(q @ k.swapaxes(2, 3) * scale) @ v
    padding = [(0, 0), (0, 0), (0, -keys % 4), (0, 0)]
    k_tiles, v_tiles = (np.pad(t, padding).reshape(*k.shape[:2], -1, 4, dim) for t in (k, v))
    column = np.arange(dim)
    scores = np.einsum("bhqd,bhtcd->bhqtc", q, k_tiles[:, :, :, column]) * scale
    return np.einsum("bhqtc,bhtc->bhqc", softmax(scores, 3), v_tiles[:, :, :, column, column])


@tilefuzz.op({"w": "m k", "x": "k"})
def matrix_vector(w, x):
    return w @ x


@twins(matrix_vector, where={"dtype": "float16", "m": range(4, 32769, 4), "k": range(8, 8193, 8)})
def wave_gemv(w, x, bug):
    """The block has k / 8 threads, not rounded up to waves of 64, so the last reduction misses a partial wave.

    https://github.com/ROCm/vllm/pull/28
    """
    threads = len(x) // 8
    waves = threads // 64 if bug else cdiv(threads, 64)
    return (f32(w[:, : waves * 512]) @ f32(x[: waves * 512])).astype(w.dtype)


@twins("paged_attention", where={"block_size": range(16, 1025, 16), "head_dim": [32, 64, 80, 96, 128, 160, 192, 256]})
def straddling_decode(q, k_cache, v_cache, block_table, seq_lens, scale, bug):
    """A tile of 32 keys that overhangs the last page loads values through the next table entry, and 0 * NaN is NaN.

    https://github.com/vllm-project/vllm/pull/39810
    """
    page, kv_heads, dim = k_cache.shape[1:]
    tile = min(page, 128) if page & (page - 1) == 0 else 32
    out = np.empty(q.shape, np.float32)
    for seq, length in enumerate(seq_lens.tolist()):
        at = np.arange(length)
        k, v = (f32(cache[block_table[seq, at // page], at % page]) for cache in (k_cache, v_cache))
        scores = f32(q[seq]).reshape(kv_heads, -1, dim) @ k.transpose(1, 2, 0) * np.float32(scale)
        result = softmax(scores) @ v.swapaxes(0, 1)
        # The rest of a sequence's own page counts as zeros, since the engine clears pages when it hands them out.
        overhang = np.arange(cdiv(length, page) * page, cdiv(length, tile) * tile)
        if bug and len(overhang):
            entries = load(block_table, seq * block_table.shape[1] + overhang // page, 1)[:, 0]
            result += (0 * f32(v_cache[entries, overhang % page])).sum(0)[:, None]
        out[seq] = result.reshape(-1, dim)
    return out.astype(q.dtype)


@tilefuzz.op(
    {"q": "head seq dim", "k": "head seq dim", "v": "head seq value_dim", "slope": Tensor("head", low=0, high=1)}
)
def decayed_linear_attention(q, k, v, slope):
    at = torch.arange(q.shape[1])
    gap = at[:, None] - at[None, :]
    decay = torch.exp(-slope[:, None, None] * gap.clamp(min=0)) * (gap >= 0)
    return (q @ k.transpose(1, 2) * decay) @ v


@twins(decayed_linear_attention, where={"dim": [32, 64, 128], "value_dim": [32, 64, 128]})
def lightning_attention(q, k, v, slope, bug):
    """The masked load does not clear the keys past the end of the last block, and their zero decay keeps NaN.

    https://github.com/vllm-project/vllm-ascend/pull/10276
    """
    heads, seq, dim = q.shape
    padded = cdiv(seq, 256) * 256 if bug else seq
    keys = f32(load(k, np.arange(heads) * seq * dim, padded * dim)).reshape(heads, padded, dim)
    values = np.pad(f32(v), [(0, 0), (0, padded - seq), (0, 0)])
    out = np.empty(v.shape, np.float32)
    for start in range(0, seq, 256):
        stop = min(start + 256, padded)
        gap = f32(np.arange(start, min(stop, seq))[:, None] - np.arange(stop))
        decay = np.exp(np.where(gap >= 0, -f32(slope)[:, None, None] * gap, -np.inf))
        out[:, start:stop] = (f32(q[:, start:stop]) @ keys[:, :stop].swapaxes(1, 2) * decay) @ values[:, :stop]
    return out.astype(q.dtype)


@tilefuzz.op(
    {
        "prefix": "token head dim+pad",
        "suffix": "token head dim+pad",
        "prefix_lse": Tensor("head token", dtype="float32"),
        "suffix_lse": Tensor("head token", dtype="float32"),
        "pad": range(0, 129, 8),
    },
    where={"dim": range(8, 513, 8)},
)
def merge_padded_states(prefix, suffix, prefix_lse, suffix_lse, pad):
    dim = prefix.shape[2] - pad
    weights = torch.stack([prefix_lse, suffix_lse]).softmax(0).transpose(1, 2)[..., None]
    return prefix[..., :dim] * weights[0] + suffix[..., :dim] * weights[1]


@twins(merge_padded_states)
def merge_states(prefix, suffix, prefix_lse, suffix_lse, pad, bug):
    """The padding of each head is sliced off before the merge, which addresses its inputs as if they were dense.

    https://github.com/vllm-project/vllm/pull/18807
    """
    tokens, heads, dim = prefix[..., : prefix.shape[2] - pad].shape
    offsets = np.arange(tokens * heads).reshape(tokens, heads) * (dim if bug else dim + pad)
    weights = softmax(np.stack([prefix_lse.T, suffix_lse.T]), 0)[..., None]
    merged = f32(load(prefix, offsets, dim)) * weights[0] + f32(load(suffix, offsets, dim)) * weights[1]
    return merged.astype(prefix.dtype)


def rotate(x, angles, join):
    half = angles.shape[-1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    low, high = x[..., :half], x[..., half : 2 * half]
    return join([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], -1)


ROTARY = {"positions": Tensor("token", below="position"), "cos_sin": Tensor("position 2*half", low=-1, high=1)}


@tilefuzz.op({"x": "token head 2*half", **ROTARY, "flat_heads": [True, False]})
def rotary(x, positions, cos_sin, flat_heads):
    return rotate(x, cos_sin[positions.long()], torch.cat)


@twins(rotary, where={"half": range(8, 129, 8)})
def cpu_rotary(x, positions, cos_sin, flat_heads, bug):
    """Tokens are counted as the query's size over its last axis, so a query with an axis of heads overruns positions.

    https://github.com/vllm-project/vllm/pull/14667
    """
    query = x.reshape(len(x), -1) if flat_heads else x
    tokens = query.size // query.shape[-1] if bug else positions.size
    angles = f32(cos_sin[memory(positions, 0, tokens)])
    return rotate(f32(query).reshape(tokens, -1, x.shape[2]), angles, np.concatenate).reshape(x.shape).astype(x.dtype)


@tilefuzz.op(
    {"x": "token head 2*head_half", "weight": "2*head_half", **ROTARY, "eps": [1e-6, 1e-5]},
    limits=[("half", "head_half")],
)
def norm_and_rotary(x, weight, positions, cos_sin, eps):
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return rotate(normed, cos_sin[positions.long()], torch.cat)


@twins(norm_and_rotary, where={"dtype": HALVES, "head_half": [32, 64, 128], "half": range(8, 129, 8)})
def fused_norm_rotary(x, weight, positions, cos_sin, eps, bug):
    """The rotary size is not passed on and defaults to the head size, so a partial RoPE turns all of each head.

    https://github.com/vllm-project/vllm/pull/43676
    """
    size = x.shape[2] if bug else cos_sin.shape[1]
    values = f32(x)
    normed = values / np.sqrt((values * values).mean(-1, keepdims=True) + np.float32(eps)) * f32(weight)
    return rotate(normed, f32(load(cos_sin, positions.astype(np.int64) * size, size)), np.concatenate).astype(x.dtype)


@tilefuzz.op(
    {"x": "batch dim seq", "state": "batch dim width-1+spare", "weight": "dim width"},
    where={"width": [2, 3, 4], "spare": range(17)},
)
def conv_update(x, state, weight):
    seq, width, kept = x.shape[2], weight.shape[1], state.shape[2]
    history = torch.cat([state, x], -1)
    taps = history[..., kept - width + 1 :]
    return sum(taps[..., i : i + seq] * weight[:, i, None] for i in range(width)), history[..., seq:]


@twins(conv_update)
def causal_conv_update(x, state, weight, bug):
    """The state is taken to be width - 1 long, so a longer one is read and shifted at its start and not its end.

    https://github.com/sgl-project/sglang/issues/38622
    """
    seq, width = x.shape[2], weight.shape[1]
    kept = width - 1 if bug else state.shape[2]
    history = np.concatenate([state[..., :kept], x], -1)
    taps = f32(history[..., kept - width + 1 :])
    out = sum(taps[..., i : i + seq] * f32(weight[:, i, None]) for i in range(width))
    return out.astype(x.dtype), np.concatenate([history[..., seq:], state[..., kept:]], -1)
