"""`tilefuzz export` and `tilefuzz check`."""

import re
import shlex
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.declaration import Definition
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import decoded, dtype_name
from tilefuzz.core.op import Op
from tilefuzz.core.ops import OPS, find_op
from tilefuzz.core.ops.declared import is_same_op
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Calling, Finding
from tilefuzz.corpus.golden import MANIFEST, Golden
from tilefuzz.corpus.pypto import Naming, naming_for
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.cli.commands import CLEAN, FINDING
from tilefuzz.fuzz.cli.commands.saved import one_entry
from tilefuzz.fuzz.execute.executor import RECIPES
from tilefuzz.fuzz.execute.hosts import BUILTINS, Hosts, Selected
from tilefuzz.fuzz.export import reproducer
from tilefuzz.fuzz.export.golden import completed, judge_of
from tilefuzz.fuzz.reporting import json_records, text
from tilefuzz.fuzz.reporting.terminal import lines, say
from tilefuzz.fuzz.settings import read_settings
from tilefuzz.fuzz.triage.build_finding import calling_of, case_text, value_text
from tilefuzz.oracles.check import read_inputs
from tilefuzz.oracles.compare import ascend_metrics
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build
from tilefuzz.targets.worker.reference_worker import RemoteDefinition


@dataclass(frozen=True)
class Rules:
    """What --precision and --convention change."""

    precision: dict[str, Any]
    conventions: dict[str, Any]

    def apply(self, golden: Golden) -> Golden:
        for name in self.precision.keys() - asdict(golden.precision).keys():
            raise unknown("part of --precision", name, asdict(golden.precision))
        conventions = find_op(golden.case.op).resolve_conventions(golden.conventions | self.conventions)
        return replace(golden, precision=replace(golden.precision, **self.precision), conventions=conventions)


@dataclass(frozen=True)
class Fresh:
    """The options that choose a new case."""

    preset: str | None
    fields: dict[str, Any]
    optional: list[str]

    def case(self, op: Op, also_optional: tuple[str, ...]) -> Case:
        if self.preset is not None and self.preset not in op.presets:
            raise unknown(f"preset of {op.name}", self.preset, op.presets)
        preset = op.presets.get(self.preset or "", {})
        space = Space.for_fields(op, [*self.optional, *also_optional], {**preset, **self.fields})
        given: dict[str, Any] = {}
        for name, written in self.fields.items():
            if isinstance(written, range):
                raise UsageError(f"--set {name} takes values, not a range.")
            field, values = space.field(name), [item for each in written for item in _listed(each)]
            if not field.per and len(values) != 1:
                raise UsageError(f"--set {name} takes one value, not {len(values)}.")
            checked = [field.domain([value])[0] for value in values]
            given[name] = checked if field.per else checked[0]
        wanted = {"values": "normal", "poison": "nan", **preset, **given}
        for name, field in space.fields.items():
            if name in given and isinstance(field.per, str):
                wanted[field.per] = given.get(field.per, len(given[name]))
                wanted[name] = given[name] = given[name] * (wanted[field.per] if len(given[name]) == 1 else 1)
        for field in space.fields.values():
            if field.within and field.per:
                _share_out(wanted, field.name, str(field.per), field.within)
        # Pinning the given fields makes the others give way to the op's rules.
        case = space.where(given).nearest_valid(wanted)
        if changed := [name for name in given if case is None or case[name] != given[name]]:
            rules = "".join(f"; {rule.text}" for rule in op.constraints)
            listed = " ".join(f"{name}={value_text(given[name])}" for name in changed)
            raise UsageError(f"{listed} does not fit the other fields. A list needs one item for each{rules}.")
        assert case is not None
        return case


def _share_out(wanted: dict[str, Any], parts: str, count: str, total: str) -> None:
    """Fills in whichever of a total, its parts and its unused end was left open."""
    if parts not in wanted:
        groups = wanted.get(count, 1)
        wanted[parts] = [(wanted.setdefault(total, groups) - wanted.get("unused_k", 0)) // groups] * groups
    elif total in wanted:
        wanted.setdefault("unused_k", wanted[total] - sum(wanted[parts]))
    else:
        wanted[total] = sum(wanted[parts]) + wanted.get("unused_k", 0)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _warning(judge: Judge) -> str:
    if not judge.vacuous and judge.zeros_pass <= 0.25:
        return ""
    share = f"zeros would pass on {judge.zeros_pass:.0%} of the result"
    return f"this case decides little: {share}. Try other sizes, or other `values`"


class Sources(Hosts):
    """Where kernels, and the references of users' ops, may be imported from."""

    def __init__(self, target: str | None) -> None:
        super().__init__()
        self.target = target

    @cached_property
    def kernels(self) -> list[Selected]:
        arguments = [self.target] if self.target else read_settings().targets
        return [each for argument in arguments for each in self.resolve(argument)]

    def definition(self, selected: Selected) -> Definition | None:
        is_own = selected.spec.space.op.declaration
        return RemoteDefinition(self.supervisor(selected), selected.spec) if is_own else None

    def defining(self, golden: Golden) -> Golden:
        """A user's op is judged by its reference as that is now."""
        op = find_op(golden.case.op)
        if not op.declaration:
            return golden
        if not (selected := next((each for each in self.kernels if is_same_op(each.spec.space.op, op)), None)):
            arguments = ", ".join(each.name for each in op.arguments)
            raise UsageError(f"this needs the reference {op.name}({arguments}). Name a kernel of it with --target.")
        return replace(golden, case=Case(selected.spec.op, golden.case), definition=self.definition(selected))


def export(
    name: str, corpus: Corpus, fresh: Fresh, rules: Rules, folder: Path | None, names: str, nz: bool, sources: Sources
) -> int:
    if names not in ("plain", "pypto"):
        raise unknown("value of --names", names, ["plain", "pypto"])

    def naming(op: str) -> Naming:
        return naming_for(op) if names == "pypto" else Naming({})

    finding, could_be_own = None, name not in OPS and not re.fullmatch(r"[0-9a-f]+|.*/.*", name)
    own = next((each for each in sources.kernels if each.spec.op == name), None) if could_be_own else None
    if name in OPS or own:
        case = fresh.case(find_op(own.spec.op if own else name), naming(name).optional)
        golden = Golden(case, build(case, sources.definition(own) if own else None), Precision(), {})
        name += f"-{fresh.preset}" if fresh.preset else ""
    elif fresh != Fresh(None, {}, []):
        hint = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, OPS, 1))
        raise UsageError(f"--preset, --set and --optional choose a new case of an op, and {name!r} is none.{hint}")
    else:
        try:
            entry = one_entry(corpus, name)
        except UsageError as error:
            raise UsageError(f"{error} For a new case, name an op; `tilefuzz list` shows them.") from None
        finding, name = entry.finding, entry.finding.id
        golden = Golden(finding.case, entry.inputs(RECIPES), finding.precision, finding.conventions)
    calling, builtin = _calling(finding, sources) if finding else (None, False)
    golden = sources.defining(golden)
    saved = rules.apply(golden)
    golden, judge = completed(saved, naming(golden.case.op), nz=nz or names == "pypto")
    op, optional = find_op(golden.case.op), golden.case.optional
    folder = folder or Path(f"golden-{name}")
    manifest = golden.write(folder)
    script = ""
    if finding and (reason := reproducer.why_not(finding, calling)):
        script = f"none, since {reason}"
    elif finding and calling:
        reproducer.write(folder, finding, judge_of(saved), calling, builtin=builtin)
        needs = (
            "tilefuzz, which has the kernel's wrapper" if builtin else "numpy, ml_dtypes, safetensors and the kernel"
        )
        script = (
            f"{shlex.join(['python', str(folder / reproducer.SCRIPT)])}\nneeds {reproducer.DATA} beside it, {needs}"
        )
    inputs, results = (
        "\n".join(f"{each['file']}: {each['dtype']}{each['shape']}" for each in manifest[part].values())
        for part in ("inputs", "outputs")
    )
    target_words = ["--target", sources.target] if op.declaration and sources.target else []
    say(lines(f"Wrote {op.name} to {folder}. {MANIFEST} describes each file.", [
        ("case", case_text(Space.of(op, optional), golden.case)),
        ("inputs", inputs),
        ("scalars", " ".join(f"{key}={value}" for key, value in manifest["scalars"].items())),
        ("note", _warning(judge)),
        ("you write", results),
        ("then run", shlex.join(["tilefuzz", "check", str(folder), *target_words])),
        ("reproducer", script),
    ]))  # fmt: skip
    return CLEAN


def _calling(finding: Finding, sources: Sources) -> tuple[Calling | None, bool]:
    """How the finding's kernel is called, and whether it is a built-in."""
    candidates = sources.kernels if (target := sources.target) else BUILTINS
    name = finding.calling.name if finding.calling else finding.target
    for each in candidates:
        is_named = target or finding.source in ("", name)
        if (each.spec.name, each.spec.op) == (name, finding.case.op) and is_named:
            finding.source = each.address
            return calling_of(each.spec), each.builtin
    if target:
        raise UsageError(f"{target} declares no {finding.case.op} target named {name}. Name the finding's own kernel.")
    return finding.calling, False


def check(
    folder: Path, result: Path | None, dtype: str | None, rules: Rules, sources: Sources, json_path: Path | None
) -> int:
    json_records.check_writable(json_path)
    golden, slots = Golden.read(folder)
    golden = sources.defining(golden)
    op = find_op(golden.case.op)
    first = op.results[0]
    judge = judge_of(rules.apply(replace(golden, inputs=read_inputs(op, golden.inputs))))
    if slots.keys() != judge.specs.keys():
        raise UsageError(f"{folder / MANIFEST} is damaged: its outputs should be {', '.join(judge.specs)}.")
    allowed = op.output_dtypes(first, judge.inputs)
    if dtype and dtype_name(dtype) not in allowed:
        raise unknown(f"--dtype for the result of {op.name}", dtype, allowed)
    slots[first] = replace(
        slots[first], path=result or slots[first].path, dtype=dtype_name(dtype or slots[first].dtype)
    )
    results = {name: slot.read_either(allowed * (name == first)) for name, slot in slots.items()}
    verdicts = []
    for name, got in results.items():
        if problem := judge.misshapen(name, got):
            raise UsageError(f"{folder / MANIFEST} is damaged: {problem}. Export the case again.")
        answer, mismatch, kind = judge.answers[name], judge.mismatch(name, got), None
        if mismatch:
            kind = judge.kind_of(name, got, mismatch)
        with np.errstate(all="ignore"):
            metrics = ascend_metrics(decoded(got), answer) if isinstance(answer, Expected) else {}
        where, worst = (mismatch.where, mismatch.worst) if mismatch else ("", "")
        undecided = not mismatch and bool(_warning(judge))
        verdicts.append(
            {"name": name, "kind": kind, "undecided": undecided, "where": where, "worst": worst, "metrics": metrics}
        )
        path = slots[name].path if slots[name].path.exists() else slots[name].nz_path
        heading = [f"{'FAIL' if kind else 'ok'} {path}", op.name, *([kind] if kind else [])]
        say(lines(" · ".join(heading), [
            ("cause", "weaker arithmetic would explain it on this case; see --precision" * (kind is Kind.PRECISION)),
            ("where", where), ("worst", worst), ("errors", text.metrics_text(metrics)),
            ("undecided", _warning(judge) * undecided),
        ]))  # fmt: skip
    json_records.write(json_path, {"op": op.name, "outputs": verdicts})
    return FINDING if any(each["kind"] for each in verdicts) else CLEAN
