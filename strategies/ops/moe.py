"""Inputs for routing, and for the experts."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FORMATS, INT8, Array
from tilefuzz.core.op import Op
from tilefuzz.core.tensor import Tensor
from tilefuzz.strategies.ops.rows import scores_to_select
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.tensors import tensors_for


def _moe_route(case: Case) -> Inputs:
    noise, tokens, experts = Noise(case["seed"]), case["tokens"], case["experts"]
    inputs = {"logits": scores_to_select(case, tokens, experts)}
    if case["values"] == "padding_rows":  # as a captured graph leaves them
        inputs["logits"][tokens * 3 // 4 :] = noise.option("padding", (np.nan, np.nan, np.inf, -np.inf))
    if "bias" in case.optional:
        # One far below zero makes every biased score negative, and so worse than a mask of 0.
        bias = noise.normal("bias", experts) / 4 + noise.option("level", (0.0, 0.0, -2.0))
        inputs["bias"] = {"ones": 0 * bias, "ties": np.rint(2 * bias) / 2}.get(case["values"], bias).astype(np.float32)
    return inputs


def _topk_ids(case: Case, experts: int, noise: Noise) -> Array:
    """Returns each token's experts. "same" sends all tokens to the last ones, and "few" leaves most without any."""
    tokens, top_k = case["tokens"], case["top_k"]
    keys = noise.bits("routing", tokens, experts).astype(np.int64)
    if case["routing"] == "same":
        keys = np.broadcast_to(-np.arange(experts), keys.shape)
    elif case["routing"] == "few":
        keys = keys + 2**32 * (np.argsort(noise.bits("busy", experts), kind="stable") > top_k)
    elif case["routing"] == "around_a_tile":
        tile = max((tile for tile in (16, 32, 64, 128) if tile < tokens), default=tokens)
        keys[:, -1] = np.where(np.arange(tokens) < tile + noise.option("past", (1, 0, -1)), -1, 2**32)
    return np.argsort(keys, kind="stable")[:, :top_k].astype(np.int32)


def _fused_moe(case: Case) -> Inputs:
    noise, held, tokens = Noise(case["seed"]), case["experts"], case["tokens"]
    format, experts = FORMATS.get(case.get("w_dtype"), FORMATS[case["dtype"]]), held + case.get("other_experts", 0)
    inputs = tensors_for(
        case,
        {
            "x": Tensor("tokens hidden"),
            "w1": Tensor("experts 2*inner hidden", dtype="float32"),
            "w2": Tensor("experts hidden inner", dtype="float32"),
        },
    )
    for name in ("w1", "w2"):
        # Powers of two keep sums near 1, and exact where the recipe makes them so.
        weights = np.ldexp(inputs[name], -(inputs[name].shape[2].bit_length() // 2))
        if f"{name}_scale" in case.optional:
            exponents = noise.below(f"{name}_scale", 4, *weights.shape[:2]) * (case["values"] != "ones")
            scales = inputs[f"{name}_scale"] = np.ldexp(
                np.float32(1 / 64 if format is INT8 else 1 / 16), -exponents
            ).astype(np.float32)
            weights = weights / scales[..., None]
        inputs[name] = format.encode(weights)
    shares = (1 + noise.below("topk_weights", 64, tokens, case["top_k"])) / 64
    inputs |= {"topk_weights": shares.astype(np.float32), "topk_ids": _topk_ids(case, experts, noise)}
    if "expert_map" in case.optional:
        local = np.argsort(noise.bits("local", experts), kind="stable") if case["seed"] else np.arange(experts)[::-1]
        inputs["expert_map"] = np.where(local < held, local, -1).astype(np.int32)
    return inputs


def inputs_for(op: Op, case: Case) -> Inputs:
    return {"moe_route": _moe_route, "fused_moe": _fused_moe}[op.name](case)
