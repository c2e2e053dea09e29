"""The fields and presets of the Native Sparse Attention ops."""

from dataclasses import replace
from typing import Any

from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field, Role, size
from tilefuzz.core.ops import attention
from tilefuzz.core.ops.common import values


def _count(name: str, about: str, most: int, usual: int, popular: int, **more: Any) -> Field:
    return size(name, about, most, usual=usual, popular=(popular,), **more)


BATCH = size("batch", "the number of sequences", 512, usual=3, popular=(1, 2, 4))
KV_HEADS = replace(attention.KV_HEADS, usual=2, popular=(1, 1, 4))
GROUP = replace(attention.GROUP, popular=(16, 16, 128))
HEAD_DIM = replace(attention.HEAD_DIM, usual=12, popular=(64, 128, 192, 576))
HEADS = (
    KV_HEADS, GROUP, HEAD_DIM, size("value_dim", "the size of a value", 576, usual=12, popular=(64, 128, 128, 512)),
    attention.SCALE,
)  # fmt: skip
COMPRESSION = (
    _count("compress_stride", "the keys from one compressed block to the next", 64, 4, 16),
    _count("compress_block", "the keys in a compressed block", 128, 10, 32),
)
SELECT_BLOCK = _count("select_block", "the keys in a block that can be selected", 256, 8, 64)
TOP_K = _count("top_k", "how many blocks are selected", 256, 6, 16)
SELECTION = (
    SELECT_BLOCK, TOP_K,
    _count("first_blocks", "leading blocks, always selected", 64, 2, 1, least=0, role=Role.SETTING, feature=True),
    _count("last_blocks", "trailing blocks, always selected", 64, 3, 2, least=0, role=Role.SETTING, feature=True),
)  # fmt: skip
WINDOW = replace(attention.WINDOW, about="how many last keys count", default=Domain.of(range(1, 8193)), needs=None)
HIDDEN = size("hidden", "the size of the gate's input", 8192, usual=20, popular=(128,))
INNER = size("inner", "the size of the MLP's inner layer", 32_768, usual=12, popular=(128, 512))
K_INNER, V_INNER = (
    replace(INNER, name=f"{name}_inner", about=f"the inner size of the MLP for {name}", needs=f"{name}_w1")
    for name in "kv"
)
Q_LEN = size(
    "q_len", "the queries of each sequence", 1024, usual=5, per="batch", needs="q_lens", opt_in=(0,), feature=True
)
ROPE_DIM = replace(
    size("rope_dim", "the last channels, which rotate", 0, usual=8, popular=(64,), needs="cos", feature=True),
    default=Domain.of(range(2, 129, 2)),
)
TOKENS = size("tokens", "batch size times queries", 8192, usual=5, popular=(16, 32, 64, 96), headline=True)
GATED_HEADS = size("heads", "the number of query heads", 128, usual=5, popular=(16, 128), headline=True)
ATTENTION_RECIPES = values(attention.RECIPES)
PLAIN_RECIPES = values(("ones", "normal", "integers", "spike", "flat", "cancel", "huge", "tiny", "wild"))

# The cases of PyPTO's tests: the NSA paper's block sizes, with MLA's widths.
_FULL = {
    "batch": 1, "kv_heads": 1, "group": 128, "head_dim": 576, "value_dim": 512, "compress_block": 32,
    "compress_stride": 16, "select_block": 64, "top_k": 16, "first_blocks": 1, "last_blocks": 2, "window": 512,
    "hidden": 128, "inner": 512, "rope_dim": 64,
}  # fmt: skip
LENGTH_PRESETS = {
    name: _FULL | {"seq_len": [length], "spare_keys": 8192 - length, "dtype": dtype}
    for name, length, dtype in (
        ("1k1", 1025, "bfloat16"), ("4k", 4096, "float16"), ("4k1", 4097, "float16"), ("6k1", 6145, "float16"),
        ("8k", 8192, "float16"),
    )
}  # fmt: skip
# Exporting a preset that names rope_dim would turn on cos and sin, which the whole op has only on request.
WHOLE_PRESETS = {
    name: {field: value for field, value in preset.items() if field != "rope_dim"}
    for name, preset in LENGTH_PRESETS.items()
}
GATE_PRESETS = {
    name: {"dtype": "bfloat16" if "bf" in name else "float16", "tokens": tokens, "heads": 128, "hidden": hidden,
           "inner": 4 * hidden}
    for name, (tokens, hidden) in {
        "mini": (32, 128), "mini_16": (16, 128), "mini_mtp": (64, 128), "mini_mtp_bf16": (64, 128),
        "b16_s1_fp": (16, 7168), "b16_s1_bf": (16, 7168), "b24_s1_fp": (24, 7168), "b32_s1_fp": (32, 7168),
        "b32_s2_fp": (64, 7168), "b32_s2_bf": (64, 7168), "b48_s1_fp": (48, 7168), "b48_s2_fp": (96, 7168),
    }.items()
}  # fmt: skip
