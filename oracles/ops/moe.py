"""Oracles for routing, and for the experts."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import FLUSH, Array, decoded
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.dot import sigmoid_bound
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.ops.references import silu, traced_answers
from tilefuzz.oracles.ops.rows import row_weights
from tilefuzz.oracles.selection import Selection

# DeepSeek's router adds this to the sum that it divides by.
_ADDED_TO_TOTAL = 1e-20


def _scores(inputs: Inputs, arithmetic: Arithmetic) -> tuple[Array, Array]:
    """Returns each expert's score and its error, which is infinite in a row whose largest logit is not finite."""
    logits = decoded(inputs["logits"])
    best = logits.max(-1, keepdims=True)
    is_finite = np.isfinite(best)
    # An expert that is masked with −∞ scores 0.
    logits = np.where(is_finite, np.where(logits == -np.inf, 2 * np.minimum(best, 0) - 1000, logits), 0.0)
    if inputs.get("scoring") == "sigmoid":
        scores = sigmoid_bound(Expected(logits, np.zeros_like(logits), logits), arithmetic)
    else:
        scores = row_weights(logits, arithmetic, 0.0).expected(arithmetic, arithmetic.function_error)
    error = np.maximum(scores.bound, scores.bound if scores.under is None else scores.under) + FLUSH
    return scores.value, np.where(is_finite, error, np.inf)


def _best(scores: Array, error: Array, count: int, available: Array | bool = True) -> Selection:
    return Selection(scores, error, np.broadcast_to(available, scores.shape), np.zeros(scores.shape, bool), count)


def _ids(inputs: Inputs, scores: Array, error: Array, arithmetic: Arithmetic) -> Selection:
    if (bias := inputs.get("bias")) is not None:
        scores, error = scores + bias, error + (2 * EPSILON + arithmetic.roundoff) * (scores + np.abs(bias))
    if (groups := inputs.get("groups", 1)) == 1:
        return _best(scores, error, inputs["top_k"])

    def of_groups(own: Array) -> Array:
        return np.asarray(np.sort(own.reshape(len(own), groups, -1))[..., -1 - (bias is not None) :].sum(-1))

    value = of_groups(scores)
    spread = np.maximum(of_groups(scores + error) - value, value - of_groups(scores - error)) + 2 * EPSILON * np.abs(
        value
    )
    masks = _best(value, spread, inputs["top_groups"]).certain_and_possible()
    is_certain, is_possible = (mask.repeat(scores.shape[1] // groups, 1) for mask in masks)
    # An expert of a group that may or may not be chosen may be taken or left, whatever its score.
    return _best(scores, np.where(is_certain, error, np.inf), inputs["top_k"], is_possible)


def _weights(inputs: Inputs, scores: Array, error: Array, arithmetic: Arithmetic, ids: Array) -> Expected:
    is_valid = (ids >= 0) & (ids < scores.shape[1])
    value, bound = (
        np.take_along_axis(array, np.where(is_valid, ids, 0).astype(np.int64), 1) for array in (scores, error)
    )
    bound = np.where(is_valid, bound, np.inf)
    if inputs.get("renormalize"):
        total, total_error = value.sum(1, keepdims=True), bound.sum(1, keepdims=True) + _ADDED_TO_TOTAL
        own = arithmetic.sum_error(ids.shape[1] + 2) + arithmetic.error_of("reciprocal") + arithmetic.roundoff
        value = np.where(total > 0, value / total, 0.0)
        bound = np.where(
            total > 2 * total_error, (bound + value * total_error) / (total - total_error) + own * value, np.inf
        )
    return Expected(value, bound, np.broadcast_to(value.max(1, keepdims=True), value.shape))


def _moe_route(inputs: Inputs, arithmetic: Arithmetic) -> Answers:
    scores, error = _scores(inputs, arithmetic)
    ids, weights_of = _ids(inputs, scores, error, arithmetic), partial(_weights, inputs, scores, error, arithmetic)
    # Without the kernel's ids, a weight may be that of any chosen expert, and anything in a row with a choice.
    first, (is_certain, is_possible) = weights_of(ids.example()), ids.certain_and_possible()
    first.bound = np.where((is_certain == is_possible).all(1, keepdims=True), first.bound, np.inf)
    others = [first.rearranged(partial(np.roll, shift=turn, axis=1)) for turn in range(1, ids.k)]
    return {"weights": replace(first, others=others, given=("ids", weights_of)), "ids": ids}


def _fused_moe(
    x: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, expert_map: Any = None, w1_scale: Any = None,
    w2_scale: Any = None, w1_order: str = "gate_first",
) -> Any:  # fmt: skip
    def layer(rows: Any, weights: Any, scales: Any, expert: int) -> Any:
        own = weights[expert] if scales is None else weights[expert].astype(np.float32) * scales[expert][:, None]
        return (rows @ own.T).astype(x.dtype)

    local, chosen = (
        topk_ids if expert_map is None else expert_map[topk_ids],
        np.zeros((*topk_ids.shape, x.shape[1]), np.float32),
    )
    for expert in np.unique(local[local >= 0]):
        token, choice = np.nonzero(local == expert)
        h = layer(x[token], w1, w1_scale, expert)
        gate, up = (
            (h[:, ::2], h[:, 1::2])
            if w1_order == "interleaved"
            else np.split(h, 2, 1)[:: -1 if w1_order == "up_first" else 1]
        )
        chosen[token, choice] = layer((silu(gate).astype(x.dtype) * up).astype(x.dtype), w2, w2_scale, expert)
    return (chosen * topk_weights[..., None]).astype(x.dtype).sum(1)


REFERENCES = {"fused_moe": _fused_moe}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    return (
        traced_answers(op, inputs, arithmetic, conventions) if op.name in REFERENCES else _moe_route(inputs, arithmetic)
    )
