"""From a case to the arguments of a kernel call."""

from collections.abc import Callable

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import Array, format_of
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import refuse_if_too_large
from tilefuzz.core.strides import place, style_for
from tilefuzz.strategies.dense import attention_inputs
from tilefuzz.strategies.noise import Noise
from tilefuzz.strategies.paged import paged_attention_inputs, paged_mla_inputs
from tilefuzz.strategies.rows import softmax_inputs

# Large findings are saved as a case and a digest, so the bits that a case gives are part of the corpus
# format. A change to them needs a new version here, with the old recipes kept for old findings.
RECIPE_VERSION = 1

_BUILDERS: dict[str, Callable[[Case], Inputs]] = {
    "paged_attention": paged_attention_inputs,
    "paged_mla": paged_mla_inputs,
    "attention": attention_inputs,
    "softmax": softmax_inputs,
}


def materialise(case: Case) -> Inputs:
    """The arguments for a case, by name: numpy arrays and Python scalars.

    Dead memory holds the case's poison. An `lse` buffer, if the case has one, holds NaN.
    """
    if not isinstance(case, Case):
        raise UsageError(f"materialise takes a case from tilefuzz.strategies.cases, not {type(case).__name__}.")
    inputs = build(case)
    for name, (shape, dtype) in OPS[case.op].output_specs(inputs, case.optional).items():
        if name != "out":
            inputs[name] = np.full(shape, np.nan, dtype)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and (style := style_for(case, name)) != "contiguous":
            placement = place(value.shape, style)
            gaps = np.full(placement.span * value.itemsize, 0xFF, np.uint8)
            inputs[name] = placement.view(gaps, 0, value.dtype)
            inputs[name][...] = value
    return inputs


def build(case: Case) -> Inputs:
    """The inputs proper, contiguous and in the op's own axis order."""
    op = OPS[case.op]
    refuse_if_too_large(op, case, "this case")
    inputs = _BUILDERS[case.op](case)
    for name, mask in op.dead(inputs).items():
        fill_dead(inputs[name], mask, case["poison"])
    return inputs


def fill_dead(array: Array, dead: Array, poison: str) -> None:
    """Overwrites the slots of `array` that `dead` marks."""
    raw = array.view(f"u{array.itemsize}")  # numpy moves plain integers much faster than ml_dtypes
    if poison in ("zeros", "nan"):
        raw[dead] = 0 if poison == "zeros" else np.iinfo(raw.dtype).max >> 1
        return
    count = int(dead.sum())
    pattern = Noise(0).normal("poison", min(count, 61), int(np.prod(array.shape[dead.ndim :])))
    if poison == "huge":
        pattern = np.copysign(np.float32(format_of(array.dtype).largest), pattern)
    rows = pattern.astype(array.dtype).view(raw.dtype).reshape(len(pattern), *array.shape[dead.ndim :])
    raw[dead] = rows[np.arange(count) % len(rows)]
