"""Tries cases near a failure: within a time budget, with short timeouts, and never the same one twice."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure
from tilefuzz.core.precision import Precision
from tilefuzz.fuzz.execute.case_calls import CaseCalls
from tilefuzz.fuzz.execute.checks import run_all_checks, run_one_check
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import PreparedCase

_CACHED_CASES = 4096


class OutOfTime(Exception):
    """The deadline for experiments has passed."""


@dataclass(frozen=True)
class ReproSteps:
    """What it takes to see a failure again.

    Attributes:
        repeats: how often to call the kernel.
        before: calls to make first, in a fresh worker.
        is_first_call: whether to make just one call, in a fresh worker.
        only: a failure to look for with as few calls as possible, instead of making every check.
    """

    repeats: int = 1
    fresh_worker: bool = False
    before: tuple[Case, ...] = ()
    is_first_call: bool = False
    only: Failure | None = field(default=None, hash=False)


PLAIN = ReproSteps()
# A failure that shows on one call in five is missed by this many once in a thousand tries.
FLAKY = ReproSteps(repeats=32)
FIRST_CALL = ReproSteps(is_first_call=True)


def set_up_worker(executor: Executor, steps: ReproSteps, timeout: float | None = None) -> None:
    """Replaces the worker and makes the earlier calls, if the steps ask for that."""
    if steps.fresh_worker or steps.before or steps.is_first_call:
        executor.runner.restart()
    for earlier in steps.before:
        with contextlib.suppress(Unsupported):
            executor.call(executor.prepare(earlier), timeout=timeout)


def follow_steps(
    executor: Executor, prepared: PreparedCase, steps: ReproSteps, timeout: float | None = None
) -> list[Failure]:
    """Runs a case by these steps, and returns its failures. Raises Unsupported if the target declines it."""
    set_up_worker(executor, steps, timeout)
    if steps.is_first_call:
        result = executor.call(prepared)
        return [*result.outcome.damage, *result.failures]
    calls = CaseCalls(executor, prepared, timeout)
    return run_one_check(calls, steps.only) if steps.only else run_all_checks(calls, repeats=steps.repeats)


class Experiments:
    """Runs the cases that triage asks for on one executor, and remembers their failures."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.space = executor.space
        self.deadline = math.inf
        self._cache: dict[tuple[Case, ReproSteps, bool], list[Failure]] = {}

    @contextlib.contextmanager
    def for_at_most(self, seconds: float) -> Iterator[None]:
        """Makes the deadline at most this far off, within the block."""
        outer = self.deadline
        self.deadline = min(outer, time.monotonic() + seconds)
        try:
            yield
        finally:
            self.deadline = outer

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def judge_under(self, precision: Precision) -> None:
        """Judges all cases from now on by the bounds of this arithmetic."""
        if precision != self.executor.precision:
            self.executor.precision = precision
            self._cache.clear()

    @contextlib.contextmanager
    def judging_as_declared(self) -> Iterator[None]:
        before = self.executor.precision
        self.judge_under(self.executor.runner.precision)
        try:
            yield
        finally:
            self.judge_under(before)

    def cached(self, case: Case, steps: ReproSteps = PLAIN) -> list[Failure]:
        """Returns the failures of a case that has been run, and none for one that has not."""
        return self._cache.get((case, steps, self.executor.has_overread), [])

    def failures(self, case: Case | None, steps: ReproSteps = PLAIN) -> list[Failure] | None:
        """Returns the failures of a case, or None if it cannot run on this target. Raises OutOfTime."""
        if case is None:
            return None
        if (key := (case, steps, self.executor.has_overread)) in self._cache:
            return self._cache[key]
        if self.is_out_of_time:
            raise OutOfTime
        executor = self.executor
        if self.space.budget.problem(self.space.op, case) or not executor.accepts(case):
            return None
        timeout = None if steps.fresh_worker else executor.short_timeout
        try:
            found = follow_steps(executor, executor.prepare(case), steps, timeout)
        except Unsupported:
            return None
        if len(self._cache) >= _CACHED_CASES:
            del self._cache[next(iter(self._cache))]
        self._cache[key] = found
        return found
