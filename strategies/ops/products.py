"""Inputs for the product of two matrices."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import BFLOAT16, FORMATS, WIDE_FLOATS
from tilefuzz.core.op import Op
from tilefuzz.strategies.values.factors import Factors
from tilefuzz.strategies.values.noise import Noise


def inputs_for(op: Op, case: Case) -> Inputs:
    noise, format, m, k, n = Noise(case["seed"]), FORMATS[case["dtype"]], case["m"], case["k"], case["n"]
    factors = Factors(case["values"], noise)
    inputs = {
        "a": factors.left("a", np.arange(m), k, format),
        "b": np.ascontiguousarray(factors.right("b", np.arange(n), k, format).T),
    }
    if "block_k" in case:
        blocks = -(-k // case["block_k"])
        scales = {"a_scale": (m, blocks), "b_scale": (blocks, -(-n // case["block_n"]))}
        return inputs | {name: factors.scales(name, *shape) for name, shape in scales.items()}
    for name, shape in (("a_scale", (m, 1)), ("b_scale", (1, n))):
        if name in case.optional:
            scales_of_all = factors.scales(name, *shape)
            inputs[name] = scales_of_all[0, 0, ...] if case[f"{name[0]}_scaling"] == "per_tensor" else scales_of_all
    if "bias" in case.optional:
        bias = {"ones": np.ones(n), "integers": np.rint(8 * noise.normal("bias", n))}.get(
            case["values"], 4 * noise.normal("bias", n)
        )
        # A kernel for 8-bit inputs may hold it in either 16-bit format.
        inputs["bias"] = (
            format.encode(bias)
            if format.name in WIDE_FLOATS
            else BFLOAT16.round(np.rint(64 * bias) / 64).astype(np.float32)
        )
    return inputs
