"""A job: runs the batches of cases that the coordinator gives it, on one device."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tilefuzz.core.case import Case
from tilefuzz.core.errors import UsageError
from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.fuzzer import Fuzzer
from tilefuzz.fuzz.campaign.pipeline import DEPTH, Pipeline
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.protocol import Batch, CannotRun, CaseResult, JobReport, NextBatch, NoBatch, ToStore
from tilefuzz.fuzz.execute.executor import open_executors
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.fuzz.triage.messages import Message, Reply, Send
from tilefuzz.strategies.sampling.stream import CHUNK, stream
from tilefuzz.targets.devices import Unavailable


@dataclass
class _Cursor:
    """A job's place in one task's stream. It keeps the last few, since unfinished positions may be assigned again."""

    space: Space
    seed: str
    compiles: bool
    next_position: int = -CHUNK
    recent: deque[Case] = field(default_factory=lambda: deque(maxlen=4 * DEPTH))
    cases: Iterator[Case] = field(default_factory=lambda: iter(()))

    def case_at(self, position: int) -> Case:
        chunk = position // CHUNK
        if not chunk * CHUNK <= self.next_position <= position + len(self.recent):
            self.next_position = chunk * CHUNK
            self.cases = stream(self.space, self.seed, compiles=self.compiles, first=chunk, with_optional=True)
            self.recent.clear()
        while self.next_position <= position:
            self.recent.append(next(self.cases))
            self.next_position += 1
        return self.recent[position - self.next_position]


class Job:
    """Asks the coordinator for batches, and runs each through a `Pipeline` on the workers of its task."""

    def __init__(self, plan: Plan, send: Send, hosts: Sequence[Hosts], interval: float) -> None:
        """`send` reaches the coordinator, which gets a report every `interval` seconds. Each side has its `hosts`."""
        self._plan, self._send, self._hosts, self._interval = plan, send, hosts, interval
        self._task: int | None = None  # whose workers are up
        self._fuzzers: dict[int, list[Fuzzer]] = {}  # by task
        self._cursors: dict[int, _Cursor] = {}
        self._unreported: list[list[CaseResult]] = []
        self._reported_at, self._goes_on = 0.0, True

    def run(self) -> None:
        """Works until the campaign is over."""
        while (batch := self._send(NextBatch())) is not NoBatch.DONE:
            if not isinstance(batch, Batch):
                time.sleep(self._interval / 2)
                continue
            try:
                self._run_batch(batch)
            except UsageError as problem:
                self._report()
                self._task = None
                self._send(CannotRun(str(problem), isinstance(problem, Unavailable)))

    def _run_batch(self, batch: Batch) -> None:
        deadline = time.monotonic() + batch.shrink_seconds
        if batch.task != self._task:
            self._switch_to(batch.task)
        fuzzers, cursor = self._fuzzers[batch.task], self._cursors[batch.task]
        for fuzzer in fuzzers:
            fuzzer.triage.experiments.deadline = deadline
            fuzzer.pace.allow(batch.allowance)
            fuzzer.triage.refresh()
        self._report()
        pipeline = Pipeline(fuzzers, ((position, cursor.case_at(position)) for position in batch.positions))
        is_first = True
        while not pipeline.is_empty:
            if not self._goes_on:
                pipeline.stop()
            if results := pipeline.step(self._interval):
                self._unreported.append(results)
            # The first result is reported at once, since a target whose time is up is stopped after one case.
            if (results and is_first) or time.monotonic() - self._reported_at > self._interval:
                is_first = is_first and not results
                self._report()
        self._report()

    def _report(self) -> None:
        runners = [] if self._task is None else [fuzzer.executor.runner for fuzzer in self._fuzzers[self._task]]
        ran_on, notes = [runner.ran_on for runner in runners], [runner.supervisor.take_notes() for runner in runners]
        results, self._unreported = self._unreported, []
        self._goes_on = self._send(JobReport("fuzzing" if runners else "starting", results, ran_on, notes))
        self._reported_at = time.monotonic()

    def _send_to_store(self, side: int, message: Message[Reply]) -> Reply:
        if self._unreported:  # so that the store knows at which case a failure was found
            self._report()
        return self._send(ToStore(side, message))

    def _switch_to(self, task: int) -> None:
        """Starts a task's workers."""
        self._task, sides = None, self._plan.tasks[task].sides
        self._report()
        targets = [(side.selected, side.space) for side in sides]
        executors = open_executors(targets, self._hosts, self._plan.limits, must_match=self._plan.exact)
        if task in self._fuzzers:
            for fuzzer, executor in zip(self._fuzzers[task], executors, strict=True):
                fuzzer.executor = executor
        else:
            self._fuzzers[task] = [
                Fuzzer(side, executor, partial(self._send_to_store, number))
                for number, (side, executor) in enumerate(zip(sides, executors, strict=True))
            ]
            space, compiles = sides[0].space, any(executor.runner.compiles for executor in executors)
            self._cursors[task] = _Cursor(space, f"{self._plan.seed} {space.op.name}", compiles)
        self._task = task
        self._report()
