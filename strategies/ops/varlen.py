"""Inputs for attention over sequences that lie end to end, and for merging its partial results."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FLOAT16, FORMATS
from tilefuzz.core.op import Op
from tilefuzz.strategies.values.logits import Tokens
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.qkv import Problem, queries_and_keys, sinks_and_slopes, values
from tilefuzz.strategies.values.tensors import offsets


def _varlen_attention(case: Case) -> Inputs:
    tokens, dim = (Tokens.of(case["q_len"]), Tokens.of(case["seq_len"])), case["head_dim"]
    problem = Problem(case, *tokens, case["kv_heads"], case["group"], dim, dim)
    q, k = queries_and_keys(problem)
    return {
        "q": problem.store_queries(q),
        "k": problem.store(k),
        "v": problem.store(values(problem)),
        "cu_seqlens_q": offsets(case["q_len"]),
        "cu_seqlens_k": offsets(case["seq_len"]),
        "scale": problem.scale,
        **sinks_and_slopes(case),
    }


def _merge_attention_states(case: Case) -> Inputs:
    noise, recipe, format = Noise(case["seed"]), case["values"], FORMATS[case["dtype"]]
    rows, inputs = (case["tokens"], case["heads"]), {}
    # Past where exp overflows or underflows in float32.
    level = {"offset": 1, "negative": -1}.get(recipe, 0) * noise.option("level", (128.0, 96.0, 1024.0, 16384.0))
    # Of every four rows, the first has both parts empty if the case allows it, and the next two one each.
    turn = noise.below("empty", 4, *rows) if case["seed"] else np.arange(np.prod(rows)).reshape(rows) % 4
    for part, own_turn in (("a", 1), ("b", 2)):
        out, lse = noise.normal(f"out_{part}", *rows, case["head_dim"]), noise.normal(f"lse_{part}", *rows)
        exponent = {"huge": 13 if format is FLOAT16 else 100, "tiny": format.min_exponent - 2}.get(recipe, 0)
        out = np.ldexp(out, noise.below(f"size {part}", 17, *rows, 1) - 8 if recipe == "wild" else exponent)
        lse = level + lse * {"ones": 0, "ties": 0, "peaked": 60, "wild": 8}.get(recipe, 2)
        is_empty = {
            "none": False, "a": part == "a" and turn < 2, "b": part == "b" and turn < 2, "either": turn == own_turn - 1,
        }.get(case["empty"], (turn == 0) | (turn == own_turn))  # fmt: skip
        inputs[f"out_{part}"] = format.encode(np.ones_like(out) * own_turn if recipe == "ones" else out)
        inputs[f"lse_{part}"] = np.where(is_empty, np.inf if case["empty"] == "plus_inf" else -np.inf, lse).astype(
            np.float32
        )
    return inputs


def inputs_for(op: Op, case: Case) -> Inputs:
    return {"varlen_attention": _varlen_attention, "merge_attention_states": _merge_attention_states}[op.name](case)
