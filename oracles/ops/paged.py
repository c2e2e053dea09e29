"""Oracles for attention over paged caches. They gather each sequence's keys and values, and attend to those."""

from collections.abc import Callable, Mapping

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops.paged import live_slots, live_spans
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.attention import Attention
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.ops.attention import (
    Terms,
    attend_in_blocks,
    attention_outputs,
    dequantised,
    group_size,
    kv_heads_of,
)


def _paged(
    inputs: Inputs,
    attention: Attention,
    q: Array,
    v_cache: Array,
    gather_keys: Callable[[Array, Array], Array],
) -> dict[str, Expected]:
    tokens, heads, _ = q.shape
    pages, block_size, kv_heads, value_dim = v_cache.shape
    group = group_size(heads, kv_heads)
    q_lens = inputs.get("q_lens", np.ones_like(inputs["seq_lens"])).astype(np.int64)
    _check_addresses(inputs, q_lens, tokens, pages, block_size)

    out, lse = Expected.zeros((tokens, heads, value_dim)), Expected.zeros((tokens, heads, 1))
    first, keys, newest_keys = inputs.get("sampled_queries") or _spans_and_newest(inputs)
    q_starts = np.cumsum(q_lens) - q_lens

    def by_unit(x: Array) -> Array:
        """Reshapes [seq position kv_head ...] to [unit position ...]. A unit is one KV head of one sequence."""
        return x.swapaxes(1, 2).reshape(len(x) * kv_heads, x.shape[1], *x.shape[3:])

    for seqs in _similar_sequences(keys, q_lens):
        # Shorter sequences repeat their last query and key. The extra keys are masked.
        query = np.minimum(np.arange(q_lens[seqs].max()), q_lens[seqs, None] - 1)
        key = np.minimum(np.arange(keys[seqs].max()), keys[seqs, None] - 1)
        column, slot = np.divmod(first[seqs, None] + key, block_size)
        where = inputs["block_table"][seqs[:, None], column], slot
        k = dequantised(by_unit(gather_keys(*where)), inputs.get("k_scale", 1.0), attention.arithmetic.input)
        v = dequantised(by_unit(v_cache[where]), inputs.get("v_scale", 1.0), attention.arithmetic.input)
        token = q_starts[seqs, None] + query
        own_q = by_unit(q[token].reshape(*token.shape, kv_heads, group, -1))
        newest = np.repeat(newest_keys[token], kv_heads, axis=0)
        parts = [np.zeros((*own_q.shape[:3], array.shape[-1])) for array in (*out.arrays, *lse.arrays)]
        terms = Terms.of(inputs, len(seqs), group, newest, int(inputs["seq_lens"].max()))
        attend_in_blocks(attention, own_q, k, v, newest, inputs.get("window"), terms, parts)
        for array, part in zip((*out.arrays, *lse.arrays), parts, strict=True):
            by_seq = part.reshape(len(seqs), kv_heads, *part.shape[1:]).swapaxes(1, 2)
            array[token] = by_seq.reshape(*token.shape, heads, -1)
    return attention_outputs(out, lse, attention.conventions)


def _spans_and_newest(inputs: Inputs) -> tuple[Array, Array, Array]:
    """Returns `live_spans`, and for each query the last key of its span that it sees."""
    first, keys = live_spans(inputs)
    q_lens = inputs.get("q_lens", np.ones_like(keys)).astype(np.int64)
    return first, keys, np.arange(q_lens.sum()) + np.repeat(keys - np.cumsum(q_lens), q_lens)


def sampled(inputs: Inputs, part: Inputs, sample: Mapping[str, Array]) -> Inputs:
    """Gives each head of a sample a KV head of its own, and keeps what each of its queries sees."""
    changes: Inputs = {}
    if "k_cache" in inputs:
        own = kv_heads_of(sample["head"], inputs["q"].shape[1], inputs["k_cache"].shape[2])
        changes = {name: inputs[name].take(own, 2) for name in ("k_cache", "v_cache")}
    if "token" in sample:
        first, keys, newest = _spans_and_newest(inputs)
        q_lens = np.diff(sample["token"].searchsorted(np.cumsum(inputs["q_lens"])), prepend=0)
        changes |= {"q_lens": q_lens, "sampled_queries": (first, keys, newest[sample["token"]])}
    return changes


def _similar_sequences(keys: Array, queries: Array) -> list[Array]:
    """Returns the sequences that have queries, in groups that can be padded to one size without much waste."""
    key_class = np.where(keys > 0, np.frexp(np.maximum(keys, 32))[1], 0)
    classes = np.where(queries > 0, key_class * 64 + np.frexp(np.maximum(queries, 4))[1], -1)
    return [np.flatnonzero(classes == size_class) for size_class in sorted(set(classes.tolist()) - {-1})]


def _check_addresses(inputs: Inputs, q_lens: Array, tokens: int, pages: int, block_size: int) -> None:
    table, lengths = inputs["block_table"], inputs["seq_lens"]
    if q_lens.sum() != tokens or (q_lens < 0).any():
        raise UsageError(f"q_lens must be counts that add up to the {tokens} query tokens.")
    if ((lengths < 0) | (lengths > table.shape[1] * block_size)).any():
        raise UsageError(f"seq_lens must lie between 0 and the table's {table.shape[1] * block_size} slots.")
    if ((table < 0) | (table >= pages)).any():
        used, _ = live_slots(inputs, block_size)
        if len(outside := used[(used < 0) | (used >= pages)]):
            raise UsageError(f"block_table uses page {outside[0]}, which is outside the pool of {pages} pages.")


def paged(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    if conventions["cache_scales"] == "8_bit_only" and inputs["k_cache"].itemsize > 1:
        inputs = inputs | {"k_scale": 1.0, "v_scale": 1.0}
    attention = Attention(inputs["scale"], inputs.get("softcap"), arithmetic, conventions)
    return _paged(inputs, attention, inputs["q"], inputs["v_cache"], lambda *where: inputs["k_cache"][where])


def paged_mla(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    def gather_keys(*where: Array) -> Array:
        parts = inputs["k_nope_cache"][where], inputs["k_rope_cache"][where]
        return np.concatenate(parts, axis=-1)[..., None, :]

    q = np.concatenate([inputs["q_nope"], inputs["q_rope"]], axis=-1)
    v_cache = inputs["v_cache" if "v_cache" in inputs else "k_nope_cache"][:, :, None]
    return _paged(inputs, Attention(inputs["scale"], None, arithmetic, conventions), q, v_cache, gather_keys)


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    return {"paged_attention": paged, "paged_mla": paged_mla}[op.name](inputs, arithmetic, conventions)
