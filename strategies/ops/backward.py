"""Inputs for an op of gradients: those of its forward op, and the cotangents."""

import math

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FLOAT16, FORMATS, Array
from tilefuzz.core.op import Op
from tilefuzz.strategies.inputs import live_inputs
from tilefuzz.strategies.values.noise import Noise


def inputs_for(op: Op, case: Case) -> Inputs:
    assert op.forward and op.gradients
    inputs = live_inputs(op.forward, Case(op.forward.name, case, case.optional))
    shapes = _result_shapes(op, case, inputs)
    for result, name in op.gradients.cotangents.items():
        format = FORMATS[op.tensors[name].dtype or op.forward.output_dtypes(result, inputs)[0]]
        # float16 has no room for the tiny cotangents of a mean over many rows.
        values = _cotangent(case, name, shapes[result] or (1,), -6 if format is FLOAT16 else -20)
        inputs[name] = format.encode(values).reshape(shapes[result])
    return inputs


def _result_shapes(op: Op, case: Case, inputs: Inputs) -> dict[str, tuple[int, ...]]:
    assert op.forward
    if op.declaration is None:
        return {name: shape for name, (shape, _) in op.forward.buffers(inputs, case.optional).items()}
    if op.rebuilds_inputs:
        return {name: tensor.shape(case) for name, tensor in op.declaration.results.items()}
    return op.defined().result_shapes(inputs)


def _cotangent(case: Case, name: str, shape: tuple[int, ...], small_exponent: int) -> Array:
    noise, rows = Noise(case["seed"]), (*shape[:-1], 1)
    x = noise.normal(name, *shape).astype(np.float64)
    match case["cotangent"]:
        case "ones":
            x = np.ones(shape)
        case "positive":
            x = np.abs(x)
        case "one_hot":  # each gradient is then one column of the Jacobian, with no other term to hide an error
            at = [noise.option(f"{name} {axis}", (size - 1, 0, size // 2)) for axis, size in enumerate(shape)]
            x = np.all(np.indices(shape) == np.reshape(at, (-1, *[1] * len(shape))), 0) * 1.0
        case "last_row":
            x = x * (np.arange(math.prod(rows)) == math.prod(rows) - 1).reshape(rows)
        case "sparse":  # as with padding tokens
            x = x * (noise.below(f"row {name}", 3, *rows) > 0)
        case "small":
            x = np.ldexp(x, small_exponent)
        case "wild":
            x = np.ldexp(x, noise.below(f"row {name}", 11, *rows) - 5)
    if x.size and case["cotangent_strides"] == "broadcast":
        x = np.broadcast_to(x.flat[np.abs(x).argmax()], shape)
    elif x.size and case["cotangent_strides"] == "broadcast_rows":
        x = np.broadcast_to(x[..., -1:], shape)
    return np.ascontiguousarray(x)
