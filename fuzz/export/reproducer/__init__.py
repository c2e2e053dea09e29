"""A script that shows a finding to somebody who has the kernel, but not tilefuzz."""

import inspect
import os
import pprint
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.core.field import TORCH_COMPILE, TRITON_CONFIG
from tilefuzz.core.flush import End
from tilefuzz.core.formats import HIFLOAT8, Array, decoded, numpy_dtype
from tilefuzz.core.large_index import elements_before
from tilefuzz.core.layout import Layout
from tilefuzz.core.op import EXAMPLE, Op
from tilefuzz.core.strides import place, style_for
from tilefuzz.corpus import tensors
from tilefuzz.corpus.files import write_atomically
from tilefuzz.corpus.finding import Calling, Finding
from tilefuzz.fuzz.execute.prepared import POISONED, Fill, PreparedCase
from tilefuzz.fuzz.export.reproducer import parts
from tilefuzz.fuzz.reporting import text
from tilefuzz.fuzz.reporting.terminal import printable
from tilefuzz.oracles.compare import error_ratio
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.selection import Ranking, Selection
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build_inputs
from tilefuzz.targets import adapters
from tilefuzz.targets.frameworks import autotuning, torch_compile, without_gpu
from tilefuzz.targets.worker.sources import parts_of

SCRIPT, DATA = "repro.py", "repro.safetensors"
_FLAKY_REPEATS = 100
_WRAPPERS = {
    TORCH_COMPILE: (torch_compile, torch_compile.with_torch_compile),
    TRITON_CONFIG: (autotuning, autotuning.with_chosen_config),
}
_NOT_ALONE: dict[str, str] = {
    Kind.MISMATCH: "a mismatch takes two kernels",
    Kind.RACE: "it takes the interpreter's race detector to see it",
}


def _judged_by_another(judge: Judge) -> dict[str, str]:
    """Returns the outputs whose right values follow from a choice in another output, with that output's name."""
    answers = {name: answer for name, answer in judge.answers.items() if isinstance(answer, Expected)}
    return {name: answer.given[0] for name, answer in answers.items() if answer.given}


def why_not(finding: Finding, calling: Calling | None, judge: Judge) -> str | None:
    """Returns why a finding can have no reproducer, or None if it can."""
    if calling is None:
        return "the finding does not say how its kernel is called. Name the kernel with --target"
    if calling.framework == "pypto" and finding.ran_on.is_interpreted:
        return "it takes tilefuzz to run PyPTO's interpreter. Use `tilefuzz replay`"
    if calling.framework not in parts.FRAMEWORKS:
        return "the kernel is a program, which reads these very files"
    if finding.kind is Kind.COMPILE_ERROR and finding.compile_for:
        return f"it takes --compile-for {finding.compile_for} to see it. Use `tilefuzz replay`"
    if elements_before(finding.case["strides"]):
        return "the files hold only the ends of its huge tensors. Use `tilefuzz replay`"
    if other := _judged_by_another(judge).get(finding.output or ""):
        return f"it takes the oracle to judge {finding.output} by the kernel's own {other}. Use `tilefuzz replay`"
    return _NOT_ALONE.get(finding.kind)


def write(folder: Path, finding: Finding, judge: Judge, calling: Calling, *, builtin: bool, source: str) -> None:
    """Writes the script and its data into a folder. The script imports `source`, unless it is given another."""
    data: dict[str, Array] = {}
    op, prepared = judge.op, PreparedCase(finding.case, judge)
    ran_on = finding.ran_on
    # A kernel without an autotuner has no use for a configuration.
    knobs = [name for name in finding.knobs if name != TRITON_CONFIG or finding.report.config or finding.case[name]]
    add_call = partial(_add_call, data, calling, knobs)
    earlier_calls = []
    for position, case in enumerate(finding.before):
        earlier = Judge(op, build_inputs(op, case), judge.optional, judge.precision, judge.conventions)
        earlier_calls.append(add_call(f"{position}.", PreparedCase(case, earlier), Fill.POISON))
    is_solution = len(parts_of(finding.source)) > 1
    loader, for_adapters = _loader(op, calling, knobs, builtin=builtin, is_solution=is_solution)
    judged_alone = [name for name in judge.buffers if name not in _judged_by_another(judge)]
    record = {
        **for_adapters,
        "source": parts_of(source) if is_solution else source,
        "source_from_here": "" if is_solution else os.path.relpath(source or ".", folder),
        "kernel": calling.name,
        "device": ran_on.device if ran_on.device in ("cuda", "npu") else "cpu",
        "interpret": ran_on.is_interpreted,
        "call": add_call("", prepared, Fill.POISON),
        "zeroed_call": add_call("zeroed.", prepared, Fill.ZERO) if prepared.dead else None,
        "earlier_calls": earlier_calls,
        "guard_byte": prepared.fill_bytes(POISONED).float_guard,
        "atomics": calling.atomics,
        "repeats": _FLAKY_REPEATS if finding.flaky or finding.kind is Kind.NONDETERMINISTIC else 1,
        # Another output may have a bug of its own on the same case, which has a finding of its own.
        "checked": [finding.output] if finding.output in judge.buffers else judged_alone,
        **_add_outputs(data, judge, calling),
    }
    prepare = ""
    if finding.kind is Kind.UNWRITTEN_OUTPUT:
        prepare = parts.POISON_ALLOCATIONS[calling.framework]
    elif flush := finding.flush:
        gap, (name,) = calling.readable_padding + flush.slack, flush.unmapped or ()
        record["flush"] = name, flush.end is End.LAST, gap, flush.alignment
        prepare = parts.UNMAPPED_PAGE
    elif finding.kind is Kind.HANG:
        prepare = f"faulthandler.dump_traceback_later({max(2 * (finding.timeout or 30.0), 5.0)}, exit=True)\n"
    checks = {parts.SELECTION if isinstance(answer, Selection) else parts.VALUES for answer in judge.answers.values()}
    # Text from the finding goes in only as comment lines and as literals.
    report = printable(text.finding_text(finding, finding.seen, finding.cases, finding.source, None))
    encoded = tensors.encode({name: np.asarray(array, order="C") for name, array in data.items()})
    used = {array.dtype.name for array in data.values()}
    script = Template(files(__name__).joinpath("script.py.in").read_text(encoding="utf-8")).substitute(
        report="\n".join(f"# {line}" for line in report.splitlines()),
        case=pprint.pformat(record, width=160, sort_dicts=False, compact=True),
        dtypes=repr({code: name for code, name in tensors.DTYPES.items() if name in used}),
        framework=parts.FRAMEWORKS[calling.framework],
        loader=loader,
        check="\n".join(sorted(checks)),
        prepare=prepare,
    )
    try:
        write_atomically(folder / DATA, encoded)
        write_atomically(folder / SCRIPT, script.encode())
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def _loader(
    op: Op, calling: Calling, knobs: list[str], *, builtin: bool, is_solution: bool
) -> tuple[str, dict[str, Any]]:
    """Returns the code that gets the kernel, and what that code reads from the script's record."""
    if builtin or is_solution:
        return parts.BUILT_IN_KERNEL if builtin else parts.SOLUTION, {}
    wrappers = "".join(
        f"\n{inspect.getsource(module)}\nkernel = {wrap.__name__}(kernel)"
        for knob, (module, wrap) in _WRAPPERS.items()
        if knob in knobs and knob in calling.parameters
    )
    forward = op.forward if op.forward and op.gradients and op.gradients.with_forward else None
    if not forward and EXAMPLE not in op.presets:
        return parts.OWN_KERNEL + wrappers, {}
    in_place = op.results_in_place(calling.inplace)
    record: dict[str, Any] = {"returned": [name for name in (forward or op).results if name not in in_place]}
    code = inspect.getsource(adapters) + parts.OWN_KERNEL + wrappers
    if forward and op.gradients:
        record |= {
            "framework": calling.framework,
            "cotangents": op.gradients.cotangents,
            "gradients": op.gradients.inputs,
        }
        code += parts.WITH_BACKWARD
    if calling.framework == "triton":  # its wrapper, or its example, may ask for a GPU
        code = inspect.getsource(without_gpu) + "\npretend_to_have_a_gpu()\n" + code
    return code, record


def _add_call(
    data: dict[str, Array], calling: Calling, knobs: list[str], prefix: str, prepared: PreparedCase, dead: Fill
) -> dict[str, Any]:
    """Adds a call's tensors to `data`. Returns the key, dtype, shape, strides and offset of each, and its scalars."""
    op, case = prepared.op, prepared.case
    optional = [name for name in op.optional if name in calling.parameters]
    inputs = op.with_neutral_arguments(prepared.inputs(dead), optional)
    arrays, scalars = tensors.split({name: value for name, value in inputs.items() if name in calling.parameters})
    forms: dict[str, tuple[str, np.dtype[Any], tuple[int, ...]]] = {}
    shapes = {name: shape for name, (shape, _) in prepared.judge.buffers.items()}
    for name, (shape, dtype) in op.buffers(inputs, optional, shapes).items():
        if name in calling.parameters and name not in inputs:
            forms[name] = "", dtype, calling.layout.get(name, Layout()).shape(shape, dtype.itemsize)
    for name, array in arrays.items():
        data[prefix + name] = laid_out = calling.layout.get(name, Layout()).apply(array)
        forms[name] = prefix + name, array.dtype, laid_out.shape
    placed = {}
    for name, (key, dtype, shape) in forms.items():
        read_only = None if name in op.results_in_place(calling.inplace).values() else arrays.get(name)
        placement = place(shape, style_for(op, case, name, read_only, calling.layout.get(name)))
        placed[name] = key, dtype.name, shape, placement.strides, placement.offset
    labels = {name: case[name] for name in knobs if name in calling.parameters}
    return {"tensors": placed, "scalars": scalars, "knobs": labels}


def _add_outputs(data: dict[str, Array], judge: Judge, calling: Calling) -> dict[str, Any]:
    """Adds what is right for each output to `data`. Returns the argument that holds each, its shape and its dtypes."""
    holders, shapes, dtypes = {}, {}, {}
    updated_arguments = judge.op.results_in_place(calling.inplace)
    for name, (shape, dtype) in judge.buffers.items():
        holder = updated_arguments.get(name, name)
        layout, answer = calling.layout.get(holder, Layout()), judge.answers[name]
        holders[name] = holder if holder in calling.parameters else ""
        shapes[name] = layout.shape(shape, dtype.itemsize)
        if layout.order:
            data[f"{name}.order"] = layout.undo(np.arange(np.prod(shapes[name])).reshape(shapes[name]), shape)
        allowed = list(map(numpy_dtype, judge.op.output_dtypes(name, judge.inputs)))
        dtypes[name] = [dtype.name for dtype in allowed]
        if isinstance(answer, Selection):
            if isinstance(answer, Ranking):
                data[f"{name}.order"] = answer.order
                if answer.is_ordered:
                    data[f"{name}.least"], data[f"{name}.most"] = answer.score_range
            certain, possible = answer.certain_and_possible()
            data |= {f"{name}.certain": certain.astype(np.uint8), f"{name}.possible": possible.astype(np.uint8)}
            continue
        for dtype in allowed:
            data |= {f"{name}.{dtype.name}.{key}": array for key, array in _bounds(judge, name, answer, dtype).items()}
        if HIFLOAT8.dtype in allowed and not judge.op.tensors[name].is_integer:
            data["hifloat8"] = decoded(np.arange(256, dtype=np.uint8))
    return {"outputs": holders, "shapes": shapes, "dtypes": dtypes}


def _bounds(judge: Judge, name: str, answer: Expected, dtype: np.dtype[Any]) -> dict[str, Array]:
    """Returns the arrays by which the script judges an output of this dtype."""
    format, shape = judge.result_format(name, dtype), answer.value.shape
    specials = np.array([np.nan, np.inf, -np.inf, format.largest, -format.largest])
    with np.errstate(all="ignore"):
        expected = answer.rounded_to(format)
        overflow = judge.float8_overflow
        allowed = [error_ratio(np.full(shape, got, np.float32), expected, format, overflow) <= 1 for got in specials]
    answers = [expected, *expected.others]
    return {
        # An infinite bound accepts any number, even where the exact result is none.
        "exact": np.stack([np.where(right.bound == np.inf, 0.0, right.value) for right in answers]),
        "below": np.stack([right.bound if right.under is None else right.under for right in answers]),
        "above": np.stack([right.bound for right in answers]),
        "specials": specials,
        "special_allowed": np.stack(allowed).astype(np.uint8),
    } | ({"bits": expected.bits} if expected.bits is not None and expected.bits.dtype == dtype else {})
