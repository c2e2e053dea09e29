"""Linear attention and state-space layers, which carry a state from token to token."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.field import Role, choice, size
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.attention import SCALE
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES, switch, values
from tilefuzz.core.ops.varlen import BATCH, HEADS, sequence_of, sequences_in
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec, like

_SEQ_LEN = size("seq_len", "the length of each sequence", 65_536, usual=40, per="batch", opt_in=(0,), headline=True)
_RECIPES = values(("ones", "normal", "integers", "positive", "spike", "flat", "sparse", "small", "wild", "last"))


def _offsets(dtype: str) -> TensorSpec:
    return TensorSpec("cu_seqlens", "seq+1", f"{dtype}; where each sequence starts, and then the total", dtype=dtype)


def _zeros(name: str, axes: str, about: str, shaped_like: str, dtype: str | None = None) -> TensorSpec:
    """Returns an optional argument that is added to something, and has the last axes of another."""

    def neutral(inputs: Inputs) -> object:
        return np.zeros(inputs[shaped_like].shape[-len(axes.split()) :], dtype or inputs[shaped_like].dtype)

    return TensorSpec(name, axes, about, dtype=dtype, optional=True, neutral=neutral)


def _zero_state(inputs: Inputs) -> object:
    return np.zeros((len(inputs["cu_seqlens"]) - 1, *inputs["k"].shape[1:], inputs["v"].shape[2]), np.float32)


def _delta_cost(case: Fields) -> float:
    state = case["heads"] * case["key_dim"] * (case["value_dim"] + 2 * case["key_dim"])
    return float(
        max(case["seq_len"]) * 100 * LOOP_TURN + (sum(case["seq_len"]) + case["batch"]) * (2 * state + LOOP_TURN)
    )


GATED_DELTA_RULE = Op(
    name="gated_delta_rule",
    family="recurrences",
    uses_matrix_unit=True,
    about="for each token, S ← exp(g)·S, then S ← S + k·(beta·(v − Sᵀk))ᵀ, and the result is Sᵀ(scale·q)",
    arguments=(
        TensorSpec("q", "token head key", "of unit length"),
        TensorSpec("k", "token head key", "of unit length"),
        TensorSpec("v", "token head value"),
        TensorSpec("g", "token head", "float32; the logarithm of the decay, at most 0", dtype="float32"),
        TensorSpec("beta", "token head", "from 0 to 1"),
        _offsets("int64"),
        ScalarSpec("scale"),
        TensorSpec(
            "initial_state",
            "seq head key value",
            "float32. Otherwise zeros",
            dtype="float32",
            optional=True,
            neutral=_zero_state,
        ),
    ),
    outputs=(
        TensorSpec("out", "token head value"),
        TensorSpec("final_state", "seq head key value", "float32", dtype="float32", by_product_of="out"),
    ),
    fields=(
        DTYPE,
        replace(BATCH, usual=3, popular=(2, 4)),
        replace(HEADS, usual=2, popular=(2, 4)),
        size("key_dim", "the size of a key", 256, usual=10, popular=(32, 64, 128)),
        size("value_dim", "the size of a value", 512, usual=10, popular=(32, 64, 128)),
        _SEQ_LEN,
        choice(
            "decay",
            "how fast the state fades",
            ("none", "weak", "usual", "strong", "mixed"),
            Role.ARRANGEMENT,
            feature=True,
        ),
        SCALE,
        STRIDES,
        _RECIPES,
        SEED,
    ),
    sizes=lambda inputs: {"seq": sequences_in(inputs, "cu_seqlens", len(inputs["q"]))},
    sequence_of=lambda case, index: index[0] if len(index) == 4 else sequence_of(case["seq_len"], index[0]),
    cost=_delta_cost,
)


def _conv_sizes(inputs: Inputs) -> dict[str, int]:
    slots = inputs["state_indices"]
    need(inputs["weight"].shape[1] > 1, "weight must have at least 2 taps.")
    need(
        (slots < len(inputs["states"])).all() and len(set(slots[slots >= 0])) == (slots >= 0).sum(),
        "state_indices must be distinct slots, or -1.",
    )
    return {"seq": sequences_in(inputs, "cu_seqlens", inputs["x"].shape[1]), "width-1": inputs["weight"].shape[1] - 1}


def _stale_states(inputs: Inputs) -> dict[str, Array]:
    slots = inputs["state_indices"]
    is_fresh = ~inputs["has_initial_state"] & (slots >= 0) & (np.diff(inputs["cu_seqlens"]) > 0)
    return {"states": np.isin(np.arange(len(inputs["states"])), slots[is_fresh])} if is_fresh.any() else {}


CAUSAL_CONV1D = Op(
    name="causal_conv1d",
    family="recurrences",
    about="a depthwise causal convolution, which starts from each sequence's state and leaves its last inputs there",
    arguments=(
        TensorSpec("x", "dim token"),
        TensorSpec("weight", "dim width", "the last tap multiplies the current token"),
        TensorSpec("states", "slot dim width-1", "oldest first"),
        _offsets("int32"),
        TensorSpec(
            "state_indices",
            "seq",
            "int32; distinct. A sequence with −1 is padding, and its result may be anything",
            dtype="int32",
        ),
        TensorSpec("has_initial_state", "seq", "bool. If not, the sequence starts from zeros", dtype="bool"),
        TensorSpec("bias", "dim", optional=True, neutral=lambda inputs: np.zeros_like(inputs["weight"][:, 0])),
        ScalarSpec("silu", "a bool: whether silu is applied last", optional=True, neutral=lambda inputs: False),
    ),
    outputs=(
        TensorSpec("out", "dim token"),
        TensorSpec("states", "slot dim width-1", "in place", output_dtypes=like("states")),
    ),
    fields=(
        DTYPE,
        BATCH,
        size("dim", "the number of channels", 16_384, usual=20, popular=(64, 256, 2048), headline=True),
        replace(size("width", "the taps", 4, usual=4, least=2, headline=True), most=0),
        replace(_SEQ_LEN, usual=12, favour=(1,)),
        size("spare_slots", "unused slots, beyond slot 0, which no sequence has", 70_000, usual=4, least=0),
        choice("initial", "which sequences have a state", ("none", "all", "some"), Role.ARRANGEMENT, feature=True),
        choice("padding", "which sequences are padding", ("none",), Role.ARRANGEMENT, opt_in=("some",), feature=True),
        switch("silu", "whether silu is applied"),
        STRIDES,
        _RECIPES,
        POISON,
        SEED,
    ),
    dead=_stale_states,
    constraints=(
        LargeIndex("slot", "spare_slots", ("dim",), 128, is_indexed=True, shifted=(("state_indices", None),)),
    ),
    sizes=_conv_sizes,
    sequence_of=lambda case, index: sequence_of(case["seq_len"], index[1]) if len(index) == 2 else 0,
    cost=lambda case: float(
        case["dim"] * case["width"] * (24 * sum(case["seq_len"]) + 12 * (case["batch"] + case["spare_slots"]))
        + case["batch"] * 10 * LOOP_TURN
    ),
)


def _step_sizes(inputs: Inputs) -> dict[str, int]:
    need(inputs["x"].shape[1] % max(inputs["B"].shape[1], 1) == 0, "the groups of B and C must divide the heads.")
    return {}


SELECTIVE_STATE_UPDATE = Op(
    name="selective_state_update",
    family="recurrences",
    input="x",
    about="one step of Mamba: state ← state·exp(dt·A) + dt·B·x, and the result is (Σ state·C + D·x) · silu(z)",
    arguments=(
        TensorSpec("state", "batch head dim n", "in the input dtype"),
        TensorSpec("x", "batch head dim"),
        TensorSpec("dt", "batch head dim", "with dt_bias, it is not negative unless softplus follows"),
        TensorSpec("A", "head dim n", "float32; negative", dtype="float32"),
        TensorSpec("B", "batch group n", "head h uses group h // heads_per_group"),
        TensorSpec("C", "batch group n"),
        _zeros("D", "head dim", "float32", "x", "float32"),
        TensorSpec("z", "batch head dim", optional=True),
        _zeros("dt_bias", "head dim", "float32; added to dt", "x", "float32"),
        ScalarSpec(
            "dt_softplus", "a bool: whether softplus is then applied to dt", optional=True, neutral=lambda inputs: False
        ),
    ),
    outputs=(
        TensorSpec("out", "batch head dim"),
        TensorSpec("state", "batch head dim n", "in place", output_dtypes=like("state")),
    ),
    fields=(
        DTYPE,
        size("batch", "the number of sequences", 70_000, usual=3, popular=(8, 32)),
        size("groups", "the groups of B and C", 16, usual=2, popular=(1, 8)),
        size("heads_per_group", "the heads in each", 128, usual=3, popular=(8, 16)),
        size("dim", "the size of a head", 8192, usual=20, popular=(64, 128), headline=True),
        size("state_size", "n, the size of a channel's state", 256, usual=12, popular=(16, 64, 128), headline=True),
        switch("dt_softplus", "whether softplus is applied"),
        STRIDES,
        values((*_RECIPES.default, "peaked")),
        SEED,
    ),
    constraints=(LargeIndex("batch", "batch", ("dim", "state_size"), 1),),
    sizes=_step_sizes,
    cost=lambda case: float(
        case["batch"] * case["groups"] * case["heads_per_group"] * case["dim"] * (40 * case["state_size"] + 40)
        + 100 * LOOP_TURN
    ),
)
