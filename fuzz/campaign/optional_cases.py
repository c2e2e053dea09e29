"""Decides which of a stream's optional cases a target gets. One that is too much for it is a note, never a finding."""

import contextlib
import time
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


class OptionalCases:
    def __init__(self, space: Space, pace: Pace) -> None:
        self._space, self._pace = space, pace
        self._failed_axes: set[str] = set()
        self._failed_cost = float("inf")
        self._notes: set[str] = set()

    def _noted(self, note: str) -> CaseResult:
        is_new = note not in self._notes
        self._notes.add(note)
        return _LEFT_OUT._replace(note=note) if is_new else _LEFT_OUT

    def reason_to_skip(self, executor: Executor, case: Case, prepared: PreparedCase | None) -> CaseResult | None:
        """Is asked before a case is prepared, and again before it is submitted."""
        growth, cost = self._space.op.large_index(case), self._space.op.cost(case)
        if not self._pace.is_long:
            return _LEFT_OUT
        if growth is None:
            is_affordable = prepared or self._pace.can_afford_production(case, cost)
            return None if is_affordable and cost < self._failed_cost else _LEFT_OUT
        if growth.axis in self._failed_axes:
            return _LEFT_OUT
        if prepared is None or prepared.grown is None:
            return None
        whole = Case(case.op, {**case, growth.field: case[growth.field] + prepared.grown.skipped}, case.optional)
        with contextlib.suppress(UsageError):  # lists of lengths have not grown with it
            if executor.accepts(whole):
                problem = self._pace.why_not_huge(prepared, cost, is_on_host=executor.runner.ran_on.device == "cpu")
                return self._noted(f"huge tensors along {growth.axis} were left out: {problem}") if problem else None
        return _LEFT_OUT

    def timeout(self, executor: Executor, case: Case) -> float | None:
        """Returns the seconds that a call gets, if not the usual."""
        if not isinstance(case, OptionalCase):
            return None
        seconds = max(_LOOKUP_SECONDS, executor.short_timeout)
        if not ((growth := self._space.op.large_index(case)) and growth.is_indexed):
            seconds = max(seconds, self._pace.spare_seconds)
        return min(seconds, executor.runner.limits.timeout)

    def declined(self, case: Case, reason: Unsupported) -> CaseResult:
        """Returns what becomes of a case that could not run. What was too much once is not tried again."""
        if not isinstance(reason, Unaffordable):
            return _LEFT_OUT
        if growth := self._space.op.large_index(case):
            self._failed_axes.add(growth.axis)
            return self._noted(f"huge tensors along {growth.axis} were given up: {reason}")
        self._failed_cost = min(self._failed_cost, self._space.op.cost(case) / 2)
        return self._noted(f"larger production sizes were given up: {reason}")

    @contextlib.contextmanager
    def timing(self, case: Case, waited: float = 0.0) -> Iterator[None]:
        """Counts the time of the block, and the seconds that were `waited` before it, if the case is optional."""
        began = time.monotonic()
        try:
            yield
        finally:
            if isinstance(case, OptionalCase):
                self._pace.record_optional(time.monotonic() - began + waited)
