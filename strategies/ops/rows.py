"""Inputs for ops over the rows of a matrix."""

import math

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FLOAT16, FORMATS, Array, Format
from tilefuzz.core.op import Op
from tilefuzz.strategies.ops.elementwise import operand
from tilefuzz.strategies.values.logits import PROFILES, Tokens, edges, profile, spread
from tilefuzz.strategies.values.noise import Noise


def _matrix(case: Case, x: Array) -> Array:
    return FORMATS[case["dtype"]].encode(x)


def softmax_inputs(case: Case) -> Inputs:
    format = FORMATS[case["dtype"]]
    return {"x": _matrix(case, logits(case["values"], Noise(case["seed"]), case["rows"], case["cols"], format))}


def logits(recipe: str, noise: Noise, rows: int, cols: int, format: Format) -> Array:
    if recipe == "ones":
        return np.ones((rows, cols), np.float32)
    if recipe == "ties":
        return noise.below("x", 3, rows, cols) - 1
    x = noise.normal("x", rows, cols) * spread(recipe, noise)
    top = 13 if format is FLOAT16 else 40
    if recipe == "huge":
        x = np.ldexp(noise.option("sign", (x, -np.abs(x) - 1)), top)
    if recipe == "tiny":
        x = np.ldexp(x, format.min_exponent - 2)
    if recipe == "wild":
        # Rows on very different scales, so that a maximum or a sum shared between rows shows.
        x = np.ldexp(x, noise.below("row", 12, rows)[:, None] - 4) + noise.normal("base", rows, 1) * 256
    if recipe == "nan":
        x[noise.option("row", range(rows)), noise.option("col", range(cols))] = np.nan
    if recipe == "minus_inf":
        # A masked start, as left padding gives. The last column always stays.
        x[np.arange(cols) < noise.below("masked", cols, rows)[:, None]] = -np.inf
    if recipe in PROFILES:
        tile = noise.option("tile", (8, 32, 128))
        x += profile(recipe, noise, Tokens.of([cols] * rows), None, tile).reshape(rows, cols)
    return x


def scores_to_select(case: Case, rows: int, cols: int) -> Array:
    recipe, noise, format = case["values"], Noise(case["seed"]), FORMATS[case["dtype"]]
    if recipe == "few_winners":
        winners = noise.below("winners", noise.option("rarity", (8, 100, 1000)), rows, cols) == 0
        return _matrix(case, winners * (1 + np.abs(noise.normal("x", rows, cols))))
    if recipe == "close":
        steps = noise.below("x", noise.option("steps", (4, 64)), rows, cols)
        return _matrix(case, noise.option("level", (1.0, -1.0)) * (1 + 2 * format.roundoff * steps))
    return _matrix(case, logits(recipe, noise, rows, cols, format))


def topk_inputs(case: Case) -> Inputs:
    return {"x": scores_to_select(case, case["rows"], case["cols"])}


def slice_inputs(case: Case) -> Inputs:
    if case["values"] != "counting":
        return {"x": operand(case, "x")}
    # Wraps at the largest prime below which the dtype holds every integer.
    period = {"float16": 2039, "bfloat16": 251, "float32": 16_777_213}[case["dtype"]]
    return {"x": _matrix(case, (np.arange(case["rows"])[:, None] * 128 + np.arange(case["cols"])) % period)}


def norm_inputs(case: Case) -> Inputs:
    noise, cols = Noise(case["seed"]), case["cols"]
    x = _to_normalise(case, noise, FORMATS[case["dtype"]])
    inputs = {"x": x, "weight": 1 + noise.normal("weight", cols), "bias": noise.normal("bias", cols)}
    if case["values"] == "ones":
        inputs = {name: np.ones_like(array) for name, array in inputs.items()}
    if case.op != "layer_norm":
        del inputs["bias"]
    return {name: _matrix(case, array) for name, array in inputs.items()}


def _to_normalise(case: Case, noise: Noise, format: Format) -> Array:
    recipe, rows, cols = case["values"], case["rows"], case["cols"]
    x = noise.normal("x", rows, cols)
    if recipe == "spike":
        # One element holds most of the row's energy, so losing or repeating it shows however long the row.
        at = edges(noise, Tokens.of([cols] * rows), None, noise.option("tile", (8, 32, 128)))
        x[np.arange(rows), at] = 16 << cols.bit_length() // 2
    elif recipe == "offset":
        # A mean far above the spread, which a variance from E[x²] − E[x]² cannot survive.
        x = x + 2.0 ** (format.bits - noise.option("headroom", (3, 5, 11) if format.bits < 24 else (11, 8, 14)))
    elif recipe == "flat":
        x = np.repeat(x[:, :1] * noise.option("level", (1.0, 100.0, 0.0)), cols, axis=1)
    elif recipe == "ties":
        x = np.rint(x)
    elif recipe == "small":  # where eps matters as much as the values
        x = x * math.sqrt(case["eps"])
    elif recipe == "huge":
        x = np.ldexp(x, 13 if format is FLOAT16 else 40)
    elif recipe == "tiny":
        x = np.ldexp(x, format.min_exponent - 2) * (noise.below("zero", 3, rows, 1) > 0)
    elif recipe == "wild":
        x = np.ldexp(x + noise.normal("base", rows, 1), noise.below("row", 21, rows, 1) - 10)
    return x


_BUILDERS = {
    "softmax": softmax_inputs,
    "log_softmax": softmax_inputs,
    "rms_norm": norm_inputs,
    "layer_norm": norm_inputs,
    "topk": topk_inputs,
    "slice_copy": slice_inputs,
}


def inputs_for(op: Op, case: Case) -> Inputs:
    return _BUILDERS[op.name](case)
