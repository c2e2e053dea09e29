"""Decides what each lane does next, and books what it reports."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.progress import TaskProgress
from tilefuzz.fuzz.campaign.protocol import Batch, Question, Report
from tilefuzz.fuzz.reporting.events import Event, Finished, Notice, Progress, TargetRun

_LONGEST_TURN = 600.0
_MOST_LOSSES = 3
# However short its share of the time, a target gets this many tries at running one case.
_FAIR_TRIES = 100


@dataclass
class _Turn:
    account: TaskProgress
    began: float
    booked: float  # the time up to which its seconds are counted
    share: float  # the most that it may take
    is_starting: bool = False

    @property
    def length(self) -> float:
        """Several turns for each target let the time follow the news, but each must be worth its start-up."""
        length = min(self.share, max(min(self.share / 4, _LONGEST_TURN), 10 * self.account.start_up))
        return length / 8 if self.account.is_broken else length


class Coordinator:
    """Use it from one thread. Nothing in it waits."""

    def __init__(self, plan: Plan, corpus: Corpus) -> None:
        self.plan = plan
        self.listeners: list[Callable[[Event], None]] = []
        self.accounts: list[TaskProgress] = []
        self.dockets: dict[tuple[int, int], FindingStore] = {}
        for number, task in enumerate(plan.tasks):
            runs = []
            for at, side in enumerate(task.sides):
                selected = side.selected
                runs.append(TargetRun(selected.spec, side.space, selected.address, task.skipped, side.against))
                self.dockets[number, at] = FindingStore(runs[-1], corpus, self._emit, builtin=selected.builtin)
            self.accounts.append(TaskProgress(runs, given_up=bool(task.skipped)))
        self.runs = [run for account in self.accounts for run in account.runs]
        self.lanes = 1  # how many there will be
        self.spent = 0.0  # seconds, before this process
        self.interrupted = False  # set by a signal handler, so that no count is left half done
        self._began: float | None = None  # once the first worker is up
        self._present: set[int] = set()
        self._turns: dict[int, _Turn] = {}

    def _emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    @property
    def elapsed(self) -> float:
        return self.spent + (0.0 if self._began is None else time.monotonic() - self._began)

    @property
    def _remaining(self) -> float:
        return (self.plan.seconds or math.inf) - self.elapsed

    def _is_open(self, account: TaskProgress) -> bool:
        is_untried = not account.turns and not account.runs[0].seconds
        return not account.is_over(self.plan.cases) and (self._remaining > 0 or is_untried)

    @property
    def is_done(self) -> bool:
        return not any(each.lent or self._is_open(each) for each in self.accounts)

    def answer(self, question: Question) -> Any:
        receiver = self if question.docket is None else self.dockets[question.docket]
        return getattr(receiver, question.method)(*question.arguments)

    def borrow(self, lane: int) -> Batch | bool:
        """A loan, or else whether to ask again."""
        self._present.add(lane)
        self._take_back(lane)
        wanted, turn = self.plan.cases, self._turns.pop(lane, None)
        self.tick()
        ready = [each for each in self.accounts if self._is_open(each) and lane not in each.barred]
        if not (ready := [each for each in ready if each.unlent(wanted) > 0]):
            return not self.is_done
        if not (turn and turn.account in ready and self._goes_on(turn)):
            turn = self._next_turn(ready)
        account, self._turns[lane], turn.booked = turn.account, turn, time.monotonic()
        most = account.unlent(wanted) if wanted is None else math.ceil(account.unlent(wanted) / self.lanes)
        positions = account.lend(lane, most, in_order=wanted is not None)
        # Shrinking may borrow from other targets, but leaves them half of what remains. A failure that is
        # found at the last moment still deserves some.
        others = any(self._is_open(each) for each in self.accounts if each is not account)
        patience = max(0.0, self._remaining) / (1 + others) + max(8.0, (self.plan.seconds or 0) / 10)
        return Batch(self.accounts.index(account), positions, patience)

    def _next_turn(self, ready: list[TaskProgress]) -> _Turn:
        def claimed(account: TaskProgress) -> tuple[float, ...]:
            """Without a time limit, targets take their turns in order."""
            lanes = sum(each.account is account for each in self._turns.values())
            if self.plan.seconds is None:
                return (lanes,)
            promised = sum(each.length for each in self._turns.values() if each.account is account)
            return (account.runs[0].seconds + promised) / account.weight, lanes

        account, now = min(ready, key=claimed), time.monotonic()
        share = (self.plan.seconds or math.inf) * min(1, self.lanes / len(ready))
        if untried := sum(not each.turns for each in ready):
            share = min(share, self._remaining * self.lanes / untried)
        account.turns += 1
        return _Turn(account, now, now, share)

    def _goes_on(self, turn: _Turn) -> bool:
        account = turn.account
        if account.is_over(self.plan.cases):
            return False
        if not account.cases and account.refusals <= _FAIR_TRIES:
            return True
        length = turn.length if self.plan.seconds else math.inf
        return self._remaining > 0 and time.monotonic() - turn.began < length

    def report(self, lane: int, report: Report) -> bool:
        """Returns whether the lane should go on with its loan."""
        turn, now = self._turns[lane], time.monotonic()
        account = turn.account
        self._began = self._began or (now if report.ran_on else None)
        if turn.is_starting and report.ran_on:
            account.start_up = now - turn.began
        turn.is_starting = not report.ran_on
        for results in report.results:
            account.book(lane, results)
        for run, (ran_on, version) in zip(account.runs, report.ran_on, strict=False):
            run.ran_on, run.version = ran_on, version
        for run in account.runs:
            run.doing, run.seconds = report.doing, run.seconds + now - turn.booked
        turn.booked = now
        self.tick()
        return self._goes_on(turn)

    def refuse(self, lane: int, reason: str, is_unavailable: bool) -> None:
        """The lane cannot run its task. Other lanes may, and other tasks may be in working order."""
        account = self._turns[lane].account
        self._release(lane)
        account.barred.add(lane)
        account.given_up = account.barred >= self._present
        if is_unavailable and account.given_up and not account.cases:
            for run in account.runs:
                run.skipped = reason
        elif is_unavailable and not account.given_up:
            if len(account.barred) == 1 and account.cases:
                self._emit(Notice(f"{account.runs[0].spec.name} goes on without lane {lane}: {reason}"))
        elif reason not in account.runs[0].problems:
            account.runs[0].problems.append(reason)

    def lose(self, lane: int, how: str) -> None:
        """The lane has gone, and its work in flight with it."""
        self._emit(Notice(f"lane {lane} {how}. Its cases in flight will be run again."))
        self._present.discard(lane)
        if turn := self._turns.get(lane):
            account, position = turn.account, turn.account.lent[lane].start
            account.losses[position] += 1
            if account.losses[position] >= _MOST_LOSSES:
                account.given_up, run = True, account.runs[0]
                run.problems.append(f"{run.spec.name} was given up: on one case, lane after lane {how}.")
            self._release(lane)

    def _release(self, lane: int) -> None:
        self._take_back(lane)
        del self._turns[lane]
        for docket in self.dockets.values():
            docket.abandon(lane)

    def _take_back(self, lane: int) -> None:
        if turn := self._turns.get(lane):
            turn.account.take_back(lane)
            for run in () if turn.account.lent else turn.account.runs:
                run.doing = ""

    def tick(self) -> None:
        """Tells the reporters. Raises KeyboardInterrupt once the run has been interrupted."""
        if self.interrupted:
            raise KeyboardInterrupt
        for account in self.accounts:
            if not account.announced and not account.lent and account.is_over(self.plan.cases):
                self._announce(account)
        self._emit(Progress(self.runs, self.elapsed))

    def finish(self) -> None:
        """However the run ended. Raises CannotWrite only once every target has been announced."""
        self.spent, self._began = self.elapsed, None
        for lane in list(self._turns):
            self._release(lane)
        with contextlib.ExitStack() as steps:
            for account in reversed(self.accounts):
                if not account.announced:
                    steps.callback(self._announce, account)

    def _announce(self, account: TaskProgress) -> None:
        account.announced = True
        try:
            for at in range(len(account.runs)):
                self.dockets[self.accounts.index(account), at].nearest_valid()
        finally:
            for run in account.runs:
                self._emit(Finished(run))
