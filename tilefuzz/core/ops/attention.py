"""Dense attention, and the fields that all attention ops share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefuzz.core.constraints import AllowedPairs, AtMost
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field, Role, choice, size
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Op
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, SEED, STRIDES, values
from tilefuzz.core.separable import Separable
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

RECIPES = (
    "ones", "normal", "spike", "marked", "negative", "offset", "rising", "falling", "peaked", "flat", "ties",
    "cancel", "huge", "tiny", "wild",
)  # fmt: skip

VALUES = values(RECIPES, opt_in=("nan",))
KV_HEADS = size("kv_heads", "the number of KV heads", 128, usual=3, popular=(1, 2, 4, 8))
GROUP = size("group", "query heads per KV head", 128, usual=4, popular=(4, 6, 7, 8, 16))
HEAD_DIM = size("head_dim", "the size of a head", 576, usual=20, popular=(32, 64, 64, 80, 96, 128, 128, 128, 192, 256))
SCALE = choice(
    "scale", 'multiplies the scores; "default" is 1/√(size of a key)', ("default", 1.0, 0.3, 0.02, 2.5),
    Role.SETTING, type="real", favour=("default", "default"), opt_in=(0.0, -0.5), feature=True,
)  # fmt: skip
WINDOW = Field(
    name="window", about="None, or how many of the last visible keys count", role=Role.SETTING, type="size",
    default=Domain((None,), range(1, 8193)), usual=24, popular=(64, 128, 512, 1024), needs="window",
    feature=True,
)  # fmt: skip
LSE = "the natural log-sum-exp of the final scores"
EMPTY_ROWS = {"empty_rows": ("zero", "nan", "any")}
BIAS = choice(
    "bias", "the recipe for the bias", ("zeros", "normal", "slopes", "left_padding", "scattered"), Role.ARRANGEMENT,
    needs="bias", opt_in=("minus_inf",), favour=("normal",), feature=True,
)  # fmt: skip
EMPTY_LSE = {"empty_lse": ("either_inf", "-inf", "+inf", "zero", "any")}


SOFTCAP = choice(
    "softcap", "None, or c in c·tanh(score / c)", (None, 2.0, 30.0, 50.0), Role.SETTING, type="real",
    needs="softcap", favour=(None, None), feature=True,
)  # fmt: skip
CAUSAL = choice(
    "causal", "whether later keys are masked", (False, True), Role.SETTING, needs="causal", favour=(True,), feature=True
)
CAUSAL_ARGUMENT = ScalarSpec(
    "causal", "a bool. Queries are aligned to the end", optional=True, neutral=lambda inputs: False
)
SOFTCAP_ARGUMENT = ScalarSpec(
    "softcap", "None, or c: each scaled score s becomes c·tanh(s / c)", positive=True, optional=True
)
EXTRA_QUERIES = choice(
    "extra_queries", "whether causal queries may outnumber keys", (False,), Role.SETTING, needs="causal",
    opt_in=(True,), feature=True,
)  # fmt: skip
WINDOW_NEEDS_CAUSAL = AllowedPairs(
    "window", "causal", lambda window, causal: causal or window is None, "a window needs causal"
)
# Every op of this family has the heads of q on its second axis.
SINKS_AND_SLOPES = (
    TensorSpec(
        "sinks", "head", "float32; one more final score in each softmax and lse, whose value is 0", dtype="float32",
        optional=True,
        neutral=lambda inputs: np.full(inputs["q"].shape[1], -np.inf, np.float32),
    ),
    TensorSpec(
        "alibi_slopes", "head", "float32; slope times the distance from query to key is taken off each final score",
        dtype="float32", optional=True, neutral=lambda inputs: np.zeros(inputs["q"].shape[1], np.float32),
        has_gradient=False,
    ),
)  # fmt: skip
SINK_AND_SLOPE_FIELDS = (
    choice("sinks", "the recipe for the sinks", ("none", "level", "high", "mixed"), Role.ARRANGEMENT,
           needs="sinks", feature=True),
    choice(
        "alibi_slopes", "the recipe for the slopes", ("zeros", "geometric", "gentle"), Role.ARRANGEMENT,
        needs="alibi_slopes", feature=True,
    ),
)  # fmt: skip


def _cost(case: Mapping[str, Any]) -> float:
    keys, queries, dim = case["seq_len"][0], case["q_len"][0], case["head_dim"]
    rows = case["group"] * queries
    per_kv_head = (2 * keys + 4 * rows) * dim + rows * (keys * (8 + dim / 16) + LOOP_TURN)
    return float(case["batch"] * case["kv_heads"] * per_kv_head)


def _elements(case: Mapping[str, Any]) -> float:
    keys, rows = case["seq_len"][0], case["group"] * case["q_len"][0]
    return float(
        case["batch"] * case["kv_heads"] * (2 * (keys + rows) * case["head_dim"] + keys * rows * ("bias" in case))
    )


# In a sample, each head has a copy of its KV head.
_SEPARABLE = Separable(
    lambda case: {"batch": case["batch"], "head": case["kv_heads"] * case["group"], "query": case["q_len"][0]},
    lambda case, counts: {
        **case, "batch": counts["batch"], "kv_heads": counts["head"], "group": 1, "q_len": [counts["query"]]
    },
    _elements,
)  # fmt: skip


def _zero_bias(inputs: dict[str, Any]) -> Any:
    return np.zeros((*inputs["q"].shape[:3], inputs["k"].shape[2]), inputs["q"].dtype)


ATTENTION = Op(
    name="attention",
    family="attention",
    uses_matrix_unit=True,
    about="softmax(scale·q·kᵀ + bias)·v, with grouped KV heads",
    arguments=(
        TensorSpec("q", "batch head query dim"),
        TensorSpec("k", "batch kv_head key dim", "query head h reads KV head h // group"),
        TensorSpec("v", "batch kv_head key dim"),
        ScalarSpec("scale"),
        CAUSAL_ARGUMENT,
        ScalarSpec("window", WINDOW.about, positive=True, optional=True, needs="causal"),
        TensorSpec("bias", "batch head query key", "added to the scaled scores", optional=True, neutral=_zero_bias),
        *SINKS_AND_SLOPES,
    ),
    outputs=(
        TensorSpec("out", "batch head query dim"),
        TensorSpec("lse", "batch head query", LSE, dtype="float32", optional=True, by_product_of="out"),
    ),
    fields=(
        DTYPE,
        size("batch", "the batch size", 512, usual=2),
        KV_HEADS,
        GROUP,
        HEAD_DIM,
        size(
            "seq_len", "the number of keys, as a list of one", 65_536, usual=64, per=1, opt_in=(0,),
            popular=(64, 128, 256, 512), headline=True,
        ),
        size(
            "q_len", "the number of queries, as a list of one", 8192, usual=24, per=1, follows="seq_len",
            popular=(1, 64, 128, 256),
        ),
        SCALE,
        CAUSAL,
        EXTRA_QUERIES,
        WINDOW,
        BIAS,
        *SINK_AND_SLOPE_FIELDS,
        STRIDES,
        VALUES,
        SEED,
    ),
    constraints=(
        WINDOW_NEEDS_CAUSAL,
        AtMost(
            "q_len", "seq_len", "causal queries may not outnumber keys (q_len ≤ seq_len)",
            when=lambda case: bool(case.get("causal") and not case["extra_queries"] and case["seq_len"][0]),
            escape=("causal", False),
        ),
        LargeIndex("batch", "batch", ("head_dim", "kv_heads"), 1),
    ),
    separable=_SEPARABLE,
    conventions={"causal_alignment": ("end", "start"), **EMPTY_ROWS, **EMPTY_LSE},
    cost=_cost,
)  # fmt: skip
