"""`tilefuzz export` and `tilefuzz check`."""

import re
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilefuzz.core.budget import DEFAULT_BUDGET
from tilefuzz.core.case import Case
from tilefuzz.core.errors import UsageError, suggestion, unknown
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import decoded, dtype_name
from tilefuzz.core.op import Op, is_same_op
from tilefuzz.core.ops import BACKWARD_NAMES, OPS, find_op, is_builtin
from tilefuzz.core.precision import PARTS, Precision
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Calling, Finding
from tilefuzz.corpus.golden import MANIFEST, Golden
from tilefuzz.corpus.pypto import Naming, naming_for
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign.trust import was_named
from tilefuzz.fuzz.cli.commands import CLEAN, FINDING
from tilefuzz.fuzz.cli.commands.saved import one_entry
from tilefuzz.fuzz.execute.hosts import BUILTINS, Hosts, Selected
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.export import issue, reproducer
from tilefuzz.fuzz.export.golden import completed, judge_of
from tilefuzz.fuzz.export.new_case import NewCase
from tilefuzz.fuzz.reporting import json_records, text
from tilefuzz.fuzz.reporting.case_text import case_text
from tilefuzz.fuzz.reporting.terminal import lines, say
from tilefuzz.fuzz.settings import read_settings
from tilefuzz.fuzz.triage.build_finding import calling_of
from tilefuzz.oracles.check import read_inputs
from tilefuzz.oracles.compare import ascend_metrics
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build_inputs
from tilefuzz.targets.worker.reference_worker import op_with_code
from tilefuzz.targets.worker.sources import is_file, parts_of

__all__ = ["KernelSources", "NewCase", "Overrides", "check", "export"]


@dataclass(frozen=True)
class Overrides:
    """What --precision and --convention change."""

    precision: dict[str, Any]
    conventions: dict[str, Any]

    def apply(self, golden: Golden) -> Golden:
        for name in self.precision.keys() - set(PARTS):
            raise unknown("part of --precision", name, PARTS)
        conventions = golden.op.resolve_conventions(golden.conventions | self.conventions)
        return replace(golden, precision=replace(golden.precision, **self.precision), conventions=conventions)


class KernelSources(Hosts):
    """Where kernels, and the references of users' ops, may be imported from."""

    def __init__(self, target: str | None = None) -> None:
        super().__init__()
        self.target = target

    @cached_property
    def kernels(self) -> list[Selected]:
        arguments = [self.target] if self.target else read_settings().targets
        return [selected for argument in arguments for selected in self.resolve(argument)]

    def with_code(self, op: Op) -> Op:
        """Returns an op that can be judged. For a user's op, that is as a kernel's file declares it now."""
        if is_builtin(op):
            return op
        for selected in self.kernels:
            if is_same_op(selected.spec.space.op, op):
                return op_with_code(selected.spec, self.supervisor(selected))
        arguments = ", ".join(argument.name for argument in op.arguments)
        raise UsageError(
            f"this needs the reference, {op.name}({arguments}), which is not saved. Name its file with --target."
        )

    def op_named(self, name: str) -> Op | None:
        """Returns the op of this name, if there is one. What looks like an id or a path imports nothing."""
        if name in (*OPS, *BACKWARD_NAMES):
            return find_op(name)
        if re.fullmatch(r"[0-9a-f]+|.*/.*", name):
            return None
        named = (selected.spec.space.op for selected in self.kernels if selected.spec.op == name)
        return next(map(self.with_code, named), None)


def _undecided_text(judge: Judge, output: str) -> str:
    """Returns a warning if a plainly wrong output would pass, and otherwise ""."""
    share = judge.share_that_zeros_pass(output)
    if not judge.count_elements(output).is_mostly_undecided and share <= 0.25:
        return ""
    what = output if len(judge.buffers) > 1 else "the result"
    return f"this case decides little: zeros would pass on {share:.0%} of {what}. Try other sizes, or other `values`"


def export(
    name: str,
    corpus: Corpus,
    new_case: NewCase,
    overrides: Overrides,
    folder: Path | None,
    names: str,
    nz: bool,
    sources: KernelSources,
    *,
    as_issue: bool = False,
) -> int:
    if names not in ("plain", "pypto"):
        raise unknown("value of --names", names, ["plain", "pypto"])

    def naming(op: str) -> Naming:
        return naming_for(op) if names == "pypto" else Naming({})

    if as_issue and (overrides.precision or overrides.conventions):
        raise UsageError("--issue reports a finding as it was judged. Leave out --precision and --convention.")
    finding, calling, is_builtin_kernel = None, None, False
    if op := sources.op_named(name):
        if as_issue:
            raise UsageError(
                f"--issue reports a finding, and {name} is an op. `tilefuzz list` shows the findings' ids."
            )
        case = new_case.case(op, naming(name).optional)
        _check_size(op, case)
        saved = Golden(op, case, build_inputs(op, case), Precision(), {})
        name += f"-{new_case.preset}" if new_case.preset else ""
    elif new_case != NewCase(None, {}, []):
        hint = suggestion(name, list(OPS))
        raise UsageError(f"--preset, --set and --optional choose a new case of an op, and {name!r} is none.{hint}")
    else:
        try:
            entry = one_entry(corpus, name)
        except UsageError as error:
            raise UsageError(f"{error} For a new case, name an op; `tilefuzz list` shows them.") from None
        _check_size(find_op(entry.finding.case.op), entry.finding.case)
        finding, name, inputs = entry.finding, entry.finding.id, entry.inputs(RECIPES)
        if folder is None and not re.fullmatch(r"[\w-]+", name):
            raise UsageError(f"{entry.folder} has the id {name!r}, which is no name for a folder. Give one with --out.")
        calling, is_builtin_kernel = _calling(finding, sources)
        op = sources.with_code(find_op(finding.case.op)).with_result_dtype(calling.result_dtype if calling else None)
        case = Case(op.name, finding.case, finding.case.optional)
        saved = Golden(op, case, inputs, finding.judged_under, finding.conventions)
    saved = overrides.apply(saved)
    golden, judge = completed(saved, naming(op.name), nz=nz or names == "pypto")
    folder = folder or Path(f"golden-{name}")
    manifest = golden.write(folder)
    script = _write_reproducer(folder, finding, saved, calling, is_builtin_kernel, sources, corpus) if finding else None
    if finding and script and as_issue:
        note = _write_issue(folder, finding, saved, script)
        say(lines(f"Wrote a bug report to {folder / issue.FILE}. Read it before you paste it.", [("note", note)]))
        return CLEAN
    inputs_text, outputs_text = (
        "\n".join(f"{file['file']}: {file['dtype']}{file['shape']}" for file in manifest[part].values())
        for part in ("inputs", "outputs")
    )
    target_words = text.target_words(sources.target) if sources.target and not is_builtin(op) else []
    rows = [
        ("case", case_text(Space.of(op, golden.case.optional), golden.case)),
        ("inputs", inputs_text),
        ("scalars", " ".join(f"{key}={value}" for key, value in manifest["scalars"].items())),
        *(("note", _undecided_text(judge, output)) for output in judge.buffers),
        ("you write", outputs_text),
        ("then run", shlex.join(["tilefuzz", "check", str(folder), *target_words])),
        ("reproducer", _reproducer_text(folder, script) if script else ""),
    ]
    say(lines(f"Wrote {op.name} to {folder}. {MANIFEST} describes each file.", rows))
    return CLEAN


def _check_size(op: Op, case: Case) -> None:
    """Raises UsageError for a case that only a sample could judge, since golden files hold every element."""
    DEFAULT_BUDGET.check(replace(op, separable=None), case, "the files of this case")


class _Reproducer(NamedTuple):
    """What became of a finding's standalone script."""

    why_not: str | None  # why there is none
    source: str  # of the kernel
    is_builtin: bool
    is_named: bool  # by the user, and not just by the corpus


def _write_reproducer(
    folder: Path,
    finding: Finding,
    golden: Golden,
    calling: Calling | None,
    builtin: bool,
    sources: KernelSources,
    corpus: Corpus,
) -> _Reproducer:
    """Writes a standalone script if there can be one."""
    judge, source = judge_of(golden), finding.source.partition("::")[0]
    reason = reproducer.why_not(finding, calling, judge)
    if reason or not calling:
        return _Reproducer(reason, source, builtin, is_named=False)
    is_named = builtin or bool(sources.target) or was_named(source, corpus, read_settings())
    reproducer.write(folder, finding, judge, calling, builtin=builtin, source=source if is_named else "")
    return _Reproducer(None, source, builtin, is_named)


def _reproducer_text(folder: Path, script: _Reproducer) -> str:
    """Returns how to run a script, or why there is none."""
    if script.why_not:
        return f"none, since {script.why_not}"
    kernel = [] if script.is_builtin else parts_of(script.source or "KERNEL_FILE")
    command = ["python", str(folder / reproducer.SCRIPT), *kernel]
    has_own_wrapper = script.is_builtin or len(parts_of(script.source)) > 1
    needs = (
        "tilefuzz, which has the kernel's wrapper"
        if has_own_wrapper
        else "numpy, ml_dtypes, safetensors and the kernel"
    )
    return f"{shlex.join(command)}\nneeds {reproducer.DATA} beside it, {needs}"


def _write_issue(folder: Path, finding: Finding, golden: Golden, script: _Reproducer) -> str:
    """Writes the bug report beside the reproducer. Returns what the user should know about it."""
    files = [] if script.is_builtin else [Path(part) for part in parts_of(script.source) if is_file(part)]
    # A corpus cannot have a file copied into a report, or run, on its own say.
    why_no_script = script.why_not or (None if script.is_named else "its kernel was not named with --target")
    if not why_no_script and (missing := next((path for path in files if not path.is_file()), None)):
        why_no_script = f"there is no {missing}. Name the kernel's file with --target"
    return issue.write(folder, finding, golden.inputs, [] if why_no_script else files, why_no_script)


def _calling(finding: Finding, sources: KernelSources) -> tuple[Calling | None, bool]:
    """Returns how the finding's kernel is called, and whether it is a built-in."""
    target, name = sources.target, finding.calling.name if finding.calling else finding.target
    if target or finding.source in ("", name):
        for selected in sources.kernels if target else BUILTINS:
            if (selected.spec.name, selected.spec.op) == (name, finding.case.op):
                finding.source = selected.address
                return calling_of(selected.spec), selected.builtin
    if target:
        raise UsageError(f"{target} declares no {finding.case.op} target named {name}. Name the finding's own kernel.")
    return finding.calling, False


def check(
    folder: Path,
    result: Path | None,
    dtype: str | None,
    overrides: Overrides,
    sources: KernelSources,
    json_path: Path | None,
) -> int:
    """Judges the output files in a folder. `result` and `dtype` stand for those of the op's first result."""
    json_records.check_writable(json_path)
    golden, files = Golden.read(folder)
    op = sources.with_code(golden.op)
    judge = judge_of(overrides.apply(replace(golden, op=op, inputs=read_inputs(op, golden.inputs))))
    if files.keys() != judge.buffers.keys():
        raise UsageError(f"{folder / MANIFEST} is damaged: its outputs should be {', '.join(judge.buffers)}.")
    first = op.results[0]
    allowed = op.output_dtypes(first, judge.inputs)
    if dtype and dtype_name(dtype) not in allowed:
        raise unknown(f"--dtype for the result of {op.name}", dtype, allowed)
    files[first] = replace(
        files[first], path=result or files[first].path, dtype=dtype_name(dtype or files[first].dtype)
    )
    outputs = {name: file.read_either(allowed if name == first else ()) for name, file in files.items()}
    records = []
    for name, verdict in judge.verdicts(outputs).items():
        failure, answer = verdict.failure, judge.answers[name]
        if failure and failure.kind is Kind.WRONG_SHAPE:
            raise UsageError(f"{folder / MANIFEST} is damaged: {failure.cause}. Export the case again.")
        with np.errstate(all="ignore"):
            metrics = ascend_metrics(decoded(outputs[name]), answer) if isinstance(answer, Expected) else {}
        where, worst = (failure.where, failure.worst) if failure else ("", "")
        undecided = "" if failure else _undecided_text(judge, name)
        record = {"name": name, "kind": verdict.kind, "undecided": bool(undecided), "where": where, "worst": worst}
        records.append(record | {"metrics": metrics})
        path = files[name].path if files[name].path.exists() else files[name].nz_path
        heading = f"FAIL {path} · {op.name} · {verdict.kind}" if failure else f"ok {path} · {op.name}"
        cause = (
            "weaker arithmetic would explain it on this case; see --precision" if verdict.kind is Kind.PRECISION else ""
        )
        rows = [("cause", cause), ("where", where), ("worst", worst), ("errors", text.metrics_text(metrics))]
        say(lines(heading, [*rows, ("undecided", undecided)]))
    json_records.write(json_path, {"op": op.name, "outputs": records})
    return FINDING if any(record["kind"] for record in records) else CLEAN
