"""One target in one lane: tries cases, and takes their failures to the docket."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.campaign.plan import Side
from tilefuzz.fuzz.campaign.protocol import CaseStatus, Result
from tilefuzz.fuzz.campaign.recheck_saved import adopt_all
from tilefuzz.fuzz.execute.cache import CachedExecutor
from tilefuzz.fuzz.execute.checks import examine
from tilefuzz.fuzz.execute.executor import Executor, PreparedCase
from tilefuzz.fuzz.triage.loop import Triage
from tilefuzz.fuzz.triage.minimise import OnlySlow
from tilefuzz.strategies.sampling.cases import CEILING
from tilefuzz.strategies.sampling.coverage import Coverage

# Another run's shrinking takes a few minutes at most, unless that run is suspended.
_LONGEST_WAIT = 600.0


def _is_rerun(position: int, work: float) -> bool:
    """Whether a case that passes is run again with other surroundings.

    Poison makes nearly every leak a wrong result, so what only a rerun shows is rare and mostly shows on any case.
    Large cases get more, since kernels split their work there.
    """
    return position % (1 if position < 16 else 4 if work > CEILING / 10 else 8 if position < 128 else 32) == 0


class Tell(Protocol):
    def __call__(self, doing: str | None = None, *, at_once: bool = False) -> None: ...


class Fuzzer:
    def __init__(self, lane: int, side: Side, executor: Executor, docket: FindingStore, tell: Tell) -> None:
        self.executor, self.source = executor, side.selected.address
        self._lane, self._docket, self._tell = lane, docket, tell
        self._triage = Triage(CachedExecutor(executor), docket, self.source, side.forced, tell)
        self._coverage = Coverage(side.space)
        self._revision = 0
        self._most_work = math.inf  # falls if large cases prove too slow for the timeout

    def begin(self, deadline: float) -> None:
        """Before each loan."""
        self._triage.prober.deadline = deadline
        self._catch_up()
        if self._docket.unchecked():
            with self._alone():
                pass

    def _catch_up(self) -> None:
        self._revision, buckets = self._docket.news(self._revision)
        if buckets:
            self._triage.learn(buckets)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Has the findings to itself, and knows them all. After an error it is the desk that lets go of them."""
        self._tell(at_once=True)
        patience = min(self._triage.prober.deadline, time.monotonic() + _LONGEST_WAIT)
        while not (is_open := self._docket.open(self._lane)) and time.monotonic() < patience:
            self._tell("waiting for another's shrinking")
            time.sleep(0.05)
        self._catch_up()
        if folders := self._docket.unchecked():
            self._tell("replaying saved findings")
            adopt_all(self._triage, self._docket, folders, may_finish=is_open)
        yield
        self._revision = self._docket.close(self._lane, self._triage.buckets, folders)

    def try_case(self, case: Case, position: int, subject: PreparedCase | None = None) -> Result:
        executor, triage = self.executor, self._triage
        executor.runner.recycle_if_worn()
        if not executor.accepts(case):
            return Result(CaseStatus.REJECTED)
        if executor.space.op.cost(case) >= self._most_work:
            return Result(CaseStatus.TOO_SLOW)
        suspect = triage.costly_suspect(case)
        # Where most such cases do hang, only the odd one is run, in case the pattern has gaps.
        if suspect and suspect.seen > 4 + suspect.suspects_passed and case["seed"] % 16 != 1:
            return Result(CaseStatus.AVOIDED)
        history, calls = executor.runner.history, len(executor.runner.history)
        executor.timeout = executor.short_timeout if suspect else None
        try:
            subject = subject or executor.subject(case)
            failures = examine(executor, subject, thorough=_is_rerun(position, executor.space.op.cost(case)))
        except Unsupported as reason:
            return Result(CaseStatus.DECLINED, str(reason))
        finally:
            executor.timeout = None
        if suspect and not any(each.slow_to_repeat for each in failures):
            suspect.suspects_passed += 1
        result = Result(CaseStatus.PASSED, cells=self._coverage.of(case))
        if not failures:
            result = replace(result, vacuous=subject.judge.vacuous, closest=subject.judge.closest)
        elif self._is_a_fault(subject, failures, history[:calls]):
            result = replace(result, fate=CaseStatus.FAILED, findings=tuple(triage.counted))
        else:
            self._most_work = executor.space.op.cost(case) / 4
            return Result(CaseStatus.TOO_SLOW)
        return result

    def _is_a_fault(self, subject: PreparedCase, failures: list[Failure], history: list[Case]) -> bool:
        """Counts, or files, each failure of a case. A timeout may prove to be mere slowness."""
        triage, revision = self._triage, self._revision
        triage.counted.clear()
        if not (unexplained := triage.unexplained(subject, failures)):
            return True
        counted, known = set(triage.counted), len(triage.buckets)
        with self._alone():
            triage.counted = counted
            if self._revision != revision or len(triage.buckets) != known:
                unexplained = triage.unexplained(subject, unexplained)
            try:
                triage.file(subject, failures, unexplained, history, is_drawn=True)
            except OnlySlow:
                return False
        return True
