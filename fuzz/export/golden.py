"""The answers that go into a folder of golden files."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FORMATS, Array, format_of, numpy_dtype, stored_name
from tilefuzz.core.ops import OPS
from tilefuzz.corpus.golden import Golden
from tilefuzz.corpus.pypto import Naming
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.selection import Selection
from tilefuzz.oracles.verdict import Judge


def judge_of(golden: Golden) -> Judge:
    return Judge(golden.op, golden.inputs, golden.case.optional, golden.precision, golden.conventions)


def _answer(answer: Expected | Selection) -> Array:
    return answer.example() if isinstance(answer, Selection) else answer.value


def golden_outputs(judge: Judge, result_dtype: str | None) -> dict[str, dict[str, Array]]:
    """Returns, for each output, a right answer in its dtype, and for numbers the exact values and their bounds."""
    outputs = {}
    for name, (_, dtype) in judge.buffers.items():
        answer, dtype = judge.answers[name], numpy_dtype(result_dtype) if result_dtype else dtype
        if isinstance(answer, Selection):
            outputs[name] = {"expected": answer.example().astype(dtype)}
            continue
        if judge.op.tensors[name].is_integer or stored_name(dtype) not in FORMATS:
            whole = np.nan_to_num(answer.value).astype(dtype)
            outputs[name] = {"expected": whole, "exact": answer.value, "bound": answer.bound}
            continue
        with np.errstate(all="ignore"):
            stored = format_of(dtype)
            nearest = stored.round(answer.value)
            nearest = np.where(np.abs(nearest) > stored.largest, nearest * np.inf, nearest)
            bound = answer.rounded_to(judge.result_format(name, dtype)).bound
        expected = stored.encode(nearest) if answer.bits is None else answer.bits
        outputs[name] = {"expected": expected, "exact": answer.value, "bound": bound}
    return outputs


def completed(golden: Golden, style: Naming, *, nz: bool) -> tuple[Golden, Judge]:
    """Returns the case in this style, with its expected outputs and bounds."""
    op = golden.op
    optional = [name for name in op.optional if name in (*golden.case.optional, *style.optional)]
    golden = replace(golden, case=Case(op.name, golden.case, optional), inputs=style.inputs(golden.inputs))

    def solve(other: str, inputs: Inputs) -> Array:
        conventions = OPS[other].resolve_conventions(golden.conventions if other == op.name else {})
        return _answer(Judge(OPS[other], inputs, (), golden.precision, conventions).answers["out"])

    judge = judge_of(golden)
    outputs, extras = golden_outputs(judge, style.result_dtype), style.extras(golden.inputs, solve)
    return replace(golden, outputs=outputs, stems=style.stems, extras=extras, nz=nz), judge
