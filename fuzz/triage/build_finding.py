"""The words of a finding."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Against, Calling, Finding, Report
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.cache import PLAIN
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.triage.dedup import FailingCase
from tilefuzz.fuzz.triage.diagnose.heat import heat_of
from tilefuzz.fuzz.triage.diagnose.leak import find_leaks, leak_text
from tilefuzz.fuzz.triage.diagnose.suggest_precision import allowance
from tilefuzz.fuzz.triage.minimise import Shrunk
from tilefuzz.targets.frameworks.pallas.tpu_compiler import Listing
from tilefuzz.targets.spec import Spec

_LONGEST_LIST = 12


def value_text(value: Any) -> str:
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"{json.dumps(value[:_LONGEST_LIST], separators=(',', ':'))[:-1]},… {len(value)} in all]"
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list) else str(value)


def case_text(space: Space, case: Case, also: Iterable[str] = ()) -> str:
    """The fields that are not at their plainest."""
    default = Space.of(space.op, space.optional)
    plainest = default.nearest_valid({"dtype": case["dtype"], "batch": case.get("batch", 1)}) or default.simplest()
    shown = [
        name for name, field in space.fields.items()
        if field.headline or name in also or name not in plainest or case[name] != plainest[name]
        or (name == "batch" and case[name] > 1)
    ]  # fmt: skip
    return " ".join(f"{name}={value_text(case[name])}" for name in shown)


def finding(executor: Executor, shrunk: Shrunk, source: str, forced: dict[str, Domain]) -> Finding:
    """Without an id, which the corpus gives."""
    witness = shrunk.witness
    reruns, erratic = _rerun(executor, witness) if shrunk.complete else ("", False)
    device, rival = executor.runner.supervisor.device, executor.rival
    listing = _listing(executor, witness) if device.compile_for and shrunk.complete else ""
    against = (
        Against(rival.executor.spec.name, rival.source, str(rival.executor.runner.supervisor.device)) if rival else None
    )
    report, heat, leaks = _report(executor, witness, reruns, shrunk.complete), None, None
    if shrunk.complete and witness.method == PLAIN and witness.failure.where:
        with contextlib.suppress(Unsupported):
            subject = executor.subject(witness.case)
            heat = heat_of(executor.observe(subject))
            if witness.failure.kind is Kind.READS_DEAD_MEMORY and (leaks := find_leaks(executor, subject)):
                report.leak = leak_text(subject, leaks)
            if witness.failure.kind is Kind.PRECISION:
                report.to_accept = allowance(executor, witness.case)
    return Finding(
        device=str(device), compile_for=device.compile_for, listing=listing, instructions=Listing(listing).counts,
        against=against, calling=calling_of(executor.spec),
        inputs=executor.build(witness.case) if executor.space.op.has_own_inputs else None,
        id="", target=executor.spec.name, kind=witness.failure.kind, case=witness.case, knobs=executor.space.knobs,
        before=list(witness.method.before), source=source, forced=forced, shrunk=shrunk.complete,
        flaky=erratic or witness.method.repeats > 1, cases=1, shrink_calls=shrunk.calls,
        precision=executor.runner.precision, conventions=executor.spec.conventions, metrics=witness.failure.metrics,
        neighbours=witness.trigger.to_json(witness.case), report=report, heat=heat, leaks=leaks.slots if leaks else {},
    )  # fmt: skip


def calling_of(spec: Spec) -> Calling:
    return Calling(spec.declared_as, spec.framework, spec.parameters, spec.layout, spec.inplace, spec.atomics)


def _listing(executor: Executor, witness: FailingCase) -> str:
    executor.runner.wants_listing = True
    try:
        return (
            "" if witness.failure.slow_to_repeat else executor.observe(executor.subject(witness.case)).outcome.listing
        )
    except Unsupported:
        return ""
    finally:
        executor.runner.wants_listing = False


def _report(executor: Executor, witness: FailingCase, reruns: str, final: bool) -> Report:
    failure, trigger = witness.failure, witness.trigger
    cures = []
    for name in witness.case:
        near = [each[name] for each in (trigger.essential, trigger.passes_above, trigger.contents) if name in each]
        passing = [each[name] for each in near if each not in trigger.failing_otherwise]
        if passing:
            cures.append(f"{name}={' or '.join(map(value_text, passing))}")
    cause = failure.cause
    if failure.kind is Kind.PRECISION:
        cause = "weaker arithmetic than declared would explain it. If that is by design, declare it with precision="
    return Report(
        smallest=case_text(executor.space, witness.case, trigger.relevant),
        cause=cause,
        where=failure.where,
        worst=failure.worst,
        results=pair.side_by_side(executor, executor.subject(witness.case), failure)
        if executor.rival and final
        else "",
        fails_if=_rule_text(witness),
        passes_if=", or ".join(cures),
        no_effect=", ".join(trigger.no_effect),
        memory=reruns,
        ran_on=f"{executor.ran_on}, {executor.version}",
        log=failure.log,
    )


def _rule_text(witness: FailingCase) -> str:
    case, trigger = witness.case, witness.trigger
    if not trigger.condition:
        return ""
    # Where the contents matter, a limit on a size may only say where they happen to hold the bad value.
    tried = f"on all {trigger.condition.cases} cases tried"
    if case["seed"] or "values" in trigger.contents:
        tried += f" with values={case['values']}"
    if case["seed"]:
        tried += f" seed={case['seed']}"
    return f"{trigger.condition}  ({tried})"


def _rerun(executor: Executor, witness: FailingCase) -> tuple[str, bool]:
    """Calls the kernel a few more times. Says what became of memory, and whether the calls differed."""
    if witness.failure.slow_to_repeat or witness.method.before:
        return "", False
    subject = executor.subject(witness.case)
    seen = []
    with contextlib.suppress(Unsupported):
        seen = [executor.observe(subject) for _ in range(3 if witness.method.repeats == 1 else 20)]
    if not seen:
        return "", False
    same = max(sum(executor.agree(one, other) for other in seen) for one in seen)
    parts = []
    if (far := executor.space.op.large_index) and (skipped := far.skipped(witness.case)):
        parts.append(f"after {skipped:,} {far.axis}s of zeros, which indices here leave out")
    elif executor.framework.guarded and all(each.outcome.outputs for each in seen):
        damage = {each.kind for observation in seen for each in observation.outcome.damage}
        parts.append("guards overwritten" if Kind.OUT_OF_BOUNDS in damage else "guards intact")
        parts.append("inputs changed" if Kind.INPUT_MODIFIED in damage else "inputs unchanged")
    return ", ".join([*parts, f"same result {same} of {len(seen)} times"]), same < len(seen)
