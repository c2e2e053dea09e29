"""The product of two matrices: plain, with scales for rows and columns, and with a scale for each block."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field, Role, choice, listed, size
from tilefuzz.core.formats import FLOAT8S, INT8, RARE_FLOAT8S, WIDE_FLOATS
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, SEED, STRIDES
from tilefuzz.core.ops.matmul import VALUES
from tilefuzz.core.separable import Separable
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

M = size("m", "the rows of the result", 70_000, usual=20, popular=(1, 16, 128, 256, 1024), headline=True)
K = size("k", "the length of each sum", 65_536, usual=48, popular=(64, 128, 256, 1024, 7168), headline=True)
N = size("n", "the columns of the result", 70_000, usual=20, popular=(32, 128, 256, 2048), headline=True)
RESULT = TensorSpec("out", "m n")
MANY_ROWS = LargeIndex("m", "m", ("k",), 1)
_EIGHT_BITS = (*FLOAT8S, INT8.name)


def product_cost(case: Fields) -> float:
    m, k, n = case["m"], case["k"], case["n"]
    return float(5 * k * (m + n) + m * n * (6 + k / 32) + 20 * LOOP_TURN)


def elements(case: Fields) -> float:
    return float(case["k"] * (case["m"] + case["n"]) + case["m"] * case["n"])


def _scale(name: str, axes: str, per: str) -> tuple[TensorSpec, Field]:
    about = f"float32; one for each {per}, or one without axes. Turns on float8 and int8"
    return (
        TensorSpec(
            name, f"{axes} / ", about, dtype="float32", optional=True, neutral=lambda inputs: np.ones((), np.float32)
        ),
        choice(
            f"{name[0]}_scaling",
            f"what one {name} covers",
            ("per_tensor", f"per_{per}"),
            Role.SHAPE,
            needs=name,
            feature=True,
        ),
    )


def _zero_bias(inputs: Inputs) -> object:
    return np.zeros(inputs["b"].shape[1], inputs["a"].dtype if inputs["a"].dtype.name in WIDE_FLOATS else np.float32)


(_A_SCALE, _A_SCALING), (_B_SCALE, _B_SCALING) = _scale("a_scale", "m 1", "row"), _scale("b_scale", "1 n", "column")
MATMUL = Op(
    name="matmul",
    family="products",
    uses_matrix_unit=True,
    about="(a_scale · a)(b_scale · b) + bias",
    arguments=(
        TensorSpec("a", "m k"),
        TensorSpec("b", "k n"),
        TensorSpec("bias", "n", "in the input dtype, or float32 for 8-bit inputs", optional=True, neutral=_zero_bias),
        _A_SCALE,
        _B_SCALE,
    ),
    outputs=(RESULT,),
    fields=(replace(DTYPE, opt_in=_EIGHT_BITS + RARE_FLOAT8S), M, K, N, _A_SCALING, _B_SCALING, STRIDES, VALUES, SEED),
    widens=(("a_scale", "dtype", _EIGHT_BITS), ("b_scale", "dtype", _EIGHT_BITS)),
    constraints=(MANY_ROWS,),
    separable=Separable.along({"m": "m", "n": "n"}, elements),
    cost=product_cost,
)


def _block_sizes(inputs: Inputs) -> dict[str, int]:
    (k, n), block_k, block_n = inputs["b"].shape, inputs["block_k"], inputs["block_n"]
    need(min(block_k, block_n) > 0, "block_k and block_n must be at least 1.")
    return {"k_block": -(-k // block_k), "n_block": -(-n // block_n)}


BLOCK_SCALED_MATMUL = Op(
    name="block_scaled_matmul",
    family="products",
    uses_matrix_unit=True,
    about="a product in float8, with a scale for each block of a row of a, and for each block of b",
    arguments=(
        TensorSpec("a", "m k"),
        TensorSpec("b", "k n"),
        TensorSpec("a_scale", "m k_block", "float32; there are ⌈k / block_k⌉ blocks", dtype="float32"),
        TensorSpec("b_scale", "k_block n_block", "float32", dtype="float32"),
        ScalarSpec("block_k", kind="integer"),
        ScalarSpec("block_n", kind="integer"),
    ),
    outputs=(RESULT,),
    fields=(
        replace(DTYPE, default=Domain(FLOAT8S), opt_in=(INT8.name, *RARE_FLOAT8S)),
        replace(M, usual=8),
        replace(K, usual=300),
        replace(N, usual=160),
        listed("block_k", "the k that one scale covers", (16, 32, 64, 128, 256)),
        listed("block_n", "the n that one scale covers", (1, 32, 64, 128)),
        STRIDES,
        VALUES,
        SEED,
    ),
    constraints=(MANY_ROWS,),
    separable=Separable.along({"m": "m", "n": "n"}, elements),
    sizes=_block_sizes,
    cost=product_cost,
)
