"""Model-written faults in a forward pass, in torch and numpy, each with a sound twin."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

import tilefuzz

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
RNG = torch.Generator().manual_seed(0)


def max_pool_padding(x, bug):
    """The border is padded with 0 instead of -inf, which shows where a whole window is negative."""
    padded = F.pad(x.float(), (1, 1, 1, 1), value=0.0 if bug else -torch.inf)
    return padded.unfold(-2, 3, 2).unfold(-2, 3, 2).amax((-2, -1)).to(x.dtype)


def avg_pool_edge(x, bug):
    """A window that hangs over an odd edge is still divided by 4."""

    def pool(t):
        return F.pad(t, (0, t.shape[-1] % 2, 0, t.shape[-2] % 2)).unfold(-2, 2, 2).unfold(-2, 2, 2)

    count = 4 if bug else pool(torch.ones(x.shape[-2:])).sum((-2, -1), keepdim=True)
    return (pool(x.float()) / count).sum((-2, -1)).to(x.dtype)


def conv_channel_tail(x, w, bug):
    """Input channels after the last full tile of 16 are dropped."""
    assert x.ndim == 4 and x.shape[1] == w.shape[1] > 0
    windows = F.pad(x.float(), (1, 1, 1, 1)).unfold(2, w.shape[2], 1).unfold(3, w.shape[3], 1)
    end = max(x.shape[1] // 16, 1) * 16 if bug else x.shape[1]
    tiles = (slice(c, c + 16) for c in range(0, end, 16))
    return sum(torch.einsum("nchwij,ocij->nohw", windows[:, c], w[:, c].float()) for c in tiles).to(x.dtype)


class BatchNorm(torch.nn.Module):
    """The means of tiles of 256 values are averaged with equal weights, though the last tile may be short."""

    def __init__(self, like, bug):
        super().__init__()
        self.weight = torch.nn.Parameter(like.weight.detach().clone())
        self.bias = torch.nn.Parameter(like.bias.detach().clone())
        self.eps, self.bug = like.eps, bug

    def forward(self, x):
        assert x.ndim == 4 and x.shape[1] == len(self.weight) and x.numel()
        rows = x.float().transpose(0, 1).flatten(1)
        rows = rows - rows[:, :1]
        mean = torch.stack([tile.mean(1) for tile in rows.split(256, 1)]).mean(0) if self.bug else rows.mean(1)
        rows = rows - mean[:, None]
        unit = rows.abs().amax(1, keepdim=True).clamp(min=1)
        rows = rows / unit
        rows = rows * (rows.square().mean(1, keepdim=True) + self.eps / unit / unit).rsqrt()
        out = rows * self.weight.float()[:, None] + self.bias.float()[:, None]
        return out.unflatten(1, (len(x), *x.shape[2:])).transpose(0, 1).to(x.dtype)


def huber_count(x, target, bug):
    """The mean is divided by the element count rounded up to a multiple of 128."""
    assert x.shape == target.shape and x.size
    error = np.abs(x.astype(np.float32) - target.astype(np.float32))
    inner = np.minimum(error, 1)
    count = x.size + (-x.size % 128 if bug else 0)
    return (inner * (error - inner / 2) / count).sum().astype(x.dtype)


def huber_reference(x, target):
    error = np.abs(x - target)
    return np.where(error < 1, 0.5 * error**2, error - 0.5).mean()


def cache_slot_zero(key, value, k_cache, v_cache, slots, bug):
    """The test for padding is `slot > 0`, so slot 0 is never written."""
    live = slots[slots >= 0]
    assert key.shape == value.shape and len(live.unique()) == len(live)
    for token, slot in enumerate(slots.tolist()):
        if slot > 0 if bug else slot >= 0:
            k_cache[slot], v_cache[slot] = key[token], value[token]


def cache_reference(key, value, k_cache, v_cache, slots):
    live = slots >= 0
    k_cache[slots[live]] = key[live]
    v_cache[slots[live]] = value[live]


def gather_offset(table, ids, bug):
    """The row's offset is computed in int16, and wraps in a table of more than 32,768 elements."""
    assert table.ndim == 2 and ids.ndim == 1
    offsets = (ids.astype(np.int64) % len(table) * table.shape[1]).astype(np.int16 if bug else np.int64)
    return table.ravel()[offsets[:, None] + np.arange(table.shape[1])]


def ragged_empty(x, offsets, bug):
    """The first row is loaded before the length is tested, so an empty sequence gets its neighbour's row."""
    assert offsets[0] >= 0 and offsets[-1] <= len(x) and (np.diff(offsets) >= 0).all()
    out = np.zeros((len(offsets) - 1, x.shape[1]), np.float32)
    for i, (start, end) in enumerate(pairwise(offsets)):
        out[i] = x[start : max(end, start + 1) if bug else end].sum(0, dtype=np.float32)
    return out.astype(x.dtype)


def ragged_reference(x, offsets):
    return np.stack([x[start:end].sum(0) for start, end in pairwise(offsets)])


def top_k_candidates(x, k, bug):
    """In a row longer than 512, each tile of 256 passes only half of its best k to the merge."""
    keep = (k + 1) // 2 if bug and x.shape[-1] > 512 else k
    tiles = enumerate(x.float().split(256, -1))
    ids = torch.cat([tile.topk(min(keep, tile.shape[-1])).indices + 256 * i for i, tile in tiles], -1)
    return ids.gather(-1, x.float().gather(-1, ids).topk(k).indices)


def delta_rule_state(q, k, v, beta, bug):
    """The state is cleared at step 64, the start of the second chunk."""
    assert q.shape == k.shape and q.shape[:2] == v.shape[:2] == beta.shape
    out = torch.empty(v.shape, dtype=v.dtype)
    q, k, v, beta = q.float(), F.normalize(k.float(), dim=-1), v.float(), beta.float().sigmoid()
    state = torch.zeros(k.shape[1], k.shape[2], v.shape[2])
    for t in range(len(q)):
        if bug and t == 64:
            state = torch.zeros_like(state)
        update = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
        state = state + k[t, :, :, None] * update
        out[t] = (q[t, :, None] @ state)[:, 0]
    return out


def delta_rule_reference(q, k, v, beta):
    k, beta = F.normalize(k, dim=-1), beta.sigmoid()
    state, out = q.new_zeros(k.shape[1], k.shape[2], v.shape[2]), []
    for t in range(len(q)):
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("hk,hv->hkv", k[t], beta[t, :, None] * error)
        out.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(out)


def scan_gate(x, gate, bug):
    """The state carried into a chunk of 32 steps is decayed by the gate of the step before."""
    assert x.shape == gate.shape
    out, gate = torch.empty(x.shape, dtype=x.dtype), gate.float().sigmoid()
    carry = torch.zeros(x.shape[1:])
    for start in range(0, len(x), 32):
        local = torch.zeros_like(carry)
        for t in range(start, min(start + 32, len(x))):
            carry = carry * gate[t - 1 if bug and t == start else t]
            local = gate[t] * local + x[t].float()
            out[t] = carry + local
        carry = carry + local
    return out


def scan_reference(x, gate):
    state, out = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        state = gate[t].sigmoid() * state + x[t]
        out.append(state)
    return torch.stack(out)


def randn(dtype, *shapes):
    return tuple(torch.randn(shape, generator=RNG).to(dtype) for shape in shapes)


def arrays(dtype, *shapes):
    return tuple(t.numpy() for t in randn(dtype, *shapes))


IMAGE = (2, 4, 16, 16)
SLOTS = torch.tensor([5, 17, -1, 40, 41, 9, -1, 62])

for kernel, reference, example in [
    (max_pool_padding, lambda x: F.max_pool2d(x, 3, 2, 1), (randn(F16, IMAGE)[0].abs(),)),
    (avg_pool_edge, lambda x: F.avg_pool2d(x, 2, ceil_mode=True), randn(BF16, IMAGE)),
    (conv_channel_tail, lambda x, w: F.conv2d(x, w, padding=1), randn(F32, (2, 16, 8, 8), (4, 16, 3, 3))),
    (huber_count, huber_reference, arrays(F32, (16, 64), (16, 64))),
    (cache_slot_zero, cache_reference, (*randn(BF16, (8, 2, 16), (8, 2, 16), (64, 2, 16), (64, 2, 16)), SLOTS)),
    (gather_offset, lambda table, ids: table[ids], (*arrays(F16, (128, 32)), np.arange(16) * 37 % 128)),
    (ragged_empty, ragged_reference, (*arrays(F32, (64, 16)), np.array([0, 16, 24, 48, 64], np.int32))),
    (top_k_candidates, lambda x, k: x.topk(k).indices, (*randn(F32, (8, 256)), 4)),
    (delta_rule_state, delta_rule_reference, randn(F32, (32, 2, 16), (32, 2, 16), (32, 2, 8), (32, 2))),
    (scan_gate, scan_reference, randn(F16, (32, 16), (32, 16))),
]:
    for bug in (True, False):
        name = ("bad_" if bug else "good_") + kernel.__name__
        tilefuzz.from_example(partial(kernel, bug=bug), reference, example, name=name)

NORM = torch.nn.BatchNorm2d(4, track_running_stats=False)
NORM.weight.data, NORM.bias.data = randn(F32, (4,), (4,))
for bug in (True, False):
    name = ("bad_" if bug else "good_") + "batch_norm_tiles"
    tilefuzz.from_example(BatchNorm(NORM, bug), NORM, randn(F32, IMAGE), name=name)
