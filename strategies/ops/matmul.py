"""Inputs for the grouped matrix products."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import E8M0, FORMATS, Array, Format
from tilefuzz.core.op import Op
from tilefuzz.core.ops.matmul import mx_rows
from tilefuzz.strategies.values.factors import Factors
from tilefuzz.strategies.values.noise import Noise


def _formats(case: Case, second: str) -> tuple[Format, Format]:
    return FORMATS[case["dtype"]], FORMATS.get(case[second], FORMATS[case["dtype"]])


def _transposed(array: Array) -> Array:
    return np.ascontiguousarray(array.mT)


def grouped_inputs(case: Case) -> Inputs:
    factors, (x_format, w_format) = Factors(case["values"], Noise(case["seed"])), _formats(case, "w_dtype")
    groups, m, k, n = case["groups"], case["m"], case["k"], case["n"]
    columns = (np.arange(groups)[:, None] * 1_000_003 + np.arange(n)).ravel()
    inputs = {
        "x": factors.left("x", np.arange(m), k, x_format),
        "w": _transposed(factors.right("w", columns, k, w_format).reshape(groups, n, k)),
        "group_sizes": np.array(case["group_size"], np.int32),
    }
    scales = {"x_scale": (m,), "w_scale": (groups, n)}
    return inputs | {name: factors.scales(name, *axes) for name, axes in scales.items() if name in case.optional}


def add_quant_inputs(case: Case) -> Inputs:
    noise, (x1_format, x2_format) = Noise(case["seed"]), _formats(case, "x2_dtype")
    factors = Factors(case["values"], noise)
    groups, m, k, n = case["groups"], case["m"], case["k"], case["n"]
    y = noise.normal("y", groups, m, n)
    y = {"ones": np.ones_like(y), "integers": np.rint(8 * y), "tiny": 0 * y}.get(case["values"], y)
    if case["scaling"] == "mx":
        rows = mx_rows(k, groups)
        shapes = {"x1_scale": (m, rows, 2), "x2_scale": (rows, n, 2)}
        scales = {name: E8M0.encode(np.ldexp(1.0, factors.exponents(name, *axes))) for name, axes in shapes.items()}
    else:
        channels = (n,) if case["scaling"] == "per_channel" else ()
        scales = {
            "x1_scale": factors.scales("x1_scale", groups),
            "x2_scale": factors.scales("x2_scale", groups, *channels),
        }
    sizes = np.array(case["group_size"], np.int64)
    return {
        "y": y,
        "x1": factors.left("x1", np.arange(m), k, x1_format),
        "x2": _transposed(factors.right("x2", np.arange(n), k, x2_format)),
        **scales,
        "group_list": sizes if case["group_list_type"] else np.cumsum(sizes),
    }


def inputs_for(op: Op, case: Case) -> Inputs:
    return {"grouped_matmul": grouped_inputs, "add_quant_gmm": add_quant_inputs}[op.name](case)
