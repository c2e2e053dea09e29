"""Judging anyone's inputs and results inside a Python test."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilefuzz.core.arrays import by_name, to_numpy
from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.formats import FLOAT8S, FORMATS, WIDE_FLOATS, dtype_name, stored_name
from tilefuzz.core.op import Argument, Conventions, Op
from tilefuzz.core.ops import find_op
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.verdict import Judge


def assert_correct(
    op: str | Callable[..., Any],
    inputs: Mapping[str, Any],
    result: object,
    *,
    precision: Precision | None = None,
    conventions: Conventions | None = None,
) -> None:
    """Raises AssertionError unless sound arithmetic could give `result` for these inputs.

    Where such arithmetic could give almost anything, as when rounding decides the largest score, almost
    anything passes.

    Args:
        op: the name of the operation, or a function under `@tilefuzz.op`.
        inputs: its arguments by name, as numpy, torch or jax arrays and Python scalars.
            An optional buffer among them, such as `lse`, is checked as well.
        result: what the kernel returned: a tuple or a dict, if the op has several results.
        precision: the kernel's arithmetic, if weaker than the default.
        conventions: pins points on which correct kernels differ.
    """
    __tracebackhide__ = True
    signature = find_op(op)
    if precision is not None and not isinstance(precision, Precision):
        raise UsageError(f"precision must be a tilefuzz.Precision, not {precision!r}.")
    given = {name: value for name, value in inputs.items() if name not in signature.results}
    given = {name: value for name, value in given.items() if value is not None or signature.declaration}
    optional = [name for name in signature.optional if name in given]
    outputs = by_name(result, signature.results)
    if outputs is None:
        raise AssertionError(f"{signature.name}: wrong-shape: expected the results {', '.join(signature.results)}")
    outputs |= {each.name: given.pop(each.name) for each in signature.outputs if each.name in given}
    pinned = signature.resolve_conventions(conventions)
    judge = Judge(signature, read_inputs(signature, given), optional, precision or Precision(), pinned)
    try:
        assert judge.specs
    except Unsupported as reason:
        raise UsageError(f"{signature.name} cannot judge these inputs: {reason}") from None
    for name, output in outputs.items():
        got = np.atleast_1d(to_numpy(output))
        if problem := judge.misshapen(name, got):
            raise AssertionError(f"{signature.name}: wrong-shape: {problem}")
        if mismatch := judge.mismatch(name, got):
            kind = judge.kind_of(name, got, mismatch)
            raise AssertionError(f"{signature.name}: {kind}\nwhere  {mismatch.where}\nworst  {mismatch.worst}")


def read_inputs(op: Op, given: Mapping[str, Any]) -> Inputs:
    arguments = {argument.name: argument for argument in op.arguments}
    for name in given:
        if name not in arguments:
            raise unknown(f"argument of {op.name}", name, dict.fromkeys([*arguments, *op.optional]))
    if missing := [name for name, each in arguments.items() if not each.optional and name not in given]:
        raise UsageError(f"the inputs of {op.name} lack {', '.join(missing)}.")
    if op.declaration:
        return _read_declared(op.declaration, given)
    inputs = {name: _read_argument(arguments[name], value) for name, value in given.items()}
    dtype = next(field for field in op.fields if field.name == "dtype")
    if op.input_format(inputs).name not in (valid := (*dtype.default, *dtype.opt_in)):
        raise UsageError(f"{op.input_name} must be one of {', '.join(valid)}.")
    for name in inputs.keys() & {"window", "softcap"}:
        if not inputs[name] > 0:
            raise UsageError(f"{name}={inputs[name]} must be positive. For no {name}, pass None.")
    return inputs


def _read_declared(declaration: Declaration, given: Mapping[str, Any]) -> Inputs:
    inputs = dict(given)
    for name, tensor in declaration.tensors.items():
        inputs[name] = array = to_numpy(given[name])
        if not (array.dtype.kind in "ib" if tensor.is_whole else stored_name(array.dtype) in (*WIDE_FLOATS, *FLOAT8S)):
            raise UsageError(f"{name} has dtype {array.dtype}. Cast it to {tensor.dtype or ', '.join(WIDE_FLOATS)}.")
    return inputs


def _read_argument(argument: Argument, value: object) -> Any:
    if argument.name == "to":
        return dtype_name(value)
    array = to_numpy(value)
    if not argument.axes:
        if array.size != 1 or array.dtype.kind in "OUS" or (argument.integer and array.dtype.kind not in "iu"):
            raise UsageError(
                f"{argument.name} must be {'an integer' if argument.integer else 'a scalar'}, not {value!r}."
            )
        return array.item()
    if not array.ndim:
        raise UsageError(f"{argument.name} must be a tensor [{argument.axes}], not a scalar.")
    if argument.integer and not np.issubdtype(array.dtype, np.integer):
        raise UsageError(f"{argument.name} must hold integers, not {array.dtype}.")
    if not argument.integer and stored_name(array.dtype) not in FORMATS:
        raise UsageError(f"{argument.name} has dtype {array.dtype}. Cast it to one of {', '.join(FORMATS)}.")
    return array
