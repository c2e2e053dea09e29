"""Decides which huge and production cases a target gets. One that is too much for it is noted, and never a finding."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from tilefuzz.core.case import Case, OptionalCase
from tilefuzz.core.errors import PartlyRun, Unaffordable, Unsupported, UsageError
from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.pace import Pace
from tilefuzz.fuzz.campaign.protocol import CaseResult, CaseStatus
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import PreparedCase
from tilefuzz.targets.worker.large_index import available_memory

_LEFT_OUT = CaseResult(CaseStatus.LEFT_OUT)
# An optional case is never called a hang, so in a long run it may take this many times --timeout.
_MOST_TIMEOUTS = 4
# Cases that were asked for are given up once this many in a row were too much. Optional ones get one try.
_TRIES = 3


class LargeCases:
    def __init__(self, space: Space, pace: Pace) -> None:
        self._space, self._pace = space, pace
        # By the axis of huge tensors, or None for production sizes: the latest cases that were too much, and why.
        self._unaffordable = defaultdict[str | None, list[tuple[float, str]]](list)

    def reason_to_skip(self, executor: Executor, case: Case, prepared: PreparedCase | None) -> CaseResult | None:
        """Is asked before a case is prepared, and again before it is submitted."""
        growth, cost = self._space.op.large_index(case), self._space.op.cost(case)
        if not self._pace.is_long:
            return _LEFT_OUT
        if growth is None:
            is_affordable = prepared or self._pace.can_afford_production(case, cost)
            return None if is_affordable else _LEFT_OUT
        if prepared is None or prepared.grown is None:
            return None
        whole = Case(case.op, {**case, growth.field: case[growth.field] + prepared.grown.skipped}, case.optional)
        try:
            if not executor.accepts(whole):
                return _LEFT_OUT
        except UsageError:  # its `requires` may be confused, since lists of lengths have not grown too
            return _LEFT_OUT
        is_in_memory = executor.runner.ran_on.device == "cpu" and not growth.is_indexed
        if not self.timeout(executor, prepared):
            return _LEFT_OUT._replace(huge=(growth.axis, "this run has no time for them"))
        if is_in_memory and 2 * prepared.grown.written + executor.runner.limits.memory > available_memory():
            return _LEFT_OUT._replace(huge=(growth.axis, "the machine has too little memory"))
        return None

    def timeout(self, executor: Executor, prepared: PreparedCase) -> float | None:
        """Returns the seconds that a call gets, if not the usual."""
        if not isinstance(prepared.case, OptionalCase):
            return None
        if prepared.grown:
            is_interpreted = executor.runner.ran_on.is_interpreted and executor.has_guards
            seconds = self._pace.seconds_for_huge(prepared, is_interpreted=is_interpreted)
        else:
            seconds = max(executor.short_timeout, self._pace.spare_seconds)
        return min(seconds, _MOST_TIMEOUTS * executor.runner.limits.timeout)

    def _axis(self, case: Case) -> str | None:
        return growth.axis if (growth := self._space.op.large_index(case)) else None

    def count_unaffordable(self, case: Case, reason: Unaffordable) -> None:
        self._unaffordable[self._axis(case)].append((self._space.op.cost(case), str(reason)))

    def count_afforded(self, case: Case) -> None:
        if self._unaffordable and (axis := self._axis(case)):
            self._unaffordable.pop(axis, None)

    def known_to_be_unaffordable(self, case: Case) -> str | None:
        """Returns why cases like this one were too much, if enough were."""
        if not self._unaffordable:
            return None
        axis, cost = self._axis(case), self._space.op.cost(case)
        reasons = [reason for failed, reason in self._unaffordable.get(axis, ()) if axis or cost > failed / 2]
        return reasons[-1] if len(reasons) >= (1 if isinstance(case, OptionalCase) else _TRIES) else None

    def left_out(self, case: Case, reason: Unsupported) -> CaseResult:
        """Returns what becomes of an optional case that could not run."""
        if not isinstance(reason, Unaffordable | PartlyRun):
            return _LEFT_OUT
        if axis := self._axis(case):
            return _LEFT_OUT._replace(huge=(axis, str(reason)))
        return _LEFT_OUT._replace(note=f"larger production sizes were given up, since {reason}")

    @contextlib.contextmanager
    def timing(self, case: Case) -> Iterator[None]:
        """Counts the time of the block, if the case is optional."""
        began = time.monotonic()
        try:
            yield
        finally:
            if isinstance(case, OptionalCase):
                self._pace.record_optional(time.monotonic() - began)
