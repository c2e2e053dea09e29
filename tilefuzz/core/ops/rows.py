"""Ops over the rows of a matrix."""

from typing import Any

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import Within
from tilefuzz.core.field import Field, Role, choice, size
from tilefuzz.core.op import Op, need
from tilefuzz.core.ops.common import (
    COLS,
    DTYPE,
    LARGE_ROW_INDEX,
    ROWS,
    SEED,
    SEPARATE_ROWS,
    STRIDES,
    matrix_cost,
    values,
)
from tilefuzz.core.ops.elementwise import focus_on_element
from tilefuzz.core.tensor_spec import Argument, ScalarSpec, TensorSpec, any_index_dtype

_LOGITS = (
    "ones", "normal", "spike", "negative", "offset", "rising", "falling", "peaked", "ties", "huge", "tiny",
    "wild",
)  # fmt: skip
# What makes a selection go wrong: thousands of equal losers, and scores that differ in their last bit.
SELECTION_RECIPES = (*_LOGITS, "few_winners", "close")
NORM_RECIPES = values(("ones", "normal", "spike", "offset", "flat", "ties", "small", "huge", "tiny", "wild"))
EPS = choice("eps", "added under the root", (1e-5, 1e-6, 1e-2, 1e-12), Role.SETTING, type="real", feature=True)
_WEIGHT = TensorSpec("weight", "col")
_LIKE_X = TensorSpec("out", "row col")
_VOCABULARY: dict[str, Any] = {"vocabulary": {"rows": 2, "cols": 200_000}}


def _op(
    name: str, about: str, arguments: tuple[Argument, ...], fields: tuple[Field, ...], recipes: Field,
    out: TensorSpec = _LIKE_X, **more: Any,
) -> Op:  # fmt: skip
    return Op(
        name=name, about=about, family="rows", arguments=(TensorSpec("x", "row col"), *arguments), outputs=(out,),
        fields=(DTYPE, ROWS, COLS, *fields, STRIDES, recipes, SEED), cost=matrix_cost, separable=SEPARATE_ROWS,
        presets=more.pop("presets", _VOCABULARY), constraints=(LARGE_ROW_INDEX, *more.pop("constraints", ())), **more,
    )  # fmt: skip


def _topk_sizes(inputs: Inputs) -> dict[str, int]:
    need(0 <= inputs["k"] <= inputs["x"].shape[1], f"k={inputs['k']} must lie between 0 and the length of a row.")
    return {"k": inputs["k"]}


def _slice_sizes(inputs: Inputs) -> dict[str, int]:
    need(0 <= inputs["start"] <= inputs["stop"] <= inputs["x"].shape[1], "0 ≤ start ≤ stop ≤ cols must hold.")
    return {"taken": inputs["stop"] - inputs["start"]}


ROW_OPS = (
    _op("softmax", "exp(x) / Σ exp(x) along each row", (), (), values(_LOGITS, ("minus_inf", "nan"))),
    _op("log_softmax", "x − log Σ exp(x) along each row", (), (), values(_LOGITS, ("minus_inf", "nan"))),
    _op(
        "rms_norm", "x / √(mean x² + eps) · weight along each row", (_WEIGHT, ScalarSpec("eps")), (EPS,),
        NORM_RECIPES,
    ),
    _op(
        "layer_norm", "(x − mean) / √(variance + eps) · weight + bias along each row",
        (_WEIGHT, TensorSpec("bias", "col"), ScalarSpec("eps")), (EPS,), NORM_RECIPES,
    ),
    _op(
        "topk", "the indices of the k largest values in each row", (ScalarSpec("k", kind="integer"),),
        (size("k", "how many to select", 8192, usual=8, popular=(1, 2, 8, 64, 2048), within="cols", headline=True),),
        values(SELECTION_RECIPES, ("minus_inf",)),
        TensorSpec(
            "out", "row k", "integers, in any order, with any choice among ties", dtype="int32",
            output_dtypes=any_index_dtype,
        ),
        sizes=_topk_sizes, constraints=(Within(("k",), "cols", "k may not exceed cols"),),
        presets={"vocabulary": _VOCABULARY["vocabulary"] | {"k": 50}},
    ),
    _op(
        "slice_copy", "x[:, start:stop], bit for bit",
        (ScalarSpec("start", kind="integer"), ScalarSpec("stop", kind="integer")),
        (
            size("stop", "the end of the slice", 262_144, usual=72, within="cols", headline=True),
            size("start", "its first column", 262_143, usual=24, least=0, within="stop", headline=True),
        ),
        values(("counting", "normal", "tiny", "bits"), ("specials",)), TensorSpec("out", "row taken"),
        sizes=_slice_sizes,
        focus=lambda case, index: focus_on_element(case, (index[0], case["start"] + index[1])),
        constraints=(
            Within(("start",), "cols", "start must be below cols", gap=1),
            Within(("stop",), "cols", "stop may not exceed cols"),
            Within(("start",), "stop", "start must be below stop", gap=1),
        ),
        presets={"view": {"dtype": "float32", "rows": 1, "cols": 128, "start": 1, "stop": 14, "values": "counting"}},
    ),
)  # fmt: skip
