"""From a failure that reproduces to its smallest case, confirmed in a fresh worker and with its neighbours."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.rate import Rate
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.triage.dedup.symptoms import fails_like, same_symptom
from tilefuzz.fuzz.triage.experiments import FLAKY, PLAIN, Experiments, OutOfTime, ReproSteps
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage
from tilefuzz.fuzz.triage.neighbours import Neighbours, find_neighbours, find_rule
from tilefuzz.fuzz.triage.rates import measure_rate, steps_for
from tilefuzz.fuzz.triage.reproduce import as_wrong_value, in_fresh_worker
from tilefuzz.fuzz.triage.shrink import shrink_case
from tilefuzz.fuzz.triage.stateful import minimise_with_earlier_calls

SHRINK_SECONDS = 120.0
# A rule is fitted only if the kernel can make this many calls in this time.
_RULE_SECONDS, _FEWEST_RULE_CALLS = 8.0, 100
_RATE_SECONDS = 5.0
# Each further attempt avoids what misled the last one.
_ATTEMPTS = 4

IsRepeat = Callable[[FailingCase], bool]


class OnlySlow(Exception):
    """The call that timed out was slow, not stuck."""


def minimise(
    experiments: Experiments,
    start: FailingCase,
    is_repeat: IsRepeat = lambda failing: False,
    seconds: float = SHRINK_SECONDS,
) -> FailingCase:
    """Returns the smallest case that fails in the same way and repeats no finding. Raises OnlySlow.

    A wrong result is a `wrong-value` however small its error is, but `may_be_rounding` says if it is small.
    """
    with experiments.for_at_most(seconds):
        if start.steps.before:
            return minimise_with_earlier_calls(experiments, start)
        smallest = _Minimiser(experiments, start, is_repeat).run()
    may_be_rounding = smallest.failure.kind is Kind.PRECISION
    return replace(smallest, failure=as_wrong_value(smallest.failure), may_be_rounding=may_be_rounding)


class _Minimiser:
    def __init__(self, experiments: Experiments, start: FailingCase, is_repeat: IsRepeat) -> None:
        self._experiments, self._is_repeat = experiments, is_repeat
        self._case, self._failure, self._steps = start.case, start.failure, start.steps
        # The smallest case gets every check, so those on the way need only the one check that shows the failure.
        self._is_one_check_enough = start.steps == PLAIN and not start.failure.slow_to_repeat
        self._calls = 0

    def run(self) -> FailingCase:
        for _ in range(_ATTEMPTS):
            self._steps = _with_enough_calls(self._experiments, self._case, self._failure, self._steps)[0]
            smallest, is_complete = self._shrink()
            if not is_complete and smallest == self._case:
                break
            failures = _confirm(self._experiments.executor, smallest, self._failure, self._steps)
            if (failure := self._matching(failures)) is None:
                self._be_more_careful(failures)
                continue
            found = FailingCase(smallest, failure, replace(self._steps, fresh_worker=False), shrink_calls=self._calls)
            found.stage = Stage.SHRUNK if is_complete else Stage.PARTLY_SHRUNK
            found.steps, found.rate = _with_enough_calls(self._experiments, smallest, failure, found.steps)
            if is_complete:
                add_neighbours_and_rule(self._experiments, found)
            return found
        steps = replace(self._steps, fresh_worker=False)
        return FailingCase(self._case, self._failure, steps, Stage.PARTLY_SHRUNK, shrink_calls=self._calls)

    def _matching(self, failures: list[Failure] | None) -> Failure | None:
        return next((failure for failure in failures or () if same_symptom(failure, self._failure)), None)

    def _shrink(self) -> tuple[Case, bool]:
        experiments, one_check = self._experiments, ReproSteps(only=self._failure)
        calls_before = experiments.executor.times.calls
        with contextlib.suppress(OutOfTime):
            if self._is_one_check_enough and not self._matching(experiments.failures(self._case, one_check)):
                self._is_one_check_enough = False
        steps = one_check if self._is_one_check_enough else self._steps

        def fails(case: Case) -> bool:
            failure = self._matching(experiments.failures(case, steps))
            return failure is not None and not self._is_repeat(FailingCase(case, failure))

        result = shrink_case(experiments.space, self._case, fails, self._failure.index)
        self._calls += experiments.executor.times.calls - calls_before
        return result

    def _be_more_careful(self, failures: list[Failure]) -> None:
        """Changes the steps after the smallest case, which had these failures, did not confirm the one sought."""
        own = (failure for failure in failures if failure.output in (None, self._failure.output))
        unstable = next((failure for failure in own if failure.kind is Kind.NONDETERMINISTIC), None)
        if unstable:
            self._failure, self._steps = unstable, self._steps if self._steps.repeats > 1 else FLAKY
        elif not self._is_one_check_enough:
            # The warm worker misled the shrinker: by its state, by a short timeout, or by chance.
            self._steps = (
                ReproSteps(fresh_worker=True)
                if self._steps == PLAIN
                else replace(FLAKY, repeats=max(FLAKY.repeats, self._steps.repeats))
            )
        self._is_one_check_enough = False


def _with_enough_calls(
    experiments: Experiments, case: Case, failure: Failure, steps: ReproSteps
) -> tuple[ReproSteps, Rate | None]:
    """Measures the rate of a flaky failure, and returns steps by which a case like this one does not pass by luck."""
    if steps.repeats == 1 or failure.slow_to_repeat:
        return steps, None
    executor = experiments.executor
    with contextlib.suppress(Unsupported):
        rate = measure_rate(executor, executor.prepare(case), failure.output, _RATE_SECONDS)
        if rate.failures:
            return replace(steps, repeats=max(steps.repeats, steps_for(rate).repeats)), rate
    return steps, None


def add_neighbours_and_rule(experiments: Experiments, failing: FailingCase) -> None:
    """Fills in the neighbours of a shrunk case, and its rule if a simple one fits."""
    space, failure, steps = experiments.space, failing.failure, failing.steps
    if steps.before:
        return
    if steps.repeats > 1 and not (failing.rate and (failing.rate.calls_to_rule_out or math.inf) <= steps.repeats):
        failing.neighbours = Neighbours(is_complete=True)  # any of them could pass by luck
        return

    def fails(case: Case) -> bool | None:
        return fails_like(experiments, case, failure, steps)

    def fails_otherwise(case: Case) -> bool:
        """Only a failure of the same output, or of the whole call, keeps a neighbour from being shown as passing."""
        outputs = {other.output for other in experiments.cached(case, steps)}
        return bool(outputs if failure.output is None else outputs & {None, failure.output})

    neighbours = failing.neighbours = find_neighbours(space, failing.case, fails)
    tried = [*neighbours.structural, *neighbours.contents.values()]
    neighbours.failing_otherwise = list(filter(fails_otherwise, tried))
    # Where the values or luck decide, no rule over the sizes would hold.
    is_steady = steps == PLAIN and not neighbours.by_chance
    is_quick = experiments.executor.times.fastest * _FEWEST_RULE_CALLS < _RULE_SECONDS
    if neighbours.is_complete and is_steady and is_quick and not failure.slow_to_repeat:
        with contextlib.suppress(OutOfTime), experiments.for_at_most(_RULE_SECONDS):
            neighbours.rule = find_rule(space, failing.case, neighbours, fails)


def _confirm(executor: Executor, case: Case, failure: Failure, steps: ReproSteps) -> list[Failure]:
    """Returns the failures of a shrunk case in a fresh worker. Raises OnlySlow if a hang turns out to end."""
    timeout = executor.runner.limits.timeout
    if failure.kind is not Kind.HANG or executor.times.slowest < timeout / 4:
        return in_fresh_worker(executor, executor.prepare(case), steps)
    # Calls that returned have come close to the timeout. If time grows with size, the smallest case that times out is
    # only just over it.
    began = time.monotonic()
    result = executor.call(executor.prepare(case), timeout=4 * timeout)
    if result.outcome.stop is None and time.monotonic() - began > timeout / 4:
        raise OnlySlow
    return [failure] if result.outcome.stop else []
