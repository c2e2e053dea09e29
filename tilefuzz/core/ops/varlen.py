"""Attention over sequences that lie end to end, and the merging of two partial results."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import AtMost
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Role, choice, size
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops import attention
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES, TOKENS, values
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

BATCH = size("batch", "the number of sequences", 512, usual=4, popular=(8, 16, 32))
HEADS = size("heads", "the number of heads", 128, usual=3, popular=(4, 8, 32))


def sequences_in(inputs: Inputs, offsets: str, tokens: int) -> int:
    """Returns how many sequences some cumulative lengths mark out. Raises UsageError unless they span the tokens."""
    ends = inputs[offsets]
    is_valid = len(ends) > 1 and ends[0] == 0 and ends[-1] == tokens and (np.diff(ends) >= 0).all()
    need(is_valid, f"{offsets} must rise from 0 to the {tokens} tokens.")
    return len(ends) - 1


def sequence_of(lengths: list[int], token: int) -> int:
    return bisect_right(list(accumulate(lengths)), token)


def _sizes(inputs: Inputs) -> dict[str, int]:
    sequences_in(inputs, "cu_seqlens_k", len(inputs["k"]))
    return {"seq+1": sequences_in(inputs, "cu_seqlens_q", len(inputs["q"])) + 1}


def _cost(case: Fields) -> float:
    dim, work = case["head_dim"], 0.0
    for keys, queries in zip(case["seq_len"], case["q_len"], strict=True):
        rows = case["group"] * queries
        work += (2 * keys + 4 * rows) * dim + rows * (keys * (8 + dim / 16) + LOOP_TURN)
    return float(case["kv_heads"] * work + case["batch"] * 100 * LOOP_TURN)


VARLEN_ATTENTION = Op(
    name="varlen_attention",
    family="varlen",
    uses_matrix_unit=True,
    about="attention within each of several sequences, whose tokens lie end to end",
    arguments=(
        TensorSpec("q", "token head dim"),
        TensorSpec("k", "key kv_head dim", "query head h reads KV head h // group"),
        TensorSpec("v", "key kv_head dim"),
        TensorSpec("cu_seqlens_q", "seq+1", "int32; where each sequence starts, and then the total", dtype="int32"),
        TensorSpec("cu_seqlens_k", "seq+1", dtype="int32"),
        ScalarSpec("scale"),
        attention.CAUSAL_ARGUMENT,
        ScalarSpec("window", attention.WINDOW.about, positive=True, optional=True, needs="causal"),
        attention.SOFTCAP_ARGUMENT,
        *attention.SINKS_AND_SLOPES,
    ),
    outputs=(
        TensorSpec("out", "token head dim"),
        TensorSpec("lse", "token head", attention.LSE, dtype="float32", optional=True, by_product_of="out"),
    ),
    fields=(
        DTYPE,
        BATCH,
        attention.KV_HEADS,
        attention.GROUP,
        attention.HEAD_DIM,
        size("seq_len", "the keys of each sequence", 65_536, usual=56, per="batch", opt_in=(0,), headline=True),
        size("q_len", "the queries of each sequence", 8192, usual=20, per="batch", opt_in=(0,), follows="seq_len"),
        attention.SCALE,
        attention.CAUSAL,
        attention.EXTRA_QUERIES,
        attention.WINDOW,
        attention.SOFTCAP,
        *attention.SINK_AND_SLOPE_FIELDS,
        STRIDES,
        attention.VALUES,
        SEED,
    ),
    constraints=(
        attention.WINDOW_NEEDS_CAUSAL,
        AtMost(
            "q_len",
            "seq_len",
            "causal queries may not outnumber keys (q_len ≤ seq_len)",
            when=lambda case: bool(case.get("causal") and not case["extra_queries"]),
            escape=("causal", False),
        ),
    ),
    conventions=attention.EMPTY_ROWS | attention.EMPTY_LSE,
    sizes=_sizes,
    sequence_of=lambda case, index: sequence_of(case["q_len"], index[0]),
    cost=_cost,
)


def _empty_parts(inputs: Inputs) -> dict[str, Array]:
    masks = {f"out_{part}": np.isinf(inputs[f"lse_{part}"]) for part in "ab"}
    return {name: mask for name, mask in masks.items() if mask.any()}


MERGE_ATTENTION_STATES = Op(
    name="merge_attention_states",
    family="varlen",
    about="two results of attention over different keys, averaged with the weights exp(lse)",
    arguments=(
        TensorSpec("out_a", "token head dim", "dead memory where its part is empty"),
        TensorSpec("lse_a", "token head", "float32; −∞ for an empty part", dtype="float32"),
        TensorSpec("out_b", "token head dim"),
        TensorSpec("lse_b", "token head", dtype="float32"),
    ),
    outputs=(
        TensorSpec("out", "token head dim", "0 if both parts are empty"),
        TensorSpec("lse", "token head", "float32; −∞ if both are empty", dtype="float32", by_product_of="out"),
    ),
    fields=(
        DTYPE,
        TOKENS,
        HEADS,
        attention.HEAD_DIM,
        choice(
            "empty",
            "which parts may be empty",
            ("none", "a", "b", "either", "both"),
            Role.ARRANGEMENT,
            opt_in=("plus_inf",),
            feature=True,
        ),
        STRIDES,
        values(("ones", "normal", "peaked", "offset", "negative", "ties", "huge", "tiny", "wild")),
        # Whatever an empty part holds gets a weight of 0, and most kernels take it to be finite.
        replace(POISON, default=Domain(("zeros", "noise")), opt_in=("nan", "huge"), favour=("noise",)),
        SEED,
    ),
    constraints=(LargeIndex("token", "tokens", ("head_dim", "heads"), 1),),
    conventions={"lse_base": ("e", "2"), "empty_rows": ("zero", "any")},
    dead=_empty_parts,
    cost=lambda case: float(case["tokens"] * case["heads"] * (16 * case["head_dim"] + LOOP_TURN)),
)
