"""Native Sparse Attention in torch, written as a kernel would be: one sequence and one tile at a time.

Sums are float32, and every stage's result is rounded to the input dtype. It shares no code with the oracles.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tilefuzz.targets.declare import Kernel, target

_TILE = 64


def _model(op: str, form: str = "") -> Callable[[Kernel], Kernel]:
    def declare(function: Kernel) -> Kernel:
        function.__doc__ = "tilefuzz's own tiled implementation in torch"
        name = f"model.torch_{op}{form}"
        return target(op, name=name, framework="torch", device="cpu", runs_as="a model of a kernel")(function)

    return declare


def _count(length: int, block: int, stride: int) -> int:
    return len(range(0, length - block + 1, stride))


def _tiles(start: int, end: int) -> list[slice]:
    step = max(_TILE, (end - start) // 16)
    return [slice(at, min(at + step, end)) for at in range(start, end, step)]


def _flash(q: Any, k: Any, v: Any, tiles: Iterable[slice], scale: float) -> Any:
    """Returns the attention of q [... group dim] over tiles of k and v [... key dim], or 0 if there are none."""
    import torch

    peak, total = torch.full((*q.shape[:-1], 1), -torch.inf), torch.zeros((*q.shape[:-1], 1))
    weighted = torch.zeros((*q.shape[:-1], v.shape[-1]))
    for tile in tiles:
        scores = q.float() @ k[..., tile, :].float().mT * scale
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        rescale, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        weighted = weighted * rescale + weights.to(q.dtype).float() @ v[..., tile, :].float()
        peak = new_peak
    return (weighted / total.clamp(min=1)).to(q.dtype)


def _grouped(q: Any, k: Any) -> Any:
    return q.unflatten(1, (k.shape[1], -1))


def _compress(x: Any, seq_lens: Any, block: int, stride: int, reduce: Callable[[Any], Any]) -> Any:
    """Compresses each sequence with `reduce`, which takes blocks [kv_head block position dim]."""
    out = x.new_zeros((*x.shape[:2], _count(x.shape[2], block, stride), x.shape[3]))
    for seq, length in enumerate(seq_lens.tolist()):
        for tile in _tiles(0, _count(length, block, stride)):
            out[seq, :, tile] = reduce(x[seq].unfold(1, block, stride)[:, tile].mT.float())
    return out


@_model("nsa_compress")
def compress(x: Any, weight: Any, seq_lens: Any, compress_block: int, compress_stride: int) -> Any:
    return _compress(
        x, seq_lens, compress_block, compress_stride, lambda blocks: (blocks * weight).sum(2) * (1 / compress_block)
    )


def _mlp(x: Any, w1: Any, w2: Any) -> Any:
    return (x.float() @ w1.float()).sigmoid().to(w2.dtype).float() @ w2.float()


@_model("nsa_compress_mlp")
def compress_mlp(
    x: Any, w1: Any, w2: Any, seq_lens: Any, compress_block: int, compress_stride: int, cos: Any, sin: Any
) -> Any:
    import torch

    def reduce(blocks: Any) -> Any:
        kept, rope = blocks.tensor_split([-cos.shape[1]], -1)
        even, odd = rope.unflatten(-1, (-1, 2)).unbind(-1)
        rotated = torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin
        return _mlp(torch.cat([kept, rotated], -1).to(x.dtype).flatten(2), w1.flatten(0, 1), w2)

    return _compress(x, seq_lens, compress_block, compress_stride, reduce)


@_model("nsa_compressed_attention")
def compressed_attention(
    q: Any, k_compressed: Any, v_compressed: Any, seq_lens: Any, scale: float, compress_block: int,
    compress_stride: int, probs: Any,
) -> Any:  # fmt: skip
    import torch

    rows, results = _grouped(q, k_compressed), []
    probs.zero_()
    for seq, length in enumerate(seq_lens.tolist()):
        count = _count(length, compress_block, compress_stride)
        results.append(_flash(rows[seq], k_compressed[seq], v_compressed[seq], _tiles(0, count), scale))
        scores = rows[seq].float() @ k_compressed[seq, :, :count].float().mT * scale
        probs[seq, :, :count] = scores.softmax(-1).to(q.dtype).flatten(0, 1)
    return torch.stack(results).flatten(1, 2)


@_model("nsa_block_scores")
def block_scores(
    probs: Any, seq_lens: Any, max_len: int, compress_block: int, compress_stride: int, select_block: int
) -> Any:
    import torch
    from torch.nn.functional import pad

    per_block, overlap = select_block // compress_stride, compress_block // compress_stride
    out = torch.zeros((*probs.shape[:2], -(-max_len // select_block)))
    for seq, length in enumerate(seq_lens.tolist()):
        count, blocks = _count(length, compress_block, compress_stride), -(-length // select_block)
        weights = pad(probs[seq, ..., :count].float(), (0, blocks * per_block + overlap - count))
        for offset in range(overlap):
            part = weights[..., offset : offset + blocks * per_block]
            out[seq, :, :blocks] += part.unflatten(-1, (blocks, per_block)).sum((1, 3))
    return out.to(probs.dtype)


@_model("nsa_select")
def select(scores: Any, seq_lens: Any, select_block: int, top_k: int, first_blocks: int, last_blocks: int) -> Any:
    import torch

    out = torch.full((*scores.shape[:2], top_k), -1, dtype=torch.int32)
    for seq, length in enumerate(seq_lens.tolist()):
        count = -(-length // select_block)
        if count <= top_k:
            out[seq, :, :count] = torch.arange(count)
            continue
        free = scores[seq, :, first_blocks : count - last_blocks].topk(top_k - first_blocks - last_blocks).indices
        ends = torch.cat([torch.arange(first_blocks), torch.arange(count - last_blocks, count)])
        out[seq] = torch.cat([free + first_blocks, ends.expand(len(free), -1)], -1)
    return out


@_model("nsa_selected_attention")
def selected_attention(q: Any, k: Any, v: Any, indices: Any, seq_lens: Any, scale: float, select_block: int) -> Any:
    rows = _grouped(q, k)
    out = q.new_empty((*rows.shape[:3], v.shape[3]))
    for seq, length in enumerate(seq_lens.tolist()):
        for head, blocks in enumerate(indices[seq].tolist()):
            tiles = [slice(at * select_block, min((at + 1) * select_block, length)) for at in blocks if at >= 0]
            out[seq, head] = _flash(rows[seq, head], k[seq, head], v[seq, head], tiles, scale)
    return out.flatten(1, 2)


@_model("nsa_window_attention")
def window_attention(q: Any, k: Any, v: Any, seq_lens: Any, scale: float, window: int) -> Any:
    import torch

    sequences = zip(_grouped(q, k), k, v, (_tiles(max(0, n - window), n) for n in seq_lens.tolist()), strict=True)
    return torch.stack([_flash(*sequence, scale) for sequence in sequences]).flatten(1, 2)


@_model("nsa_gate")
def gate(x: Any, w1: Any, w2: Any) -> Any:
    return _mlp(x, w1, w2).unflatten(1, (3, -1)).mT.to(x.dtype)


@_model("nsa_gate_simple")
def gate_simple(x: Any, w: Any) -> Any:
    logits: Any = sum(x[:, tile].float() @ w[tile].float() for tile in _tiles(0, len(w)))
    return logits.sigmoid().unflatten(1, (-1, 3)).to(x.dtype)


@_model("nsa_combine")
def combine(compressed: Any, selected: Any, windowed: Any, gates: Any) -> Any:
    first, second, third = gates.float().split(1, -1)
    return (first * compressed + second * selected + third * windowed).to(gates.dtype)


def _each_query(seq_lens: Any, q_lens: Any, tokens: int) -> tuple[Any, Any]:
    """Returns the sequence of each query, and how many keys it sees."""
    import torch

    seq = torch.repeat_interleave(q_lens.long())
    return seq, ((seq_lens - q_lens.cumsum(0))[seq] + torch.arange(tokens) + 1).clamp(min=0)


def _branches(
    q: Any, k: Any, v: Any, k_compressed: Any, v_compressed: Any, gates: Any, seq_lens: Any, scale: float,
    sizes: tuple[int, int], selection: tuple[int, int, int, int], window: int,
) -> Any:  # fmt: skip
    """Returns the gated sum of the three branches, for one query in each sequence."""
    select_block = selection[0]
    probs = q.new_empty((*q.shape[:2], k_compressed.shape[2]))
    compressed = compressed_attention(q, k_compressed, v_compressed, seq_lens, scale, *sizes, probs)
    scores = block_scores(_grouped(probs, k), seq_lens, k.shape[2], *sizes, select_block)
    indices = select(scores, seq_lens, *selection)
    selected = selected_attention(q, k, v, indices, seq_lens, scale, select_block)
    return combine(compressed, selected, window_attention(q, k, v, seq_lens, scale, window), gates)


@_model("nsa")
def whole(
    q: Any, k: Any, v: Any, k_weight: Any, v_weight: Any, x: Any, w1: Any, w2: Any, seq_lens: Any, scale: float,
    compress_block: int, compress_stride: int, select_block: int, top_k: int, first_blocks: int, last_blocks: int,
    window: int,
) -> Any:  # fmt: skip
    sizes = compress_block, compress_stride
    k_compressed, v_compressed = compress(k, k_weight, seq_lens, *sizes), compress(v, v_weight, seq_lens, *sizes)
    selection = select_block, top_k, first_blocks, last_blocks
    return _branches(q, k, v, k_compressed, v_compressed, gate(x, w1, w2), seq_lens, scale, sizes, selection, window)


@_model("nsa", "_with_mlp")
def whole_with_mlp(
    q: Any, k: Any, v: Any, k_weight: Any, v_weight: Any, x: Any, w1: Any, w2: Any, seq_lens: Any, scale: float,
    compress_block: int, compress_stride: int, select_block: int, top_k: int, first_blocks: int, last_blocks: int,
    window: int, k_w1: Any, k_w2: Any, v_w1: Any, v_w2: Any, cos: Any, sin: Any,
) -> Any:  # fmt: skip
    sizes = compress_block, compress_stride
    k_compressed = compress_mlp(k, k_w1, k_w2, seq_lens, *sizes, cos, sin)
    v_compressed = _compress(v, seq_lens, *sizes, lambda blocks: _mlp(blocks.flatten(2), v_w1.flatten(0, 1), v_w2))
    selection = select_block, top_k, first_blocks, last_blocks
    return _branches(q, k, v, k_compressed, v_compressed, gate(x, w1, w2), seq_lens, scale, sizes, selection, window)


@_model("nsa", "_with_q_lens")
def whole_with_q_lens(
    q: Any, k: Any, v: Any, k_weight: Any, v_weight: Any, x: Any, w1: Any, w2: Any, seq_lens: Any, scale: float,
    compress_block: int, compress_stride: int, select_block: int, top_k: int, first_blocks: int, last_blocks: int,
    window: int, q_lens: Any,
) -> Any:  # fmt: skip
    if not len(q):
        return q.new_empty((*q.shape[:2], v.shape[3]))
    sizes = compress_block, compress_stride
    k_compressed, v_compressed = compress(k, k_weight, seq_lens, *sizes), compress(v, v_weight, seq_lens, *sizes)
    seq, lengths = _each_query(seq_lens, q_lens, len(q))
    k, v, k_compressed, v_compressed = k[seq], v[seq], k_compressed[seq], v_compressed[seq]
    selection = select_block, top_k, first_blocks, last_blocks
    return _branches(q, k, v, k_compressed, v_compressed, gate(x, w1, w2), lengths, scale, sizes, selection, window)
