"""Finds out what it takes to see a failure again in a fresh worker: nothing more, many calls, or earlier calls."""

import contextlib
from dataclasses import replace

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.rate import Rate
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import PreparedCase
from tilefuzz.fuzz.triage.dedup.symptoms import same_symptom
from tilefuzz.fuzz.triage.experiments import (
    FIRST_CALL,
    FLAKY,
    PLAIN,
    Experiments,
    OutOfTime,
    ReproSteps,
    follow_steps,
    set_up_worker,
)
from tilefuzz.fuzz.triage.rates import MOST_CALLS, measure_rate, steps_for

Reproduced = list[tuple[Failure, ReproSteps]]

_SECONDS = 120.0
# A few calls tell a flaky kernel from a wrong one. A kernel whose calls take less than half a second can afford more.
_FEW_CALLS, _MORE_CALLS, _QUICK_SECONDS = 2, 8, 0.5
# Chance would not make the second call fail, and never the first, this many times in a row.
_SECOND_CALL_TRIALS = 6
_HISTORY_TRIALS = 2
_FEWEST_RARE_CALLS, _RARE_SECONDS = 2000, 5.0


def in_fresh_worker(executor: Executor, prepared: PreparedCase, steps: ReproSteps) -> list[Failure]:
    """Returns the failures of a case in a new worker, with enough calls to see whether the kernel is deterministic."""
    repeats = max(steps.repeats, _MORE_CALLS if executor.times.slowest < _QUICK_SECONDS else _FEW_CALLS)
    steps = replace(steps, fresh_worker=True, repeats=1 if steps.before else repeats)
    try:
        return follow_steps(executor, prepared, steps)
    except Unsupported:
        return []


def reproduce(experiments: Experiments, prepared: PreparedCase, *, was_first_call: bool = False) -> Reproduced:
    """Returns each failure that a case shows in a fresh worker within a few calls, with the steps that show it."""
    executor = experiments.executor
    if was_first_call and (on_first_call := _only_on_first_call(executor, prepared)):
        return [(failure, FIRST_CALL) for failure in on_first_call]
    failures = in_fresh_worker(executor, prepared, PLAIN)
    unstable_outputs = {failure.output for failure in failures if failure.kind is Kind.NONDETERMINISTIC}
    if not unstable_outputs:
        return [(failure, PLAIN) for failure in failures]
    # An output that is wrong in the same way on every call has nothing to do with the others.
    steady = [failure for failure in failures if failure.output and not unstable_outputs & {failure.output, None}]
    on_second_call = _only_on_second_call(executor, prepared, {failure.output for failure in steady})
    if on_second_call:
        unsteady = [(failure, ReproSteps(before=(prepared.case,))) for failure in on_second_call]
    else:
        unsteady = [(failure, FLAKY) for failure in failures if failure not in steady]
    return [(failure, PLAIN) for failure in steady] + unsteady


def reproduce_rare(
    experiments: Experiments, prepared: PreparedCase, history: list[Case], ignored: list[Failure]
) -> Reproduced:
    """Returns the failures that a case shows only in many calls, or only after the end of its worker's history.

    `ignored` has those that `reproduce` found. They would show by any steps.
    """

    def others(failures: list[Failure] | None) -> list[Failure]:
        outputs = {failure.output for failure in ignored if failure.output}
        return [
            failure
            for failure in failures or ()
            if failure.output not in outputs and not any(same_symptom(other, failure) for other in ignored)
        ]

    def is_due_to(steps: ReproSteps) -> bool:
        """Whether the earlier calls bring the failure on every time, so that it was not chance."""
        return all(others(follow_steps(executor, prepared, steps)) for _ in range(_HISTORY_TRIALS))

    executor = experiments.executor
    with contextlib.suppress(OutOfTime, Unsupported), experiments.for_at_most(_SECONDS):
        if failures := others(experiments.failures(prepared.case, replace(FLAKY, fresh_worker=True))):
            return [(failure, FLAKY) for failure in failures]
        length = 1
        while length < 2 * len(history):
            steps = ReproSteps(before=tuple(history[-length:]))
            if (failures := others(experiments.failures(prepared.case, steps))) and is_due_to(steps):
                on_first_call = others(first_call_failures(executor, prepared, steps))
                return [(failure, steps) for failure in on_first_call or failures[:1]]
            length *= 2
        # It has come once in all the calls so far, so it may take several times as many to come again.
        most_calls = min(max(_FEWEST_RARE_CALLS, 8 * executor.times.calls), MOST_CALLS)
        rate = measure_rate(executor, prepared, None, _RARE_SECONDS, most_calls) if not ignored else Rate(0, 1)
        if rate.failures > 1 and (failures := others(experiments.failures(prepared.case, steps_for(rate)))):
            return [(failure, steps_for(rate)) for failure in failures]
    return []


def _only_on_first_call(executor: Executor, prepared: PreparedCase) -> list[Failure]:
    """Returns the failures of a large case that always fails in a fresh worker, and never after the smallest case."""
    space, failures = executor.space, list[Failure]()
    if space.op.cost(prepared.case) <= space.budget.large:
        return []
    after_smallest = ReproSteps(before=(space.simplest(),))
    for _ in range(_SECOND_CALL_TRIALS):
        if first_call_failures(executor, prepared, after_smallest):
            return []
        if not (failures := first_call_failures(executor, prepared, FIRST_CALL)):
            return []
    return failures


def _only_on_second_call(executor: Executor, prepared: PreparedCase, ignored: set[str | None]) -> list[Failure]:
    """Returns the failures of a kernel whose first call in a worker always passes, and whose second always fails.

    Such a kernel leaves state behind, and only looks nondeterministic. Outputs in `ignored` do not count.
    """

    def failures(steps: ReproSteps) -> list[Failure]:
        return [failure for failure in first_call_failures(executor, prepared, steps) if failure.output not in ignored]

    second: list[Failure] = []
    for _ in range(_SECOND_CALL_TRIALS):
        if failures(ReproSteps(fresh_worker=True)) or not (second := failures(PLAIN)):
            return []
    return second


def first_call_failures(executor: Executor, prepared: PreparedCase, steps: ReproSteps) -> list[Failure]:
    """Returns the failures of one call after the steps' earlier calls. More calls would change the kernel's state."""
    set_up_worker(executor, steps)
    try:
        result = executor.call(prepared)
    except Unsupported:
        return []
    # No rounding depends on earlier calls.
    return [as_wrong_value(failure) for failure in result.failures] or result.outcome.damage[:1]


def as_wrong_value(failure: Failure) -> Failure:
    """Returns a failure without the excuse that weaker arithmetic would explain it."""
    return replace(failure, kind=Kind.WRONG_VALUE) if failure.kind is Kind.PRECISION else failure
