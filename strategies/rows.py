"""Inputs for ops over the rows of a matrix."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FLOAT16, FORMATS, Array, Format
from tilefuzz.strategies.noise import Noise
from tilefuzz.strategies.scores import PROFILES, Tokens, profile, spread


def softmax_inputs(case: Case) -> Inputs:
    format = FORMATS[case["dtype"]]
    x = _logits(case["values"], Noise(case["seed"]), case["rows"], case["cols"], format)
    return {"x": x.astype(np.float32, copy=False).astype(format.dtype)}


def _logits(recipe: str, noise: Noise, rows: int, cols: int, format: Format) -> Array:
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
