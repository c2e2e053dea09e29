"""Lets the measured time of calls decide which cases a run leaves out, and which large ones it adds."""

import math
import time

from tilefuzz.core.case import Case
from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.protocol import Allowance
from tilefuzz.fuzz.campaign.speed import Speed
from tilefuzz.fuzz.execute.prepared import PreparedCase
from tilefuzz.targets.worker.large_index import available_memory

# A call is quick if a target's time allows this many, within these seconds. Without --time it is the middle figure.
_CASES_WANTED = 400
_LEAST_QUICK, _UNTIMED_QUICK, _MOST_QUICK = 0.05, 0.5, 2.0
# Slower calls get this share of the time so far and these seconds, and none gets more than a share of the whole.
_SLOW_SHARE, _SLOW_SECONDS, _SHARE_OF_ONE = 1 / 3, 2.0, 1 / 20
# After this many cases in a row were too slow, the domain may have no quicker ones.
_MOST_LEFT_OUT = 200
# Optional cases get this share of the time so far and these seconds, but no more than this share of the whole.
_OPTIONAL_SHARE, _OPTIONAL_SECONDS = 1 / 3, 20.0
_MINUTE, _SECONDS_FOR_A_TRY = 60.0, 3.0
# What making, staging and checking the tensors of a large case take, and what its oracle takes for each unit of cost.
_SECONDS_PER_ELEMENT, _BYTES_PER_ELEMENT, _SECONDS_PER_COST = 4e-8, 32, 2e-8
_COST_PER_ELEMENT = 8


class Pace:
    """One target's calls in one job."""

    def __init__(self, space: Space, timeout: float) -> None:
        self._space, self._timeout, self._speed = space, timeout, Speed(space)
        self._allowance, self._allowed_at = Allowance(), time.monotonic()
        self._slow_seconds = self._optional_seconds = 0.0
        self._left_out = 0
        self._most_cost = math.inf
        simplest = space.simplest()
        self._least_cost = space.op.cost(simplest)
        self._least_own_seconds = 2 * self._own_seconds(simplest, self._least_cost)

    def allow(self, allowance: Allowance) -> None:
        self._allowance, self._allowed_at = allowance, time.monotonic()

    @property
    def _spent(self) -> float:
        return self._allowance.spent + time.monotonic() - self._allowed_at

    @property
    def _quick(self) -> float:
        share = self._allowance.share
        seconds = min(max(share / _CASES_WANTED, _LEAST_QUICK), _MOST_QUICK) if share < math.inf else _UNTIMED_QUICK
        return max(seconds, 3 * self._speed.fastest)

    def is_too_slow(self, case: Case, cost: float) -> bool:
        """Whether an ordinary case would take time that is better spent on smaller ones."""
        if cost >= self._most_cost:
            return True
        seconds, most = self._speed.seconds(case, cost), self._timeout / 2
        if cost > self._space.budget.production:
            seconds += self._own_seconds(case, cost) - self._least_own_seconds
        if self._left_out < _MOST_LEFT_OUT:
            has_time = self._slow_seconds <= _SLOW_SHARE * self._spent + _SLOW_SECONDS
            most = min(most, max(1.0, _SHARE_OF_ONE * self._allowance.share)) if has_time else 0.0
        is_too_slow = seconds > max(most, self._quick)
        self._left_out += is_too_slow
        return is_too_slow

    def timed_out(self, cost: float) -> None:
        """Leaves out from now on what is nearly as large as a case that was too much."""
        # Every case has some cost, so a share of the whole could rule out even the simplest.
        self._most_cost = min(self._most_cost, self._least_cost + max(cost - self._least_cost, 0.0) / 4)

    @property
    def is_long(self) -> bool:
        """Whether the run is one of a minute or more, or has so many cases that it may well be."""
        return self._allowance.is_long or self._spent >= _MINUTE

    @property
    def spare_seconds(self) -> float:
        """What an optional case may take."""
        spent, share = self._spent, self._allowance.share
        if share == math.inf:
            return _OPTIONAL_SHARE * spent - self._optional_seconds if spent >= _MINUTE else 0.0
        return min(_OPTIONAL_SHARE * spent + _OPTIONAL_SECONDS, _OPTIONAL_SHARE * share) - self._optional_seconds

    def _elements(self, case: Case, cost: float) -> float:
        separable = self._space.op.separable
        return separable.elements(case) if separable else cost / _COST_PER_ELEMENT

    def _own_seconds(self, case: Case, cost: float) -> float:
        """Returns about what a large case takes besides its call."""
        judged = min(cost, self._space.budget.production) if self._space.op.separable else cost
        return _SECONDS_PER_ELEMENT * self._elements(case, cost) + _SECONDS_PER_COST * judged

    def can_afford_production(self, case: Case, cost: float) -> bool:
        seconds = self._speed.seconds(case, cost)
        is_quick = seconds < self._timeout / 2 and seconds + self._own_seconds(case, cost) < self.spare_seconds
        return (
            is_quick and cost < self._most_cost and _BYTES_PER_ELEMENT * self._elements(case, cost) < available_memory()
        )

    def seconds_for_huge(self, prepared: PreparedCase, *, is_interpreted: bool) -> float:
        """Returns how long to wait for a call on huge tensors, or 0 if it is not to be made."""
        growth, case = prepared.op.large_index(prepared.case), prepared.case
        assert growth is not None and prepared.grown is not None
        cost, spare = self._space.op.cost(case), self.spare_seconds
        if growth.is_indexed or is_interpreted:  # the interpreter runs only the last programs
            # Along a leading axis, the torch ops around a launch still touch every element.
            most = math.inf if growth.is_indexed else _OPTIONAL_SHARE * self._allowance.share
            factor = 1 + 2 * is_interpreted
            return max(factor * _SECONDS_FOR_A_TRY, min(factor * 10 * self._speed.seconds(case, cost), most))
        # A prediction from calls that were 30,000 times smaller can be far too high, so it gets a short try anyway.
        is_likely = self._speed.seconds_for_more(case, cost, growth.field, prepared.grown.skipped) < 2 * spare
        return 0.0 if spare < _SECONDS_FOR_A_TRY else spare if is_likely else _SECONDS_FOR_A_TRY

    def record(self, case: Case, cost: float, seconds: list[float], *, compiles: bool) -> None:
        """Counts the calls of a case that has run."""
        self._left_out = 0
        if not self._space.op.large_index(case):
            self._speed.record(case, cost, seconds, compiles=compiles)
        if len(seconds) > compiles and min(seconds) > self._quick:
            self._slow_seconds += sum(seconds)

    def record_optional(self, seconds: float) -> None:
        self._optional_seconds += seconds
