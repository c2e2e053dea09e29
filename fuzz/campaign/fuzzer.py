"""One target in one job: decides whether a case is run, starts its calls, and takes its failures to triage."""

from collections import Counter
from dataclasses import dataclass

from tilefuzz.core.case import Case, OptionalCase
from tilefuzz.core.errors import Refused, TooSlow, Unaffordable, Unsupported, UsageError
from tilefuzz.core.failure import Failure
from tilefuzz.core.flush import End, Flush
from tilefuzz.core.op import EXAMPLE
from tilefuzz.fuzz.campaign.large_cases import LargeCases
from tilefuzz.fuzz.campaign.pace import Pace
from tilefuzz.fuzz.campaign.plan import Side
from tilefuzz.fuzz.campaign.protocol import CaseResult, CaseStatus
from tilefuzz.fuzz.campaign.reached import Reached
from tilefuzz.fuzz.execute.case_calls import CaseCalls
from tilefuzz.fuzz.execute.checks import run_checks_in_place
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import POISONED, ZEROED, PreparedCase
from tilefuzz.fuzz.triage.dedup.comparison import has_the_sizes_of
from tilefuzz.fuzz.triage.loop import Triage
from tilefuzz.fuzz.triage.messages import Send
from tilefuzz.fuzz.triage.minimise import OnlySlow
from tilefuzz.targets.worker.supervisor import History

# Once this many more of the cases with a hang's sizes have hung than have passed, such cases are avoided.
_HANGS_BEFORE_AVOIDING = 4
# One in this many of them is still run, in case the pattern has gaps.
_RUN_DESPITE_HANGS = 16


@dataclass(eq=False)
class Attempt:
    """One case on one target, on its way from drawn to judged.

    Attributes:
        result: what became of it, if that is settled without a call.
        error: a broken set-up that preparing it met. It is raised in its turn, so that earlier cases count first.
        likely_hang: the id of a hang or a runaway that it may well repeat.
    """

    case: Case
    position: int
    cost: float
    prepared: PreparedCase | None = None
    calls: CaseCalls | None = None
    result: CaseResult | None = None
    error: UsageError | None = None
    likely_hang: str | None = None
    has_been_submitted: bool = False


class Fuzzer:
    """Has the three steps of a case, which the pipeline calls in order: `prepare`, `submit` and `finish`."""

    def __init__(self, side: Side, executor: Executor, send: Send) -> None:
        self._space = side.space
        self.triage = Triage(executor, send, side.selected.address, side.forced)
        self.pace = Pace(side.space, executor.runner.limits.timeout)
        self._reached = Reached(side.space)
        self._large = LargeCases(side.space, self.pace)
        self._large_cases = 0
        # For each finding: the cases that repeated it, minus those that were expected to hang like it but returned.
        self._net_repeats = Counter[str]()

    @property
    def executor(self) -> Executor:
        return self.triage.experiments.executor

    @executor.setter
    def executor(self, executor: Executor) -> None:
        """Goes on in another worker. What was learnt about the target still holds."""
        executor.times, executor.precision = self.executor.times, self.executor.precision
        executor.has_overread, executor.flush_alignment = self.executor.has_overread, self.executor.flush_alignment
        self.triage.experiments.executor = executor

    def prepare(self, case: Case, position: int, is_accepted: bool) -> Attempt:
        """Makes a case's inputs and runs its oracle, unless it will not be run."""
        attempt = Attempt(case, position, self._space.op.cost(case))
        attempt.result = self._reason_to_skip(attempt) if is_accepted else CaseResult(CaseStatus.REJECTED)
        if attempt.result is None:
            try:
                with self._large.timing(case):
                    attempt.prepared = self.executor.prepare(case)
            except Unsupported as reason:
                attempt.result = self._declined(attempt, reason)
            except UsageError as error:
                attempt.error = error
        return attempt

    def _declined(self, attempt: Attempt, reason: Unsupported) -> CaseResult:
        if isinstance(reason, TooSlow) and not (attempt.likely_hang or isinstance(attempt.case, OptionalCase)):
            self.pace.timed_out(attempt.cost)
            return CaseResult(CaseStatus.TOO_SLOW)
        if isinstance(reason, Unaffordable):
            self._large.count_unaffordable(attempt.case, reason)
        if isinstance(attempt.case, OptionalCase):
            return self._large.left_out(attempt.case, reason)
        return CaseResult(
            CaseStatus.DECLINED, str(reason), case=dict(attempt.case) if isinstance(reason, Refused) else None
        )

    def _reason_to_skip(self, attempt: Attempt) -> CaseResult | None:
        if reason := self._large.known_to_be_unaffordable(attempt.case):
            return self._declined(attempt, Unsupported(reason))
        if isinstance(attempt.case, OptionalCase):
            if left_out := self._large.reason_to_skip(self.executor, attempt.case, attempt.prepared):
                return left_out
        elif self.pace.is_too_slow(attempt.case, attempt.cost):
            return CaseResult(CaseStatus.TOO_SLOW)
        for bucket in self.triage.buckets:
            hangs = (failing for failing in bucket.cases if failing.failure.slow_to_repeat)
            if any(has_the_sizes_of(self._space, attempt.case, hang) for hang in hangs):
                attempt.likely_hang = bucket.id
                is_exception = attempt.case[self._space.seed_field] % _RUN_DESPITE_HANGS == 1
                if self._net_repeats[bucket.id] >= _HANGS_BEFORE_AVOIDING and not is_exception:
                    return CaseResult(CaseStatus.AVOIDED)
                break
        return None

    def _is_rerun(self, attempt: Attempt) -> bool:
        """Whether a case that passes is run again on zeroed memory.

        Poison makes nearly every leak a wrong result, so what only a rerun shows is rare, and mostly shows on any case.
        Large cases get more reruns, since kernels split their work there.
        """
        if isinstance(attempt.case, OptionalCase):
            return False
        if attempt.position < 16:
            return True
        if attempt.cost > self._space.budget.large:
            return attempt.position % 4 == 0
        return attempt.position % (8 if attempt.position < 128 else 32) == 0

    def _flush(self, attempt: Attempt) -> Flush | None:
        """Returns how a case's tensors lie next to unmapped pages, if they do."""
        end = End.LAST if attempt.position % 3 == 1 else End.FIRST if attempt.position % 9 == 2 else None
        can_flush = end and not attempt.likely_hang and self.executor.can_flush(attempt.case)
        return Flush(end, alignment=self.executor.flush_alignment) if end and can_flush else None

    def _is_first_call(self, attempt: Attempt) -> bool:
        """Whether a case gets a fresh worker, where no small call has set anything up yet."""
        if attempt.cost <= self._space.budget.large or attempt.has_been_submitted:
            return False
        self._large_cases += 1
        # A new worker loses all that was compiled, and may take another import.
        is_dear = self.executor.runner.compiles or self.executor.runner.supervisor.handshake.is_host
        return self._large_cases % (256 if is_dear else 16) == (8 if is_dear else 1)

    def submit(self, attempt: Attempt) -> None:
        """Starts the calls that a case gets if it passes. Since it was prepared, a hang may have been found."""
        if attempt.prepared is None or attempt.result:
            return
        if reason := self._reason_to_skip(attempt):
            attempt.result = reason
            return
        executor = self.executor
        if self._is_first_call(attempt):
            executor.runner.restart()
        executor.runner.restart_if_old()
        timeout = executor.short_timeout if attempt.likely_hang else self._large.timeout(executor, attempt.prepared)
        attempt.calls, attempt.has_been_submitted = (
            CaseCalls(executor, attempt.prepared, timeout, self._flush(attempt)),
            True,
        )
        try:
            if isinstance(attempt.case, OptionalCase):
                self._call_alone(attempt.calls)
            else:
                attempt.calls.submit(POISONED)
            if self._is_rerun(attempt):
                attempt.calls.submit(ZEROED)
        except Unsupported as declined:
            attempt.calls, attempt.result = None, self._declined(attempt, declined)

    def _call_alone(self, calls: CaseCalls) -> None:
        """Makes a case's call with no other in flight, so that its own limit on memory holds and its time is known."""
        supervisor = self.executor.runner.supervisor
        supervisor.wait_for_all()
        with self._large.timing(calls.prepared.case):
            calls.submit(POISONED)
            supervisor.wait_for_all()

    def wait(self, attempt: Attempt, seconds: float) -> bool:
        """Waits up to this long, and returns whether the worker is done with the calls that `submit` started."""
        if attempt.calls is None:
            return True
        *_, last = attempt.calls.pending.values()
        return self.executor.runner.wait(last.ticket, seconds)

    def never_started(self, attempt: Attempt) -> bool:
        """Whether the worker ended on an earlier case."""
        return attempt.calls is not None and attempt.calls.pending[POISONED].ticket.never_started

    def withdraw(self, attempt: Attempt) -> None:
        """Takes back the calls that `submit` started, as if it never had."""
        if attempt.calls:
            attempt.calls.discard_pending()
            attempt.calls = None

    def finish(self, attempt: Attempt) -> CaseResult:
        """Collects and judges a case's calls, and counts or files its failures."""
        if attempt.error:
            raise attempt.error
        if attempt.calls is None:
            assert attempt.result is not None
            return attempt.result
        calls, first_call = attempt.calls, attempt.calls.pending[POISONED].ticket
        try:
            with self._large.timing(attempt.case):
                failures, calls = run_checks_in_place(calls, rerun_if_passing=self._is_rerun(attempt))
        except Unsupported as reason:
            return self._declined(attempt, reason)
        self.pace.record(attempt.case, attempt.cost, calls.seconds, compiles=self.executor.runner.compiles)
        if attempt.likely_hang and not any(failure.slow_to_repeat for failure in failures):
            self._net_repeats[attempt.likely_hang] -= 1
        first = calls.result(POISONED)
        self._large.count_afforded(attempt.case)
        if failures:
            result = self._triage(attempt, calls.prepared, failures, first_call.earlier_calls)
        else:
            result = CaseResult(
                CaseStatus.PASSED,
                elements=tuple((name, verdict.elements) for name, verdict in first.verdicts.items()),
                closest=max(verdict.closest for verdict in first.verdicts.values()),
                has_launched=bool(first.outcome.launches) or not self.executor.spec.expects_launch,
                case=dict(attempt.case) if EXAMPLE in self._space.op.presets else None,
            )
        return self._reached.added_to(result, first) if result.ran else result

    def _triage(
        self, attempt: Attempt, prepared: PreparedCase, failures: list[Failure], history: History
    ) -> CaseResult:
        try:
            ids = self.triage.triage(prepared, failures, history)
        except OnlySlow:
            self.pace.timed_out(attempt.cost)
            return CaseResult(CaseStatus.TOO_SLOW)
        self._net_repeats.update(ids)
        # Without a finding, the failure was not this target's, and the case has passed in a fresh worker.
        status = CaseStatus.FAILED if ids else CaseStatus.PASSED
        return CaseResult(status, findings=tuple(ids))
