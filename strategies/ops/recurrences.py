"""Inputs for linear attention and state-space layers."""

import math

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FORMATS
from tilefuzz.core.op import Op
from tilefuzz.core.tensor import Tensor
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.tensors import offsets, tensors_for

# The typical size of −g. A "weak" decay is 1 in bfloat16.
# With "strong", the decay over a chunk is far below what float32 holds.
_DECAYS = {"none": 0.0, "weak": 1 / 1024, "usual": 1 / 8, "strong": 6.0}


def _gated_delta_rule(case: Case) -> Inputs:
    noise, tokens, heads = Noise(case["seed"]), sum(case["seq_len"]), case["heads"]
    tensors = {
        **dict.fromkeys("qk", Tensor("tokens heads key_dim", structure="unit_rows")),
        "v": Tensor("tokens heads value_dim"),
    }
    if "initial_state" in case.optional:
        tensors["initial_state"] = Tensor("batch heads key_dim value_dim", dtype="float32")
    inputs = tensors_for(case, tensors, tokens=tokens)
    mixed = np.take(
        list(_DECAYS.values()), noise.below("decay", 3, heads) + (noise.below("reset", 16, tokens, heads) == 0)
    )
    g = -np.abs(noise.normal("g", tokens, heads)) * _DECAYS.get(case["decay"], mixed)
    beta = np.full((tokens, heads), 0.5) if case["values"] == "ones" else noise.below("beta", 129, tokens, heads) / 128
    return inputs | {
        "g": g.astype(np.float32),
        "beta": FORMATS[case["dtype"]].encode(beta),
        "cu_seqlens": offsets(case["seq_len"], "int64"),
        "scale": 1 / math.sqrt(case["key_dim"]) if case["scale"] == "default" else case["scale"],
    }


def _causal_conv1d(case: Case) -> Inputs:
    noise, batch = Noise(case["seed"]), case["batch"]
    slots = batch + case["spare_slots"] + 1
    tensors = {"x": Tensor("dim tokens"), "weight": Tensor("dim width"), "states": Tensor("slots dim width-1")}
    tensors |= {"bias": Tensor("dim")} if "bias" in case.optional else {}
    inputs = tensors_for(case, tensors, tokens=sum(case["seq_len"]), slots=slots)
    if case["values"] == "ones":  # or else a state that was not updated would look right
        inputs["states"] = -inputs["states"]
    order = np.argsort(noise.bits("slots", slots - 1), kind="stable") if case["seed"] else np.arange(slots - 1)
    is_padding = (case["padding"] == "some") & (np.arange(batch) % 3 == 2)
    some = noise.below("initial", 2, batch) == 0
    return inputs | {
        "cu_seqlens": offsets(case["seq_len"]),
        "state_indices": np.where(is_padding, -1, slots - 1 - order[:batch]).astype(np.int32),
        "has_initial_state": some if case["initial"] == "some" else np.full(batch, case["initial"] == "all"),
    }


def _selective_state_update(case: Case) -> Inputs:
    step = {"low": None, "high": None} if case.get("dt_softplus") else {"low": 0.0, "high": 8.0}
    tensors = {
        "state": Tensor("batch heads dim state_size"),
        "x": Tensor("batch heads dim"),
        "dt": Tensor("batch heads dim", low=step["low"], high=step["high"]),
        "A": Tensor("heads dim state_size", dtype="float32", low=-16, high=0),
        **dict.fromkeys("BC", Tensor("batch groups state_size")),
        "D": Tensor("heads dim", dtype="float32"),
        "z": Tensor("batch heads dim"),
        "dt_bias": Tensor("heads dim", dtype="float32", low=step["low"], high=step["high"]),
    }
    taken = {
        name: tensor for name, tensor in tensors.items() if name not in ("D", "z", "dt_bias") or name in case.optional
    }
    return tensors_for(case, taken, heads=case["groups"] * case["heads_per_group"])


_BUILDERS = {
    "gated_delta_rule": _gated_delta_rule,
    "causal_conv1d": _causal_conv1d,
    "selective_state_update": _selective_state_update,
}


def inputs_for(op: Op, case: Case) -> Inputs:
    return _BUILDERS[op.name](case)
