"""The oracle for dense attention, and the loop over blocks of queries that the paged ops share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLUSH, Array, Format, decoded, format_of
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.bounds.attention import Attention, Extras, Operand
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


@dataclass(frozen=True)
class Terms:
    """What is added to the scores of some units, or put beside them.

    Attributes:
        bias: [unit query group key].
        sinks: [unit group], as `slopes` is.
        positions: [unit query], the key from which each query's distances count.
        longest: the most keys or queries that any sequence has.
    """

    bias: Array | None = None
    sinks: Array | None = None
    slopes: Array | None = None
    positions: Array | None = None
    longest: int = 0

    @staticmethod
    def of(inputs: Inputs, sequences: int, group: int, positions: Array, longest: int) -> "Terms":
        """Returns a call's sinks and slopes, for units that are the KV heads of each sequence in turn."""
        sinks, slopes = (
            np.tile(decoded(inputs[name]).reshape(-1, group), (sequences, 1)) if name in inputs else None
            for name in ("sinks", "alibi_slopes")
        )
        return Terms(None, sinks, slopes, positions, longest)

    def extras(self, block: tuple[slice, slice], shape: tuple[int, ...], keys: int) -> Extras:
        """Returns them for a block of queries, whose `shape` is [unit query group]."""

        def rows(x: Array) -> Array:
            return np.broadcast_to(x, (*shape, x.shape[-1])).reshape(shape[0], -1, x.shape[-1])

        bias, error = None if self.bias is None else rows(decoded(self.bias[block])), None
        if self.slopes is not None and self.positions is not None:
            slopes = self.slopes[block[0], None, :, None]
            alibi = rows(-slopes * np.abs(self.positions[block][..., None, None] - np.arange(keys)))
            # A kernel may multiply the slope by each position, and subtract only then.
            bias, error = alibi if bias is None else bias + alibi, rows(4 * EPSILON * np.abs(slopes) * self.longest)
        return Extras(bias, error, None if self.sinks is None else rows(self.sinks[block[0], None, :, None]))


def attend_in_blocks(
    attention: Attention, q: Array, k: Operand, v: Operand, newest: Array | None, window: int | None,
    terms: Terms, into: list[Array],
) -> None:  # fmt: skip
    """Fills `into`, the arrays of the result and then of the lse, as [unit query group ...] like `q`.

    A unit is one KV head of one sequence. `newest` [unit query] is the last key that each query sees.
    """
    units, queries, group, dim = q.shape
    keys = k.value.shape[1]
    if keys == 0:
        out, lse = (Expected(into[at], into[at + 1], into[at + 2]) for at in (0, 3))
        attention.apply_empty_rows(out, lse, slice(None))
        if terms.sinks is not None:
            sinks = np.broadcast_to(terms.sinks[:, None, :, None], lse.shape)
            has_sink = sinks[..., 0] > -np.inf
            out.value[has_sink], lse.value[has_sink] = 0.0, sinks[has_sink]
            lse.bound[has_sink] = np.maximum(lse.bound[has_sink], 16 * EPSILON * (1 + np.abs(sinks[has_sink])))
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
                terms.extras(block, (count, length, group), keys),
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
    indices, all_queries = inputs.get("sampled_queries", (np.arange(queries), queries))
    positions = indices + (keys - all_queries if conventions["causal_alignment"] == "end" else 0)
    positions = np.broadcast_to(positions, (batch * kv_heads, queries))
    if inputs.get("window") is not None and not inputs.get("causal"):
        raise UsageError("a window needs causal=True.")
    newest, terms = (
        positions if inputs.get("causal") else None,
        Terms.of(inputs, batch, group, positions, max(keys, all_queries)),
    )
    if inputs.get("bias") is not None:
        terms = replace(terms, bias=by_unit(inputs["bias"]))
    out, lse = Expected.zeros(inputs["q"].shape), Expected.zeros((batch, heads, queries, 1))
    into = [by_unit(array) for array in (*out.arrays, *lse.arrays)]
    attention = Attention(inputs["scale"], None, arithmetic, conventions)
    attend_in_blocks(attention, by_unit(inputs["q"]), k, v, newest, inputs.get("window"), terms, into)
    return attention_outputs(out, lse, conventions)
