"""Attention over paged caches."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import AllowedPairs, AtMost
from tilefuzz.core.field import Field, Role, choice, size
from tilefuzz.core.formats import FLOAT8S, INT8, RARE_FLOAT8S, WIDE_FLOATS, Array
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Op, Paging
from tilefuzz.core.ops.attention import (
    EMPTY_LSE,
    EMPTY_ROWS,
    GROUP,
    HEAD_DIM,
    KV_HEADS,
    LSE,
    SCALE,
    SINK_AND_SLOPE_FIELDS,
    SINKS_AND_SLOPES,
    SOFTCAP,
    SOFTCAP_ARGUMENT,
    VALUES,
    WINDOW,
)
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES
from tilefuzz.core.separable import Separable
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

# "high" leaves page 0 dead. It comes first so that a kernel which ignores its table fails on the very
# simplest case, and not in several ways that would each look like a fault of their own.
TABLES = ("high", "identity", "reversed", "shuffled", "shared_prefix", "same_pages")
PADDINGS = ("dead_page", "minus_one", "out_of_range")


def pages_needed(case: Mapping[str, Any]) -> list[int]:
    return [-(-length // case["block_size"]) for length in case["seq_len"]]


def table_width(case: Mapping[str, Any]) -> int:
    return int(max(*pages_needed(case), 1) + case["spare_columns"])


def pool_size(case: Mapping[str, Any]) -> int:
    """Returns the pages in the pool: every sequence's, the spare ones, and one dead page for table padding to name."""
    return int(sum(pages_needed(case)) + case["spare_pages"] + 1)


def keep_shapes(case: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `changed` with the spare columns and pages that give it the table width and pool of `case`."""
    return {
        **changed,
        "spare_columns": changed["spare_columns"] + table_width(case) - table_width(changed),
        "spare_pages": changed["spare_pages"] + pool_size(case) - pool_size(changed),
    }


def live_spans(inputs: Inputs) -> tuple[Array, Array]:
    """Returns, for each sequence, the first position that any of its queries sees, and how many follow from there."""
    lengths, window = inputs["seq_lens"].astype(np.int64), inputs.get("window")
    queries = inputs.get("q_lens", np.ones_like(lengths))
    first = 0 * lengths if window is None else np.maximum(lengths - queries + 1 - window, 0)
    return first, np.where(queries > 0, lengths - first, 0)


def live_slots(inputs: Inputs, block_size: int) -> tuple[Array, Array]:
    """Returns the page and the slot of every live position."""
    first, counts = live_spans(inputs)
    seq = np.repeat(np.arange(len(counts)), counts)
    column, slot = np.divmod(np.arange(len(seq)) + (first + counts - np.cumsum(counts))[seq], block_size)
    return inputs["block_table"][seq, column], slot


def _sequence_of(case: Mapping[str, Any], index: tuple[int, ...]) -> int:
    """Returns the sequence that a row of an output belongs to. With `q_len`, a sequence has several rows."""
    return bisect_right(list(accumulate(case["q_len"])), index[0]) if "q_len" in case else index[0]


def _dead(inputs: Inputs) -> dict[str, Array]:
    caches = [name for name in inputs if name.endswith("_cache")]
    dead = np.ones(inputs[caches[0]].shape[:2], bool)
    dead[live_slots(inputs, dead.shape[1])] = False
    return dict.fromkeys(caches, dead) if dead.any() else {}


def _cost(case: Mapping[str, Any]) -> float:
    kv_heads, group = case.get("kv_heads", 1), case.get("group") or case["heads"]
    dim, block_size = 2 * case["head_dim"] + case.get("rope_dim", 0), case["block_size"]
    # Poisoning a pool is cheap, but some kernels gather the whole width of the table.
    work = (pool_size(case) + table_width(case) * case["batch"]) * block_size * dim / 4
    for length, queries in zip(case["seq_len"], case.get("q_len") or [1] * case["batch"], strict=True):
        per_row = 2 * dim + length * (8 + dim / 32) + (1 + length // block_size) * LOOP_TURN / 4
        work += length * dim + group * queries * per_row + (1 + length // block_size) * LOOP_TURN
    return float(work * kv_heads + case["batch"] * 20 * LOOP_TURN)


def _separable_sizes(case: Mapping[str, Any]) -> dict[str, int]:
    heads = case.get("heads") or case["kv_heads"] * case["group"]
    return {"token": sum(case["q_len"]), "head": heads} if "q_len" in case else {"seq": case["batch"], "head": heads}


def _part(case: Mapping[str, Any], counts: Mapping[str, int]) -> dict[str, Any]:
    """Returns a case that costs what a sample may: its rows are spread over as many long sequences as there are."""
    rows = counts.get("token") or counts.get("seq", 0)
    batch = max(1, min(rows, case["batch"]))
    heads = {"heads": counts["head"]} if "heads" in case else {"kv_heads": counts["head"], "group": 1}
    lengths = sorted(case["seq_len"])[-batch:]
    return {**case, **heads, "batch": batch, "seq_len": lengths, "q_len": [-(-rows // batch)] * batch}


def _elements(case: Mapping[str, Any]) -> float:
    slots = pool_size(case) * case["block_size"] * case.get("kv_heads", 1)
    return float(
        (slots + math.prod(_separable_sizes(case).values())) * (2 * case["head_dim"] + case.get("rope_dim", 0))
    )


def _large_index(measured: str, *sizes: str) -> LargeIndex:
    return LargeIndex("page", "spare_pages", sizes, 128, True, measured, shifted=(("block_table", None),))


def cache_scale(name: str) -> Field:
    # Each is exact in bfloat16, so a kernel that keeps its scale in the query's dtype loses nothing.
    scales = (1.0, 0.5, 3.0, 77 / 256, 3 / 128, 16.0)
    return choice(name, "multiplies the cache", scales, Role.SETTING, type="real", needs=name, feature=True)


KV_DTYPE = choice(
    "kv_dtype", "the caches' dtype: the input dtype, or an 8-bit format", WIDE_FLOATS, Role.SETTING, type="dtype",
    opt_in=(*FLOAT8S, *RARE_FLOAT8S, INT8.name),
)  # fmt: skip
_BATCH = size("batch", "the number of sequences", 512, usual=4, popular=(8, 16, 32))
BLOCK_SIZE = size("block_size", "slots in a page", 1024, usual=18, popular=(8, 16, 16, 32, 64, 128, 256))
SPARE_PAGES = size("spare_pages", "unused pages, beyond the one that every pool has", 70_000, usual=4, least=0)
MLA_SIZES = (
    size("heads", "the number of query heads", 128, usual=6, popular=(16, 32, 128, 128)),
    size("head_dim", "the size of the latent part", 576, usual=20, popular=(128, 256, 512, 512, 512)),
    size("rope_dim", "the size of the rotary part", 128, usual=8, popular=(32, 64, 64, 64)),
)
_PAGING = (
    BLOCK_SIZE,
    size(
        "seq_len", "the length of each sequence", 65_536, usual=56, per="batch", tile="block_size",
        opt_in=(0,), headline=True,
    ),
    size(
        "q_len", "the queries of each sequence", 2048, usual=5, per="batch", needs="q_lens", opt_in=(0,),
        feature=True,
    ),
    choice(
        "extra_queries", "whether a sequence's queries may outnumber its keys", (False,), Role.SETTING,
        needs="q_lens", opt_in=(True,), feature=True, is_new=True,
    ),
    size("spare_columns", "table columns past the longest sequence", 1024, usual=2, least=0, favour=(0,)),
    SPARE_PAGES,
    choice(
        "table", "how pages are assigned", TABLES, Role.ARRANGEMENT, favour=("shuffled",), feature=True, crossed=True
    ),
    choice(
        "padding", "what unused table entries hold", PADDINGS[:1], Role.ARRANGEMENT, opt_in=PADDINGS[1:],
        feature=True,
    ),
    SCALE,
)  # fmt: skip
SAME_OR_8_BIT = AllowedPairs(
    "kv_dtype", "dtype", lambda cache, query: cache == query or cache not in WIDE_FLOATS,
    "kv_dtype must be the same as dtype, or an 8-bit format",
)  # fmt: skip
_CONSTRAINTS = (
    SAME_OR_8_BIT,
    AtMost(
        "q_len", "seq_len", "a sequence's queries may not outnumber its keys (q_len ≤ seq_len)",
        when=lambda case: not case["extra_queries"],
    ),
)  # fmt: skip
_TABLE_ARGUMENTS = (
    TensorSpec("block_table", "seq width", dtype="int32"),
    TensorSpec("seq_lens", "seq", dtype="int32"),
    ScalarSpec("scale"),
)
_Q_LENS = TensorSpec(
    "q_lens", "seq", "with it, queries lie end to end on the axis `token`, causal and aligned to each end",
    optional=True, dtype="int32", neutral=lambda inputs: np.ones_like(inputs["seq_lens"]),
)  # fmt: skip

PAGED_ATTENTION = Op(
    name="paged_attention",
    family="paged",
    uses_matrix_unit=True,
    about="attention over K and V caches that a block table addresses",
    arguments=(
        TensorSpec("q", "seq|token head dim", packed_by="q_lens"),
        TensorSpec("k_cache", "page slot kv_head dim", "query head h reads KV head h // group"),
        TensorSpec("v_cache", "page slot kv_head dim"),
        *_TABLE_ARGUMENTS,
        ScalarSpec("window", WINDOW.about, positive=True, optional=True),
        SOFTCAP_ARGUMENT,
        ScalarSpec("k_scale", "multiplies k_cache. Turns on float8", optional=True, neutral=lambda inputs: 1.0),
        ScalarSpec("v_scale", "multiplies v_cache. Turns on float8", optional=True, neutral=lambda inputs: 1.0),
        _Q_LENS,
        *SINKS_AND_SLOPES,
    ),
    outputs=(
        TensorSpec("out", "seq|token head dim", packed_by="q_lens"),
        TensorSpec(
            "lse", "seq|token head", LSE, packed_by="q_lens", dtype="float32", optional=True, by_product_of="out"
        ),
    ),
    fields=(
        DTYPE, KV_DTYPE, _BATCH, KV_HEADS, GROUP, HEAD_DIM, *_PAGING, WINDOW,
        SOFTCAP, *SINK_AND_SLOPE_FIELDS,
        cache_scale("k_scale"), cache_scale("v_scale"), STRIDES, VALUES, POISON, SEED,
    ),
    widens=(("k_scale", "kv_dtype", FLOAT8S), ("v_scale", "kv_dtype", FLOAT8S)),
    constraints=(*_CONSTRAINTS, _large_index("k_cache", "block_size", "head_dim", "kv_heads")),
    separable=Separable(_separable_sizes, _part, _elements),
    conventions=EMPTY_ROWS | EMPTY_LSE | {"cache_scales": ("always", "8_bit_only")},
    dead=_dead,
    paging=Paging("block_table", "seq_lens", caches=("k_cache", "v_cache")),
    sequence_of=_sequence_of,
    keep_shapes=keep_shapes,
    cost=_cost,
)  # fmt: skip

PAGED_MLA = Op(
    name="paged_mla",
    family="paged",
    uses_matrix_unit=True,
    about="multi-head latent attention: one paged KV head, whose keys have a latent and a rotary part",
    arguments=(
        TensorSpec("q_nope", "seq|token head dim", packed_by="q_lens"),
        TensorSpec("q_rope", "seq|token head rope", packed_by="q_lens"),
        TensorSpec("k_nope_cache", "page slot dim"),
        TensorSpec("k_rope_cache", "page slot rope"),
        *_TABLE_ARGUMENTS,
        TensorSpec(
            "v_cache", "page slot dim", "without it, the values are k_nope_cache", optional=True,
            neutral=lambda inputs: inputs["k_nope_cache"],
        ),
        _Q_LENS,
    ),
    outputs=(TensorSpec("out", "seq|token head dim", packed_by="q_lens"),),
    fields=(
        DTYPE, KV_DTYPE, _BATCH, *MLA_SIZES, *_PAGING, STRIDES, VALUES, POISON, SEED,
    ),
    constraints=(*_CONSTRAINTS, _large_index("k_nope_cache", "block_size", "head_dim")),
    separable=Separable(_separable_sizes, _part, _elements),
    conventions=EMPTY_ROWS,
    presets={"pypto": {
        "dtype": "bfloat16", "batch": 4, "heads": 32, "head_dim": 512, "rope_dim": 64, "block_size": 128,
        "seq_len": [256] * 4, "table": "shuffled",
    }},
    dead=_dead,
    paging=Paging("block_table", "seq_lens", caches=("k_nope_cache", "k_rope_cache", "v_cache")),
    sequence_of=_sequence_of,
    keep_shapes=keep_shapes,
    cost=_cost,
)  # fmt: skip
