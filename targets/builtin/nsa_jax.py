"""Native Sparse Attention under `jax.jit`, with static shapes: padding is masked, and blocks are gathered.

Sums are float32, and every stage's result is rounded to the input dtype. It shares no code with the oracles.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tilefuzz.targets.declare import Kernel, target

_STATIC = {"compress_block", "compress_stride", "select_block", "top_k", "max_len"}


def _model(op: str, form: str = "") -> Callable[[Kernel], Kernel]:
    def declare(function: Kernel) -> Kernel:
        @functools.cache
        def jitted() -> Any:
            import jax

            return jax.jit(function, static_argnames=_STATIC & inspect.signature(function).parameters.keys())

        @functools.wraps(function)
        def kernel(**arguments: Any) -> Any:
            return jitted()(**arguments)

        kernel.__doc__ = "tilefuzz's own implementation under jax.jit"
        target(op, name=f"model.jax_{op}{form}", framework="jax", runs_as="a model of a kernel")(kernel)
        return function

    return declare


def _dot(equation: str, a: Any, b: Any) -> Any:
    import jax.numpy as jnp

    return jnp.einsum(equation, a.astype("float32"), b.astype("float32"), precision="highest")


def _whole_blocks(width: int, seq_lens: Any, block: int, stride: int) -> Any:
    """Returns a mask [batch 1 block] of the blocks that lie wholly inside each sequence."""
    import jax.numpy as jnp

    return jnp.arange(width) * stride + block <= seq_lens[:, None, None]


def _compress(x: Any, seq_lens: Any, block: int, stride: int, reduce: Callable[[Any], Any]) -> Any:
    import jax.numpy as jnp

    starts = jnp.arange(0, x.shape[2] - block + 1, stride)
    reduced = reduce(x[:, :, starts[:, None] + jnp.arange(block)].astype("float32"))
    return jnp.where(_whole_blocks(len(starts), seq_lens, block, stride)[..., None], reduced, 0).astype(x.dtype)


def _attend(q: Any, k: Any, v: Any, live: Any, scale: Any) -> tuple[Any, Any]:
    """Returns the result and the weights [batch kv_head group key], which are normalised before they are rounded."""
    import jax
    import jax.numpy as jnp

    scores = _dot("bhgd,bhkd->bhgk", q.reshape(*k.shape[:2], -1, q.shape[-1]), k) * scale
    weights = jax.nn.softmax(scores, where=live[:, :, None]).astype(q.dtype)
    out = _dot("bhgk,bhkd->bhgd", weights, jnp.where(live[..., None], v, 0))
    return out.reshape(*q.shape[:2], -1).astype(q.dtype), weights


def _mlp(x: Any, w1: Any, w2: Any) -> Any:
    import jax

    return _dot("...i,io->...o", jax.nn.sigmoid(_dot("...h,hi->...i", x, w1)).astype(w2.dtype), w2)


@_model("nsa_compress")
def compress(x: Any, weight: Any, seq_lens: Any, compress_block: int, compress_stride: int) -> Any:
    return _compress(x, seq_lens, compress_block, compress_stride, lambda blocks: blocks.mean(3) * weight)


def _block_mlp(blocks: Any, w1: Any, w2: Any) -> Any:
    return _mlp(blocks.reshape(*blocks.shape[:3], -1), w1.reshape(-1, w1.shape[2]), w2)


def _rotated(blocks: Any, cos: Any, sin: Any) -> Any:
    import jax.numpy as jnp

    kept, rope = jnp.split(blocks, [blocks.shape[-1] - cos.shape[1]], -1)
    even, odd = rope[..., ::2], rope[..., 1::2]
    rotated = jnp.concatenate([even, odd], -1) * cos + jnp.concatenate([-odd, even], -1) * sin
    return jnp.concatenate([kept, rotated], -1).astype(cos.dtype)


@_model("nsa_compress_mlp")
def compress_mlp(x: Any, w1: Any, w2: Any, seq_lens: Any, compress_block: int, compress_stride: int) -> Any:
    return _compress(x, seq_lens, compress_block, compress_stride, lambda blocks: _block_mlp(blocks, w1, w2))


@_model("nsa_compressed_attention")
def compressed_attention(
    q: Any, k_compressed: Any, v_compressed: Any, seq_lens: Any, scale: Any, compress_block: int, compress_stride: int
) -> Any:
    live = _whole_blocks(k_compressed.shape[2], seq_lens, compress_block, compress_stride)
    return _attend(q, k_compressed, v_compressed, live, scale)[0]


@_model("nsa_block_scores")
def block_scores(
    probs: Any, seq_lens: Any, max_len: int, compress_block: int, compress_stride: int, select_block: int
) -> Any:
    import jax
    import jax.numpy as jnp

    blocks, per_block = -(-max_len // select_block), select_block // compress_stride
    live = _whole_blocks(probs.shape[3], seq_lens, compress_block, compress_stride)
    weights = jnp.where(live, probs.astype("float32").sum(2), 0)
    for window, step in ((compress_block // compress_stride, 1), (per_block, per_block)):
        padding = ((0, 0), (0, 0), (0, max(0, blocks * per_block + window - weights.shape[2])))
        weights = jax.lax.reduce_window(weights, 0.0, jax.lax.add, (1, 1, window), (1, 1, step), padding)
    exists = jnp.arange(blocks) * select_block < seq_lens[:, None, None]
    return jnp.where(exists, weights[..., :blocks], 0).astype(probs.dtype)


@_model("nsa_select")
def select(scores: Any, seq_lens: Any, select_block: int, top_k: int, first_blocks: Any, last_blocks: Any) -> Any:
    import jax
    import jax.numpy as jnp

    scores = jnp.pad(scores.astype("float32"), ((0, 0), (0, 0), (0, max(0, top_k - scores.shape[2]))))
    block, count = jnp.arange(scores.shape[2]), -(-seq_lens[:, None, None] // select_block)
    ranked = jnp.where((block < first_blocks) | (block >= count - last_blocks), jnp.inf, scores)
    indices = jax.lax.top_k(jnp.where(block < count, ranked, -jnp.inf), top_k)[1]
    return jnp.where(indices < count, indices, -1)


@_model("nsa_selected_attention")
def selected_attention(q: Any, k: Any, v: Any, indices: Any, seq_lens: Any, scale: Any, select_block: int) -> Any:
    import jax.numpy as jnp

    # No more keys are gathered than there are, however many blocks are listed.
    indices = jnp.sort(indices, descending=True)[..., : -(-k.shape[2] // select_block)]
    keys = (indices[..., None] * select_block + jnp.arange(select_block)).reshape(*indices.shape[:2], -1)
    k, v = (jnp.take_along_axis(x, keys[..., None], 2, mode="clip") for x in (k, v))
    return _attend(q, k, v, (keys >= 0) & (keys < seq_lens[:, None, None]), scale)[0]


@_model("nsa_window_attention")
def window_attention(q: Any, k: Any, v: Any, seq_lens: Any, scale: Any, window: Any) -> Any:
    import jax.numpy as jnp

    age = seq_lens[:, None, None] - jnp.arange(k.shape[2])
    return _attend(q, k, v, (age > 0) & (age <= window), scale)[0]


@_model("nsa_gate")
def gate(x: Any, w1: Any, w2: Any) -> Any:
    return _mlp(x, w1, w2).reshape(len(x), 3, -1).swapaxes(1, 2).astype(x.dtype)


@_model("nsa_gate_simple")
def gate_simple(x: Any, w: Any) -> Any:
    import jax

    return jax.nn.sigmoid(_dot("th,hc->tc", x, w)).reshape(len(x), -1, 3).astype(x.dtype)


@_model("nsa_combine")
def combine(compressed: Any, selected: Any, windowed: Any, gates: Any) -> Any:
    import jax.numpy as jnp

    return _dot("bthd,thb->thd", jnp.stack([compressed, selected, windowed]), gates).astype(gates.dtype)


def _each_query(seq_lens: Any, q_lens: Any, tokens: int) -> tuple[Any, Any]:
    """Returns the sequence of each query, and how many keys it sees."""
    import jax.numpy as jnp

    ends, token = jnp.cumsum(q_lens), jnp.arange(tokens)
    seq = jnp.searchsorted(ends, token, side="right")
    return seq, jnp.maximum((seq_lens - ends)[seq] + token + 1, 0)


def _branches(
    q: Any, k: Any, v: Any, k_compressed: Any, v_compressed: Any, gates: Any, seq_lens: Any, scale: Any,
    sizes: tuple[int, int], selection: tuple[int, int, Any, Any], window: Any,
) -> Any:  # fmt: skip
    """Returns the gated sum of the three branches, for one query in each sequence."""
    select_block = selection[0]
    live = _whole_blocks(k_compressed.shape[2], seq_lens, *sizes)
    compressed, probs = _attend(q, k_compressed, v_compressed, live, scale)
    scores = block_scores(probs, seq_lens, k.shape[2], *sizes, select_block)
    indices = select(scores, seq_lens, *selection)
    selected = selected_attention(q, k, v, indices, seq_lens, scale, select_block)
    return combine(compressed, selected, window_attention(q, k, v, seq_lens, scale, window), gates)


@_model("nsa")
def whole(
    q: Any, k: Any, v: Any, k_weight: Any, v_weight: Any, x: Any, w1: Any, w2: Any, seq_lens: Any, scale: Any,
    compress_block: int, compress_stride: int, select_block: int, top_k: int, first_blocks: Any, last_blocks: Any,
    window: Any,
) -> Any:  # fmt: skip
    sizes = compress_block, compress_stride
    k_compressed, v_compressed = compress(k, k_weight, seq_lens, *sizes), compress(v, v_weight, seq_lens, *sizes)
    selection = select_block, top_k, first_blocks, last_blocks
    return _branches(q, k, v, k_compressed, v_compressed, gate(x, w1, w2), seq_lens, scale, sizes, selection, window)


@_model("nsa", "_with_mlp")
def whole_with_mlp(
    q: Any, k: Any, v: Any, k_weight: Any, v_weight: Any, x: Any, w1: Any, w2: Any, seq_lens: Any, scale: Any,
    compress_block: int, compress_stride: int, select_block: int, top_k: int, first_blocks: Any, last_blocks: Any,
    window: Any, k_w1: Any, k_w2: Any, v_w1: Any, v_w2: Any, cos: Any, sin: Any,
) -> Any:  # fmt: skip
    sizes = compress_block, compress_stride
    k_compressed = _compress(k, seq_lens, *sizes, lambda blocks: _block_mlp(_rotated(blocks, cos, sin), k_w1, k_w2))
    v_compressed = compress_mlp(v, v_w1, v_w2, seq_lens, *sizes)
    selection = select_block, top_k, first_blocks, last_blocks
    return _branches(q, k, v, k_compressed, v_compressed, gate(x, w1, w2), seq_lens, scale, sizes, selection, window)


@_model("nsa", "_with_q_lens")
def whole_with_q_lens(
    q: Any, k: Any, v: Any, k_weight: Any, v_weight: Any, x: Any, w1: Any, w2: Any, seq_lens: Any, scale: Any,
    compress_block: int, compress_stride: int, select_block: int, top_k: int, first_blocks: Any, last_blocks: Any,
    window: Any, q_lens: Any,
) -> Any:  # fmt: skip
    sizes = compress_block, compress_stride
    k_compressed, v_compressed = compress(k, k_weight, seq_lens, *sizes), compress(v, v_weight, seq_lens, *sizes)
    seq, lengths = _each_query(seq_lens, q_lens, len(q))
    k, v, k_compressed, v_compressed = k[seq], v[seq], k_compressed[seq], v_compressed[seq]
    selection = select_block, top_k, first_blocks, last_blocks
    return _branches(q, k, v, k_compressed, v_compressed, gate(x, w1, w2), lengths, scale, sizes, selection, window)
