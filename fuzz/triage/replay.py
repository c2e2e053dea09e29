"""Running saved findings again, on their own target or on another of the same op."""

import math
import time
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.ops import find_op
from tilefuzz.core.ops.declared import is_same_op
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.cache import PLAIN, ReproSteps, attempt
from tilefuzz.fuzz.execute.executor import RECIPES, CallResult, Executor, PreparedCase
from tilefuzz.fuzz.triage.build_finding import value_text
from tilefuzz.fuzz.triage.minimise import FLAKY, after_earlier_calls
from tilefuzz.targets.spec import Spec

_CALLS_FOR_A_RATE = 40
_QUICK_SECONDS = 0.25


class Status(StrEnum):
    FAILING = "failing"
    FIXED = "fixed"
    FLAKY = "flaky"
    COULD_NOT_RUN = "could not run"


@dataclass(frozen=True)
class Replayed:
    finding: Finding
    target: str
    status: Status
    failure: Failure | None = None
    note: str = ""
    ran_on: str = ""
    results: str = ""  # of both kernels of a pair
    rate: float | None = None  # the share of calls on which a flaky one fails

    @property
    def has_stale_mark(self) -> bool:
        return bool(self.finding.known) and self.status is Status.FIXED and self.target == self.finding.target

    @property
    def known(self) -> bool:
        """A mark covers the fault that was marked, on the kernel that had it."""
        own = self.failure is not None and is_saved_failure(self.failure, self.finding)
        return bool(self.finding.known) and own and self.target == self.finding.target


def method_for(finding: Finding) -> ReproSteps:
    return ReproSteps(before=tuple(finding.before)) if finding.before else FLAKY if finding.flaky else PLAIN


def space_for(spec: Spec, finding: Finding) -> Space:
    """A case found with --force-where stays runnable on the target that it was forced on."""
    space = spec.space
    forced = {name: each for name, each in finding.forced.items() if name in space.fields}
    names = (finding.target, finding.against and finding.against.target)
    return space.where(forced) if spec.name in names else space


def failures_now(executor: Executor, subject: PreparedCase, finding: Finding, method: ReproSteps) -> list[Failure]:
    """The case's failures, with the one that was saved first. Raises Unsupported."""
    found = attempt(executor, subject, method)
    if not found and finding.kind == Kind.MISMATCH and executor.rival:
        pair.rival_call(executor, subject)  # the two agree only if the other ran at all
    if found and method.before:
        found = [after_earlier_calls(executor, subject, method) or found[0]]
    # A fault was called wrong-value if any values made it gross, even if the simplest ones do not.
    if finding.kind == Kind.WRONG_VALUE:
        found = [replace(each, kind=Kind.WRONG_VALUE) if each.kind is Kind.PRECISION else each for each in found]
    return sorted(found, key=lambda each: each.kind != finding.kind)


def is_saved_failure(failure: Failure, finding: Finding) -> bool:
    is_covered = finding.covers(failure.kind, failure.cause, failure.worst, failure.metrics)
    return is_covered or (finding.flaky and not finding.known)


def adapt(executor: Executor, case: Case, inputs: Inputs, knobs: list[str]) -> PreparedCase:
    """The same inputs as a call of this target. Raises Unsupported if it does not take them."""
    space, inputs = executor.space, dict(inputs)
    if not is_same_op(find_op(case.op), space.op):
        raise Unsupported(f"the case is of an op named {case.op} that has other arguments")
    for argument in space.op.arguments:
        name = argument.name
        if name in space.optional and name not in inputs:
            inputs[name] = argument.neutral(inputs)
            if argument.axes and inputs[name] is None:
                raise Unsupported(f"this target needs the argument {name}, which the case lacks")
        elif name in inputs and argument.optional and name not in space.optional:
            if not _same(inputs[name], argument.neutral(inputs)):
                raise Unsupported(f"the case needs the argument {name}, which this target does not take")
            del inputs[name]
    # Another kernel's knobs mean nothing here, and saved tensors stand whatever recipes made them.
    fields = {name: value for name, value in case.items() if name not in knobs or name in space.knobs}
    fields = {name: value for name, value in fields.items() if name not in space.knobs or value in space.domains[name]}
    adapted = space.nearest_valid(fields)
    if outside := [name for name in space.outside(fields) if name != "seed"]:
        listed = "; ".join(f"{name}={value_text(case[name])} is not in {space.domains[name]}" for name in outside[:3])
        raise Unsupported(f"the case is outside this target's domain: {listed}")
    assert adapted is not None
    if not executor.accepts(adapted):
        raise Unsupported("the target's `requires` rejects the case")
    return executor.subject(adapted, inputs)


def _same(value: Any, neutral: Any) -> bool:
    return bool(np.array_equal(value, neutral)) if isinstance(value, np.ndarray) else value == neutral


def replay(executor: Executor, entry: Entry) -> Replayed:
    """Raises UsageError if the saved files are damaged."""
    finding = entry.finding
    inputs = entry.inputs(RECIPES)
    result = Replayed(finding, executor.spec.name, Status.FIXED)
    if reason := executor.why_blind_to(finding):
        return replace(result, status=Status.COULD_NOT_RUN, note=reason)
    try:
        subject = adapt(executor, finding.case, inputs, finding.knobs)
        before = tuple(adapt(executor, each, executor.build(each), finding.knobs).case for each in finding.before)
        method = ReproSteps(repeats=1 if before else 64 if finding.flaky else 3, fresh_worker=True, before=before)
        found = failures_now(executor, subject, finding, method)
        if not (found or before or finding.flaky):
            # A fix may only have made the fault rarer. A quick kernel can afford the calls to tell.
            more = min(64, int(_QUICK_SECONDS / executor.fastest))
            found = failures_now(executor, subject, finding, ReproSteps(repeats=more)) if more > 3 else []
        result = replace(result, ran_on=f"{executor.ran_on}, {executor.version}")
        if finding.against and not executor.rival:
            result = replace(result, note=f"run alone. For the pair, add --against {finding.against.source}")
        if not found:
            return result
        failure = found[0]
        result = replace(result, results=pair.side_by_side(executor, subject, failure) if executor.rival else "")
        is_erratic = finding.flaky or failure.kind is Kind.NONDETERMINISTIC
        if before or failure.slow_to_repeat or failure.kind is Kind.MISMATCH:
            return replace(result, status=Status.FAILING, failure=failure)
        calls = _repeated(executor, subject, math.inf if is_erratic else _QUICK_SECONDS)
    except Unsupported as reason:
        return replace(result, status=Status.COULD_NOT_RUN, note=str(reason))
    bad, outcome = sum(bool(each.failure or each.outcome.damage) for each in calls), "failed"
    if not bad and failure.kind is Kind.NONDETERMINISTIC:
        bad, outcome = sum(not executor.agree(calls[0], each) for each in calls), "differed from the first on"
    # A result that follows dead memory may be within its bound on every call.
    if (bad == len(calls) and outcome == "failed") or not (bad or is_erratic):
        return replace(result, status=Status.FAILING, failure=failure)
    note = f"{outcome} {bad} of {len(calls)} calls ({bad / len(calls):.0%})"
    return replace(result, status=Status.FLAKY, failure=failure, note=note, rate=bad / len(calls))


def _repeated(executor: Executor, subject: PreparedCase, seconds: float) -> list[CallResult]:
    """Enough calls for a rate, or fewer if the first have all failed for this long."""
    calls: list[CallResult] = []
    deadline, is_mixed = time.monotonic() + seconds, False
    while len(calls) < _CALLS_FOR_A_RATE and (is_mixed or len(calls) < 2 or time.monotonic() < deadline):
        calls.append(executor.observe(subject))
        is_mixed |= not executor.agree(calls[0], calls[-1])
    return calls
