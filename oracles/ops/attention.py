"""Oracles for the attention ops: each gathers its keys and values, and hands blocks of queries on."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLUSH, Array, Format, decoded, format_of
from tilefuzz.core.op import Conventions
from tilefuzz.core.ops.paged import live_slots, live_spans
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.bounds.attention import Attention, Operand
from tilefuzz.oracles.expected import EPSILON, Expected

# Scores held at once. Blocks keep memory flat for long sequences, and the arrays in cache.
_BLOCK = 2**16


def _dequantised(cache: Array, scale: float, query: Format) -> Operand:
    """A kernel may round cache × scale to the query's dtype, which is exact if the bits fit."""
    value = decoded(cache)
    stored = format_of(cache.dtype)
    if scale == 1 and stored is query:
        return Operand(value)
    exact = abs(math.frexp(scale)[0]) == 0.5 and stored.bits <= query.bits
    relative = 0.0 if exact else extra_roundoff(query) + 2 * EPSILON
    return Operand(value * scale, relative, query.underflow + FLUSH * abs(scale))


def _in_blocks(
    attention: Attention, q: Array, k: Operand, v: Operand, newest: Array | None, window: int | None,
    bias: Array | None, into: list[Array],
) -> None:  # fmt: skip
    """Fills `into`, the arrays of the result and then of the lse, as [unit query group ...] like `q`.

    A unit is one KV head of one sequence. `newest` [unit query] is the last key that each query sees.
    """
    units, queries, group, dim = q.shape
    keys = k.value.shape[1]
    if keys == 0:
        out, lse = (Expected(into[at], into[at + 1], into[at + 2]) for at in (0, 3))
        attention.apply_empty_rows(out, lse, slice(None))
        return
    per_query = group * max(keys, dim)
    query_step = max(1, _BLOCK // per_query, 16 // group)
    unit_step = max(1, _BLOCK // (per_query * max(queries, 1)))
    for unit in range(0, units, unit_step):
        own = slice(unit, unit + unit_step)
        for start in range(0, queries, query_step):
            block = (own, slice(start, start + query_step))
            count, length = q[block].shape[:2]
            visible = None
            if newest is not None:
                age = np.repeat(newest[block], group, axis=1)[..., None] - np.arange(keys)
                visible = age >= 0 if window is None else (age >= 0) & (age < window)
            out, lse = attention(
                q[block].astype(np.float64).reshape(count, -1, dim),
                replace(k, value=k.value[own]),
                replace(v, value=v.value[own]),
                visible,
                None if bias is None else bias[block].astype(np.float64).reshape(count, -1, keys),
            )
            for destination, part in zip(into, (*out.arrays, *lse.arrays), strict=True):
                destination[block] = part.reshape(count, length, group, -1)


def _outputs(out: Expected, lse: Expected, conventions: Conventions) -> dict[str, Expected]:
    lse.either_sign = conventions.get("empty_lse") == "either_inf"
    return {"out": out, "lse": lse.reshaped(lse.value.shape[:-1])}


def _group(heads: int, kv_heads: int) -> int:
    if not kv_heads or heads % kv_heads:
        raise UsageError(f"{heads} query heads are not a multiple of {kv_heads} KV heads.")
    return heads // kv_heads


def dense(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    batch, heads, queries, dim = inputs["q"].shape
    kv_heads, keys = inputs["k"].shape[1:3]
    group = _group(heads, kv_heads)

    def by_unit(x: Array) -> Array:
        return x.reshape(batch * kv_heads, group, queries, x.shape[-1]).swapaxes(1, 2)

    k, v = (_dequantised(inputs[name].reshape(batch * kv_heads, keys, dim), 1.0, arithmetic.input) for name in "kv")
    newest = None
    if inputs.get("causal"):
        newest = np.arange(queries) + (keys - queries if conventions["causal_alignment"] == "end" else 0)
        newest = np.broadcast_to(newest, (batch * kv_heads, queries))
    elif inputs.get("window") is not None:
        raise UsageError("a window needs causal=True.")
    bias = None if inputs.get("bias") is None else by_unit(inputs["bias"])
    out, lse = Expected.zeros(inputs["q"].shape), Expected.zeros((batch, heads, queries, 1))
    into = [by_unit(array) for array in (*out.arrays, *lse.arrays)]
    attention = Attention(inputs["scale"], None, arithmetic, conventions)
    _in_blocks(attention, by_unit(inputs["q"]), k, v, newest, inputs.get("window"), bias, into)
    return _outputs(out, lse, conventions)


def _paged(
    inputs: Inputs,
    attention: Attention,
    q: Array,
    v_cache: Array,
    gather_keys: Callable[[Array, Array], Array],
) -> dict[str, Expected]:
    tokens, heads, _ = q.shape
    pages, block_size, kv_heads, value_dim = v_cache.shape
    group = _group(heads, kv_heads)
    q_lens = inputs.get("q_lens", np.ones_like(inputs["seq_lens"])).astype(np.int64)
    _check_addresses(inputs, q_lens, tokens, pages, block_size)

    out, lse = Expected.zeros((tokens, heads, value_dim)), Expected.zeros((tokens, heads, 1))
    first, keys = live_spans(inputs)
    q_starts = np.cumsum(q_lens) - q_lens

    def by_unit(x: Array) -> Array:
        """From [seq position kv_head ...]."""
        return x.swapaxes(1, 2).reshape(len(x) * kv_heads, x.shape[1], *x.shape[3:])

    for seqs in _alike(keys, q_lens):
        # Shorter sequences repeat their last query and key. The extra keys are masked.
        query = np.minimum(np.arange(q_lens[seqs].max()), q_lens[seqs, None] - 1)
        key = np.minimum(np.arange(keys[seqs].max()), keys[seqs, None] - 1)
        column, slot = np.divmod(first[seqs, None] + key, block_size)
        where = inputs["block_table"][seqs[:, None], column], slot
        k = _dequantised(by_unit(gather_keys(*where)), inputs.get("k_scale", 1.0), attention.arithmetic.input)
        v = _dequantised(by_unit(v_cache[where]), inputs.get("v_scale", 1.0), attention.arithmetic.input)
        token = q_starts[seqs, None] + query
        own_q = by_unit(q[token].reshape(*token.shape, kv_heads, group, -1))
        newest = np.repeat((keys - q_lens)[seqs, None] + query, kv_heads, axis=0)
        parts = [np.zeros((*own_q.shape[:3], array.shape[-1])) for array in (*out.arrays, *lse.arrays)]
        _in_blocks(attention, own_q, k, v, newest, inputs.get("window"), None, parts)
        for array, part in zip((*out.arrays, *lse.arrays), parts, strict=True):
            by_seq = part.reshape(len(seqs), kv_heads, *part.shape[1:]).swapaxes(1, 2)
            array[token] = by_seq.reshape(*token.shape, heads, -1)
    return _outputs(out, lse, attention.conventions)


def _alike(keys: Array, queries: Array) -> list[Array]:
    """The sequences that have queries, in groups that can be padded to one size without much waste."""
    key_class = np.where(keys > 0, np.frexp(np.maximum(keys, 32))[1], 0)
    classes = np.where(queries > 0, key_class * 64 + np.frexp(np.maximum(queries, 4))[1], -1)
    return [np.flatnonzero(classes == each) for each in sorted(set(classes.tolist()) - {-1})]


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
    attention = Attention(inputs["scale"], inputs.get("softcap"), arithmetic, conventions)
    return _paged(inputs, attention, inputs["q"], inputs["v_cache"], lambda *where: inputs["k_cache"][where])


def paged_mla(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    def gather_keys(*where: Array) -> Array:
        parts = inputs["k_nope_cache"][where], inputs["k_rope_cache"][where]
        return np.concatenate(parts, axis=-1)[..., None, :]

    q = np.concatenate([inputs["q_nope"], inputs["q_rope"]], axis=-1)
    v_cache = inputs["v_cache" if "v_cache" in inputs else "k_nope_cache"][:, :, None]
    return _paged(inputs, Attention(inputs["scale"], None, arithmetic, conventions), q, v_cache, gather_keys)
