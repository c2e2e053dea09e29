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
from tilefuzz.fuzz.examine import examine, glance
from tilefuzz.fuzz.lab import Lab, Subject

_REMEMBERED = 4096


class OutOfBudget(Exception):
    pass


@dataclass(frozen=True)
class Method:
    """What it takes to see a failure again."""

    repeats: int = 1
    fresh_worker: bool = False
    before: tuple[Case, ...] = ()  # calls to make first, in a fresh worker
    only: Failure | None = field(default=None, hash=False)  # what to glance at, instead of making every check


PLAIN = Method()


def prepare(lab: Lab, method: Method) -> None:
    if method.fresh_worker or method.before:
        lab.runner.restart()
    for earlier in method.before:
        with contextlib.suppress(Unsupported):
            lab.observe(lab.subject(earlier))


def attempt(lab: Lab, subject: Subject, method: Method) -> list[Failure]:
    """Raises Unsupported if the target declines the case."""
    prepare(lab, method)
    return glance(lab, subject, method.only) if method.only else examine(lab, subject, repeats=method.repeats)


class Prober:
    def __init__(self, lab: Lab, deadline: float = math.inf) -> None:
        self.lab, self.space = lab, lab.space
        self.deadline = deadline
        self._seen: dict[tuple[Case, Method], list[Failure]] = {}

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

    def remembered(self, case: Case, method: Method) -> list[Failure]:
        return self._seen.get((case, method), [])

    def failures(self, case: Case, method: Method = PLAIN) -> list[Failure] | None:
        """None if the case cannot run on this target. Raises OutOfBudget once the deadline has passed."""
        key = (case, method)
        if key in self._seen:
            return self._seen[key]
        if self.is_out_of_budget:
            raise OutOfBudget
        lab = self.lab
        if self.space.op.work(case) > WORK_LIMIT or not lab.accepts(case):
            return None
        lab.timeout = None if method.fresh_worker else lab.short_timeout
        try:
            found = attempt(lab, lab.subject(case), method)
        except Unsupported:
            return None
        finally:
            lab.timeout = None
        if len(self._seen) >= _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._seen[key] = found
        return found
