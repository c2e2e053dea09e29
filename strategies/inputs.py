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
from tilefuzz.core.large_index import LARGE_INDEX_STRIDES
from tilefuzz.core.op import Op
from tilefuzz.core.ops import find_op
from tilefuzz.core.space import Space
from tilefuzz.core.strides import place, style_for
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
    if case["strides"] in LARGE_INDEX_STRIDES:
        raise UsageError(f"strides={case['strides']} needs a target. Use `tilefuzz run` or tilefuzz.smoke.")
    op = find_op(case.op)
    inputs = build_inputs(op, case)
    for output in op.outputs:
        if output.name in case.optional:
            shape, dtype = op.buffers(inputs, case.optional)[output.name]
            inputs[output.name] = np.full(shape, np.nan, dtype)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and (style := style_for(op, case, name)) != "contiguous":
            placement = place(value.shape, style)
            gaps = np.full(placement.span * value.itemsize, 0xFF, np.uint8)
            inputs[name] = placement.view(gaps, 0, value.dtype)
            inputs[name][...] = value
    return inputs


def build_inputs(op: Op, case: Case, budget: Budget = DEFAULT_BUDGET) -> Inputs:
    """Returns the arguments of a case, contiguous and in the op's own axis order, with poison in dead memory."""
    budget.check(op.cost(case), "this case")
    inputs = live_inputs(op, case)
    for name, mask in op.dead(inputs).items():
        _fill_dead(inputs[name], mask, case["poison"])
    return inputs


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
