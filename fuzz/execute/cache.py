"""Trying cases near a failure: within a budget, with short timeouts, and never the same one twice."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure
from tilefuzz.core.space import WORK_LIMIT
from tilefuzz.fuzz.execute.checks import examine, glance
from tilefuzz.fuzz.execute.executor import Executor, PreparedCase

_REMEMBERED = 4096


class OutOfBudget(Exception):
    pass


@dataclass(frozen=True)
class ReproSteps:
    """What it takes to see a failure again."""

    repeats: int = 1
    fresh_worker: bool = False
    before: tuple[Case, ...] = ()  # calls to make first, in a fresh worker
    only: Failure | None = field(default=None, hash=False)  # what to glance at, instead of making every check


PLAIN = ReproSteps()


def prepare(executor: Executor, method: ReproSteps) -> None:
    if method.fresh_worker or method.before:
        executor.runner.restart()
    for earlier in method.before:
        with contextlib.suppress(Unsupported):
            executor.observe(executor.subject(earlier))


def attempt(executor: Executor, subject: PreparedCase, method: ReproSteps) -> list[Failure]:
    """Raises Unsupported if the target declines the case."""
    prepare(executor, method)
    return glance(executor, subject, method.only) if method.only else examine(executor, subject, repeats=method.repeats)


class CachedExecutor:
    def __init__(self, executor: Executor, deadline: float = math.inf) -> None:
        self.executor, self.space = executor, executor.space
        self.deadline = deadline
        self._seen: dict[tuple[Case, ReproSteps], list[Failure]] = {}

    @contextlib.contextmanager
    def budget(self, seconds: float) -> Iterator[None]:
        outer = self.deadline
        self.deadline = min(outer, time.monotonic() + seconds)
        try:
            yield
        finally:
            self.deadline = outer

    @property
    def is_out_of_budget(self) -> bool:
        return time.monotonic() > self.deadline

    def remembered(self, case: Case, method: ReproSteps) -> list[Failure]:
        return self._seen.get((case, method), [])

    def failures(self, case: Case, method: ReproSteps = PLAIN) -> list[Failure] | None:
        """None if the case cannot run on this target. Raises OutOfBudget once the deadline has passed."""
        key = (case, method)
        if key in self._seen:
            return self._seen[key]
        if self.is_out_of_budget:
            raise OutOfBudget
        executor = self.executor
        if self.space.op.cost(case) > WORK_LIMIT or not executor.accepts(case):
            return None
        executor.timeout = None if method.fresh_worker else executor.short_timeout
        try:
            found = attempt(executor, executor.subject(case), method)
        except Unsupported:
            return None
        finally:
            executor.timeout = None
        if len(self._seen) >= _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._seen[key] = found
        return found
