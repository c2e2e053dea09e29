"""Keeps a device busy: cases are prepared and submitted ahead, and judged in their order as their calls return."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from tilefuzz.core.case import Case
from tilefuzz.fuzz.campaign.fuzzer import Attempt, Fuzzer
from tilefuzz.fuzz.campaign.protocol import CaseResult, CaseStatus
from tilefuzz.targets.runner import RequiresTicket
from tilefuzz.targets.worker.arena import REGIONS

# The cases that may be prepared and not yet judged. So many small ones give a large one the time that its oracle needs.
DEPTH = 32
# Their total cost may be this many times `Budget.ceiling`, which bounds their memory.
_MOST_CEILINGS = 3
# A case has up to two calls in flight, and triage needs a region too.
_MOST_CALLS = REGIONS - 3
# The device's queue holds about this many seconds of work. A failure has to wait that long for its diagnosis.
_QUEUED_SECONDS = 0.6
# Where calls are this quick, the fuzzer is what takes the time. It then takes each step for a group of cases in a row,
# which keeps that step's code in the CPU's caches.
_QUICK_SECONDS, _GROUP = 0.001, DEPTH // 2


class Pipeline:
    """The cases of one batch, on one target or on both kernels of a pair.

    A case waits in `_prepared` until the device's queue has room, and then in `_submitted` until it is judged.
    """

    def __init__(self, fuzzers: Sequence[Fuzzer], cases: Iterator[tuple[int, Case]]) -> None:
        self._fuzzers = fuzzers
        self._coming: Iterator[tuple[int, list[Case], bool]] | None = self._with_acceptance(cases)
        self._prepared: deque[list[Attempt]] = deque()
        self._submitted: deque[list[Attempt]] = deque()
        self._cost = 0.0
        self._calls = 0  # in flight, on the side that has more
        # The cases that may be in flight. It doubles with each case that passes, and a failure puts it back to one,
        # since the next case is then likely to fail too.
        self._window = 1

    @property
    def is_empty(self) -> bool:
        return self._coming is None and not self._prepared and not self._submitted

    def stop(self) -> None:
        """Starts no more cases. Those in flight are still judged."""
        self._coming = None
        self._prepared.clear()

    def step(self, seconds: float) -> list[CaseResult] | None:
        """Does the most urgent piece of work, or waits up to this long for the device.

        Returns the results of the next case, one for each side, if that is what it did.
        """
        self._fill_device_queue()
        can_prepare = self._can_prepare()
        if self._submitted and self._wait_for_oldest(0.0 if can_prepare else seconds):
            return self._finish_oldest()
        for _ in range(_GROUP if 0 < self._call_seconds < _QUICK_SECONDS else 1):
            if self._can_prepare():
                self._prepare_next()
        return None

    @property
    def _call_seconds(self) -> float:
        """What a call has lately taken, on the slower side."""
        return max(fuzzer.executor.times.recent for fuzzer in self._fuzzers)

    def _fill_device_queue(self) -> None:
        if self._prepared:
            while self._prepared and self._has_room_on_device():
                self._submit(self._prepared.popleft())
            for fuzzer in self._fuzzers:
                fuzzer.executor.runner.flush()

    def _with_acceptance(self, cases: Iterator[tuple[int, Case]]) -> Iterator[tuple[int, list[Case], bool]]:
        """Yields each position with each side's version of its case, and whether every `requires` holds.

        `requires` runs in the worker, behind the calls in flight. It is asked one group of cases ahead, so that its
        answer is there when it is needed.
        """
        first, runners = self._fuzzers[0].executor, [fuzzer.executor.runner for fuzzer in self._fuzzers]
        groups = deque[tuple[list[int], list[RequiresTicket]]]()
        while True:
            if group := list(islice(cases, DEPTH)):
                versions = [[case for _, case in group]]
                if first.other:
                    versions.append(list(map(first.case_for_other, versions[0])))
                tickets = [runner.submit_requires(own) for runner, own in zip(runners, versions, strict=True)]
                groups.append(([position for position, _ in group], tickets))
            if not groups:
                return
            if len(groups) > 1 or not group:
                positions, tickets = groups.popleft()
                answers = [runner.collect_requires(ticket) for runner, ticket in zip(runners, tickets, strict=True)]
                for index, position in enumerate(positions):
                    yield position, [ticket.cases[index] for ticket in tickets], all(side[index] for side in answers)

    def _can_prepare(self) -> bool:
        if self._coming is None or len(self._prepared) + len(self._submitted) >= DEPTH:
            return False
        return self._cost < _MOST_CEILINGS * self._fuzzers[0].executor.space.budget.ceiling

    def _prepare_next(self) -> None:
        assert self._coming is not None
        if (coming := next(self._coming, None)) is None:
            self._coming = None
            return
        position, cases, is_accepted = coming
        attempts = [
            fuzzer.prepare(case, position, is_accepted) for fuzzer, case in zip(self._fuzzers, cases, strict=True)
        ]
        self._cost += _cost_of(attempts)
        self._prepared.append(attempts)

    def _has_room_on_device(self) -> bool:
        in_flight = len(self._submitted)
        if in_flight >= self._window or self._calls + 2 > _MOST_CALLS:
            return False
        return in_flight < 2 or in_flight * self._call_seconds < _QUEUED_SECONDS

    def _submit(self, attempts: list[Attempt]) -> None:
        for fuzzer, attempt in zip(self._fuzzers, attempts, strict=True):
            fuzzer.submit(attempt)
        self._calls += _calls_of(attempts)
        self._submitted.append(attempts)

    def _wait_for_oldest(self, seconds: float) -> bool:
        attempts = self._submitted[0]
        if not all(fuzzer.wait(attempt, seconds) for fuzzer, attempt in zip(self._fuzzers, attempts, strict=True)):
            return False
        if any(fuzzer.never_started(attempt) for fuzzer, attempt in zip(self._fuzzers, attempts, strict=True)):
            self._withdraw_unstarted()
            return False
        return True

    def _withdraw_unstarted(self) -> None:
        """Takes back the cases behind one that ended a worker. That may have been a hang, which they should avoid."""
        while self._submitted:
            attempts = self._submitted.pop()
            for fuzzer, attempt in zip(self._fuzzers, attempts, strict=True):
                fuzzer.withdraw(attempt)
            self._prepared.appendleft(attempts)
        self._calls = 0

    def _finish_oldest(self) -> list[CaseResult]:
        attempts = self._submitted.popleft()
        self._cost -= _cost_of(attempts)
        self._calls -= _calls_of(attempts)
        results: list[CaseResult] = []
        for fuzzer, attempt in zip(self._fuzzers, attempts, strict=True):
            if results and not results[0].ran:
                fuzzer.withdraw(attempt)
            else:
                results.append(fuzzer.finish(attempt))
        has_run = any(attempt.calls for attempt in attempts)
        if has_run and any(result.status in (CaseStatus.FAILED, CaseStatus.TOO_SLOW) for result in results):
            self._window = 1
        elif has_run:
            self._window = min(2 * self._window, DEPTH)
        return results


def _cost_of(attempts: list[Attempt]) -> float:
    return sum(attempt.cost for attempt in attempts if attempt.prepared)


def _calls_of(attempts: list[Attempt]) -> int:
    return max(len(attempt.calls.pending) if attempt.calls else 0 for attempt in attempts)
