"""Multi-head latent attention over listed tokens, as in DeepSeek's sparse attention."""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.field import Role, choice, size
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.attention import EMPTY_LSE, EMPTY_ROWS, SCALE, VALUES
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES, TOKENS
from tilefuzz.core.ops.paged import BLOCK_SIZE, MLA_SIZES, SPARE_PAGES
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec


def pages_for(case: Fields) -> int:
    """Returns the pages in the pool. The tokens choose among twice as many slots as each lists, and a page is dead."""
    return int(-(-2 * case["top_k"] // case["block_size"]) + case["spare_pages"] + 1)


def _sizes(inputs: Inputs) -> dict[str, int]:
    slots = np.prod(inputs["k_nope_cache"].shape[:2])
    need(((inputs["indices"] >= -1) & (inputs["indices"] < slots)).all(), f"indices must be below {slots}, or be -1.")
    return {}


def _dead(inputs: Inputs) -> dict[str, Array]:
    dead = np.ones(inputs["k_nope_cache"].shape[:2], bool)
    dead.flat[inputs["indices"][inputs["indices"] >= 0]] = False
    return {"k_nope_cache": dead, "k_rope_cache": dead}


def _cost(case: Fields) -> float:
    dim, picks = 2 * case["head_dim"] + case["rope_dim"], case["top_k"]
    per_token = 2 * picks * dim + case["heads"] * (2 * dim + picks * (8 + dim / 32)) + 4 * LOOP_TURN
    return float(case["tokens"] * per_token + pages_for(case) * case["block_size"] * dim)


SPARSE_MLA = Op(
    name="sparse_mla",
    family="sparse_mla",
    uses_matrix_unit=True,
    about="multi-head latent attention over the cache slots that each token lists",
    arguments=(
        TensorSpec("q_nope", "token head dim"),
        TensorSpec("q_rope", "token head rope"),
        TensorSpec("k_nope_cache", "page slot dim", "also the values"),
        TensorSpec("k_rope_cache", "page slot rope"),
        TensorSpec("indices", "token pick", "int32; distinct, as page · block_size + slot, or −1", dtype="int32"),
        ScalarSpec("scale"),
    ),
    outputs=(
        TensorSpec("out", "token head dim"),
        TensorSpec(
            "lse", "token head", "the log-sum-exp of the scores", dtype="float32", optional=True, by_product_of="out"
        ),
    ),
    fields=(
        DTYPE,
        TOKENS,
        *MLA_SIZES,
        BLOCK_SIZE,
        size("top_k", "the length of each list", 8192, usual=40, popular=(64, 128, 512, 2048), headline=True),
        SPARE_PAGES,
        choice(
            "gaps",
            "where a list has −1",
            ("none", "trailing", "leading", "scattered"),
            Role.ARRANGEMENT,
            opt_in=("whole_rows",),
            feature=True,
        ),
        SCALE,
        STRIDES,
        VALUES,
        POISON,
        SEED,
    ),
    constraints=(
        LargeIndex(
            "page",
            "spare_pages",
            ("block_size", "head_dim"),
            128,
            is_indexed=True,
            measured="k_nope_cache",
            shifted=(("indices", None),),
            slots="block_size",
        ),
    ),
    conventions={"lse_base": ("2", "e")} | EMPTY_ROWS | EMPTY_LSE,
    sizes=_sizes,
    dead=_dead,
    cost=_cost,
)
