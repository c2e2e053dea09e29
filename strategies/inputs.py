"""From a case to the arguments of a kernel call."""

from collections.abc import Callable

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Definition
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import E8M0, Array, format_of, raw
from tilefuzz.core.large_index import LARGE_INDEX_STRIDES
from tilefuzz.core.ops import FAMILIES, find_op
from tilefuzz.core.space import refuse_if_too_large
from tilefuzz.core.strides import place, style_for
from tilefuzz.strategies.ops import elementwise, matmul, nsa, rows
from tilefuzz.strategies.ops.attention import attention_inputs
from tilefuzz.strategies.ops.declared import declared_inputs
from tilefuzz.strategies.ops.paged import paged_attention_inputs, paged_mla_inputs
from tilefuzz.strategies.values.noise import Noise

# Large findings are saved as a case and a digest, so the bits that a case gives are part of the corpus
# format. A change to them needs a new version here, with the old recipes kept for old findings.
RECIPE_VERSION = 1

_BUILDERS: dict[str, Callable[[Case], Inputs]] = {
    "paged_attention": paged_attention_inputs,
    "paged_mla": paged_mla_inputs,
    "attention": attention_inputs,
    "grouped_matmul": matmul.grouped_inputs,
    "add_quant_gmm": matmul.add_quant_inputs,
    "softmax": rows.softmax_inputs,
    "log_softmax": rows.softmax_inputs,
    "rms_norm": rows.norm_inputs,
    "layer_norm": rows.norm_inputs,
    "topk": rows.topk_inputs,
    "slice_copy": rows.slice_inputs,
    **{op.name: elementwise.inputs for op in FAMILIES["Elementwise"]},
    "nsa_compress": nsa.compress_inputs,
    "nsa_compress_mlp": nsa.compress_mlp_inputs,
    "nsa_compressed_attention": nsa.compressed_attention_inputs,
    "nsa_block_scores": nsa.block_scores_inputs,
    "nsa_select": nsa.select_inputs,
    "nsa_selected_attention": nsa.selected_attention_inputs,
    "nsa_window_attention": nsa.window_attention_inputs,
    "nsa_gate": nsa.gate_inputs,
    "nsa_gate_simple": nsa.gate_inputs,
    "nsa_combine": nsa.combine_inputs,
    "nsa": nsa.whole_inputs,
}


def materialise(case: Case) -> Inputs:
    """The arguments for a case, by name: numpy arrays and Python scalars.

    Dead memory holds the case's poison. An optional buffer such as `lse` holds NaN.
    """
    if not isinstance(case, Case):
        raise UsageError(f"materialise takes a case from tilefuzz.strategies.cases, not {type(case).__name__}.")
    if case["strides"] in LARGE_INDEX_STRIDES:
        raise UsageError(f"strides={case['strides']} needs a target. Use `tilefuzz run` or tilefuzz.smoke.")
    inputs = build(case)
    for name, (shape, dtype) in find_op(case.op).output_specs(inputs, case.optional).items() if case.optional else ():
        if name in case.optional:
            inputs[name] = np.full(shape, np.nan, dtype)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and (style := style_for(case, name)) != "contiguous":
            placement = place(value.shape, style)
            gaps = np.full(placement.span * value.itemsize, 0xFF, np.uint8)
            inputs[name] = placement.view(gaps, 0, value.dtype)
            inputs[name][...] = value
    return inputs


def build(case: Case, definition: Definition | None = None) -> Inputs:
    """The inputs proper, contiguous and in the op's own axis order."""
    op = find_op(case.op)
    refuse_if_too_large(op, case, "this case")
    if op.has_own_inputs:
        inputs = op.defined_by(definition).inputs(case)
    else:
        inputs = declared_inputs(op.declaration, case) if op.declaration else _BUILDERS[case.op](case)
    # A scalar that is also a field, and that the builder did not translate, is passed as it is.
    for each in op.arguments:
        if not each.axes and each.name in case:
            inputs.setdefault(each.name, case[each.name])
    for name, mask in op.dead(inputs).items():
        fill_dead(inputs[name], mask, case["poison"])
    return inputs


def fill_dead(array: Array, dead: Array, poison: str) -> None:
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
