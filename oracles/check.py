"""Judging anyone's inputs and results inside a Python test."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilefuzz.core.arrays import by_name, to_numpy
from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.field import Purpose
from tilefuzz.core.formats import FORMATS, Array, dtype_name, stored_name
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops import find_op
from tilefuzz.core.precision import Precision
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec
from tilefuzz.oracles.verdict import Judge


def assert_correct(
    op: str | Callable[..., Any],
    inputs: Mapping[str, Any],
    result: object,
    *,
    precision: Precision | None = None,
    conventions: Conventions | None = None,
) -> None:
    """Raises AssertionError unless sound arithmetic could give `result` for these inputs. It names each wrong output.

    Where such arithmetic could give almost anything, as when rounding decides the largest score, almost
    anything passes. It warns if that is so for most of an output.

    Args:
        op: the name of the operation, or a function under `@tilefuzz.op`.
        inputs: its arguments by name, as numpy, torch or jax arrays and Python scalars.
            An optional buffer among them, such as `lse`, is checked as well.
        result: what the kernel returned: a tuple or a dict, if the op has several results. An argument
            that is updated in place is such a result, and `inputs` has it as it was before.
        precision: the kernel's arithmetic, if weaker than the default.
        conventions: pins points on which correct kernels differ.
    """
    __tracebackhide__ = True
    signature = find_op(op)
    if precision is not None and not isinstance(precision, Precision):
        raise UsageError(f"precision must be a tilefuzz.Precision, not {precision!r}.")
    required = {argument.name for argument in signature.arguments if not argument.optional}
    given = {
        name: value
        for name, value in inputs.items()
        if name in required or (name not in signature.results and value is not None)
    }
    optional = [name for name in signature.optional if name in given]
    outputs = by_name(result, signature.results)
    if outputs is None:
        raise AssertionError(f"{signature.name}: wrong-shape: expected the results {', '.join(signature.results)}")
    outputs |= {
        output.name: given.pop(output.name) for output in signature.outputs if output.name in given.keys() - required
    }
    pinned = signature.resolve_conventions(conventions)
    try:
        judge = Judge(signature, read_inputs(signature, given), optional, precision or Precision(), pinned)
    except Unsupported as reason:
        raise UsageError(f"{signature.name} cannot judge these inputs: {reason}") from None
    messages = []
    verdicts = judge.verdicts({name: np.atleast_1d(to_numpy(got)) for name, got in outputs.items()})
    for name, verdict in verdicts.items():
        if verdict.elements.is_mostly_undecided:
            warnings.warn(
                f"{signature.name}: {verdict.elements.undecided_share:.0%} of {name} is undecided: its bounds are too "
                "wide to refuse a wrong result. Try smaller sizes, milder values or a wider dtype.",
                stacklevel=2,
            )
        if failure := verdict.failure:
            details = f": {failure.cause}" if failure.cause else f"\nwhere  {failure.where}\nworst  {failure.worst}"
            messages.append(f"{signature.name}: {verdict.kind}{details}")
    if messages:
        raise AssertionError("\n".join(messages))


def read_inputs(op: Op, given: Mapping[str, Any]) -> Inputs:
    """Returns a user's arguments as numpy arrays and Python scalars. Raises UsageError if they do not fit the op."""
    arguments = {argument.name: argument for argument in op.arguments}
    for name in given:
        if name not in arguments:
            raise unknown(f"argument of {op.name}", name, dict.fromkeys([*arguments, *op.optional]))
    if missing := [name for name, argument in arguments.items() if not argument.optional and name not in given]:
        raise UsageError(f"the inputs of {op.name} lack {', '.join(missing)}.")
    inputs = {}
    for name, value in given.items():
        spec = arguments[name]
        inputs[name] = _read_tensor(op, spec, value) if isinstance(spec, TensorSpec) else _read_scalar(spec, value)
    return inputs


def _read_tensor(op: Op, spec: TensorSpec, value: object) -> Array:
    array = to_numpy(value)
    if not array.ndim and all(form.strip() for form in spec.axes.split("/")):
        raise UsageError(f"{spec.name} must be a tensor [{spec.axes}], not a scalar.")
    if spec.is_integer:
        if array.dtype.kind not in "iub":
            raise UsageError(f"{spec.name} must hold integers, not {array.dtype}. Cast it to {spec.dtype}.")
        return array
    formats = spec.formats or tuple(FORMATS)
    if stored_name(array.dtype) not in formats:
        raise UsageError(f"{spec.name} has dtype {array.dtype}. Cast it to one of {', '.join(formats)}.")
    if spec.name == op.input_name and not spec.formats:
        field = op.field_for(Purpose.DTYPE)
        if stored_name(array.dtype) not in (valid := (*field.default, *field.opt_in)):
            raise UsageError(f"{spec.name} must be one of {', '.join(valid)}.")
    return array


def _read_scalar(spec: ScalarSpec, value: object) -> Any:
    if spec.kind == "any":
        return value
    if spec.kind == "dtype":
        if (name := dtype_name(value)) not in spec.dtypes:
            raise unknown(f"dtype for `{spec.name}`", name, spec.dtypes)
        return name
    array, wants_integer = to_numpy(value), spec.kind == "integer"
    if array.size != 1 or array.dtype.kind in "OUS" or (wants_integer and array.dtype.kind not in "iu"):
        raise UsageError(f"{spec.name} must be {'an integer' if wants_integer else 'a scalar'}, not {value!r}.")
    if spec.positive and not array.item() > 0:
        hint = f" For no {spec.name}, pass None." if spec.optional else ""
        raise UsageError(f"{spec.name}={array.item()} must be positive.{hint}")
    return array.item()
