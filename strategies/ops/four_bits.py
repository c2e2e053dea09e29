"""Inputs for products of four-bit matrices."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import E8M0, FLOAT16, FORMATS, Array
from tilefuzz.core.nibbles import AWQ_ORDER, IN_ORDER, PAIR, e2m1_codes, packed
from tilefuzz.core.op import Op
from tilefuzz.core.ops.four_bits import FP4_BLOCKS
from tilefuzz.strategies.values.factors import Factors
from tilefuzz.strategies.values.noise import Noise


def _codes(name: str, case: Case, lines: int, one: int, extremes: tuple[int, int]) -> Array:
    """Returns codes [line k], given the code that stands for 1 and those at the two ends of the range."""
    recipe, noise, k = case["values"], Noise(case["seed"]), case["k"]
    if recipe == "ones":
        return np.full((lines, k), one)
    if recipe == "every_code":  # 16 words in a row, along either axis, have every code in each nibble
        line, at = np.arange(lines)[:, None], np.arange(k)
        return np.asarray((line + at + line // 8 + at // 8 + at // 16 + case["seed"]) % 16)
    return (
        np.take(extremes, noise.below(name, 2, lines, k)) if recipe == "extremes" else noise.below(name, 16, lines, k)
    )


def _int4_matmul(case: Case) -> Inputs:
    noise, format, recipe, n = Noise(case["seed"]), FORMATS[case["dtype"]], case["values"], case["n"]
    factors = Factors({"every_code": "integers", "extremes": "normal"}.get(recipe, recipe), noise)
    groups, is_awq = -(-case["k"] // case["group_size"]), case["packing"] == "awq"
    codes = _codes("qweight", case, n, 9, (0, 15))
    # Weights are small, and float16 has no room for scales that differ by more than this.
    scales = np.ldexp(factors.scales("scales", groups, n), 0 if recipe == "ones" else -6)
    inputs = {
        "x": factors.left("x", np.arange(case["m"]), case["k"], format),
        "qweight": packed(codes.T, AWQ_ORDER) if is_awq else np.ascontiguousarray(packed(codes, IN_ORDER).T),
        "scales": format.encode(np.clip(scales, -16, 16) if format is FLOAT16 else scales),
    }
    if "zeros" in case.optional:
        zeros = np.full((groups, n), 8) if recipe == "ones" else noise.below("zeros", 16, groups, n)
        inputs["zeros"] = packed(zeros, AWQ_ORDER if is_awq else IN_ORDER)
    return inputs


def _fp4_matmul(case: Case) -> Inputs:
    noise, format, recipe = Noise(case["seed"]), FORMATS[case["dtype"]], case["values"]
    factors, blocks, inputs = (
        Factors("integers" if recipe == "every_code" else recipe, noise),
        -(-case["k"] // FP4_BLOCKS[format.name]),
        {},
    )
    for name, lines in (("a", case["m"]), ("b", case["n"])):
        codes = _codes(name, case, lines, 2, (7, 15))
        if recipe == "spike" and name == "a":
            codes = e2m1_codes(factors.left(name, np.arange(lines), case["k"], FLOAT16).astype(np.float64))
        scales = np.abs(factors.scales(f"{name}_scale", lines, blocks))
        if recipe == "extremes" and format is not E8M0:  # blocks whose scales have saturated
            scales = np.where(noise.below(f"{name} saturated", 4, lines, blocks) == 0, format.largest, scales)
        elif recipe == "tiny":  # subnormal scales, and blocks of zeros
            is_zero = noise.below(f"{name} zeros", 3, lines, blocks) == 0
            scales = np.where(is_zero, 2.0**-127, np.ldexp(scales, -7))
            codes = codes * ~is_zero.repeat(FP4_BLOCKS[format.name], 1)[:, : case["k"]]
        inputs[name] = packed(codes, PAIR)
        inputs[f"{name}_scale"] = format.encode(format.round(scales.astype(np.float64)))
    return inputs


def inputs_for(op: Op, case: Case) -> Inputs:
    return {"int4_matmul": _int4_matmul, "fp4_matmul": _fp4_matmul}[op.name](case)
