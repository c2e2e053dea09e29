"""Inputs for quantising. Most recipes work on the blocks that share a scale."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FLOAT16, FORMATS, Array, decoded
from tilefuzz.core.nibbles import E2M1
from tilefuzz.core.op import Op
from tilefuzz.core.ops.quantize import block_of
from tilefuzz.strategies.values.logits import Tokens, edges
from tilefuzz.strategies.values.noise import Noise


def _matrix(case: Case) -> Array:
    recipe, noise, format, rows, cols = (
        case["values"],
        Noise(case["seed"]),
        FORMATS[case["dtype"]],
        case["rows"],
        case["cols"],
    )
    x, block, to = (
        noise.normal("x", rows, cols).astype(np.float64),
        block_of(case, cols),
        FORMATS.get(case.get("to"), E2M1),
    )

    def for_each_block(name: str, limit: int) -> Array:
        return noise.below(name, limit, rows, np.arange(cols) // block)

    match recipe:
        case "ones":
            x = np.ones_like(x)
        case "spike":
            x[np.arange(rows), edges(noise, Tokens.of([cols] * rows), None, min(block, 128))] = noise.option(
                "sign", (-64, 64)
            )
        case "negative":
            x = -np.abs(x)
        case "blocks":
            reach = 9 if format is FLOAT16 else 30
            x = np.ldexp(x, for_each_block("size", 2 * reach + 1) - reach)
        case "exact" | "midpoints":
            # Each block starts with the format's largest, so its scale is a power of two, and no division rounds.
            x = to.round(np.clip(x * to.largest / 3, -to.largest, to.largest))
            x = np.clip(x + to.step(x) / 2 * (recipe == "midpoints"), -to.largest, to.largest)
            x = np.ldexp(np.where(np.arange(cols) % block, x, to.largest), for_each_block("size", 5) - 6)
        case "sparse":
            x = x * (for_each_block("zeros", 3) > 0) * (noise.below("zero rows", 3, rows, 1) > 0)
        case "huge":
            x = np.ldexp(x, 14 if format is FLOAT16 else noise.option("size", (60, 20, 100)))
        case "tiny":
            x = np.ldexp(x, format.min_exponent + noise.option("depth", (-2, 3, -6))) * (for_each_block("zeros", 3) > 0)
    return format.encode(x)


def inputs_for(op: Op, case: Case) -> Inputs:
    inputs: Inputs = {"x": _matrix(case)}
    if "global_scale" in case.optional:
        largest = float(np.abs(decoded(inputs["x"])).max()) if case["scheme"] == "nvfp4" else 0.0
        # One that was calibrated on other data may make the scales saturate.
        fitting = 448 * 6 / max(largest, 2.0**-60) * Noise(case["seed"]).option("calibration", (1.0, 1.0, 0.3, 4.0))
        inputs["global_scale"] = float(np.float32(fitting)) if largest else 1.0
    return inputs
