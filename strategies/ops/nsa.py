"""Inputs for the stages of Native Sparse Attention."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FORMATS, Array
from tilefuzz.core.op import Op
from tilefuzz.core.ops.nsa import blocks
from tilefuzz.strategies.ops.rows import scores_to_select
from tilefuzz.strategies.values.factors import Factors
from tilefuzz.strategies.values.logits import Tokens, edges
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.qkv import Problem, queries_and_keys, values


def _lengths(case: Case) -> Array:
    return np.array(case["seq_len"], np.int32)


def _length_arguments(case: Case) -> Inputs:
    return {"seq_lens": _lengths(case)} | ({"q_lens": np.array(case["q_len"], np.int32)} if "q_len" in case else {})


def _lines(*sizes: int) -> Array:
    """Returns a coordinate for each index into these axes, which stays the same when they grow."""
    lines = np.zeros((), np.int64)
    for size in sizes:
        lines = lines[..., None] * 10_007 + np.arange(size)
    return lines.ravel()


def _weights(case: Case, name: str, lines: Array, terms: int) -> Array:
    """Returns weights [term line], small enough that a sigmoid after them does not saturate."""
    factors = Factors(case["values"], Noise(case["seed"]))
    gain = 1.0 if case["values"] in ("spike", "cancel") else 2.0 ** -(terms.bit_length() // 2)
    return np.ascontiguousarray(factors.right(name, lines, terms, FORMATS[case["dtype"]], gain).T)


def _channel_weights(case: Case, name: str, dim: int) -> Array:
    """Returns weights of at most 1, so that a compressed key fits wherever its keys do."""
    weights = 1 - Noise(case["seed"]).below(name, 128, dim) / 256
    return FORMATS[case["dtype"]].encode(np.ones(dim) if case["values"] == "ones" else weights)


def _to_compress(case: Case) -> Inputs:
    shape = case["batch"], case["kv_heads"], case["head_dim"]
    factors = Factors(case["values"], Noise(case["seed"]))
    x = factors.left("x", _lines(*shape), blocks.max_len(case), FORMATS[case["dtype"]])
    return {"x": np.ascontiguousarray(x.reshape(*shape, -1).mT), "seq_lens": _lengths(case)}


def compress_inputs(case: Case) -> Inputs:
    return _to_compress(case) | {"weight": _channel_weights(case, "weight", case["head_dim"])}


def _mlp_weights(case: Case, dim: int, prefix: str = "") -> Inputs:
    block, inner, w1, w2 = case["compress_block"], case[f"{prefix}inner"], f"{prefix}w1", f"{prefix}w2"
    return {
        w1: _weights(case, w1, _lines(inner), block * dim).reshape(block, dim, inner),
        w2: _weights(case, w2, _lines(dim), inner),
    }


def _cos_and_sin(case: Case) -> Inputs:
    block, inputs = case["compress_block"], {}
    if "cos" in case.optional:
        # Points on the unit circle from a rational formula, which gives the same bits on every machine.
        slope = Noise(case["seed"]).normal("angle", block, case["rope_dim"] // 2).astype(np.float64) * 2
        for name, numerator in (("cos", 1 - slope * slope), ("sin", 2 * slope)):
            inputs[name] = FORMATS[case["dtype"]].encode(np.tile(numerator / (1 + slope * slope), 2))
    return inputs


def compress_mlp_inputs(case: Case) -> Inputs:
    return _to_compress(case) | _mlp_weights(case, case["head_dim"]) | _cos_and_sin(case)


def _problem(case: Case, lengths: list[int]) -> Problem:
    sizes = (case[name] for name in ("kv_heads", "group", "head_dim", "value_dim"))
    return Problem(case, Tokens.of(blocks.query_counts(case)), Tokens.of(lengths), *sizes)


def _padded(problem: Problem, x: Array, width: int) -> Array:
    """Stores [token kv_head dim] as a padded [batch kv_head key dim]."""
    stored = problem.store(x)
    padded = np.zeros((len(problem.keys.lengths), problem.kv_heads, width, x.shape[-1]), stored.dtype)
    padded[problem.keys.seq, :, problem.keys.position] = stored
    return padded


def _attention(
    problem: Problem, width: int, names: tuple[str, str] = ("k", "v"), *, ranked: bool = False
) -> Inputs:  # fmt: skip
    (q, k), v = queries_and_keys(problem), values(problem)
    if ranked:
        # Averaging over keys and heads flattens random scores, and would leave every selection a near tie. So
        # each block gets a score of its own that all heads agree on, and values by which it can be told.
        case, noise = problem.case, problem.noise
        block = problem.keys.seq * 1_000_003 + problem.keys.position // case["select_block"]
        q[..., 0], k[..., 0] = 1 / (problem.scale or 1.0), 2 * noise.normal("rank", block, case["kv_heads"])
        if case["values"] in ("normal", "peaked"):
            v = v + 2 * noise.normal("block", block, case["kv_heads"], case["value_dim"])
    common = {"q": problem.store_queries(q), **_length_arguments(problem.case), "scale": problem.scale}
    return common | {name: _padded(problem, x, width) for name, x in zip(names, (k, v), strict=True)}


def window_attention_inputs(case: Case) -> Inputs:
    return _attention(_problem(case, case["seq_len"]), blocks.max_len(case))


def compressed_attention_inputs(case: Case) -> Inputs:
    problem = _problem(case, blocks.compressed_count(case, _lengths(case)).tolist())
    return _attention(
        problem, int(blocks.compressed_count(case, blocks.max_len(case))), ("k_compressed", "v_compressed")
    )


def _indices(case: Case) -> Array:
    """Returns the blocks that each head selects. Most heads list the last block, which may be partial."""
    noise, top_k = Noise(case["seed"]), case["top_k"]
    counts = blocks.select_count(case, blocks.by_query(_length_arguments(case))["seq_lens"])
    heads, width = (len(counts), case["kv_heads"]), int(counts.max(initial=top_k))
    is_last = (np.arange(width) == counts[:, None, None] - 1) & (noise.below("skips last", 4, *heads, 1) < 3)
    priority = np.where(blocks.first(counts, width), noise.below("blocks", 2**20, *heads, width) * ~is_last, 2**20)
    indices = np.argsort(priority, kind="stable")[..., :top_k]
    used = np.minimum(counts[:, None, None], top_k)
    if case["order"] in ("fewer", "gaps"):
        used = np.minimum(used, 1 + noise.below("used", top_k, *heads, 1))
    listed = np.arange(top_k) < used
    place = indices if case["order"] == "ascending" else noise.below("order", 2**20, *heads, top_k)
    order = np.argsort(np.where(listed | (case["order"] == "gaps"), place, 2**31), kind="stable")
    return np.take_along_axis(np.where(listed, indices, -1), order, -1).astype(np.int32)


def selected_attention_inputs(case: Case) -> Inputs:
    """Makes each head's selected keys as a sequence of their own, so that a spike lands on a live edge."""
    batch, kv_heads, width = case["batch"], case["kv_heads"], blocks.max_len(case)
    inputs: Inputs = {"indices": _indices(case), **_length_arguments(case), "select_block": case["select_block"]}
    seen = blocks.selected(blocks.by_query(inputs) | {"k": np.empty((batch, kv_heads, width, 0))})
    live = blocks.seen_by_any(inputs, seen)
    queries = Tokens.of(np.repeat(blocks.query_counts(case), kv_heads).tolist())
    keys = Tokens.of(live.sum(-1).ravel().tolist())
    problem = Problem(case, queries, keys, 1, case["group"], case["head_dim"], case["value_dim"])
    q, k = queries_and_keys(problem)
    for name, content in (("k", k), ("v", values(problem))):
        inputs[name] = np.zeros((*live.shape, content.shape[-1]), problem.format.dtype)
        inputs[name][live] = problem.store(content)[:, 0]
    by_token = np.lexsort((queries.seq, queries.position, queries.seq // kv_heads))
    q = problem.store_queries(q)[by_token].reshape(len(seen), kv_heads * case["group"], case["head_dim"])
    return inputs | {"q": q, "scale": problem.scale}


def block_scores_inputs(case: Case) -> Inputs:
    recipe, noise, format = case["values"], Noise(case["seed"]), FORMATS[case["dtype"]]
    shape = case["batch"], case["kv_heads"], case["group"], int(blocks.compressed_count(case, blocks.max_len(case)))
    counts = blocks.compressed_count(case, _lengths(case))
    weights = np.abs(noise.normal("probs", *shape)) / 8
    if recipe == "spike":
        at = edges(noise, Tokens.of(counts.tolist()), None, case["select_block"] // case["compress_stride"])
        weights = np.where(np.arange(shape[-1]) == at[:, None, None, None], 1, weights / 4096)
    elif recipe == "tiny":
        weights = np.ldexp(weights, format.min_exponent)
    elif recipe != "normal":
        weights = np.ones_like(weights) if recipe == "ones" else np.rint(weights * 32) / 32
    return {"probs": format.encode(weights), "seq_lens": _lengths(case), "max_len": blocks.max_len(case)}


def select_inputs(case: Case) -> Inputs:
    batch, kv_heads = case["batch"], case["kv_heads"]
    scores = scores_to_select(case, batch * kv_heads, blocks.select_count(case, blocks.max_len(case)))
    return {"scores": scores.reshape(batch, kv_heads, -1), "seq_lens": _lengths(case)}


def _gate(case: Case, tokens: int, heads: int) -> Inputs:
    x = Factors(case["values"], Noise(case["seed"])).left("x", _lines(tokens), case["hidden"], FORMATS[case["dtype"]])
    if "inner" not in case:
        return {"x": x, "w": _weights(case, "w", _lines(heads, 3), case["hidden"])}
    w1 = _weights(case, "w1", _lines(case["inner"]), case["hidden"])
    return {"x": x, "w1": w1, "w2": _weights(case, "w2", _lines(3, heads), case["inner"])}


def gate_inputs(case: Case) -> Inputs:
    return _gate(case, case["tokens"], case["heads"])


def combine_inputs(case: Case) -> Inputs:
    factors, format = Factors(case["values"], Noise(case["seed"])), FORMATS[case["dtype"]]
    shape = case["tokens"], case["heads"], case["head_dim"]
    branches = np.ascontiguousarray(factors.left("branches", _lines(*shape), 3, format).T).reshape(3, *shape)
    gates = factors.right("gates", _lines(*shape[:2]), 3, format).reshape(*shape[:2], 3)
    return dict(zip(("compressed", "selected", "windowed"), branches, strict=True)) | {"gates": gates}


def whole_inputs(case: Case) -> Inputs:
    # Recipes put their dominant keys inside a window. Half the time they should be out of its reach.
    noise = Noise(case["seed"])
    problem = _problem(
        Case(case.op, {**case, "window": noise.option("window", (case["window"], None))}), case["seq_len"]
    )
    ranked = case["values"] in ("normal", "peaked", "flat", "marked", "huge", "tiny")
    return {
        **_attention(problem, blocks.max_len(case), ranked=ranked),
        "k_weight": _channel_weights(case, "k_weight", case["head_dim"]),
        "v_weight": _channel_weights(case, "v_weight", case["value_dim"]),
        **_one_signed_gate(case),
        **_compressing_mlps(case, ranked=ranked),
        **_cos_and_sin(case),
    }


def _for_weights(case: Case) -> Case:
    """Returns the case with the recipe for its weights, to which those of attention do not apply."""
    return case if case["values"] == "ones" else Case(case.op, {**case, "values": "normal"})


def _compressing_mlps(case: Case, *, ranked: bool) -> Inputs:
    inputs: Inputs = {}
    for name, dim in (("k", case["head_dim"]), ("v", case["value_dim"])):
        if f"{name}_w1" in case.optional:
            inputs |= _mlp_weights(_for_weights(case), dim, f"{name}_")
    if ranked and "k_w1" in inputs:
        # The first channel ranks the blocks. One inner unit carries its mean through: 8·sigmoid(m / 2) ≈ 4 + m.
        inputs["k_w1"][:, 0, 0], inputs["k_w2"][0, 0] = 0.5 / case["compress_block"], 8
    return inputs


def _one_signed_gate(case: Case) -> Inputs:
    """Returns inputs for which each gate is a sum of one sign.

    A sum that cancelled would have an error large enough to hide a branch's.
    """
    heads, is_plain = case["kv_heads"] * case["group"], case["values"] == "ones"
    gate = _gate(_for_weights(case), sum(blocks.query_counts(case)), heads)
    if not is_plain:
        sizes = Noise(case["seed"]).normal("gates", _lines(3, heads)) * 2.0 ** (1 - case["inner"].bit_length() // 2)
        gate["w2"] = FORMATS[case["dtype"]].encode(np.abs(gate["w2"].astype(np.float32)) * sizes)
    return gate


_BUILDERS = {
    "nsa_compress": compress_inputs,
    "nsa_compress_mlp": compress_mlp_inputs,
    "nsa_compressed_attention": compressed_attention_inputs,
    "nsa_block_scores": block_scores_inputs,
    "nsa_select": select_inputs,
    "nsa_selected_attention": selected_attention_inputs,
    "nsa_window_attention": window_attention_inputs,
    "nsa_gate": gate_inputs,
    "nsa_combine": combine_inputs,
    "nsa_gate_simple": gate_inputs,
    "nsa": whole_inputs,
}


def inputs_for(op: Op, case: Case) -> Inputs:
    return _BUILDERS[op.name](case)
