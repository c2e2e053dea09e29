"""The oracle for dense attention, and the loop over blocks of queries that the paged ops share."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLUSH, Array, Format, decoded, format_of
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.bounds.attention import Attention, Operand
from tilefuzz.oracles.expected import EPSILON, Expected

# Scores held at once. Blocks keep memory flat for long sequences, and the arrays in cache.
_BLOCK = 2**16


def dequantised(cache: Array, scale: float, query: Format) -> Operand:
    """Returns cache × scale. A kernel may round it to the query's dtype, which is exact if the bits fit."""
    value = decoded(cache)
    stored = format_of(cache.dtype)
    if scale == 1 and stored is query:
        return Operand(value)
    exact = abs(math.frexp(scale)[0]) == 0.5 and stored.bits <= query.bits
    relative = 0.0 if exact else extra_roundoff(query) + 2 * EPSILON
    return Operand(value * scale, relative, query.underflow + FLUSH * abs(scale))


def attend_in_blocks(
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
        unit_slice = slice(unit, unit + unit_step)
        for start in range(0, queries, query_step):
            block = (unit_slice, slice(start, start + query_step))
            count, length = q[block].shape[:2]
            visible = None
            if newest is not None:
                age = np.repeat(newest[block], group, axis=1)[..., None] - np.arange(keys)
                visible = age >= 0 if window is None else (age >= 0) & (age < window)
            out, lse = attention(
                q[block].astype(np.float64).reshape(count, -1, dim),
                replace(k, value=k.value[unit_slice]),
                replace(v, value=v.value[unit_slice]),
                visible,
                None if bias is None else bias[block].astype(np.float64).reshape(count, -1, keys),
            )
            for destination, part in zip(into, (*out.arrays, *lse.arrays), strict=True):
                destination[block] = part.reshape(count, length, group, -1)


def attention_outputs(out: Expected, lse: Expected, conventions: Conventions) -> dict[str, Expected]:
    lse.either_sign = conventions.get("empty_lse") == "either_inf"
    return {"out": out, "lse": lse.reshaped(lse.value.shape[:-1])}


def group_size(heads: int, kv_heads: int) -> int:
    if not kv_heads or heads % kv_heads:
        raise UsageError(f"{heads} query heads are not a multiple of {kv_heads} KV heads.")
    return heads // kv_heads


def kv_heads_of(heads: Array, all_heads: int, kv_heads: int) -> Array:
    return heads // group_size(all_heads, kv_heads)


def sampled(inputs: Inputs, part: Inputs, sample: Mapping[str, Array]) -> Inputs:
    """Gives each head of a sample a KV head of its own, and keeps the positions of its queries."""
    _, heads, queries, _ = inputs["q"].shape
    own = kv_heads_of(sample["head"], heads, inputs["k"].shape[1])
    return {"k": part["k"][:, own], "v": part["v"][:, own], "sampled_queries": (sample["query"], queries)}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    batch, heads, queries, dim = inputs["q"].shape
    kv_heads, keys = inputs["k"].shape[1:3]
    group = group_size(heads, kv_heads)

    def by_unit(x: Array) -> Array:
        return x.reshape(batch * kv_heads, group, queries, x.shape[-1]).swapaxes(1, 2)

    k, v = (dequantised(inputs[name].reshape(batch * kv_heads, keys, dim), 1.0, arithmetic.input) for name in "kv")
    newest = None
    if inputs.get("causal"):
        positions, all_queries = inputs.get("sampled_queries", (np.arange(queries), queries))
        newest = positions + (keys - all_queries if conventions["causal_alignment"] == "end" else 0)
        newest = np.broadcast_to(newest, (batch * kv_heads, queries))
    elif inputs.get("window") is not None:
        raise UsageError("a window needs causal=True.")
    bias = None if inputs.get("bias") is None else by_unit(inputs["bias"])
    out, lse = Expected.zeros(inputs["q"].shape), Expected.zeros((batch, heads, queries, 1))
    into = [by_unit(array) for array in (*out.arrays, *lse.arrays)]
    attention = Attention(inputs["scale"], None, arithmetic, conventions)
    attend_in_blocks(attention, by_unit(inputs["q"]), k, v, newest, inputs.get("window"), bias, into)
    return attention_outputs(out, lse, conventions)
