"""The files that the C++ tests of Huawei's PyPTO read. Taken from their source; none has been run against these."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import Array, decoded, format_of
from tilefuzz.core.op import need
from tilefuzz.core.ops import OPS
from tilefuzz.core.ops.nsa import blocks

# The right answer of an op for some inputs: float64, or one valid selection.
Solve = Callable[[str, Inputs], Array]

# The tests fix these in their C++.
_SELECTION = {"top_k": 16, "first_blocks": 1, "last_blocks": 2}
_COMPRESS_BLOCK, _COMPRESS_STRIDE = 32, 16
_LARGEST_HEAD_TILE = 128
_INNER_UNITS_AT_ONCE = 1024
_MLP_ARGUMENTS = ("k_w1", "k_w2", "v_w1", "v_w2", "cos", "sin")


@dataclass(frozen=True)
class Naming:
    stems: Mapping[str, str]
    inputs: Callable[[Inputs], Inputs] = dict  # the same problem, in the form that the test takes
    extras: Callable[[Inputs, Solve], dict[str, Array]] = lambda inputs, solve: {}
    optional: tuple[str, ...] = ()
    result_dtype: str | None = None


def _exact_pool(inputs: Inputs) -> Inputs:
    """Returns the inputs with a pool of only the needed pages, none shared, and a table padded with -1."""
    need("q_lens" not in inputs, "PyPTO's paged attention has no causal mask, so it cannot take q_lens.")
    dtypes = {inputs[name].dtype.name for name in ("q_nope", "k_nope_cache")}
    need(dtypes == {"bfloat16"}, "PyPTO's paged attention test reads bfloat16. Use --set dtype=bfloat16.")
    scale = 1 / math.sqrt(inputs["q_nope"].shape[2] + inputs["q_rope"].shape[2])
    need(inputs["scale"] == scale, "PyPTO's paged attention test fixes the scale. Use --set scale=default.")
    pages = -(-inputs["seq_lens"] // inputs["k_nope_cache"].shape[1])
    used = np.arange(pages.max()) < pages[:, None]
    old_pages = inputs["block_table"][:, : pages.max()][used]
    order = np.argsort(old_pages, kind="stable")
    table = np.full(used.shape, -1, np.int32)
    table[used] = np.argsort(order)
    caches = {"v_cache": inputs["k_nope_cache"]} | {name: array for name, array in inputs.items() if "cache" in name}
    return inputs | {name: cache[old_pages[order]] for name, cache in caches.items()} | {"block_table": table}


def _paged_parameters(inputs: Inputs, solve: Solve) -> dict[str, Array]:
    batch, heads, dim = inputs["q_nope"].shape
    tile = max(size for size in range(1, _LARGEST_HEAD_TILE + 1) if heads % size == 0)
    sizes = [batch, 1, heads, 1, dim, inputs["q_rope"].shape[2], inputs["v_cache"].shape[1], tile]
    return {"input_param": np.array(sizes, np.int32)}


def _gate_extras(inputs: Inputs, solve: Solve) -> dict[str, Array]:
    """Returns the gate as PyPTO computes it, with the inner layer rounded. Its tests allow no other rounding."""
    x, w1, w2, format = decoded(inputs["x"]), inputs["w1"], inputs["w2"], format_of(inputs["w2"].dtype)
    by_branch = np.zeros((len(x), w2.shape[1]))
    for start in range(0, len(w2), _INNER_UNITS_AT_ONCE):
        units = slice(start, start + _INNER_UNITS_AT_ONCE)
        by_branch += format.round((1 + np.tanh(x @ decoded(w1[:, units]) / 2)) / 2) @ decoded(w2[units])
    gates = by_branch.reshape(len(x), 3, -1).mT
    # The test reads the simple gate's weight too, and does not use it.
    unused = np.zeros((len(w1), w2.shape[1]), inputs["x"].dtype)
    return {"gating_score": format.encode(gates), "gating_score_fp32": gates.astype(np.float32), "gate_sim_w1": unused}


def _one_row(name: str) -> Callable[[Inputs], Inputs]:
    def adapt(inputs: Inputs) -> Inputs:
        """Zeroes the dead memory, because the test reduces its whole buffer whatever the actual length."""
        need(inputs[name].shape[:2] == (1, 1), "PyPTO's selection tests take one sequence and one KV head.")
        live = inputs[name].copy()
        for mask in OPS["nsa_block_scores" if name == "probs" else "nsa_select"].dead(inputs).values():
            live[mask] = 0
        return inputs | {name: live}

    return adapt


def _free_indices(inputs: Inputs, solve: Solve) -> dict[str, Array]:
    """Returns the blocks that PyPTO's kernel selects. It counts only those in which a compressed block starts."""
    length = int(inputs["seq_lens"][0])
    starts = max(0, (length - _COMPRESS_BLOCK) // _COMPRESS_STRIDE + 1)
    count = int(blocks.select_count(inputs, starts * _COMPRESS_STRIDE))
    need(count >= inputs["top_k"], f"PyPTO's selection tests need at least {inputs['top_k']} blocks. Raise seq_len.")
    counted = np.minimum(inputs["seq_lens"], count * inputs["select_block"])
    chosen = solve("nsa_select", inputs | {"seq_lens": counted}).ravel()
    free = (chosen >= inputs["first_blocks"]) & (chosen < count - inputs["last_blocks"])
    return {"topk_indices": chosen[free].astype(np.float32)}


def _selection_steps(inputs: Inputs, solve: Solve) -> dict[str, Array]:
    probs, format = inputs["probs"], format_of(inputs["probs"].dtype)
    by_head = format.encode(solve("nsa_block_scores", inputs | {"probs": probs.swapaxes(1, 2)}))[0]
    # Chosen from the scores as they are saved, so that the files agree with each other.
    scores = format.encode(solve("nsa_block_scores", inputs))
    selection = {"scores": scores, "seq_lens": inputs["seq_lens"], "select_block": inputs["select_block"], **_SELECTION}
    return {"trans0": probs[0, 0].T, "reduce0": by_head.T, "trans1": by_head} | _free_indices(selection, solve)


def _unpadded(inputs: Inputs) -> Inputs:
    """Returns the inputs of the whole of NSA with k and v cut to their length, since PyPTO's have no padding."""
    need("q_lens" not in inputs, "PyPTO's NSA has no causal mask, so it cannot take q_lens.")
    need(inputs["k"].shape[1] == 1, "PyPTO's NSA has one KV head. Use --set kv_heads=1.")
    need(
        inputs["scale"] == 1 / math.sqrt(inputs["q"].shape[2]), "PyPTO's NSA fixes the scale. Use --set scale=default."
    )
    need(
        len({name in inputs for name in _MLP_ARGUMENTS}) == 1,
        "PyPTO's NSA has both MLPs and RoPE, or none of them. Set all of k_inner, v_inner and rope_dim, or none.",
    )
    length = int(inputs["seq_lens"][0])
    need((inputs["seq_lens"] == length).all(), "PyPTO's NSA takes sequences of one length. Give seq_len one value.")
    need(length >= inputs["compress_block"], "PyPTO's NSA needs at least compress_block keys. Raise seq_len.")
    return inputs | {name: inputs[name][:, :, :length] for name in "kv"}


def _compressed(name: str, inputs: Inputs, solve: Solve) -> Array:
    common = {"x": inputs[name]} | {key: inputs[key] for key in ("seq_lens", "compress_block", "compress_stride")}
    if "cos" not in inputs:
        return solve("nsa_compress", common | {"weight": inputs[f"{name}_weight"]})
    rope = {"cos": inputs["cos"], "sin": inputs["sin"]} if name == "k" else {}
    return solve("nsa_compress_mlp", common | rope | {"w1": inputs[f"{name}_w1"], "w2": inputs[f"{name}_w2"]})


def _branch(branch: int, inputs: Inputs, solve: Solve) -> Array:
    """Returns one branch as the whole op's result with only its gate open, so that both have the same selection."""
    (batch, heads, _), dtype = inputs["q"].shape, inputs["x"].dtype
    w2 = np.zeros((1, 3, heads), dtype)
    w2[0, branch] = 2  # times sigmoid(0)
    return solve(
        "nsa", inputs | {"x": np.zeros((batch, 1), dtype), "w1": np.zeros((1, 1), dtype), "w2": w2.reshape(1, -1)}
    )


def _whole_steps(inputs: Inputs, solve: Solve) -> dict[str, Array]:
    q, block, format = inputs["q"], inputs["compress_block"], format_of(inputs["q"].dtype)
    gate = {name: inputs[name] for name in ("x", "w1", "w2")}
    steps = {f"{name}_cmp": _compressed(name, inputs, solve) for name in "kv"}
    scores = inputs["scale"] * decoded(q) @ steps["k_cmp"][:, 0].mT
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    steps |= {"p_cmp": weights / weights.sum(-1, keepdims=True)}
    steps |= {f"{name}_attn": _branch(branch, inputs, solve) for branch, name in enumerate(("cmp", "slc", "win"))}
    if "cos" not in inputs:  # the generator writes these whether or not it uses them
        steps |= {name: np.zeros((block, 2)) for name in ("cos", "sin")}
        for name in "kv":
            dim = inputs[name].shape[3]
            steps |= {f"mlp_w{name}1": np.zeros((block, dim, 1)), f"mlp_w{name}2": np.zeros((1, dim))}
    positions = {"pos_ids": np.tile(np.arange(block, dtype=np.int32), (len(q), 1))}
    return {stem: format.encode(array) for stem, array in steps.items()} | positions | _gate_extras(gate, solve)


_NAMINGS = {
    "paged_mla": Naming(
        {"k_nope_cache": "k_cache_nope", "k_rope_cache": "k_cache_rope", "seq_lens": "actual_seq_len",
         "out_expected": "atten_out"},
        _exact_pool, _paged_parameters, ("v_cache",), "float32",
    ),
    "nsa_gate": Naming({"w1": "gate_w1", "w2": "gate_w2"}, extras=_gate_extras),
    "nsa_gate_simple": Naming({"w": "gate_sim_w1", "out_expected": "gating_score"}),
    "nsa_block_scores": Naming({"probs": "p_cmp", "out_expected": "reduce1"}, _one_row("probs"), _selection_steps),
    "nsa_select": Naming({"scores": "reduce1"}, _one_row("scores"), _free_indices),
    "nsa": Naming(
        {"k_weight": "avg_wk", "v_weight": "avg_wv", "k_w1": "mlp_wk1", "k_w2": "mlp_wk2", "v_w1": "mlp_wv1",
         "v_w2": "mlp_wv2", "w1": "gate_w1", "w2": "gate_w2"},
        _unpadded, _whole_steps,
    ),
    "slice_copy": Naming({"x": "input", "out_expected": "output"}),
}  # fmt: skip


def naming_for(op: str) -> Naming:
    if op not in _NAMINGS:
        raise UsageError(f"PyPTO has no test for {op}. --names pypto works for {', '.join(_NAMINGS)}.")
    return _NAMINGS[op]
