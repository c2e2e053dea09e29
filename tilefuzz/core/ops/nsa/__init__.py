"""Native Sparse Attention: an op for each stage, and one for the whole."""

from collections.abc import Callable

from tilefuzz.core.case import Inputs
from tilefuzz.core.field import Role, choice
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.attention import EMPTY_ROWS
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, SEED, STRIDES, values
from tilefuzz.core.ops.nsa import blocks
from tilefuzz.core.ops.nsa.fields import (
    ATTENTION_RECIPES,
    COMPRESSION,
    GATE_PRESETS,
    GATED_HEADS,
    GROUP,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    INNER,
    K_INNER,
    KV_HEADS,
    PLAIN_RECIPES,
    ROPE_DIM,
    SELECT_BLOCK,
    SELECTION,
    TOKENS,
    TOP_K,
    V_INNER,
    WHOLE_PRESETS,
    WINDOW,
)
from tilefuzz.core.ops.nsa.stage import rows, stage
from tilefuzz.core.ops.rows import SELECTION_RECIPES
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec, any_index_dtype

_Q, _K, _V = (
    TensorSpec("q", "batch|token head dim", packed_by="q_lens"),
    TensorSpec("k", "batch kv_head key dim", "query head h reads KV head h // group"),
    TensorSpec("v", "batch kv_head key value_dim"),
)
_X = TensorSpec("x", "batch kv_head key dim", "keys or values")
_SEQ_LENS = TensorSpec("seq_lens", "batch", "int32, in uncompressed keys", dtype="int32")
_ATTENDED = TensorSpec("out", "batch|token head value_dim", packed_by="q_lens")
_COMPRESSED = TensorSpec(
    "out", "batch kv_head block dim", "(key − compress_block) // compress_stride + 1 blocks; 0 past a sequence's own"
)
_COS_AND_SIN = (
    TensorSpec(
        "cos", "position rope", "the last `rope` channels r become [r even, r odd]·cos + [−r odd, r even]·sin",
        optional=True, needs="sin",
    ),
    TensorSpec("sin", "position rope", optional=True, needs="cos"),
)  # fmt: skip
_BLOCK_SCORES = {"block_scores": ("pypto", "torch_npu", "paper", "overlap")}


def _up_to_length(*names: str) -> Callable[[Inputs], dict[str, Array]]:
    return lambda inputs: {name: blocks.first(inputs["seq_lens"], inputs[name].shape[2]) for name in names}


def _compressed_sizes(inputs: Inputs) -> dict[str, int]:
    return {"block": int(blocks.compressed_count(inputs, inputs["x"].shape[2]))}


def _check_rope(inputs: Inputs, dim: int) -> None:
    rope = inputs["cos"].shape[1] if "cos" in inputs else 0
    need(("cos" in inputs) == ("sin" in inputs), "cos and sin go together.")
    need(rope % 2 == 0 and rope <= dim, "cos must have an even number of columns, at most dim.")


def _mlp_sizes(inputs: Inputs) -> dict[str, int]:
    _check_rope(inputs, inputs["x"].shape[3])
    return _compressed_sizes(inputs) | {"position": inputs["compress_block"]}


def _attention_cost(case: Fields) -> float:
    dims = case["head_dim"] + case["value_dim"]
    return float(2 * dims + case["group"] * (8 + dims / 32))


def _overlap(case: Fields) -> float:
    return float(case["compress_block"] / case["compress_stride"])


def _mlp_cost(case: Fields, dim: int, inner: int) -> float:
    weights = 2 * inner * dim * case["compress_block"] / blocks.max_len(case)
    return float(dim * _overlap(case) * (8 + inner / 64) + 8 * inner / case["compress_stride"] + weights)


def _gate_sizes(weight: str) -> Callable[[Inputs], dict[str, int]]:
    def sizes(inputs: Inputs) -> dict[str, int]:
        heads, rest = divmod(inputs[weight].shape[1], 3)
        need(not rest, f"{weight} must have three columns for each head.")
        return {"head": heads, "branch": 3}

    return sizes


def _gate_cost(case: Fields) -> float:
    columns = 3 * case["heads"]
    weights = case["hidden"] * columns if "inner" not in case else (case["hidden"] + columns) * case["inner"]
    per_token = 8 * (case["hidden"] + case.get("inner", 0) + columns) + weights / 128
    return float(weights + case["tokens"] * per_token)


def _many_tokens(*sizes: str) -> LargeIndex:
    return LargeIndex("token", "tokens", sizes, 1)


def _whole_sizes(inputs: Inputs) -> dict[str, int]:
    _check_rope(inputs, inputs["k"].shape[3])
    for name in "kv":
        need((f"{name}_w1" in inputs) == (f"{name}_w2" in inputs), f"{name}_w1 and {name}_w2 go together.")
    return {"column": 3 * inputs["q"].shape[1], "position": inputs["compress_block"]}


def _whole_cost(case: Fields) -> float:
    means = (case["head_dim"] + case["value_dim"]) * _overlap(case)
    gate = (case["hidden"] + 3 * case["group"]) * case["inner"] / blocks.max_len(case)
    # The queries of a sequence share its compression.
    shared = 8 * case["head_dim"] * _overlap(case) if "rope_dim" in case else 0.0
    for dim, inner in (("head_dim", "k_inner"), ("value_dim", "v_inner")):
        shared += _mlp_cost(case, case[dim], case[inner]) if inner in case else 0.0
    return float(2 * _attention_cost(case) + means + gate + shared * case["batch"] / rows(case))


def _compressing_mlp(name: str, dim: str) -> tuple[TensorSpec, ...]:
    about = f"with it, {name} is compressed as in nsa_compress_mlp, and {name}_weight is not used"
    return (
        TensorSpec(f"{name}_w1", f"position {dim} {name}_inner", about, optional=True, needs=f"{name}_w2"),
        TensorSpec(f"{name}_w2", f"{name}_inner {dim}", optional=True, needs=f"{name}_w1"),
    )


_GATES = TensorSpec("out", "token head branch", "the branches are compressed, selected and window")

NSA_OPS = (
    stage(
        "nsa_compress", "the mean of x · weight over each block of compress_block keys, compress_stride apart",
        (_X, TensorSpec("weight", "dim"), _SEQ_LENS), (KV_HEADS, HEAD_DIM, *COMPRESSION), PLAIN_RECIPES,
        outputs=(_COMPRESSED,), sizes=_compressed_sizes, live=_up_to_length("x"),
        per_key=lambda case: case["head_dim"] * (4 + _overlap(case)),
    ),
    stage(
        "nsa_compress_mlp", "sigmoid(block · w1) · w2 for each flattened block, after RoPE by position in the block",
        (_X, TensorSpec("w1", "position dim inner"), TensorSpec("w2", "inner dim"), _SEQ_LENS, *_COS_AND_SIN),
        (KV_HEADS, HEAD_DIM, ROPE_DIM, INNER, *COMPRESSION), PLAIN_RECIPES, outputs=(_COMPRESSED,),
        sizes=_mlp_sizes, live=_up_to_length("x"),
        per_key=lambda case: _mlp_cost(case, case["head_dim"], case["inner"]),
    ),
    stage(
        "nsa_compressed_attention", "attention over each sequence's compressed blocks; 0 if it has none",
        (
            _Q, TensorSpec("k_compressed", "batch kv_head block dim"),
            TensorSpec("v_compressed", "batch kv_head block value_dim"), _SEQ_LENS,
        ),
        (*HEADS, *COMPRESSION), ATTENTION_RECIPES, conventions=EMPTY_ROWS,
        outputs=(
            _ATTENDED,
            TensorSpec(
                "probs", "batch|token head block", "the softmax weights; 0 past a sequence's own", dtype="float32",
                optional=True, by_product_of="out", packed_by="q_lens",
            ),
        ),
        live=lambda inputs: dict.fromkeys(
            ("k_compressed", "v_compressed"), blocks.compressed(inputs, inputs["k_compressed"].shape[2])
        ),
        per_key=lambda case: _attention_cost(case) / case["compress_stride"],
    ),
    stage(
        "nsa_block_scores", "each block's score: the weights of the compressed blocks around it, summed over a group",
        (
            TensorSpec("probs", "batch kv_head group block", "the weights of compressed attention"), _SEQ_LENS,
            ScalarSpec("max_len", "the padded length", kind="integer"),
        ),
        (KV_HEADS, GROUP, *COMPRESSION, SELECT_BLOCK), values(("ones", "normal", "spike", "integers", "tiny")),
        outputs=(
            TensorSpec("out", "batch kv_head select", "⌈max_len / select_block⌉ blocks; 0 past a sequence's own"),
        ),
        conventions=_BLOCK_SCORES, sizes=lambda inputs: {"select": blocks.select_count(inputs, inputs["max_len"])},
        live=lambda inputs: {"probs": blocks.compressed(inputs, inputs["probs"].shape[3])[:, None]},
        per_key=lambda case: (6 * case["group"] + 4 * _overlap(case)) / case["compress_stride"],
    ),
    stage(
        "nsa_select", "the first and last blocks of each sequence, and those with the best scores among the rest",
        (TensorSpec("scores", "batch kv_head select", "a sequence has ⌈length / select_block⌉ blocks"), _SEQ_LENS),
        (KV_HEADS, *SELECTION), values(SELECTION_RECIPES), sizes=lambda inputs: {"pick": inputs["top_k"]},
        outputs=(
            TensorSpec(
                "out", "batch kv_head pick", "integers in any order; −1 where blocks run out", dtype="int32",
                output_dtypes=any_index_dtype,
            ),
        ),
        uses_matrix_unit=False,
        live=lambda inputs: {
            "scores": blocks.first(blocks.select_count(inputs, inputs["seq_lens"]), inputs["scores"].shape[2])
        },
        per_key=lambda case: 16 / case["select_block"],
    ),
    stage(
        "nsa_selected_attention", "attention over the keys in the listed blocks",
        (
            _Q, _K, _V,
            TensorSpec(
                "indices", "batch|token kv_head pick", "int32; −1 names no block", dtype="int32", packed_by="q_lens"
            ),
            _SEQ_LENS,
        ),
        (
            *HEADS, SELECT_BLOCK, TOP_K,
            choice(
                "order", "how indices are listed", ("ascending", "shuffled", "fewer"), Role.ARRANGEMENT,
                opt_in=("gaps",), feature=True,
            ),
        ),
        ATTENTION_RECIPES, outputs=(_ATTENDED,), conventions=EMPTY_ROWS, per_key=_attention_cost,
        live=lambda inputs: dict.fromkeys("kv", blocks.selected(inputs)),
    ),
    stage(
        "nsa_window_attention", "attention over each sequence's last `window` keys", (_Q, _K, _V, _SEQ_LENS),
        (*HEADS, WINDOW), ATTENTION_RECIPES, outputs=(_ATTENDED,), conventions=EMPTY_ROWS, per_key=_attention_cost,
        live=lambda inputs: dict.fromkeys("kv", blocks.in_window(inputs)),
    ),
    Op(
        family="nsa", uses_matrix_unit=True,
        name="nsa_gate", about="sigmoid(x · w1) · w2, with no final sigmoid", outputs=(_GATES,),
        arguments=(
            TensorSpec("x", "token hidden"), TensorSpec("w1", "hidden inner"),
            TensorSpec("w2", "inner column", "column = branch · heads + head"),
        ),
        fields=(DTYPE, TOKENS, GATED_HEADS, HIDDEN, INNER, STRIDES, PLAIN_RECIPES, SEED),
        sizes=_gate_sizes("w2"), presets=GATE_PRESETS, cost=_gate_cost, constraints=(_many_tokens("hidden"),),
    ),
    Op(
        family="nsa", uses_matrix_unit=True,
        name="nsa_gate_simple", about="sigmoid(x · w)", outputs=(_GATES,),
        arguments=(TensorSpec("x", "token hidden"), TensorSpec("w", "hidden column", "column = head · 3 + branch")),
        fields=(DTYPE, TOKENS, GATED_HEADS, HIDDEN, STRIDES, PLAIN_RECIPES, SEED),
        sizes=_gate_sizes("w"), presets=GATE_PRESETS, cost=_gate_cost, constraints=(_many_tokens("hidden"),),
    ),
    Op(
        family="nsa", uses_matrix_unit=True,
        name="nsa_combine", about="the sum of the three branches, each times its gate",
        arguments=(
            *(TensorSpec(name, "token head dim") for name in ("compressed", "selected", "windowed")),
            TensorSpec("gates", "token head branch"),
        ),
        outputs=(TensorSpec("out", "token head dim"),), sizes=lambda inputs: {"branch": 3},
        fields=(DTYPE, TOKENS, GATED_HEADS, HEAD_DIM, STRIDES, PLAIN_RECIPES, SEED),
        cost=lambda case: case["tokens"] * (case["heads"] * case["head_dim"] * 16 + LOOP_TURN),
        constraints=(_many_tokens("head_dim", "heads"),),
    ),
    stage(
        "nsa", "the whole: nsa_compress, the three attentions with selection by block scores, nsa_gate and nsa_combine",
        (
            _Q, _K, _V, TensorSpec("k_weight", "dim"), TensorSpec("v_weight", "value_dim"),
            TensorSpec("x", "batch|token hidden", packed_by="q_lens"), TensorSpec("w1", "hidden inner"),
            TensorSpec("w2", "inner column", "as in nsa_gate"), _SEQ_LENS,
            *_compressing_mlp("k", "dim"), *_compressing_mlp("v", "value_dim"), *_COS_AND_SIN,
        ),
        (*HEADS, HIDDEN, INNER, *COMPRESSION, *SELECTION, WINDOW, K_INNER, V_INNER, ROPE_DIM), ATTENTION_RECIPES,
        outputs=(_ATTENDED,), conventions=_BLOCK_SCORES, sizes=_whole_sizes, live=_up_to_length("k", "v"),
        per_key=_whole_cost, presets=WHOLE_PRESETS,
    ),
)  # fmt: skip
