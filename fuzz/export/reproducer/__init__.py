"""A script that shows a finding to somebody who has the kernel, but not tilefuzz."""

import os
import pprint
import re
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import HIFLOAT8, Array, decoded, numpy_dtype
from tilefuzz.core.large_index import LARGE_INDEX_STRIDES
from tilefuzz.core.layout import Layout
from tilefuzz.core.strides import place, style_for
from tilefuzz.corpus import tensors
from tilefuzz.corpus.files import write_atomically
from tilefuzz.corpus.finding import Calling, Finding
from tilefuzz.fuzz.execute.executor import Level, PreparedCase, loud_guard
from tilefuzz.fuzz.export.reproducer import parts
from tilefuzz.fuzz.reporting import text
from tilefuzz.fuzz.reporting.terminal import printable
from tilefuzz.oracles.compare import error_ratio
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.selection import Selection
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build

SCRIPT, DATA = "repro.py", "repro.safetensors"
_FLAKY_REPEATS = 100
_NOT_ALONE: dict[str, str] = {
    Kind.MISMATCH: "a mismatch takes two kernels",
    Kind.RACE: "it takes the interpreter's race detector to see it",
}


def why_not(finding: Finding, calling: Calling | None) -> str | None:
    if calling is None:
        return "the finding does not say how its kernel is called. Name the kernel with --target"
    if calling.framework not in parts.FRAMEWORKS:
        return "the kernel is a program, which reads these very files"
    if finding.kind == Kind.COMPILE_ERROR and finding.compile_for:
        return "it takes the TPU compiler to see it"
    if finding.case["strides"] in LARGE_INDEX_STRIDES:
        return "the files hold only the ends of its huge tensors. Use `tilefuzz replay`"
    return _NOT_ALONE.get(finding.kind)


def write(folder: Path, finding: Finding, judge: Judge, calling: Calling, *, builtin: bool) -> None:
    data: dict[str, Array] = {}
    subject, described = PreparedCase(finding.case, judge), partial(_call, data, calling, finding.knobs)
    source, ran_on = finding.source.partition("::")[0], finding.report.ran_on
    calm = replace(judge, inputs=subject.inputs(Level.CALM))
    record = {
        "source": source, "source_from_here": os.path.relpath(source or ".", folder), "kernel": calling.name,
        "device": next((kind for kind in ("cuda", "npu") if ran_on.startswith(kind)), "cpu"),
        "interpret": "Triton interpreter" in ran_on or "Pallas TPU interpreter" in ran_on,
        "call": described("", finding.case, judge),
        "calm_call": described("calm.", finding.case, calm) if subject.dead else None,
        "earlier_calls": [
            described(f"{at}.", case, replace(judge, inputs=build(case, judge.definition)))
            for at, case in enumerate(finding.before)
        ],
        "guard_byte": loud_guard(finding.case), "atomics": calling.atomics,
        "repeats": _FLAKY_REPEATS if finding.flaky or finding.kind == Kind.NONDETERMINISTIC else 1,
        **_outputs(data, judge, calling),
    }  # fmt: skip
    prepare = parts.POISON_ALLOCATIONS[calling.framework] * (finding.kind == Kind.UNWRITTEN_OUTPUT)
    if finding.kind == Kind.HANG:
        waited = re.search(r"after (\d+(?:\.\d+)?) s", finding.report.cause)
        prepare = (
            f"faulthandler.dump_traceback_later({max(2 * float(waited[1]) if waited else 60.0, 5.0)}, exit=True)\n"
        )
    # Text from the finding goes in only as comment lines and as literals.
    report = printable(text.finding_text(finding, finding.seen, finding.cases, finding.source, None))
    encoded = tensors.encode({name: np.ascontiguousarray(each) for name, each in data.items()})
    used = {each.dtype.name for each in data.values()}
    script = Template(files(__name__).joinpath("script.py.in").read_text(encoding="utf-8")).substitute(
        report="\n".join(f"# {line}" for line in report.splitlines()),
        case=pprint.pformat(record, width=160, sort_dicts=False, compact=True),
        dtypes=repr({code: name for code, name in tensors.DTYPES.items() if name in used}),
        framework=parts.FRAMEWORKS[calling.framework],
        loader=parts.BUILT_IN_KERNEL if builtin else parts.OWN_KERNEL,
        check=parts.SELECTION if isinstance(judge.answers[judge.op.results[0]], Selection) else parts.VALUES,
        prepare=prepare,
    )
    try:
        write_atomically(folder / DATA, encoded)
        write_atomically(folder / SCRIPT, script.encode())
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def _call(
    data: dict[str, Array], calling: Calling, knobs: list[str], prefix: str, case: Case, judge: Judge
) -> dict[str, Any]:
    """Each tensor as the kernel gets it: its key in the data, dtype, shape, strides and offset."""
    op, inputs = judge.op, judge.inputs
    optional = [name for name in op.optional if name in calling.parameters]
    inputs = inputs | {each.name: each.neutral(inputs) for each in op.arguments if each.name in {*optional} - {*inputs}}
    arrays, scalars = tensors.split({name: value for name, value in inputs.items() if name in calling.parameters})
    forms: dict[str, tuple[str, np.dtype[Any], tuple[int, ...]]] = {}
    for name, (shape, dtype) in op.output_specs(inputs, optional, judge.shapes).items():
        if name in calling.parameters:
            forms[name] = "", dtype, calling.layout.get(name, Layout()).shape(shape, dtype.itemsize)
    for name, array in arrays.items():
        data[prefix + name] = laid_out = calling.layout.get(name, Layout()).apply(array)
        forms[name] = prefix + name, array.dtype, laid_out.shape
    placed = {}
    for name, (key, dtype, shape) in forms.items():
        placement = place(shape, style_for(case, name))
        placed[name] = key, dtype.name, shape, placement.strides, placement.offset
    labels = {name: case[name] for name in knobs if name in calling.parameters}
    return {"tensors": placed, "scalars": scalars, "knobs": labels}


def _outputs(data: dict[str, Array], judge: Judge, calling: Calling) -> dict[str, Any]:
    """For each output, the argument that holds it, its shape, its dtypes, and in `data` what is right."""
    holders, shapes, dtypes = {}, {}, {}
    for name, (shape, dtype) in judge.specs.items():
        holder = calling.inplace if name == judge.op.results[0] and calling.inplace else name
        layout, answer = calling.layout.get(holder, Layout()), judge.answers[name]
        holders[name], shapes[name] = holder * (holder in calling.parameters), layout.shape(shape, dtype.itemsize)
        if layout.order:
            data[f"{name}.order"] = layout.undo(np.arange(np.prod(shapes[name])).reshape(shapes[name]), shape)
        allowed = [numpy_dtype(each) for each in judge.op.output_dtypes(name, judge.inputs)]
        dtypes[name] = [each.name for each in allowed]
        if isinstance(answer, Selection):
            certain, possible = answer.certain_and_possible()
            data |= {f"{name}.certain": certain.astype(np.uint8), f"{name}.possible": possible.astype(np.uint8)}
            continue
        for each in allowed:
            data |= {f"{name}.{each.name}.{part}": array for part, array in _bounds(judge, name, answer, each).items()}
        if HIFLOAT8.dtype in allowed:
            data["hifloat8"] = decoded(np.arange(256, dtype=np.uint8))
    return {"outputs": holders, "shapes": shapes, "dtypes": dtypes}


def _bounds(judge: Judge, name: str, answer: Expected, dtype: np.dtype[Any]) -> dict[str, Array]:
    format, shape = judge.result_format(name, dtype), answer.value.shape
    specials = np.array([np.nan, np.inf, -np.inf, format.largest, -format.largest])
    with np.errstate(all="ignore"):
        expected = answer.rounded_to(format)
        overflow = judge.conventions.get("float8_overflow", "either")
        allowed = [error_ratio(np.full(shape, each, np.float32), expected, format, overflow) <= 1 for each in specials]
    answers = [expected, *expected.others]
    return {
        # An infinite bound accepts any number, even where the exact result is none.
        "exact": np.stack([np.where(each.bound == np.inf, 0.0, each.value) for each in answers]),
        "below": np.stack([each.bound if each.under is None else each.under for each in answers]),
        "above": np.stack([each.bound for each in answers]),
        "specials": specials,
        "special_allowed": np.stack(allowed).astype(np.uint8),
    } | ({"bits": expected.bits} if expected.bits is not None and expected.bits.dtype == dtype else {})
