"""Keeps the device busy: the coming cases are drawn, built and given their bounds while the kernel runs."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.fuzz.execute.executor import Executor, PreparedCase
from tilefuzz.strategies.sampling.cases import CEILING
from tilefuzz.targets.worker.supervisor import QUICK_CALL

# Enough small cases to give a large one the time that it needs.
DEPTH = 32
# Of all the cases that are built and waiting, which bounds their memory.
_MOST_WORK = 3 * CEILING
_SMALL, _LARGE = CEILING / 100, CEILING / 30
# Nobody watches the worker during a step. After one this long, as a user's reference may take, there are no more.
_LONGEST_STEP = 1.0


class _Needs(Enum):
    ACCEPTING = auto()  # by the target's `requires`, which runs in the worker, and so only between calls
    INPUTS = auto()
    BOUNDS = auto()
    NOTHING = auto()


@dataclass
class _Coming:
    case: Case
    work: float
    needs: _Needs = _Needs.ACCEPTING
    subject: PreparedCase | None = None
    apart: Future[None] | None = None  # while another thread prepares it


class Prefetcher:
    """The cases of a loan, each with its subject if there has been time to make that."""

    def __init__(self, executor: Executor, cases: Iterator[Case]) -> None:
        self._lab, self._cases = executor, cases
        self._queue: deque[_Coming] = deque()  # from the case at hand on
        self._is_too_slow = False
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> "Prefetcher":
        self._set_meanwhile(self._step)
        return self

    def __exit__(self, *_: object) -> None:
        self._set_meanwhile(lambda: False)
        self._thread.shutdown(cancel_futures=True)

    def _set_meanwhile(self, work: Callable[[], bool]) -> None:
        for executor in (self._lab, *([self._lab.rival.executor] if self._lab.rival else [])):
            executor.runner.supervisor.meanwhile = work

    def __iter__(self) -> Iterator[tuple[Case, PreparedCase | None]]:
        while self._queue or self._refill():
            self._sift()
            first = self._queue[0]
            if first.apart:
                first.apart.result()
            elif first.needs is _Needs.INPUTS:
                self._advance(first)
            yield first.case, first.subject
            self._queue.popleft()

    def _step(self) -> bool:
        """Does one piece of the work. Returns whether there was any."""
        if self._is_too_slow:
            return False
        held = 0.0
        for coming in self._queue:
            if (held := held + coming.work) > _MOST_WORK:
                break
            if coming.apart or coming.needs not in (_Needs.INPUTS, _Needs.BOUNDS):
                continue
            # A large case would outlast the call. A built-in op's is only arithmetic, which another thread can do.
            if coming.work > _LARGE and coming is not self._queue[0] and not self._lab.space.op.declaration:
                coming.apart = self._thread.submit(self._complete, coming)
            else:
                self._advance(coming)
            return True
        return self._draw()

    def _complete(self, coming: _Coming) -> None:
        coming.subject, coming.needs = self._lab.subject(coming.case), _Needs.NOTHING
        coming.subject.judge.prepare()

    def _draw(self) -> bool:
        case = next(self._cases, None) if len(self._queue) < DEPTH else None
        if case is not None:
            self._queue.append(_Coming(case, self._lab.space.op.cost(case)))
        return case is not None

    def _refill(self) -> bool:
        """A kernel that is too quick to overlap with gets its cases in batches, which suit the CPU's caches."""
        while self._draw():
            pass
        self._sift()
        for needs in (_Needs.INPUTS, _Needs.BOUNDS) if self._lab.fastest < QUICK_CALL else ():
            for coming in self._queue:
                if coming.needs is needs and coming.work < _SMALL and not self._is_too_slow:
                    self._advance(coming)
        return bool(self._queue)

    def _sift(self) -> None:
        for coming in [each for each in self._queue if each.needs is _Needs.ACCEPTING]:
            is_wanted = coming.work <= _MOST_WORK and self._lab.accepts(coming.case)
            coming.needs = _Needs.INPUTS if is_wanted else _Needs.NOTHING

    def _advance(self, coming: _Coming) -> None:
        began, coming.needs = time.monotonic(), _Needs.NOTHING
        with contextlib.suppress(Unsupported, UsageError):  # the case meets them again when its turn comes
            if coming.subject:
                coming.subject.judge.prepare()
            else:
                coming.subject, coming.needs = self._lab.subject(coming.case), _Needs.BOUNDS
        self._is_too_slow |= time.monotonic() - began > _LONGEST_STEP
