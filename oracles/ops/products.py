"""Oracles for the product of two matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import BFLOAT16, FLOAT32, WIDE_FLOATS, Array, decoded
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.dot import scaled_product


def for_each_element(scales: Array, block: int, count: int, axis: int) -> Array:
    """Returns the scale of each of `count` elements along an axis, from those of their blocks."""
    return decoded(scales).take(np.arange(count) // block, axis)


def sampled(inputs: Inputs, part: Inputs, sample: Mapping[str, Array]) -> Inputs:
    """Gives each column of a sample the scales of its block."""
    return (
        {"b_scale": inputs["b_scale"][:, sample["n"] // inputs["block_n"]], "block_n": 1} if "block_n" in inputs else {}
    )


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    a, b = decoded(inputs["a"]), decoded(inputs["b"])
    a_scale, b_scale = (decoded(inputs.get(name, np.ones(()))) for name in ("a_scale", "b_scale"))
    if "block_k" in inputs:
        (k, n), block_k = b.shape, inputs["block_k"]
        a_scale = for_each_element(a_scale, block_k, k, 1)
        b_scale = for_each_element(for_each_element(b_scale, block_k, k, 0), inputs["block_n"], n, 1)
    bias = np.broadcast_to(decoded(inputs["bias"]), (len(a), b.shape[1])) if "bias" in inputs else None
    out = scaled_product(a, a_scale, b, b_scale, arithmetic, bias)
    # A kernel may round the product to its result's dtype, and add the bias only then.
    stored = arithmetic.input if arithmetic.input.name in WIDE_FLOATS else BFLOAT16
    if bias is not None and stored is not FLOAT32:
        before = np.abs(out.value - bias) + out.bound
        out.bound = out.bound + stored.rounding_error(before) * (bias != 0)
    return {"out": out}


def _matmul(a: Any, b: Any, bias: Any = None, a_scale: Any = None, b_scale: Any = None) -> Any:
    out = a @ b
    for scale in (a_scale, b_scale):
        out = out if scale is None else out * scale
    return out if bias is None else out + bias


REFERENCES = {"matmul": _matmul}
