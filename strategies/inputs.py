"""From a case to the arguments of a kernel call."""

import importlib
from collections.abc import Iterable, Mapping
from functools import cache
from types import ModuleType

import numpy as np

from tilefuzz.core.budget import DEFAULT_BUDGET, Budget
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import E8M0, Array, format_of, raw
from tilefuzz.core.large_index import elements_before
from tilefuzz.core.op import Op
from tilefuzz.core.ops import find_op
from tilefuzz.core.space import Space
from tilefuzz.core.strides import broadcast_axis, place, style_for
from tilefuzz.core.tensor_spec import ScalarSpec
from tilefuzz.strategies.values.noise import Noise

# Large findings are saved as a case and a digest, so the bits that a case gives are part of the corpus
# format. A change to them needs a new version here, with the old recipes kept for old findings.
RECIPE_VERSION = 1


@cache
def _family(name: str) -> ModuleType:
    """Returns a module of `strategies.ops`. Each has `inputs_for(op, case)`, and may have `sweeps(space)`."""
    return importlib.import_module(f"tilefuzz.strategies.ops.{name}")


def sweeps(space: Space) -> Iterable[list[Case]]:
    """Returns the groups of cases that exhaust some part of the op's inputs, if its family has any."""
    family = _family(space.op.family)
    groups: Iterable[list[Case]] = family.sweeps(space) if hasattr(family, "sweeps") else ()
    return groups


def materialise(case: Case) -> Inputs:
    """Returns the arguments for a case, by name: numpy arrays and Python scalars.

    Dead memory holds the case's poison. An optional buffer such as `lse` holds NaN.
    """
    if not isinstance(case, Case):
        raise UsageError(f"materialise takes a case from tilefuzz.strategies.cases, not {type(case).__name__}.")
    if elements_before(case["strides"]):
        raise UsageError(f"strides={case['strides']} needs a target. Use `tilefuzz run` or tilefuzz.smoke.")
    op = find_op(case.op)
    inputs = build_inputs(op, case)
    for output in op.outputs:
        if output.name in case.optional:
            shape, dtype = op.buffers(inputs, case.optional)[output.name]
            inputs[output.name] = np.full(shape, np.nan, dtype)
    for name, value in inputs.items():
        if not isinstance(value, np.ndarray):
            continue
        if (
            style := style_for(op, case, name, None if name in op.output_names(case.optional) else value)
        ) != "contiguous":
            placement = place(value.shape, style)
            gaps = np.full(placement.span * value.itemsize, 0xFF, np.uint8)
            inputs[name] = placement.view(gaps, 0, value.dtype)
            inputs[name][...] = value
    return inputs


def build_inputs(op: Op, case: Case, budget: Budget = DEFAULT_BUDGET) -> Inputs:
    """Returns the arguments of a case, contiguous and in the op's own axis order, with poison in dead memory."""
    budget.check(op, case, "this case")
    inputs = _with_broadcasts(op, case, live_inputs(op, case))
    for name, mask in dead_memory(op, case, inputs).items():
        _fill_dead(inputs[name], mask, case["poison"])
    return _with_broadcasts(op, case, inputs)  # again, since poison need not be the same throughout


def _with_broadcasts(op: Op, case: Case, inputs: Inputs) -> Inputs:
    """Makes each input that the case has broadcast repeat its last entry along that axis."""
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and (axis := broadcast_axis(op, case, name, value.shape)) is not None:
            inputs[name] = value.take([-1] * value.shape[axis], axis)
    return inputs


def dead_memory(op: Op, case: Case, inputs: Inputs) -> dict[str, Array]:
    """Returns a mask for each input that has dead memory. Elements that share an address are dead only if all are."""
    masks = dict(op.dead(inputs))
    for name, mask in masks.items():
        if (axis := broadcast_axis(op, case, name, inputs[name].shape)) is not None and axis < mask.ndim:
            masks[name] = np.broadcast_to(mask.all(axis, keepdims=True), mask.shape)
    return {name: mask for name, mask in masks.items() if mask.any()}


def live_inputs(op: Op, case: Case) -> Inputs:
    """Returns the arguments of a case, before their dead memory is poisoned."""
    inputs: Inputs = _family(op.family).inputs_for(op, case)
    # A scalar that is also a field, and that the family did not translate, is passed as it is.
    for argument in op.arguments:
        if isinstance(argument, ScalarSpec) and argument.name in case:
            inputs.setdefault(argument.name, case[argument.name])
    return inputs


def with_dead_memory(inputs: Inputs, dead: Mapping[str, Array], *, are_zeros: bool) -> Inputs:
    """Returns the inputs with zeros, or else ordinary numbers, in the place of their poison."""
    inputs = dict(inputs)
    for name, mask in dead.items():
        inputs[name] = inputs[name].copy()
        _fill_dead(inputs[name], mask, "zeros" if are_zeros else "noise")
    return inputs


def _fill_dead(array: Array, dead: Array, poison: str) -> None:
    """Overwrites the slots of `array` that `dead` marks."""
    format, bits = format_of(array.dtype), raw(array)  # numpy moves plain integers much faster than ml_dtypes
    if poison in ("zeros", "nan"):
        bits[dead] = 0 if poison == "zeros" else format.nan_code
        return
    count = int(dead.sum())
    pattern = Noise(0).normal("poison", min(count, 61), int(np.prod(array.shape[dead.ndim :])))
    if poison == "huge":
        pattern = np.copysign(np.float32(format.largest), pattern)
    slots = raw(format.encode(np.abs(pattern) if format is E8M0 else pattern))
    bits[dead] = slots.reshape(len(slots), *array.shape[dead.ndim :])[np.arange(count) % len(slots)]
