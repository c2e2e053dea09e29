"""Inputs for dense attention."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Op
from tilefuzz.strategies.values.logits import Tokens
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.qkv import Problem, queries_and_keys, sinks_and_slopes, values

# What models add to mask a key when they avoid -inf.
_MASKED = -10_000.0


def inputs_for(op: Op, case: Case) -> Inputs:
    batch, dim = case["batch"], case["head_dim"]
    (queries,), (keys,) = case["q_len"], case["seq_len"]
    tokens = Tokens.of([queries] * batch), Tokens.of([keys] * batch)
    problem = Problem(case, *tokens, case["kv_heads"], case["group"], dim, dim)
    q, k = queries_and_keys(problem)

    def heads_first(x: Array, length: int) -> Array:
        return np.ascontiguousarray(x.reshape(batch, length, *x.shape[1:]).swapaxes(1, 2))

    inputs: Inputs = {
        "q": heads_first(problem.store_queries(q), queries),
        "k": heads_first(problem.store(k), keys),
        "v": heads_first(problem.store(values(problem)), keys),
        "scale": problem.scale,
    }
    if "bias" in case.optional:
        bias = _bias(case["bias"], problem.noise, batch, case["kv_heads"] * case["group"], queries, keys)
        inputs["bias"] = bias.astype(np.float32, copy=False).astype(problem.format.dtype)
    return inputs | sinks_and_slopes(case)


def _bias(recipe: str, noise: Noise, batch: int, heads: int, queries: int, keys: int) -> Array:
    shape = (batch, heads, queries, keys)
    if recipe == "zeros":
        return np.zeros(shape, np.float32)
    if recipe == "slopes":
        distance = np.abs(np.arange(keys) - np.arange(keys - queries, keys)[:, None])
        slopes = np.ldexp(1.0, -1 - np.arange(heads) % 8)[:, None, None]
        return np.broadcast_to(-slopes * distance, shape).copy()
    bias = 2 * noise.normal("bias", *shape)
    if recipe == "scattered":
        bias[noise.below("masked", 2, *shape) == 0] = _MASKED
    if recipe in ("left_padding", "minus_inf") and keys:
        padding = np.arange(keys) < noise.below("padding", keys, batch, 1, 1, 1)
        bias = np.where(padding, np.float32(_MASKED if recipe == "left_padding" else -np.inf), bias)
    return bias
