"""Oracles for attention over sequences that lie end to end, and for merging its partial results."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLUSH, Array, decoded
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.attention import Attention, Extras, Operand
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.ops import references
from tilefuzz.oracles.ops.attention import Terms, attend_in_blocks, attention_outputs, dequantised, group_size


def _spans(ends: Array) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(ends.tolist())]


def _varlen_attention(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    (tokens, heads, dim), kv_heads = inputs["q"].shape, inputs["k"].shape[1]
    group, attention = (
        group_size(heads, kv_heads),
        Attention(inputs["scale"], inputs.get("softcap"), arithmetic, conventions),
    )
    if inputs.get("window") is not None and not inputs.get("causal"):
        raise UsageError("a window needs causal=True.")
    out, lse = Expected.zeros((tokens, heads, dim)), Expected.zeros((tokens, heads, 1))
    for queries, keys in zip(_spans(inputs["cu_seqlens_q"]), _spans(inputs["cu_seqlens_k"]), strict=True):
        q, *into = (
            x[queries].reshape(-1, kv_heads, group, x.shape[2]).swapaxes(0, 1)
            for x in (inputs["q"], *out.arrays, *lse.arrays)
        )
        k, v = (dequantised(inputs[name][keys].swapaxes(0, 1), 1.0, arithmetic.input) for name in "kv")
        count, length = q.shape[1], k.value.shape[1]
        positions = np.broadcast_to(np.arange(length - count, length), (kv_heads, count))
        terms = Terms.of(inputs, 1, group, positions, max(count, length))
        attend_in_blocks(
            attention, q, k, v, positions if inputs.get("causal") else None, inputs.get("window"), terms, into
        )
    return attention_outputs(out, lse, conventions)


def in_base(lse: Expected, conventions: Conventions) -> Expected:
    """Returns a natural log-sum-exp in the base that a kernel gives it in."""
    if conventions["lse_base"] == "2":
        lse.value, lse.bound = (
            lse.value / math.log(2),
            lse.bound / math.log(2) + 2 * EPSILON * np.abs(np.nan_to_num(lse.value, neginf=0, posinf=0)),
        )
    return lse


def _merge_attention_states(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    """It is attention over two keys, whose scores are the two log-sum-exps."""
    scores = np.stack([decoded(inputs[f"lse_{part}"]) for part in "ab"], -1)[..., None, :]
    is_visible = ~np.isinf(scores)
    parts = np.stack([decoded(inputs[f"out_{part}"]) for part in "ab"], -2)
    bias = np.where(is_visible, scores * (math.log(2) if conventions["lse_base"] == "2" else 1), 0.0)
    attention = Attention(
        1.0, None, arithmetic, {**conventions, "empty_lse": "any" if conventions["empty_rows"] == "any" else "-inf"}
    )
    values = Operand(np.where(is_visible.mT, parts, 0.0), 0.0, FLUSH)
    out, lse = attention(
        np.zeros_like(scores[..., :1]), Operand(np.zeros_like(parts[..., :1])), values, is_visible, Extras(bias)
    )
    return {
        "out": out.reshaped(inputs["out_a"].shape),
        "lse": in_base(lse.reshaped(inputs["lse_a"].shape), conventions),
    }


def _reference(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any) -> Any:
    def heads_first(x: Any) -> Any:
        return x.swapaxes(0, 1)[None]

    sequences = zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True)
    outs = [references.attention(*map(heads_first, (q[rows], k[keys], v[keys])), **options) for rows, keys in sequences]
    return np.concatenate([out[0].swapaxes(0, 1) for out in outs])


REFERENCES = {"varlen_attention": _reference}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    oracle = {"varlen_attention": _varlen_attention, "merge_attention_states": _merge_attention_states}[op.name]
    return oracle(inputs, arithmetic, conventions)
