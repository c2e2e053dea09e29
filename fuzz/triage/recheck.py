"""Runs a saved finding's case again. A campaign, `replay`, `shrink` and `prune` all do that through `recheck`."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.op import is_same_op
from tilefuzz.core.ops import find_op
from tilefuzz.core.rate import Rate
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import PreparedCase
from tilefuzz.fuzz.reporting.case_text import value_text
from tilefuzz.fuzz.reporting.results import Replayed, ReplayStatus
from tilefuzz.fuzz.triage.dedup import Decision, same_bug
from tilefuzz.fuzz.triage.dedup.symptoms import symptom_text
from tilefuzz.fuzz.triage.experiments import FLAKY, ReproSteps, follow_steps
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.rates import MOST_CALLS, measure_rate
from tilefuzz.fuzz.triage.reproduce import as_wrong_value, first_call_failures
from tilefuzz.targets.spec import Spec

# The calls that a case must pass to be called fixed: at least the few, and the many if they are quick.
_FEW_CALLS, _MANY_CALLS, _QUICK_SECONDS = 3, 64, 0.25
# For a flaky finding that the first release saved without its rate.
_ASSUMED_RATE = Rate(10, 1000)
_CALLS_IF_SEEN_ONCE = 1000
# How long to wait for a flaky failure to show: in a replay, and at the start of a campaign.
_THOROUGH_SECONDS, _BRIEF_SECONDS = 60.0, 2.0
_RATE_SECONDS = 10.0


@dataclass(frozen=True)
class Rechecked:
    """How a saved case fares now.

    Attributes:
        prepared: the case that was run, which has this target's optional arguments and knobs.
        failures: all that it shows. The saved bug comes first if it is among them.
        decision: whether the first failure is the saved bug, and why. None if the case passes.
        too_few_calls: how many calls passed, if the finding is flaky and so many could have passed by luck.
    """

    prepared: PreparedCase
    steps: ReproSteps
    failures: list[Failure] = field(default_factory=list)
    decision: Decision | None = None
    too_few_calls: int = 0


def space_for(spec: Spec, finding: Finding) -> Space:
    """Returns a target's space, with the domains that --force-where gave if the finding was made on that target."""
    if spec.name not in (finding.target, finding.against and finding.against.target):
        return spec.space
    return spec.space.where({name: domain for name, domain in finding.forced.items() if name in spec.space.fields})


def recheck(
    executor: Executor, finding: Finding, inputs: Inputs, *, or_nearest: bool = False, thorough: bool = False
) -> Rechecked:
    """Runs a finding's saved inputs on a target. Raises Unsupported, with the reason, if that cannot be done.

    Args:
        or_nearest: whether the nearest case in the target's domain may stand in for one that lies outside it.
        thorough: whether to use a fresh worker, and enough calls to say that a case which passes is fixed.
    """
    _check_set_up(executor, finding)
    saved = FailingCase.of(finding)
    # Unless the target has declared other arithmetic since, its bounds are those that the case was found under.
    is_as_declared = (finding.target, finding.precision) == (executor.spec.name, executor.runner.precision)
    precision = finding.judged_under if is_as_declared else executor.runner.precision
    executor.has_overread |= finding.flush is not None
    # The first release judged every case whole, and a sample might miss the elements that were wrong then.
    is_whole = executor.space.op.cost(finding.case) <= executor.space.budget.limit and not finding.is_sampled
    try:
        prepared = executor.prepare(*_adapted(executor, finding, finding.case, inputs), precision, is_whole=is_whole)
    except Unsupported:
        nearest = executor.space.nearest_valid(finding.case) if or_nearest and not finding.before else None
        if nearest is None or not executor.accepts(nearest):
            raise
        prepared = executor.prepare(nearest, precision=precision)
    before = tuple(_adapted(executor, finding, case, executor.build_inputs(case))[0] for case in finding.before)
    steps = replace(saved.steps, before=before)
    run = _thorough_failures if thorough else follow_steps
    failures, calls_before = run(executor, prepared, steps), executor.times.calls
    needed = (finding.rate or _ASSUMED_RATE).calls_to_rule_out
    if finding.flaky and not before and not failures:
        most_calls = min(needed or _CALLS_IF_SEEN_ONCE, MOST_CALLS)
        failures = _rare_failures(executor, prepared, most_calls, _THOROUGH_SECONDS if thorough else _BRIEF_SECONDS)
    if not failures:
        if finding.kind is Kind.MISMATCH:
            executor.call_other(prepared)  # the two agree only if the other runs at all
        calls = steps.repeats + executor.times.calls - calls_before
        could_be_luck = finding.flaky and not before and calls < (needed or math.inf)
        return Rechecked(prepared, steps, too_few_calls=calls if could_be_luck else 0)
    if before:
        failures = first_call_failures(executor, prepared, steps) or failures[:1]
    if finding.kind is not Kind.PRECISION:  # a small error alone is no evidence of rounding
        failures = [as_wrong_value(found) if finding.output in (None, found.output) else found for found in failures]
    decisions = {
        failure: same_bug(saved, FailingCase(prepared.case, failure), is_marked=bool(finding.known))
        for failure in failures
    }
    failures.sort(key=lambda failure: (not decisions[failure], failure.kind is not finding.kind))
    return Rechecked(prepared, steps, failures, decisions[failures[0]])


def _rare_failures(executor: Executor, prepared: PreparedCase, most_calls: int, seconds: float) -> list[Failure]:
    """Calls a kernel until it fails, or calls or time run out."""
    last_call, deadline = executor.times.calls + most_calls, time.monotonic() + seconds
    while executor.times.calls < last_call and time.monotonic() < deadline:
        if failures := follow_steps(executor, prepared, FLAKY):
            return failures
    return []


def _thorough_failures(executor: Executor, prepared: PreparedCase, steps: ReproSteps) -> list[Failure]:
    if steps.before or steps.is_first_call:
        return follow_steps(executor, prepared, steps)
    repeats = max(steps.repeats, _FEW_CALLS)
    if failures := follow_steps(executor, prepared, ReproSteps(repeats, fresh_worker=True)):
        return failures
    # A fix may only have made the bug rarer. A quick kernel can afford the calls to tell.
    affordable = min(_MANY_CALLS, int(_QUICK_SECONDS / executor.times.fastest))
    return follow_steps(executor, prepared, ReproSteps(affordable)) if affordable > repeats else []


def _check_set_up(executor: Executor, finding: Finding) -> None:
    """Raises Unsupported if the finding could not show here, so that it does not pass for fixed."""
    op, runner = find_op(finding.case.op), executor.runner
    if not is_same_op(op, executor.space.op):
        raise Unsupported(f"the case is of an op named {op.name} that has other arguments")
    if problem := executor.space.budget.problem(op, finding.case):
        raise Unsupported(f"its case {problem}")
    if finding.flush and not executor.can_flush(finding.case):
        raise Unsupported("it takes an unmapped page to see it, which only numpy and torch on the CPU can have")
    if finding.kind is Kind.MISMATCH and not (executor.other and executor.other.must_match):
        other = finding.against.source if finding.against else "TARGET"
        raise Unsupported(f"a mismatch needs the other kernel. Name it with --against {other}")
    is_compiled = runner.ran_on.device != "cpu" or runner.device.compile_for or runner.spec.framework == "pypto"
    if finding.kind is Kind.COMPILE_ERROR and not is_compiled:
        raise Unsupported("nothing is compiled for a device here. Use its device, or --compile-for")


def _adapted(executor: Executor, finding: Finding, case: Case, inputs: Inputs) -> tuple[Case, Inputs]:
    """Returns the same problem with this target's optional arguments and knobs. Raises Unsupported if it has none."""
    space = executor.space
    inputs = space.op.with_neutral_arguments(inputs, space.optional)
    for argument in space.op.arguments:
        name = argument.name
        if name in space.optional and argument.axes and inputs[name] is None:
            raise Unsupported(f"this target needs the argument {name}, which the case lacks")
        if name in inputs and argument.optional and name not in space.optional:
            if not _is_equal(inputs[name], argument.neutral(inputs)):
                raise Unsupported(f"the case needs the argument {name}, which this target does not take")
            del inputs[name]
    # Another kernel's knobs mean nothing here.
    fields = {
        name: value
        for name, value in case.items()
        if (value in space.domains[name] if name in space.knobs else name not in finding.knobs)
    }
    # The saved tensors stand, whatever seed made them.
    if outside := [name for name in space.outside(fields) if name != space.seed_field]:
        listed = "; ".join(f"{name}={value_text(case[name])} is not in {space.domains[name]}" for name in outside[:3])
        raise Unsupported(f"the case is outside this target's domain: {listed}")
    adapted = space.nearest_valid(fields)
    assert adapted is not None
    if not executor.accepts(adapted):
        raise Unsupported("the target's `requires` rejects the case")
    return adapted, inputs


def _is_equal(value: Any, neutral: Any) -> bool:
    return bool(np.array_equal(value, neutral)) if isinstance(value, np.ndarray) else value == neutral


def replay(executor: Executor, finding: Finding, inputs: Inputs) -> Replayed:
    """Rechecks a finding thoroughly, and for a case that fails only sometimes, measures how often."""
    try:
        rechecked = recheck(executor, finding, inputs, thorough=True)
        result = Replayed(finding, executor.spec.name, ReplayStatus.FIXED, ran_on=str(executor.runner.ran_on))
        if rechecked.too_few_calls:
            before = f"It was {finding.rate}" if finding.rate and finding.rate.failures == 1 else "It is rare"
            note = f"not seen in {rechecked.too_few_calls:,} calls. {before}, so that does not show it to be fixed"
            return replace(result, status=ReplayStatus.NOT_SEEN, note=note)
        if finding.against and not executor.other:
            result = replace(result, note=f"run alone. For the pair, add --against {finding.against.source}")
        return _with_failure(executor, rechecked, result) if rechecked.failures else result
    except Unsupported as reason:
        return Replayed(finding, executor.spec.name, ReplayStatus.COULD_NOT_RUN, note=str(reason))


def _with_failure(executor: Executor, rechecked: Rechecked, result: Replayed) -> Replayed:
    prepared, (failure, *rest), saved_output = rechecked.prepared, rechecked.failures, result.finding.output
    result = replace(result, status=ReplayStatus.FAILING, failure=failure, is_saved_bug=bool(rechecked.decision))
    if saved_output and all(found.output not in (None, saved_output) for found in rechecked.failures):
        result = replace(result, note=f"{saved_output} is right now, but {failure.output} is wrong on the same case")
    elif others := [symptom_text(other) + (f" in {other.output}" if other.output else "") for other in rest]:
        result = replace(result, note=result.note or f"the same case also shows {' and '.join(others)}")
    if executor.other:
        result = replace(result, results=pair.side_by_side(executor, prepared, failure))
    if (
        rechecked.steps.before
        or rechecked.steps.is_first_call
        or failure.slow_to_repeat
        or failure.kind is Kind.MISMATCH
    ):
        return result
    is_flaky = result.finding.flaky or failure.kind is Kind.NONDETERMINISTIC
    rate = measure_rate(
        executor,
        prepared,
        failure.output,
        _RATE_SECONDS if is_flaky else _QUICK_SECONDS,
        MOST_CALLS if is_flaky else _MANY_CALLS,
    )
    # A result that follows dead memory may be within its bound on every call.
    if rate.failures == rate.calls or not (rate.failures or is_flaky):
        return result
    rate = rate if rate.failures else Rate(1, rate.calls + 1)
    return replace(result, status=ReplayStatus.FLAKY, note=str(rate), rate=rate.share)
