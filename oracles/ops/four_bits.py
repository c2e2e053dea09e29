"""Oracles for products of four-bit matrices."""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import decoded, stored_name
from tilefuzz.core.nibbles import AWQ_ORDER, E2M1_VALUES, IN_ORDER, PAIR, unpacked
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops.four_bits import FP4_BLOCKS
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.dot import product, scaled_product
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.ops.products import for_each_element


def _int4_matmul(inputs: Inputs, arithmetic: Arithmetic) -> Expected:
    x, words, group, input = decoded(inputs["x"]), inputs["qweight"], inputs["group_size"], arithmetic.input
    k = x.shape[1]
    is_awq = len(words) == k
    codes = unpacked(words, AWQ_ORDER) if is_awq else unpacked(words.T, IN_ORDER).T
    zeros = (
        for_each_element(unpacked(inputs["zeros"], AWQ_ORDER if is_awq else IN_ORDER), group, k, 0)
        if "zeros" in inputs
        else 8
    )
    weights = (codes - zeros) * for_each_element(inputs["scales"], group, k, 0)
    # Kernels round each weight to the input dtype, on its way into the matrix unit.
    error = np.abs(input.round(weights) - weights)
    transposed = product(weights.T, x.T, arithmetic, a_error=error.T if error.any() else None)
    return transposed.rearranged(np.transpose)


def _fp4_matmul(inputs: Inputs, arithmetic: Arithmetic) -> Expected:
    a, b = (E2M1_VALUES[unpacked(inputs[name], PAIR)] for name in "ab")
    block = FP4_BLOCKS[stored_name(inputs["a_scale"].dtype)]
    a_scale, b_scale = (for_each_element(inputs[f"{name}_scale"], block, a.shape[1], 1) for name in "ab")
    return scaled_product(a, a_scale * inputs.get("alpha", 1.0), b.T, b_scale.T, arithmetic)


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    return {"out": {"int4_matmul": _int4_matmul, "fp4_matmul": _fp4_matmul}[op.name](inputs, arithmetic)}
