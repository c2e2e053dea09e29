"""Keeps the device busy: the coming cases are drawn, built and given their bounds while the kernel runs."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.fuzz.lab import Lab, Subject
from tilefuzz.strategies.structure import CEILING
from tilefuzz.targets.supervisor import QUICK_CALL

# Enough small cases to give a large one the time that it needs.
DEPTH = 32
_SMALL = CEILING / 100


@dataclass
class _Coming:
    case: Case
    work: float
    subject: Subject | None = None
    is_ready: bool = False


class Lookahead:
    """The cases of a loan, each with its subject if there has been time to make that. It uses no thread."""

    def __init__(self, lab: Lab, cases: Iterator[Case]) -> None:
        self._lab, self._cases = lab, cases
        self._queue: deque[_Coming] = deque()  # from the case at hand on

    def __iter__(self) -> Iterator[tuple[Case, Subject | None]]:
        while self._queue or self._fill():
            first = self._queue[0]
            first.is_ready |= first.subject is None  # whoever gets it makes the subject
            yield first.case, first.subject
            self._queue.popleft()

    def _fill(self) -> bool:
        """A kernel that is too quick to overlap with gets its cases in batches, which suit the CPU's caches."""
        if self._lab.fastest > QUICK_CALL:
            return self._draw()
        while len(self._queue) < DEPTH and self._draw():
            pass
        for coming in [each for each in self._queue if each.work < _SMALL] * 2:
            self._advance(coming)
        return bool(self._queue)

    def _draw(self) -> bool:
        if (case := next(self._cases, None)) is not None:
            work = self._lab.space.op.work(case)
            # Nobody watches the worker during a step, so none may take long.
            self._queue.append(_Coming(case, work, is_ready=work > 2 * CEILING))
        return case is not None

    def step(self) -> bool:
        """Does one piece of the work. Returns whether there was any."""
        coming = next((each for each in self._queue if not each.is_ready), None)
        if coming is None:
            return len(self._queue) < DEPTH and self._draw()
        self._advance(coming)
        return True

    def _advance(self, coming: _Coming) -> None:
        """The first step makes the inputs, and the second their bounds."""
        if coming.is_ready:
            return
        coming.is_ready = True
        with contextlib.suppress(Unsupported, UsageError):  # the case meets them again when its turn comes
            if coming.subject:
                coming.subject.judge.prepare()
            else:
                coming.subject, coming.is_ready = self._lab.subject(coming.case), False
