"""Inputs for rotary embeddings, and for a residual sum with its norm."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FORMATS, decoded
from tilefuzz.core.op import Op
from tilefuzz.core.ops.layers import rotary_dim
from tilefuzz.core.tensor import Tensor
from tilefuzz.strategies.ops.rows import norm_inputs
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.tensors import tensors_for


def _rope(case: Case) -> Inputs:
    noise, count, tokens = Noise(case["seed"]), case["positions"], case["tokens"]
    tensors = {"q": Tensor("tokens kv_heads*group head_dim"), "k": Tensor("tokens kv_heads head_dim")}
    # Points on the circle from the tangent of half their angle, since sines differ between machines.
    t = noise.normal("angle", count, rotary_dim(case) // 2).astype(np.float64)
    table = np.concatenate([1 - t * t, 2 * t], 1) / np.tile(1 + t * t, 2)
    positions = noise.below("positions", count, tokens)
    positions[-1] = count - 1
    return tensors_for(case, tensors) | {"positions": positions, "cos_sin": FORMATS[case["dtype"]].encode(table)}


def _add_rms_norm(case: Case) -> Inputs:
    """Splits the input of a norm into two unequal parts, so that their sum follows the recipe."""
    inputs, format = norm_inputs(case), FORMATS[case["dtype"]]
    total = decoded(inputs["x"])
    x = format.encode(
        total * (1 + Noise(case["seed"]).below("share", 3, *total.shape) * (case["values"] != "ones")) / 8
    )
    return inputs | {"x": x, "residual": format.encode(total - decoded(x))}


def inputs_for(op: Op, case: Case) -> Inputs:
    return {"rope": _rope, "add_rms_norm": _add_rms_norm}[op.name](case)
