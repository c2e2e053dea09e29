"""Decides what each job does next, and records what it reports."""

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any

from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.progress import TaskProgress
from tilefuzz.fuzz.campaign.protocol import Allowance, Batch, CannotRun, JobReport, NextBatch, NoBatch, ToStore
from tilefuzz.fuzz.reporting.events import Event, Finished, Listener, Notice, Progress
from tilefuzz.fuzz.reporting.results import TargetRun
from tilefuzz.fuzz.triage.messages import Message

_LONGEST_TURN = 600.0
# A case on which this many jobs have died is not tried again.
_MOST_LOSSES = 3
# However short its share of the time, a target gets this many tries at running one case.
_FAIR_TRIES = 100
# A failure that is found at the last moment still gets this long, or a tenth of the run, to be shrunk.
_LEAST_SHRINK_SECONDS = 8.0
# A run of this many seconds, or without --time of this many cases, also tries huge tensors.
_LONG_SECONDS, _MANY_CASES = 60.0, 200
# A task with too few cases to be called ok goes before others, until it has had this many times its share.
_MOST_SHARES_TO_CATCH_UP = 3


@dataclass
class _Turn:
    """A stretch of time in which one job works on one task."""

    task: TaskProgress
    began: float
    counted_until: float  # the time up to which its seconds have been added to the task's
    share: float  # the most seconds that it may take
    is_starting: bool = False

    @property
    def length(self) -> float:
        """Its seconds. Several turns for each task let the time follow discoveries, but each costs a start-up."""
        length = min(self.share, max(min(self.share / 4, _LONGEST_TURN), 10 * self.task.start_up))
        return length / 8 if self.task.is_broken else length


class Coordinator:
    """Owns the counts and the findings of a campaign. Use it from one thread at a time. It never waits for a job."""

    def __init__(self, plan: Plan, corpus: Corpus) -> None:
        self.plan = plan
        self.listeners: list[Listener] = []
        self.tasks: list[TaskProgress] = []
        self._stores: dict[TaskProgress, list[FindingStore]] = {}
        for task in plan.tasks:
            runs = [
                TargetRun(side.selected.spec, side.space, side.selected.address, task.skipped, side.against)
                for side in task.sides
            ]
            for run in runs:
                run.fewest_cases = min(plan.fewest_cases, plan.cases or plan.fewest_cases)
            self.tasks.append(progress := TaskProgress(runs, is_given_up=bool(task.skipped)))
            self._stores[progress] = [
                FindingStore(run, corpus, self.emit, self.stop, builtin=side.selected.builtin)
                for run, side in zip(runs, task.sides, strict=True)
            ]
        self.runs = [run for task in self.tasks for run in task.runs]
        self.jobs = 1  # how many there will be
        self.earlier_seconds = 0.0  # of this campaign, before it was resumed
        self.stopped_by: str | None = None  # why the corpus cannot be written
        self._began: float | None = None  # once the first worker is up
        self._present: set[int] = set()
        self._turns: dict[int, _Turn] = {}

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def stop(self, problem: str) -> None:
        """Starts no more cases, since their findings could not be saved. Jobs finish the failures that they have."""
        self.stopped_by = self.stopped_by or problem

    @property
    def elapsed(self) -> float:
        return self.earlier_seconds + (0.0 if self._began is None else time.monotonic() - self._began)

    @property
    def _seconds_left(self) -> float:
        return (self.plan.seconds or math.inf) - self.elapsed

    def _is_open(self, task: TaskProgress) -> bool:
        """Whether a task is to get more cases. Each gets one turn, even if the time is up."""
        is_untried = not task.turns and not task.runs[0].seconds
        return not (self.stopped_by or task.is_over(self.plan.cases)) and (self._seconds_left > 0 or is_untried)

    @property
    def is_done(self) -> bool:
        return not any(task.assigned or self._is_open(task) for task in self.tasks)

    def handle(self, job: int, message: Message[Any]) -> Any:
        """Returns the reply to a job's message."""
        match message:
            case JobReport():
                return self._report(job, message)
            case NextBatch():
                return self._next_batch(job)
            case ToStore():
                return self._stores[self._turns[job].task][message.side].handle(job, message.message)
            case CannotRun():
                return self._cannot_run(job, message)
        raise TypeError(f"the coordinator has no use for {message!r}")

    def _next_batch(self, job: int) -> Batch | NoBatch:
        self._present.add(job)
        wanted, turn = self.plan.cases, self._end_turn(job)
        self.tick()
        ready = [task for task in self.tasks if self._is_open(task) and job not in task.unable]
        ready = [task for task in ready if task.unassigned(wanted) > 0]
        if not ready:
            return NoBatch.DONE if self.is_done else NoBatch.ASK_AGAIN
        if not (turn and turn.task in ready and self._goes_on(turn)):
            turn = self._next_turn(ready)
        task, self._turns[job], turn.counted_until = turn.task, turn, time.monotonic()
        most = task.unassigned(wanted) if wanted is None else math.ceil(task.unassigned(wanted) / self.jobs)
        positions = task.assign(job, most, in_order=wanted is not None)
        # Shrinking may take time from other targets, but leaves them half of what remains.
        others_wait = any(self._is_open(other) for other in self.tasks if other is not task)
        own_seconds = max(0.0, self._seconds_left) / (2 if others_wait else 1)
        overtime = max(_LEAST_SHRINK_SECONDS, (self.plan.seconds or 0) / 10)
        is_long = self.plan.seconds >= _LONG_SECONDS if self.plan.seconds else (wanted or 0) >= _MANY_CASES
        allowance = Allowance(turn.share, task.runs[0].seconds / self.jobs, is_long)
        return Batch(self.tasks.index(task), positions, own_seconds + overtime, allowance)

    def _next_turn(self, ready: list[TaskProgress]) -> _Turn:
        """Starts a turn on the task that has had the least time for its weight, or without a time limit on the next."""

        def priority(task: TaskProgress) -> tuple[float, ...]:
            turns = [turn for turn in self._turns.values() if turn.task is task]
            if self.plan.seconds is None:
                return (len(turns),)
            seconds = task.runs[0].seconds + sum(turn.length for turn in turns)
            return seconds > 0, bool(turns) or not self._is_behind(task), seconds / task.weight, len(turns)

        task, now = min(ready, key=priority), time.monotonic()
        share = (self.plan.seconds or math.inf) * min(1, self.jobs / len(ready))
        if untried := sum(not other.turns for other in ready):
            share = min(share, self._seconds_left * self.jobs / untried)
        task.turns += 1
        return _Turn(task, now, now, share)

    def _is_behind(self, task: TaskProgress) -> bool:
        """Whether a task has too few cases to be called ok, and may have more time to get them."""
        run, share = task.runs[0], (self.plan.seconds or 0.0) * self.jobs / len(self.tasks)
        return task.cases < run.fewest_cases and not run.failed and run.seconds < _MOST_SHARES_TO_CATCH_UP * share

    def _goes_on(self, turn: _Turn) -> bool:
        """Whether a job is to stay with its task."""
        task = turn.task
        if self.stopped_by or task.is_over(self.plan.cases):
            return False
        if not task.cases and task.refusals <= _FAIR_TRIES:
            return True
        length = turn.length if self.plan.seconds else math.inf
        if self._is_behind(task):  # its next turn would have to start a worker, and compile, all over again
            others_untried = sum(not other.turns and self._is_open(other) for other in self.tasks)
            length = max(length, _MOST_SHARES_TO_CATCH_UP * turn.share / (1 + bool(others_untried)))
        return self._seconds_left > 0 and time.monotonic() - turn.began < length

    def _report(self, job: int, report: JobReport) -> bool:
        turn, now = self._turns[job], time.monotonic()
        task = turn.task
        if report.ran_on:
            self._began = self._began or now
            if turn.is_starting:
                task.start_up = now - turn.began
        turn.is_starting = not report.ran_on
        for results in report.results:
            task.record(job, results)
        for run, ran_on, notes in zip(task.runs, report.ran_on, report.notes, strict=False):
            run.ran_on, run.version = ran_on.label, ran_on.version
            run.notes.update(notes)
        for run in task.runs:
            run.doing = report.doing
        self.tick()
        return self._goes_on(turn)

    def _cannot_run(self, job: int, message: CannotRun) -> None:
        task, reason = self._turns[job].task, message.reason
        self._end_turn(job)
        task.unable.add(job)
        task.is_given_up = task.unable >= self._present
        if message.is_unavailable and not task.is_given_up:
            if len(task.unable) == 1 and task.cases:
                self.emit(Notice(f"{task.runs[0].spec.name} goes on without job {job}: {reason}"))
        elif message.is_unavailable and not task.cases:
            for run in task.runs:
                run.skipped = reason
        elif reason not in task.runs[0].problems:
            task.runs[0].problems.append(reason)

    def job_lost(self, job: int, how: str) -> None:
        """Requeues the cases of a job that has died. `how` completes the sentence "job 3 ..."."""
        self.emit(Notice(f"job {job} {how}. Its cases in flight will be run again."))
        self._present.discard(job)
        if turn := self._turns.get(job):
            task, position = turn.task, turn.task.assigned[job].start
            task.losses[position] += 1
            if task.losses[position] >= _MOST_LOSSES:
                task.is_given_up, run = True, task.runs[0]
                run.problems.append(
                    f"{run.spec.name} was given up, since {_MOST_LOSSES} jobs died on the same case. The last {how}."
                )
            self._end_turn(job)

    def _end_turn(self, job: int) -> _Turn | None:
        """Requeues what is left of a job's batch, and returns the turn that it was in, if any."""
        if turn := self._turns.pop(job, None):
            self._count_seconds(turn)
            turn.task.requeue(job)
            for store in self._stores[turn.task]:
                store.release_claims(job)
            if not turn.task.assigned:
                for run in turn.task.runs:
                    run.doing = ""
        return turn

    def _count_seconds(self, turn: _Turn) -> None:
        now = time.monotonic()
        for run in turn.task.runs:
            run.seconds += now - turn.counted_until
        turn.counted_until = now

    def tick(self) -> None:
        """Brings the listeners up to date. Call it several times a second."""
        for turn in self._turns.values():
            self._count_seconds(turn)
        for task in self.tasks:
            if not task.is_announced and not task.assigned and task.is_over(self.plan.cases):
                self._announce(task)
        self.emit(Progress(self.runs, self.elapsed))

    def finish(self) -> None:
        """Ends the campaign, however it stopped. Raises CannotWrite only once every target has been announced."""
        self.earlier_seconds, self._began = self.elapsed, None
        for job in list(self._turns):
            self._end_turn(job)
        with contextlib.ExitStack() as steps:
            for task in reversed(self.tasks):
                if not task.is_announced:
                    steps.callback(self._announce, task)

    def _announce(self, task: TaskProgress) -> None:
        task.is_announced = True
        try:
            for store in self._stores[task]:
                store.finish()
        finally:
            for run in task.runs:
                self.emit(Finished(run))
