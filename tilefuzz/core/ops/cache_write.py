"""Writing new keys and values into paged caches."""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import AllowedPairs
from tilefuzz.core.field import Role, choice
from tilefuzz.core.formats import FLOAT8S, WIDE_FLOATS
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.attention import HEAD_DIM, KV_HEADS
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, SEED, STRIDES, TOKENS, values
from tilefuzz.core.ops.paged import BLOCK_SIZE, KV_DTYPE, SAME_OR_8_BIT, SPARE_PAGES, cache_scale
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec, like

_CACHES, _SCALES = ("k_cache", "v_cache"), ("k_scale", "v_scale")


def pages_for(case: Fields) -> int:
    return int(-(-case["tokens"] // case["block_size"]) + case["spare_pages"] + 1)


def _sizes(inputs: Inputs) -> dict[str, int]:
    slots, count = inputs["slot_mapping"][inputs["slot_mapping"] >= 0], np.prod(inputs["k_cache"].shape[:2])
    need((slots < count).all() and len(np.unique(slots)) == len(slots), f"slots must be distinct and below {count}.")
    return {}


def _cost(case: Fields) -> float:
    slots = case["tokens"] + pages_for(case) * case["block_size"]
    return float(8 * slots * case["kv_heads"] * case["head_dim"] + case["tokens"] * LOOP_TURN)


KV_CACHE_WRITE = Op(
    name="kv_cache_write",
    family="cache_write",
    about="stores each token's key and value in its slot, in place. Every other slot stays as it is",
    arguments=(
        TensorSpec("key", "token kv_head dim"),
        TensorSpec("value", "token kv_head dim"),
        *(TensorSpec(name, "page slot kv_head dim") for name in _CACHES),
        TensorSpec(
            "slot_mapping", "token", "int64; distinct, as page · block_size + slot, or −1 to skip", dtype="int64"
        ),
        *(
            ScalarSpec(
                name,
                "an 8-bit cache stores x / scale, saturated. Turns on float8",
                optional=True,
                neutral=lambda inputs: 1.0,
            )
            for name in _SCALES
        ),
    ),
    outputs=tuple(TensorSpec(name, "page slot kv_head dim", "in place", output_dtypes=like(name)) for name in _CACHES),
    fields=(
        DTYPE,
        KV_DTYPE,
        TOKENS,
        KV_HEADS,
        HEAD_DIM,
        BLOCK_SIZE,
        SPARE_PAGES,
        choice(
            "slots",
            "which slots are written",
            ("last", "first", "ends", "runs", "shuffled"),
            Role.ARRANGEMENT,
            feature=True,
            crossed=True,
        ),
        choice(
            "padding",
            "which tokens are skipped",
            ("none", "trailing", "scattered", "all"),
            Role.ARRANGEMENT,
            feature=True,
        ),
        *map(cache_scale, _SCALES),
        STRIDES,
        values(("ones", "normal", "integers", "huge", "tiny", "wild")),
        SEED,
    ),
    widens=tuple((name, "kv_dtype", FLOAT8S) for name in _SCALES),
    constraints=(
        SAME_OR_8_BIT,
        *(
            AllowedPairs(
                name,
                "kv_dtype",
                lambda scale, cache: scale == 1 or cache not in WIDE_FLOATS,
                f"{name} needs an 8-bit cache",
            )
            for name in _SCALES
        ),
        LargeIndex(
            "page",
            "spare_pages",
            ("block_size", "head_dim", "kv_heads"),
            128,
            is_indexed=True,
            measured="k_cache",
            shifted=(("slot_mapping", None),),
            slots="block_size",
        ),
    ),
    conventions={"float8_overflow": ("saturate", "either", "nan")},
    sizes=_sizes,
    cost=_cost,
)
