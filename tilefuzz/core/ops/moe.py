"""Mixtures of experts: choosing each token's experts, and running them."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import Capped, Divides, Within
from tilefuzz.core.field import Role, choice, size
from tilefuzz.core.formats import FLOAT8S, INT8
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, SEED, STRIDES, TOKENS, switch, values
from tilefuzz.core.ops.rows import SELECTION_RECIPES
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec, any_index_dtype

_EXPERTS = size("experts", "the number of experts", 1024, usual=8, popular=(8, 64, 128, 256), headline=True)
_TOP_K = size("top_k", "the experts of each token", 32, usual=4, popular=(1, 2, 4, 6, 8), headline=True)
_ENOUGH_EXPERTS = Within(("top_k",), "experts", "top_k may not exceed experts")


def _route_sizes(inputs: Inputs) -> dict[str, int]:
    experts, groups = inputs["logits"].shape[1], inputs.get("groups", 1)
    need(inputs.get("scoring", "softmax") in ("softmax", "sigmoid"), 'scoring must be "softmax" or "sigmoid".')
    need(
        experts % groups == 0 and inputs.get("top_groups", 1) <= groups,
        "groups must divide the experts, and top_groups not exceed it.",
    )
    need(("groups" in inputs) == ("top_groups" in inputs), "groups and top_groups go together.")
    need(
        0 < inputs["top_k"] <= inputs.get("top_groups", 1) * experts // groups,
        "top_k must be from 1 to the number of experts to choose from.",
    )
    return {"top_k": inputs["top_k"]}


MOE_ROUTE = Op(
    name="moe_route",
    family="moe",
    about="the top_k experts of each token by score, with those scores as their weights",
    arguments=(
        TensorSpec("logits", "token expert"),
        ScalarSpec("top_k", kind="integer"),
        ScalarSpec(
            "renormalize",
            "a bool: whether a token's weights are divided by their sum",
            optional=True,
            neutral=lambda inputs: False,
        ),
        ScalarSpec(
            "scoring",
            '"sigmoid", or as without it "softmax" over all experts',
            kind="any",
            optional=True,
            neutral=lambda inputs: "softmax",
        ),
        TensorSpec(
            "bias",
            "expert",
            "float32; added to the scores only for choosing",
            dtype="float32",
            optional=True,
            neutral=lambda inputs: None,
        ),
        ScalarSpec(
            "groups",
            "equal runs of experts. A group scores its best, or with a bias the sum of its best two",
            kind="integer",
            positive=True,
            optional=True,
            neutral=lambda inputs: 1,
            needs="top_groups",
        ),
        ScalarSpec(
            "top_groups",
            "only experts in this many best groups are chosen",
            kind="integer",
            positive=True,
            optional=True,
            neutral=lambda inputs: 1,
            needs="groups",
        ),
    ),
    outputs=(
        TensorSpec("weights", "token top_k", "float32, of the experts in ids", dtype="float32", by_product_of="ids"),
        TensorSpec(
            "ids",
            "token top_k",
            "int32, in any order, with any choice among ties. A row of padding may have any distinct ones",
            dtype="int32",
            output_dtypes=any_index_dtype,
        ),
    ),
    fields=(
        DTYPE,
        TOKENS,
        replace(_EXPERTS, usual=24),
        _TOP_K,
        switch("renormalize", "whether weights add up to 1"),
        choice(
            "scoring", "how logits become scores", ("softmax", "sigmoid"), Role.SETTING, needs="scoring", feature=True
        ),
        size(
            "groups",
            "the number of groups",
            32,
            usual=4,
            popular=(4, 8),
            role=Role.SETTING,
            needs="groups",
            feature=True,
        ),
        size("top_groups", "the groups to choose from", 32, usual=3, popular=(2, 4), role=Role.SETTING, needs="groups"),
        STRIDES,
        values((*SELECTION_RECIPES, "padding_rows")),
        SEED,
    ),
    constraints=(
        _ENOUGH_EXPERTS,
        Within(("top_groups",), "groups", "top_groups may not exceed groups"),
        Divides("groups", ("experts",), "groups must divide experts"),
        Capped(
            "top_k",
            lambda case: case.get("top_groups", 1) * case["experts"] // case.get("groups", 1),
            "top_k may not exceed the experts in top_groups groups",
            otherwise="groups",
        ),
        LargeIndex("token", "tokens", ("experts",), 1),
    ),
    sizes=_route_sizes,
    cost=lambda case: float(case["tokens"] * (24 * case["experts"] + 8 * case["top_k"] ** 2 + LOOP_TURN)),
)


def _moe_sizes(inputs: Inputs) -> dict[str, int]:
    ids, held = inputs["topk_ids"], len(inputs["w1"])
    known = inputs.get("expert_map", np.arange(held))
    need(
        ((ids >= 0) & (ids < len(known))).all() and (known < held).all(),
        "topk_ids and expert_map must name experts that exist.",
    )
    return {"2·inner": 2 * inputs["w2"].shape[2]}


def _moe_cost(case: Fields) -> float:
    rows, hidden, inner = case["tokens"] * case["top_k"], case["hidden"], case["inner"]
    weights = 30 * case["experts"] * hidden * inner + min(case["experts"], rows) * 100 * LOOP_TURN
    return float(weights + rows * (30 * hidden + 40 * inner + hidden * inner / 2))


def _weight_scale(name: str, axes: str) -> TensorSpec:
    return TensorSpec(
        f"{name}_scale",
        axes,
        f"float32; multiplies each row of {name}. Turns on 8-bit weights",
        dtype="float32",
        optional=True,
        neutral=lambda inputs: np.ones(inputs[name].shape[:2], np.float32),
        needs="w2_scale" if name == "w1" else "w1_scale",
    )


FUSED_MOE = Op(
    name="fused_moe",
    family="moe",
    uses_matrix_unit=True,
    about="the weighted sum over a token's experts e of w2[e] · (silu(gate) · up), where [gate, up] = w1[e] · x",
    arguments=(
        TensorSpec("x", "token hidden"),
        TensorSpec("w1", "expert 2·inner hidden", "the gate's rows come first"),
        TensorSpec("w2", "expert hidden inner"),
        TensorSpec("topk_weights", "token top_k", "float32", dtype="float32"),
        TensorSpec("topk_ids", "token top_k", "int32; distinct in a row", dtype="int32"),
        TensorSpec(
            "expert_map",
            "any_expert",
            "int32; the local number of each expert, or −1 for one that is held elsewhere and adds 0",
            dtype="int32",
            optional=True,
            neutral=lambda inputs: np.arange(len(inputs["w1"]), dtype=np.int32),
        ),
        _weight_scale("w1", "expert 2·inner"),
        _weight_scale("w2", "expert hidden"),
    ),
    outputs=(TensorSpec("out", "token hidden"),),
    fields=(
        DTYPE,
        choice(
            "w_dtype",
            "the weights' dtype",
            ("same", *FLOAT8S, INT8.name),
            Role.SETTING,
            type="dtype",
            needs="w1_scale",
            feature=True,
        ),
        replace(TOKENS, usual=12),
        size("hidden", "the size of a token", 16_384, usual=20, popular=(64, 128, 256), headline=True),
        size("inner", "the size of an expert's inner layer", 16_384, usual=20, popular=(64, 128), headline=True),
        replace(_EXPERTS, usual=5, popular=(8, 16, 64)),
        replace(_TOP_K, usual=3),
        size(
            "other_experts",
            "the experts that are held elsewhere",
            1024,
            usual=6,
            least=0,
            needs="expert_map",
            feature=True,
        ),
        choice(
            "routing",
            "how tokens are shared out",
            ("same", "spread", "few", "around_a_tile"),
            Role.ARRANGEMENT,
            favour=("spread",),
            feature=True,
        ),
        STRIDES,
        values(("ones", "normal", "integers", "positive", "spike", "sparse", "peaked", "small", "last")),
        SEED,
    ),
    constraints=(
        _ENOUGH_EXPERTS,
        # Kernels limit their experts, so each is large enough for 4,096 to reach 2³¹ elements.
        LargeIndex(
            "expert",
            "experts",
            ("hidden", "inner"),
            2**18,
            is_indexed=True,
            measured="w1",
            shifted=(("topk_ids", None),),
            is_certain=False,
        ),
    ),
    conventions={"w1_order": ("gate_first", "up_first", "interleaved")},
    sizes=_moe_sizes,
    cost=_moe_cost,
)
