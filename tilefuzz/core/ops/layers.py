"""The small kernels between a transformer's products: rotary embeddings, and a residual sum with its norm."""

from dataclasses import replace

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import Multiples, Within
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import size
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.attention import GROUP, HEAD_DIM, KV_HEADS
from tilefuzz.core.ops.common import (
    COLS,
    DTYPE,
    LARGE_ROW_INDEX,
    LOOP_TURN,
    ROWS,
    SEED,
    SEPARATE_ROWS,
    STRIDES,
    TOKENS,
    matrix_cost,
    multiples,
    switch,
    values,
)
from tilefuzz.core.ops.rows import EPS, NORM_RECIPES
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec


def _rope_sizes(inputs: Inputs) -> dict[str, int]:
    (count, rotary), positions = inputs["cos_sin"].shape, inputs["positions"]
    need(rotary % 2 == 0 and rotary <= inputs["q"].shape[2], "cos_sin must have an even width of at most a head's.")
    need(((positions >= 0) & (positions < count)).all(), f"positions must lie below the {count} rows of cos_sin.")
    return {}


def rotary_dim(case: Fields) -> int:
    return int(case["head_dim"] - case["unrotated"])


def _rope_cost(case: Fields) -> float:
    heads = case["kv_heads"] * (case["group"] + 1)
    return float(
        case["tokens"] * (30 * heads * case["head_dim"] + LOOP_TURN) + 8 * case["positions"] * rotary_dim(case)
    )


ROPE = Op(
    name="rope",
    family="layers",
    about="rotates pairs of channels of each head, (x, y) → (x·cos − y·sin, y·cos + x·sin), by its token's position",
    arguments=(
        TensorSpec("q", "token head dim", 'With inplace=["q", "k"] on the target, they get the results'),
        TensorSpec("k", "token kv_head dim"),
        TensorSpec("positions", "token", "int64", dtype="int64"),
        TensorSpec(
            "cos_sin",
            "position rotary",
            "in the input dtype; all cosines, and then all sines. Only the first `rotary` channels rotate",
            has_gradient=False,
        ),
        ScalarSpec(
            "interleaved",
            "a bool: whether channel 2i pairs with 2i + 1, and not i with i + rotary / 2",
            optional=True,
            neutral=lambda inputs: False,
        ),
    ),
    outputs=(TensorSpec("q_out", "token head dim"), TensorSpec("k_out", "token kv_head dim")),
    fields=(
        DTYPE,
        TOKENS,
        KV_HEADS,
        GROUP,
        multiples(2, replace(HEAD_DIM, headline=True)),
        replace(
            size(
                "unrotated",
                "the last channels, which stay as they are",
                574,
                usual=12,
                least=0,
                favour=(0,),
                feature=True,
            ),
            default=Domain.of(range(0, 575, 2)),
        ),
        replace(size("positions", "the rows of the table", 131_072, usual=40), is_long=False),
        switch("interleaved", "whether neighbours pair"),
        STRIDES,
        values(("ones", "normal", "integers", "spike", "sparse", "huge", "tiny", "wild")),
        SEED,
    ),
    constraints=(
        Within(("unrotated",), "head_dim", "some channels must rotate", gap=2),
        Multiples(2, ("head_dim", "unrotated"), "head_dim and unrotated must be even"),
        LargeIndex("token", "tokens", ("head_dim", "kv_heads"), 1),
    ),
    sizes=_rope_sizes,
    cost=_rope_cost,
)

ADD_RMS_NORM = Op(
    name="add_rms_norm",
    family="layers",
    about="the RMS norm of x + residual along each row, and that sum",
    arguments=(
        TensorSpec("x", "row col", 'With inplace=["x", "residual"] on the target, they get the results'),
        TensorSpec("residual", "row col"),
        TensorSpec("weight", "col"),
        ScalarSpec("eps"),
    ),
    outputs=(TensorSpec("out", "row col"), TensorSpec("sum", "row col", "x + residual")),
    fields=(DTYPE, ROWS, COLS, EPS, STRIDES, NORM_RECIPES, SEED),
    constraints=(LARGE_ROW_INDEX,),
    separable=SEPARATE_ROWS,
    cost=lambda case: 4 * matrix_cost(case),
)
