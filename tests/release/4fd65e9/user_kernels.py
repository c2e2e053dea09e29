"""A user's file, written against the release at 4fd65e9. It must keep working unedited."""

import os
import time

import numpy as np

import tilefuzz

SMALL = {"dtype": ["float16", "float32"], "rows": range(1, 9), "cols": range(1, 200)}
IS_FIXED = "FIXED" in os.environ


def softmax(x):
    weights = np.exp(x.astype(np.float32) - x.astype(np.float32).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@tilefuzz.target(
    "softmax",
    where=SMALL,
    requires=lambda case: case["cols"] != 7,
    layout={"x": "col row"},
    knobs={"tile": [32, 64]},
    precision=tilefuzz.Precision(ulps=8),
    runs_as="a model",
)
def drops_last_column(x, tile, out):
    out[...] = softmax(x.T)
    if len(x) > tile and not IS_FIXED:
        out[:, -1] = 0


@tilefuzz.target("softmax", where=SMALL)
def raises_and_gives_nan(x):
    if len(x) > 5 and not IS_FIXED:
        raise KeyError("too many rows")
    return softmax(x) * np.float32(np.nan if x.shape[1] > 20 and not IS_FIXED else 1)


@tilefuzz.target("add", where=SMALL, inplace="x")
def adds_in_place(x, y):
    if x.shape[1] == 3:
        raise tilefuzz.Unsupported("three columns")
    x[...] = x.astype(np.float32) + y.astype(np.float32)


def even_steps(case, rng):
    return {"steps": 2 * rng.integers(0, 4, case["m"])}


@tilefuzz.custom_op(
    {"x": "m n", "steps": tilefuzz.Tensor("m", dtype="int32", low=0, high=8), "gain": [1, 2]},
    results={"scaled": "m n", "halves": tilefuzz.Tensor("m", dtype="int32")},
    where={"dtype": "float32", "m": range(1, 9), "n": range(1, 65)},
    inputs=even_steps,
)
def scale_and_halve(x, steps, gain):
    return {"scaled": (x * gain, 0 * x), "halves": (steps // 2, 0 * steps)}


@tilefuzz.target(scale_and_halve)
def second_result_wrong(x, steps, gain):
    return x * np.float32(gain), steps // 2 + np.int32(len(x) > 3 and not IS_FIXED)


@tilefuzz.target("softmax", where=SMALL)
def stopped_while_shrinking(x):
    if "HOLD" in os.environ and os.path.exists("tilefuzz-corpus/stopped_while_shrinking"):
        time.sleep(1000)
    y = softmax(x)
    y[:, 50 if not IS_FIXED else 200 :] = 0
    return y


test_in_place = tilefuzz.smoke(adds_in_place, cases=8, seed=1)
