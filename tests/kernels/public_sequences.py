"""KV cache, RoPE and recurrence kernels with faults from public bug reports, each with a fixed twin.

The kernels are model-written models of public reports, written without sight of tilefuzz's strategies.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

import tilefuzz
from tilefuzz import Tensor

from .labels import twins

HALVES = ["float16", "bfloat16"]
STRIDES = ["contiguous", "misaligned", "padded_rows", "every_other", "transposed", "padded_outer", "broadcast"]


def check_addresses(offsets, size):
    """Stands for the device's fault on an access far outside an allocation."""
    if offsets.size and (offsets.min() < 0 or offsets.max() >= size):
        raise RuntimeError("an illegal memory access was encountered")


def rotate_reference(x, cos, sin, interleaved):
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def rotate(x, cos, sin, interleaved):
    half = x.shape[-1] // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    a, b, cos, sin = (y.astype(np.float32) for y in (x[..., first], x[..., second], cos, sin))
    out = np.empty(x.shape, x.dtype)
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out


@tilefuzz.op(
    {"pages": "page 2 head slot dim", "ids": Tensor("2", below="page", unique=True), "length": range(1, 17)},
    where={"page": range(2, 4097), "slot": 16},
)
def copy_page(pages, ids, length):
    source, target = ids.tolist()
    pages[target, :, :, :length] = pages[source, :, :, :length]


@twins(copy_page, inplace="pages", where={"dtype": ["float16", "float32"]})
def page_copy_spare_threads(pages, ids, length, bug):
    """The last block's spare threads, out of 1024, have no predicate, so they copy heads that do not exist.

    https://github.com/mlc-ai/mlc-llm/pull/2644
    """
    source, target = ids.tolist()
    heads, _, dim = pages.shape[2:]
    work = length * heads * dim
    thread = np.arange(-(-work // 1024) * 1024)
    if not bug:
        thread = thread[thread < work]
    head, slot, channel = thread // (length * dim), thread // dim % length, thread % dim
    memory = as_strided(pages, (*pages.shape[:2], head[-1] + 1, *pages.shape[3:]), pages.strides)
    for part in range(2):
        memory[target, part, head, slot, channel] = memory[source, part, head, slot, channel]


@tilefuzz.op(
    {
        "key": "token head dim",
        "cache": "page slot head dim",
        "slots": Tensor("token", below="page*slot", unique=True, pad=-1),
    }
)
def write_cache(key, cache, slots):
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            cache[slot // cache.shape[1], slot % cache.shape[1]] = key[token]


@twins(
    write_cache,
    inplace="cache",
    where={"dtype": HALVES, "slot": range(4, 257, 4), "dim": range(16, 257, 16)},
    knobs={"order": ["NHD", "HND"]},
)
def cache_write_assumes_nhd(key, cache, slots, order, bug):
    """The page size is read from the cache's second axis, which in the HND layout counts heads.

    https://github.com/vllm-project/vllm/issues/49012
    """
    # The quantisation to NVFP4 is left out. `stored` is the tensor that the kernel is handed.
    stored = cache if order == "NHD" else np.ascontiguousarray(cache.swapaxes(1, 2))
    slot_axis, head_axis = (1, 2) if bug or order == "NHD" else (2, 1)
    page_size, steps = stored.shape[slot_axis], np.cumprod([1, *stored.shape[:0:-1]])[::-1]
    if page_size % 4:
        raise RuntimeError("the page size must be a multiple of 4")
    live = slots >= 0
    page, slot = np.divmod(slots[live].astype(np.int64), page_size)
    rows = (page * steps[0] + slot * steps[slot_axis])[:, None] + np.arange(key.shape[1]) * steps[head_axis]
    offsets = rows[..., None] + np.arange(key.shape[2])
    check_addresses(offsets, stored.size)
    stored.reshape(-1)[offsets] = key[live]
    if order == "HND":
        cache[...] = stored.swapaxes(1, 2)


@tilefuzz.op(
    {
        "x": "batch seq head 2*half",
        "cos": Tensor("seq half", low=-1, high=1),
        "sin": Tensor("seq half", low=-1, high=1),
        "interleaved": [False, True],
    }
)
def rotary(x, cos, sin, interleaved):
    return rotate_reference(x, cos[:, None], sin[:, None], interleaved)


@twins(rotary, inplace="x", where={"half": range(1, 129), "strides": STRIDES})
def rotary_batch_offset(x, cos, sin, interleaved, bug):
    """The batch number times the batch stride is taken in int32, and wraps once it reaches 2**31 elements.

    https://github.com/Dao-AILab/flash-attention/issues/1195 (it gives the shape and the crash; the cause is inferred)
    """
    stride = x.strides[0] // x.itemsize
    index = np.int32 if bug and stride < 2**31 else np.int64  # Triton widens an argument that does not fit
    starts = (np.arange(len(x), dtype=index) * index(stride)).astype(np.int64)
    check_addresses(starts, (len(x) - 1) * stride + 1)
    x[...] = rotate(x, cos[:, None], sin[:, None], interleaved)


@tilefuzz.op(
    {
        "q": "token head 2*half",
        "k": "token head 2*half",
        "cos": Tensor("position half", low=-1, high=1),
        "sin": Tensor("position half", low=-1, high=1),
        "positions": Tensor("token", below="position"),
    }
)
def fused_rotary(q, k, cos, sin, positions):
    cos, sin = cos[positions.long()][:, None], sin[positions.long()][:, None]
    return rotate_reference(q, cos, sin, False), rotate_reference(k, cos, sin, False)


@twins(fused_rotary, where={"half": [8, 16, 32, 64, 128]})
def rotary_cross_wired(q, k, cos, sin, positions, bug):
    """The second half of q is computed from k, and the first half of k from q.

    https://github.com/hpcaitech/ColossalAI/pull/6444
    """
    half = cos.shape[1]
    new_q, new_k = (rotate(x, cos[positions, None], sin[positions, None], False) for x in (q, k))
    if bug:
        new_q[..., half:], new_k[..., :half] = new_k[..., half:], new_q[..., :half]
    return new_q, new_k


@tilefuzz.op(
    {
        "x": "token head 2*(time+2*space)",
        "cos": Tensor("3 token time+2*space", low=-1, high=1),
        "sin": Tensor("3 token time+2*space", low=-1, high=1),
        "time": range(1, 33),
        "space": range(1, 49),
        "neox": [True, False],
    }
)
def multimodal_rotary(x, cos, sin, time, space, neox):
    ends = [0, time, time + space, time + 2 * space]
    cos, sin = (torch.cat([y[i, :, None, ends[i] : ends[i + 1]] for i in range(3)], -1) for y in (cos, sin))
    return rotate_reference(x, cos, sin, not neox)


@twins(multimodal_rotary)
def mrope_always_neox(x, cos, sin, time, space, neox, bug):
    """The kernel always pairs the two halves of a head, even for a model that pairs neighbouring channels.

    https://github.com/vllm-project/vllm/issues/49290
    """
    section = np.repeat(np.arange(3), [time, space, space])
    cos, sin = (y[section, :, np.arange(len(section))].T[:, None] for y in (cos, sin))
    return rotate(x, cos, sin, interleaved=not (neox or bug))


@tilefuzz.op(
    {
        "x": "chunk size dim",
        "d_y": "chunk size dim",
        "dt": Tensor("chunk size", positive=True),
        "decay": Tensor("chunk size", low=0, high=1),
        "cb": "chunk size size",
    },
    results={"out": Tensor("chunk size", dtype="float32")},
)
def scan_decay_gradient(x, d_y, dt, decay, cb):
    """The gradient of a Mamba-2 chunk's output with respect to each step's log decay."""
    size = x.shape[1]
    later = torch.arange(size)[:, None] > torch.arange(size)
    total = -decay.cumsum(-1)
    fade = torch.exp(torch.where(later, total[:, :, None] - total[:, None], 0))
    terms = torch.where(later, d_y @ x.mT * dt[:, None] * cb * fade, 0)
    sums = torch.where(later, terms.cumsum(-1), 0).sum(1)
    return torch.cat([torch.zeros_like(sums[:, :1]), sums[:, :-1]], -1)


@twins(
    scan_decay_gradient,
    where={"size": [16, 32, 64, 128, 256]},
    knobs={"block_m": [32, 64, 128], "block_n": [32, 64, 128]},
)
def scan_zero_fill_overshoots(x, d_y, dt, decay, cb, block_m, block_n, bug):
    """With key tiles wider than row tiles, the zeroing of a row's tail starts too far on and runs into later rows.

    https://github.com/state-spaces/mamba/pull/537
    """
    x, d_y, dt, decay, cb = (y.astype(np.float32) for y in (x, d_y, dt, decay, cb))
    chunks, size = dt.shape
    later = np.tri(size, k=-1, dtype=bool)
    total = -decay.cumsum(-1)
    fade = np.exp(np.where(later, total[:, :, None] - total[:, None], 0))
    terms = np.where(later, d_y @ x.swapaxes(1, 2) * dt[:, None] * cb * fade, 0)
    sums = np.where(later, terms.cumsum(-1), 0)
    programs = -(-size // block_m)
    partial = np.full((chunks, -(-size // 32), size), np.nan, np.float32)
    tails = []
    for program in range(programs):
        end = (program + 1) * block_m
        reached = -(-end // block_n) * block_n
        stored = min(reached, size - 1)
        partial[:, program, 0] = 0
        partial[:, program, 1 : stored + 1] = sums[:, end - block_m : end, :stored].sum(1)
        row = (np.arange(chunks) * partial.shape[1] + program) * size
        tails.append(row[:, None] + (reached if bug else end) + 1 + np.arange(size - end - 1))
    for tail in tails:  # the programs run side by side, so their second loops follow all the first ones
        check_addresses(tail, partial.size)
        partial.reshape(-1)[tail] = 0
    return partial[:, :programs].sum(1)


@tilefuzz.op(
    {
        "q": Tensor("batch seq head key_dim", structure="unit_rows"),
        "k": Tensor("batch seq head key_dim", structure="unit_rows"),
        "v": "batch seq head value_dim",
        "beta": Tensor("batch seq head", low=0, high=1),
        "g": Tensor("batch seq head", low=-8, high=0),
        "gv": Tensor("batch seq head value_dim", low=-8, high=0),
        "use_gv": [False, True],
    }
)
def gated_delta_rule(q, k, v, beta, g, gv, use_gv):
    state, outs = torch.zeros_like(k[:, 0, :, :, None] * v[:, 0, :, None]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        if use_gv:
            state = state * gv[:, t, :, None].exp()
        key = k[:, t, :, :, None]
        state = state + key * (beta[:, t, :, None] * (v[:, t] - (state * key).sum(-2)))[:, :, None]
        outs.append((state * q[:, t, :, :, None]).sum(-2))
    return torch.stack(outs, 1)


@twins(gated_delta_rule)
def delta_rule_value_gate(q, k, v, beta, g, gv, use_gv, bug):
    """With the value gate on, the delta correction is applied to the key instead of the value.

    https://github.com/fla-org/flash-linear-attention/issues/623
    """
    out = np.empty_like(v)
    q, k, v, beta, g, gv = (x.astype(np.float32) for x in (q, k, v, beta, g, gv))
    state = np.zeros((len(q), *q.shape[2:], v.shape[-1]), np.float32)
    for t in range(q.shape[1]):
        key, value, rate = k[:, t, :, :, None], v[:, t, :, None], beta[:, t, :, None, None]
        state *= np.exp(g[:, t, :, None, None])
        if use_gv:
            state *= np.exp(gv[:, t, :, None])
        if use_gv and bug:
            key = rate * (key - (state * value).sum(-1, keepdims=True))
        else:
            value = rate * (value - (state * key).sum(-2, keepdims=True))
        state += key * value
        out[:, t] = (state * q[:, t, :, :, None]).sum(-2)
    return out
