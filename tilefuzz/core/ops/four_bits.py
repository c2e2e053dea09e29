"""Products of matrices whose elements have four bits."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import Multiples
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Role, choice, listed
from tilefuzz.core.formats import BFLOAT16, E8M0, FLOAT8_E4M3FN, FLOAT16, FLOAT32, stored_name
from tilefuzz.core.op import Op, need
from tilefuzz.core.ops.common import DTYPE, SEED, STRIDES, multiples, values
from tilefuzz.core.ops.products import MANY_ROWS, RESULT, K, M, N, product_cost
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

# The elements that one scale covers, by the dtype of the scales: NVFP4 and MXFP4.
FP4_BLOCKS = {FLOAT8_E4M3FN.name: 16, E8M0.name: 32}
_VALUES = values(("ones", "integers", "normal", "spike", "every_code", "extremes", "tiny", "wild"))


def _int4_sizes(inputs: Inputs) -> dict[str, int]:
    k, (_, n) = inputs["x"].shape[1], inputs["scales"].shape
    need(inputs["group_size"] > 0 and n % 8 == 0, "group_size must be at least 1, and n a multiple of 8.")
    need(inputs["qweight"].shape in ((k, n // 8), (k / 8, n)), f"qweight must be [{k} {n}/8] or [{k}/8 {n}].")
    return {"k_group": -(-k // inputs["group_size"]), "n/8": n // 8}


INT4_MATMUL = Op(
    name="int4_matmul",
    family="four_bits",
    uses_matrix_unit=True,
    about="x times the weights (code − zero) · scale, whose codes are packed eight to an int32",
    arguments=(
        TensorSpec("x", "m k"),
        TensorSpec(
            "qweight",
            "word_row word_col",
            "int32. For awq it is [k n/8], with column 8c + j in nibble (0, 4, 1, 5, 2, 6, 3, 7)[j] of word c. "
            "For gptq it is [k/8 n], with row 8r + i in nibble i of word r",
            dtype="int32",
        ),
        TensorSpec("scales", "k_group n", "there are ⌈k / group_size⌉ groups"),
        ScalarSpec("group_size", kind="integer"),
        TensorSpec(
            "zeros",
            "k_group n/8",
            "int32, packed along n: as the weights for awq, and in order for gptq. Otherwise 8",
            dtype="int32",
            optional=True,
            neutral=lambda inputs: np.full_like(inputs["scales"][:, ::8], 0x88888888, np.uint32).view(np.int32),
        ),
    ),
    outputs=(RESULT,),
    fields=(
        replace(DTYPE, default=Domain((FLOAT16.name, BFLOAT16.name)), opt_in=(FLOAT32.name,)),
        choice("packing", "how the codes are packed", ("awq",), Role.SHAPE, opt_in=("gptq",), headline=True),
        replace(M, usual=8),
        multiples(8, replace(K, usual=300)),
        multiples(8, replace(N, usual=40)),
        listed("group_size", "the k that one scale covers; any above k covers all", (16, 32, 64, 128)),
        STRIDES,
        _VALUES,
        SEED,
    ),
    constraints=(Multiples(8, ("k", "n"), "k and n must be multiples of 8"), MANY_ROWS),
    sizes=_int4_sizes,
    cost=product_cost,
)


def _fp4_sizes(inputs: Inputs) -> dict[str, int]:
    name = stored_name(inputs["a_scale"].dtype)
    need(stored_name(inputs["b_scale"].dtype) == name, "a_scale and b_scale must have one dtype.")
    return {"k_block": -(-2 * inputs["a"].shape[1] // FP4_BLOCKS[name])}


FP4_MATMUL = Op(
    name="fp4_matmul",
    family="four_bits",
    uses_matrix_unit=True,
    about="alpha · a · bᵀ, for E2M1 codes with a scale for each block of a row: NVFP4 or MXFP4",
    input="a_scale",
    arguments=(
        TensorSpec("a", "m k/2", "uint8, with the even element in the low nibble", dtype="uint8"),
        TensorSpec("b", "n k/2", dtype="uint8"),
        TensorSpec("a_scale", "m k_block", 'For tensor cores, give both scales the layout "swizzled"'),
        TensorSpec("b_scale", "n k_block"),
        ScalarSpec("alpha", "one over the two global scales", optional=True, neutral=lambda inputs: 1.0),
    ),
    outputs=(RESULT,),
    fields=(
        replace(
            DTYPE,
            about="the scales' dtype: e4m3 for NVFP4's blocks of 16, or e8m0 for MXFP4's of 32",
            default=Domain(tuple(FP4_BLOCKS)),
        ),
        M,
        multiples(2, replace(K, usual=160)),
        N,
        choice(
            "alpha",
            "multiplies the result",
            (1.0, 0.25, 3 / 1024, 7.0),
            Role.SETTING,
            type="real",
            needs="alpha",
            feature=True,
        ),
        STRIDES,
        _VALUES,
        SEED,
    ),
    constraints=(Multiples(2, ("k",), "k must be even"), MANY_ROWS),
    sizes=_fp4_sizes,
    cost=product_cost,
)
