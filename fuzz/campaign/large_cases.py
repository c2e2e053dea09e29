"""Decides which huge and production cases a target gets. One that is too much for it is noted, and never a finding."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from tilefuzz.core.case import Case, OptionalCase
from tilefuzz.core.errors import Unaffordable, Unsupported, UsageError
from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.pace import Pace
from tilefuzz.fuzz.campaign.protocol import CaseResult, CaseStatus
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import PreparedCase

_LEFT_OUT = CaseResult(CaseStatus.LEFT_OUT)
# The seconds that a kernel gets to read a few entries of a huge tensor, besides what its slowest call suggests.
_LOOKUP_SECONDS = 5.0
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
        with contextlib.suppress(UsageError):  # lists of lengths have not grown with it
            if executor.accepts(whole):
                problem = self._pace.why_not_huge(prepared, cost, is_on_host=executor.runner.ran_on.device == "cpu")
                return _LEFT_OUT._replace(huge=(growth.axis, problem)) if problem else None
        return _LEFT_OUT

    def timeout(self, executor: Executor, case: Case) -> float | None:
        """Returns the seconds that a call gets, if not the usual."""
        if not isinstance(case, OptionalCase):
            return None
        seconds = max(_LOOKUP_SECONDS, executor.short_timeout)
        if not ((growth := self._space.op.large_index(case)) and growth.is_indexed):
            seconds = max(seconds, self._pace.spare_seconds)
        return min(seconds, executor.runner.limits.timeout)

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
        if not isinstance(reason, Unaffordable):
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
