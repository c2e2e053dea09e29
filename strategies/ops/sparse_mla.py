"""Inputs for latent attention over listed tokens."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Op
from tilefuzz.core.ops.sparse_mla import pages_for
from tilefuzz.strategies.values.logits import Tokens
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.qkv import Problem, queries_and_keys, values


def _is_listed(case: Case, noise: Noise) -> Array:
    """Returns a mask of the picks that are not −1. Only `whole_rows` leaves a token without any."""
    tokens, picks, at = case["tokens"], case["top_k"], np.arange(case["top_k"])
    count = 1 + noise.below("count", picks, tokens, 1) if case["seed"] else np.ones((tokens, 1), int)
    if case["gaps"] == "whole_rows":
        count = count * (np.arange(tokens) % 2)[:, None]
    scattered = (noise.below("gaps", 3, tokens, picks) == 0) | (at == picks - count)
    masks = {"none": at >= 0, "leading": at >= picks - count, "scattered": scattered}
    return np.broadcast_to(masks.get(case["gaps"], at < count), (tokens, picks))


def inputs_for(op: Op, case: Case) -> Inputs:
    noise, tokens, picks, dim = Noise(case["seed"]), case["tokens"], case["top_k"], case["head_dim"]
    # Each pick has two candidates with the same recipe, so that its place in a list is its place in a sequence.
    problem = Problem(case, Tokens.of([tokens]), Tokens.of([picks] * 2), 1, case["heads"], dim + case["rope_dim"], dim)
    q, k = queries_and_keys(problem)
    if not q.any():  # the scores ignore the cache, so it is free to follow the recipe for values
        k[..., :dim] = values(problem)
    q, size = problem.store_queries(q), case["block_size"]
    order = np.argsort(noise.bits("slots", 2 * picks), kind="stable")
    # One end of the pool is in use, and the other is dead, so that a −1 which is taken for an index shows either way.
    slots = order if case["seed"] % 2 else pages_for(case) * size - 1 - order
    cache = np.zeros((pages_for(case) * size, k.shape[-1]), q.dtype)
    cache[slots] = problem.store(k)[:, 0]
    indices = slots[noise.below("candidate", 2, tokens, picks) * picks + np.arange(picks)]
    return {
        "q_nope": q[..., :dim].copy(),
        "q_rope": q[..., dim:].copy(),
        "k_nope_cache": cache[:, :dim].reshape(-1, size, dim).copy(),
        "k_rope_cache": cache[:, dim:].reshape(-1, size, case["rope_dim"]).copy(),
        "indices": np.where(_is_listed(case, noise), indices, -1).astype(np.int32),
        "scale": problem.scale,
    }
