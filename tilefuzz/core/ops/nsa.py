"""Native Sparse Attention for one query per sequence: an op for each stage, and one for the whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field, Role, choice, size
from tilefuzz.core.formats import Array
from tilefuzz.core.ops import nsa_blocks as blocks
from tilefuzz.core.ops.attention import EMPTY_ROWS, GROUP, HEAD_DIM, KV_HEADS, RECIPES, SCALE, WINDOW
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES, values
from tilefuzz.core.ops.rows import SELECTION_RECIPES
from tilefuzz.core.rules import Divides, Together, Within
from tilefuzz.core.signature import Argument, Fields, Op, Output, indices, need, only_float32


def _count(name: str, about: str, most: int, usual: int, popular: int, **more: Any) -> Field:
    return size(name, about, most, usual=usual, popular=(popular,), **more)


_BATCH = size("batch", "the number of sequences", 512, usual=3, popular=(1, 2, 4))
_KV_HEADS = replace(KV_HEADS, usual=2, popular=(1, 1, 4))
_GROUP = replace(GROUP, popular=(16, 16, 128))
_HEAD_DIM = replace(HEAD_DIM, usual=12, popular=(64, 128, 192, 576))
_HEADS = (
    _KV_HEADS, _GROUP, _HEAD_DIM, size("value_dim", "the size of a value", 576, usual=12, popular=(64, 128, 128, 512)),
    SCALE,
)  # fmt: skip
_COMPRESSION = (
    _count("compress_stride", "the keys from one compressed block to the next", 64, 4, 16),
    _count("compress_block", "the keys in a compressed block", 128, 10, 32),
)
_SELECT_BLOCK = _count("select_block", "the keys in a block that can be selected", 256, 8, 64)
_TOP_K = _count("top_k", "how many blocks are selected", 256, 6, 16)
_SELECTION = (
    _SELECT_BLOCK, _TOP_K,
    _count("first_blocks", "leading blocks, always selected", 64, 2, 1, least=0, role=Role.SETTING, feature=True),
    _count("last_blocks", "trailing blocks, always selected", 64, 3, 2, least=0, role=Role.SETTING, feature=True),
)  # fmt: skip
_WINDOW = replace(WINDOW, about="how many of the last keys count", default=Domain.of(range(1, 8193)), needs=None)
_HIDDEN = size("hidden", "the size of the gate's input", 8192, usual=20, popular=(128,))
_INNER = size("inner", "the size of the MLP's inner layer", 32_768, usual=12, popular=(128, 512))
_ROPE_DIM = replace(
    size("rope_dim", "the last channels, which rotate", 0, usual=8, popular=(64,), needs="cos", feature=True),
    default=Domain.of(range(2, 129, 2)),
)
_TOKENS = size("tokens", "batch size times queries", 8192, usual=5, popular=(16, 32, 64, 96), headline=True)
_GATED_HEADS = size("heads", "the number of query heads", 128, usual=5, popular=(16, 128), headline=True)
_ATTENTION_RECIPES = values(RECIPES)
_PLAIN_RECIPES = values(("ones", "normal", "integers", "spike", "flat", "cancel", "huge", "tiny", "wild"))

_Q, _K, _V = (
    Argument("q", "batch head dim"),
    Argument("k", "batch kv_head key dim", "query head h reads KV head h // group"),
    Argument("v", "batch kv_head key value_dim"),
)
_X = Argument("x", "batch kv_head key dim", "keys or values")
_SEQ_LENS = Argument("seq_lens", "batch", "int32, in uncompressed keys", integer=True)
_ATTENDED = Output("out", "batch head value_dim")
_COMPRESSED = Output(
    "out", "batch kv_head block dim", "(key − compress_block) // compress_stride + 1 blocks; 0 past a sequence's own"
)
_BLOCK_SCORES = {"block_scores": ("pypto", "torch_npu", "paper", "overlap")}

# Below these lengths every block is selected, the window holds every key, or nothing is compressed.
_THRESHOLDS = (("top_k", "select_block"), ("top_k", "select_block"), ("window",), ("compress_block",))

# DeepSeek's configuration, with MLA's widths.
_FULL = {
    "batch": 1, "kv_heads": 1, "group": 128, "head_dim": 576, "value_dim": 512, "compress_block": 32,
    "compress_stride": 16, "select_block": 64, "top_k": 16, "first_blocks": 1, "last_blocks": 2, "window": 512,
    "hidden": 128, "inner": 512, "rope_dim": 64,
}  # fmt: skip
_LENGTH_PRESETS = {
    name: _FULL | {"seq_len": [length], "spare_keys": 8192 - length, "dtype": "b" * (name == "1k1") + "float16"}
    for name, length in {"1k1": 1025, "4k": 4096, "4k1": 4097, "6k1": 6145, "8k": 8192}.items()
}  # fmt: skip
_GATE_PRESETS = {
    name: {"dtype": "bfloat16" if "bf" in name else "float16", "tokens": tokens, "heads": 128, "hidden": hidden,
           "inner": 4 * hidden}
    for name, (tokens, hidden) in {
        "mini": (32, 128), "mini_16": (16, 128), "mini_mtp": (64, 128), "mini_mtp_bf16": (64, 128),
        "b16_s1_fp": (16, 7168), "b16_s1_bf": (16, 7168), "b24_s1_fp": (24, 7168), "b32_s1_fp": (32, 7168),
        "b32_s2_fp": (64, 7168), "b32_s2_bf": (64, 7168), "b48_s1_fp": (48, 7168), "b48_s2_fp": (96, 7168),
    }.items()
}  # fmt: skip


def _stage(
    name: str, about: str, tensors: tuple[Argument, ...], fields: tuple[Field, ...], recipes: Field, *,
    live: Callable[[Inputs], dict[str, Array]], per_key: Callable[[Fields], float],
    sizes: Callable[[Inputs], dict[str, int]] = lambda inputs: {}, **more: Any,
) -> Op:  # fmt: skip
    """A stage over padded sequences. `live` masks each padded argument; `per_key` is work for one KV head."""
    names = [field.name for field in fields]
    scalars = [each for each in names if each in ("scale", "window") or each.endswith(("_block", "_stride", "_blocks"))]
    scalars += ["top_k"] * ("first_blocks" in names)
    tiles = tuple(each for each in ("select_block", "compress_stride", "window") if each in names)
    lengths = size(
        "seq_len", "the length of each sequence", 65_536, usual=56, per="batch", tile=tiles[0], edges=tiles[1:],
        beyond=tuple(each for each in _THRESHOLDS if set(each) <= set(names)),
        popular=(1025, 4096, 4097, 4112, 6145), opt_in=(0,), headline=True,
    )  # fmt: skip
    spare = size("spare_keys", "padding past the longest sequence", 8192, usual=6, least=0, favour=(0,))
    rules: list[Any] = [*more.pop("rules", ())]
    if "compress_stride" in names:
        text = "compress_block and select_block must be multiples of compress_stride"
        rules.append(Divides("compress_stride", ("compress_block", "select_block"), text))
    if "first_blocks" in names:
        rules.append(
            Within(("first_blocks", "last_blocks"), "top_k", "first_blocks + last_blocks may not exceed top_k")
        )

    def dead(inputs: Inputs) -> dict[str, Array]:
        masks = {name: np.broadcast_to(~mask, inputs[name].shape[: mask.ndim]) for name, mask in live(inputs).items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def checked_sizes(inputs: Inputs) -> dict[str, int]:
        _check(inputs)
        return sizes(inputs)

    return Op(
        name=name, about=about, rules=tuple(rules), dead=dead, sizes=checked_sizes, keep_shapes=_keep_shapes,
        arguments=(*tensors, *(Argument(each, integer=each != "scale") for each in scalars)),
        fields=(DTYPE, _BATCH, *fields, lengths, spare, STRIDES, recipes, POISON, SEED), presets=_LENGTH_PRESETS,
        work=lambda case: case["batch"] * case["kv_heads"] * (blocks.max_len(case) * per_key(case) + 40 * LOOP_TURN),
        **more,
    )  # fmt: skip


def _keep_shapes(case: Fields, changed: Fields) -> dict[str, Any]:
    return {**changed, "spare_keys": changed["spare_keys"] + blocks.max_len(case) - blocks.max_len(changed)}


def _check(inputs: Inputs) -> None:
    for name in inputs.keys() & {"compress_block", "compress_stride", "select_block", "top_k", "window"}:
        need(inputs[name] > 0, f"{name} must be at least 1.")
    for name in inputs.keys() & {"compress_block", "select_block"}:
        need(inputs[name] % inputs.get("compress_stride", 1) == 0, f"{name} must be a multiple of compress_stride.")
    if "top_k" in inputs:
        ends = inputs["first_blocks"], inputs["last_blocks"]
        need(min(ends) >= 0 and sum(ends) <= inputs["top_k"], "first_blocks and last_blocks must fit in top_k.")
    needed = inputs["seq_lens"].astype(np.int64)
    need((needed >= 0).all(), "seq_lens may not be negative.")
    name = next(each for each in ("k", "k_compressed", "probs", "scores", "x") if each in inputs)
    if name in ("k_compressed", "probs", "scores"):
        needed = (blocks.select_count if name == "scores" else blocks.compressed_count)(inputs, needed)
    need((needed <= inputs[name].shape[3 if name == "probs" else 2]).all(), f"{name} is too short for seq_lens.")
    if "indices" in inputs:
        chosen, counts = inputs["indices"], blocks.select_count(inputs, needed)[:, None, None]
        need(((chosen >= -1) & (chosen < counts)).all(), "indices must name blocks of their sequence, or be -1.")


def _up_to_length(*names: str) -> Callable[[Inputs], dict[str, Array]]:
    return lambda inputs: {name: blocks.first(inputs["seq_lens"], inputs[name].shape[2]) for name in names}


def _compressed(inputs: Inputs, width: int) -> Array:
    return blocks.first(blocks.compressed_count(inputs, inputs["seq_lens"]), width)


def _compressed_sizes(inputs: Inputs) -> dict[str, int]:
    return {"block": int(blocks.compressed_count(inputs, inputs["x"].shape[2]))}


def _mlp_sizes(inputs: Inputs) -> dict[str, int]:
    rope = inputs["cos"].shape[1] if "cos" in inputs else 0
    need(("cos" in inputs) == ("sin" in inputs), "cos and sin go together.")
    need(rope % 2 == 0 and rope <= inputs["x"].shape[3], "cos must have an even number of columns, at most dim.")
    return _compressed_sizes(inputs) | {"position": inputs["compress_block"]}


def _attending(case: Fields) -> float:
    dims = case["head_dim"] + case["value_dim"]
    return float(2 * dims + case["group"] * (8 + dims / 32))


def _overlap(case: Fields) -> float:
    return float(case["compress_block"] / case["compress_stride"])


def _mlp_work(case: Fields) -> float:
    dim, inner = case["head_dim"], case["inner"]
    weights = 2 * inner * dim * case["compress_block"] / blocks.max_len(case)
    return float(dim * _overlap(case) * (8 + inner / 64) + 8 * inner / case["compress_stride"] + weights)


def _gate_sizes(weight: str) -> Callable[[Inputs], dict[str, int]]:
    def sizes(inputs: Inputs) -> dict[str, int]:
        heads, rest = divmod(inputs[weight].shape[1], 3)
        need(not rest, f"{weight} must have three columns for each head.")
        return {"head": heads, "branch": 3}

    return sizes


def _gate_work(case: Fields) -> float:
    columns = 3 * case["heads"]
    weights = case["hidden"] * columns if "inner" not in case else (case["hidden"] + columns) * case["inner"]
    per_token = 8 * (case["hidden"] + case.get("inner", 0) + columns) + weights / 128
    return float(weights + case["tokens"] * per_token)


def _whole_sizes(inputs: Inputs) -> dict[str, int]:
    return {"column": 3 * inputs["q"].shape[1]}


_GATES = Output("out", "token head branch", "the branches are compressed, selected and window")

NSA_OPS = (
    _stage(
        "nsa_compress", "the mean of x · weight over each block of compress_block keys, compress_stride apart",
        (_X, Argument("weight", "dim"), _SEQ_LENS), (_KV_HEADS, _HEAD_DIM, *_COMPRESSION), _PLAIN_RECIPES,
        outputs=(_COMPRESSED,), sizes=_compressed_sizes, live=_up_to_length("x"),
        per_key=lambda case: case["head_dim"] * (4 + _overlap(case)),
    ),
    _stage(
        "nsa_compress_mlp", "sigmoid(block · w1) · w2 for each flattened block, after RoPE by position in the block",
        (
            _X, Argument("w1", "position dim inner"), Argument("w2", "inner dim"), _SEQ_LENS,
            Argument(
                "cos", "position rope", "the last `rope` channels r become [r even, r odd]·cos + [−r odd, r even]·sin",
                optional=True, needs="sin",
            ),
            Argument("sin", "position rope", optional=True, needs="cos"),
        ),
        (_KV_HEADS, _HEAD_DIM, _ROPE_DIM, _INNER, *_COMPRESSION), _PLAIN_RECIPES, outputs=(_COMPRESSED,),
        sizes=_mlp_sizes, live=_up_to_length("x"),
        rules=(
            Within(("rope_dim",), "head_dim", "rope_dim may not exceed head_dim"),
            Together("rope_dim", "head_dim", lambda rope, dim: rope % 2 == 0, "rope_dim must be even"),
        ),
        per_key=_mlp_work,
    ),
    _stage(
        "nsa_compressed_attention", "attention over each sequence's compressed blocks; 0 if it has none",
        (
            _Q, Argument("k_compressed", "batch kv_head block dim"),
            Argument("v_compressed", "batch kv_head block value_dim"), _SEQ_LENS,
        ),
        (*_HEADS, *_COMPRESSION), _ATTENTION_RECIPES, conventions=EMPTY_ROWS,
        outputs=(
            _ATTENDED,
            Output("probs", "batch head block", "the softmax weights; 0 past a sequence's own", only_float32),
        ),
        live=lambda inputs: dict.fromkeys(
            ("k_compressed", "v_compressed"), _compressed(inputs, inputs["k_compressed"].shape[2])
        ),
        per_key=lambda case: _attending(case) / case["compress_stride"],
    ),
    _stage(
        "nsa_block_scores", "each block's score: the weights of the compressed blocks around it, summed over a group",
        (
            Argument("probs", "batch kv_head group block", "the weights of compressed attention"), _SEQ_LENS,
            Argument("max_len", about="the padded length", integer=True),
        ),
        (_KV_HEADS, _GROUP, *_COMPRESSION, _SELECT_BLOCK), values(("ones", "normal", "spike", "integers", "tiny")),
        outputs=(Output("out", "batch kv_head select", "⌈max_len / select_block⌉ blocks; 0 past a sequence's own"),),
        conventions=_BLOCK_SCORES, sizes=lambda inputs: {"select": blocks.select_count(inputs, inputs["max_len"])},
        live=lambda inputs: {"probs": _compressed(inputs, inputs["probs"].shape[3])[:, None]},
        per_key=lambda case: (6 * case["group"] + 4 * _overlap(case)) / case["compress_stride"],
    ),
    _stage(
        "nsa_select", "the first and last blocks of each sequence, and those with the best scores among the rest",
        (Argument("scores", "batch kv_head select", "a sequence has ⌈length / select_block⌉ blocks"), _SEQ_LENS),
        (_KV_HEADS, *_SELECTION), values(SELECTION_RECIPES), sizes=lambda inputs: {"pick": inputs["top_k"]},
        outputs=(Output("out", "batch kv_head pick", "integers in any order; −1 where blocks run out", indices),),
        live=lambda inputs: {
            "scores": blocks.first(blocks.select_count(inputs, inputs["seq_lens"]), inputs["scores"].shape[2])
        },
        per_key=lambda case: 16 / case["select_block"],
    ),
    _stage(
        "nsa_selected_attention", "attention over the keys in the listed blocks",
        (_Q, _K, _V, Argument("indices", "batch kv_head pick", "int32; −1 names no block", integer=True), _SEQ_LENS),
        (
            *_HEADS, _SELECT_BLOCK, _TOP_K,
            choice(
                "order", "how indices are listed", ("ascending", "shuffled", "fewer"), Role.ARRANGEMENT,
                opt_in=("gaps",), feature=True,
            ),
        ),
        _ATTENTION_RECIPES, outputs=(_ATTENDED,), conventions=EMPTY_ROWS, per_key=_attending,
        live=lambda inputs: dict.fromkeys("kv", blocks.selected(inputs)),
    ),
    _stage(
        "nsa_window_attention", "attention over each sequence's last `window` keys", (_Q, _K, _V, _SEQ_LENS),
        (*_HEADS, _WINDOW), _ATTENTION_RECIPES, outputs=(_ATTENDED,), conventions=EMPTY_ROWS, per_key=_attending,
        live=lambda inputs: dict.fromkeys("kv", blocks.in_window(inputs)),
    ),
    Op(
        name="nsa_gate", about="sigmoid(x · w1) · w2, with no final sigmoid", outputs=(_GATES,),
        arguments=(
            Argument("x", "token hidden"), Argument("w1", "hidden inner"),
            Argument("w2", "inner column", "column = branch · heads + head"),
        ),
        fields=(DTYPE, _TOKENS, _GATED_HEADS, _HIDDEN, _INNER, STRIDES, _PLAIN_RECIPES, SEED),
        sizes=_gate_sizes("w2"), presets=_GATE_PRESETS, work=_gate_work,
    ),
    Op(
        name="nsa_gate_simple", about="sigmoid(x · w)", outputs=(_GATES,),
        arguments=(Argument("x", "token hidden"), Argument("w", "hidden column", "column = head · 3 + branch")),
        fields=(DTYPE, _TOKENS, _GATED_HEADS, _HIDDEN, STRIDES, _PLAIN_RECIPES, SEED),
        sizes=_gate_sizes("w"), presets=_GATE_PRESETS, work=_gate_work,
    ),
    Op(
        name="nsa_combine", about="the sum of the three branches, each times its gate",
        arguments=(
            *(Argument(name, "token head dim") for name in ("compressed", "selected", "windowed")),
            Argument("gates", "token head branch"),
        ),
        outputs=(Output("out", "token head dim"),), sizes=lambda inputs: {"branch": 3},
        fields=(DTYPE, _TOKENS, _GATED_HEADS, _HEAD_DIM, STRIDES, _PLAIN_RECIPES, SEED),
        work=lambda case: case["tokens"] * (case["heads"] * case["head_dim"] * 16 + LOOP_TURN),
    ),
    _stage(
        "nsa", "the whole: nsa_compress, the three attentions with selection by block scores, nsa_gate and nsa_combine",
        (
            _Q, _K, _V, Argument("k_weight", "dim"), Argument("v_weight", "value_dim"), Argument("x", "batch hidden"),
            Argument("w1", "hidden inner"), Argument("w2", "inner column", "as in nsa_gate"), _SEQ_LENS,
        ),
        (*_HEADS, _HIDDEN, _INNER, *_COMPRESSION, *_SELECTION, _WINDOW), _ATTENTION_RECIPES, outputs=(_ATTENDED,),
        conventions=_BLOCK_SCORES, sizes=_whole_sizes, live=_up_to_length("k", "v"),
        per_key=lambda case: 2 * _attending(case) + (case["head_dim"] + case["value_dim"]) * _overlap(case)
        + (case["hidden"] + 3 * case["group"]) * case["inner"] / blocks.max_len(case),
    ),
)  # fmt: skip
