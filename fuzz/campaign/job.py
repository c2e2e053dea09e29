"""A lane: runs the cases that it borrows, on one device."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

from tilefuzz.core.case import Case
from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.files import CannotWrite
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.campaign.fuzzer import Fuzzer
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.prefetch import DEPTH, Prefetcher
from tilefuzz.fuzz.campaign.protocol import Batch, Question, Report
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.strategies.sampling.stream import CHUNK, stream
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.runner import Runner

Ask = Callable[[Question], Any]


class _Remote:
    """Stands for the desk or a docket, wherever that is."""

    def __init__(self, ask: Ask, docket: tuple[int, int] | None = None) -> None:
        self._ask, self._docket = ask, docket

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._ask(Question(self._docket, method, arguments))


class Job:
    def __init__(self, number: int, plan: Plan, ask: Ask, selections: Sequence[Hosts], interval: float) -> None:
        """`selections` host the two sides of a pair. It reports every `interval` seconds."""
        self._number, self._plan, self._ask, self._selections, self._interval = number, plan, ask, selections, interval
        self._desk = cast(Coordinator, _Remote(ask))
        self._task: int | None = None
        self._fuzzers: list[Fuzzer] = []
        self._met: dict[int, list[Fuzzer]] = {}
        self._cursors: dict[int, tuple[int, deque[Case], Iterator[Case]]] = {}
        self._report, self._reported, self._goes_on = Report(), 0.0, True

    def work(self) -> None:
        while loan := self._desk.borrow(self._number):
            if not isinstance(loan, Batch):
                time.sleep(self._interval / 2)
                continue
            try:
                self._serve(loan)
            except CannotWrite:
                raise
            except UsageError as problem:
                self._tell(at_once=True)
                self._task = None
                self._desk.refuse(self._number, str(problem), isinstance(problem, Unavailable))

    def _tell(self, doing: str | None = None, *, at_once: bool = False, is_idle: bool = False) -> None:
        """A report takes milliseconds, so it falls due sooner while the lane `is_idle`, waiting for its worker."""
        report = self._report
        report.doing = doing or report.doing
        if at_once or time.monotonic() - self._reported > self._interval * (1 if is_idle else 2):
            report.ran_on = [(each.executor.ran_on, each.executor.version) for each in self._fuzzers]
            self._report = Report(report.doing)
            self._goes_on = self._desk.report(self._number, report)
            self._reported = time.monotonic()

    def _serve(self, loan: Batch) -> None:
        deadline = time.monotonic() + loan.patience
        if loan.task != self._task:
            self._switch_to(loan.task)
        for fuzzer in self._fuzzers:
            fuzzer.begin(deadline)
        first, *others = self._fuzzers
        with Prefetcher(first.executor, (self._case_at(loan.task, position) for position in loan.positions)) as cases:
            for position, (case, subject) in zip(loan.positions, cases, strict=True):
                self._tell("fuzzing")
                results = [first.try_case(case, position, subject)]
                if results[0].ran:
                    results += [each.try_case(first.executor.turned(case), position) for each in others]
                self._report.results.append(results)
                self._tell(at_once=position == loan.positions.start)
                if not self._goes_on:
                    break
        self._tell(at_once=True)

    def _switch_to(self, number: int) -> None:
        """Starts the task's workers. What this lane learnt of it in an earlier turn still holds."""
        self._fuzzers, sides, runners = [], self._plan.tasks[number].sides, []
        self._tell("starting", at_once=True)
        for side, selection in zip(sides, self._selections, strict=False):
            if reason := side.selected.unavailable:
                raise Unavailable(reason)
            supervisor = selection.supervisor(side.selected)
            supervisor.on_wait = partial(self._tell, is_idle=True)
            runners.append(Runner(supervisor, side.selected.spec, self._plan.limits))
        self._fuzzers = self._met[number] = self._met.get(number) or [
            Fuzzer(self._number, side, Executor(runner, side.space), self._docket(number, at), self._tell)
            for at, (side, runner) in enumerate(zip(sides, runners, strict=True))
        ]
        for fuzzer, runner in zip(self._fuzzers, runners, strict=True):
            fuzzer.executor.runner = runner
        if len(sides) == 2:
            own, other = self._fuzzers
            pair.join(own.executor, other.executor, (own.source, other.source), exact=self._plan.exact)
        self._task = number
        self._tell(at_once=True)

    def _docket(self, task: int, side: int) -> FindingStore:
        return cast(FindingStore, _Remote(self._ask, (task, side)))

    def _case_at(self, task: int, position: int) -> Case:
        """A loan that was cut short may come back, so the last few cases are kept."""
        reached, recent, cases = self._cursors.get(task) or (-CHUNK, deque[Case](), iter(()))
        if not position // CHUNK * CHUNK <= reached <= position + len(recent):
            reached, space = position // CHUNK * CHUNK, self._fuzzers[0].executor.space
            compiles, recent = any(each.executor.compiles for each in self._fuzzers), deque(maxlen=2 * DEPTH)
            cases = stream(space, f"{self._plan.seed} {space.op.name}", compiles=compiles, first=position // CHUNK)
        while reached <= position:
            recent.append(next(cases))
            reached += 1
            self._tell()
        self._cursors[task] = reached, recent, cases
        return recent[position - reached]
