"""Shrinks a failure that shows only after earlier calls in the same process, together with those calls."""

import contextlib
from functools import partial
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.failure import Failure
from tilefuzz.fuzz.triage.experiments import Experiments, OutOfTime, ReproSteps
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage
from tilefuzz.fuzz.triage.reproduce import first_call_failures
from tilefuzz.fuzz.triage.shrink import shrink_case

# Longer histories are shrunk only in step with the last call, and not call by call.
_MOST_SHRUNK_ALONE = 4


def minimise_with_earlier_calls(experiments: Experiments, start: FailingCase) -> FailingCase:
    """Drops the earlier calls that do not matter, and then shrinks all that are left."""
    calls_before = experiments.executor.times.calls
    shrinker = _HistoryShrinker(experiments, start)
    with contextlib.suppress(OutOfTime):
        shrinker.drop_calls()
        shrinker.shrink_calls()
    steps = ReproSteps(before=shrinker.earlier)
    failure = shrinker.failure_after(shrinker.last, steps) or start.failure
    stage = Stage.SHRUNK if shrinker.is_complete else Stage.PARTLY_SHRUNK
    calls = experiments.executor.times.calls - calls_before
    return FailingCase(shrinker.last, failure, steps, stage, shrink_calls=calls)


class _HistoryShrinker:
    def __init__(self, experiments: Experiments, start: FailingCase) -> None:
        self._experiments, self._space, self._failure = experiments, experiments.space, start.failure
        self.last, self.earlier = start.case, start.steps.before
        self.is_complete = False

    def failure_after(self, last: Case, steps: ReproSteps) -> Failure | None:
        """Returns the failure of one call, in the output that is being shrunk or in the call as a whole."""
        executor, output = self._experiments.executor, self._failure.output
        failures = first_call_failures(executor, executor.prepare(last), steps)
        return next((failure for failure in failures if failure.output in (None, output)), None)

    def _fails(self, last: Case, earlier: tuple[Case, ...]) -> bool:
        """Whether a case fails after these calls, and passes without them."""
        steps = ReproSteps(before=earlier)
        if not self._experiments.failures(last, steps) or self.failure_after(last, ReproSteps(fresh_worker=True)):
            return False
        return self.failure_after(last, steps) is not None

    def drop_calls(self) -> None:
        """Removes blocks of earlier calls, from halves down to single ones."""
        block = len(self.earlier) // 2
        while block:
            for start in range(0, len(self.earlier), block):
                shorter = self.earlier[:start] + self.earlier[start + block :]
                if shorter and self._fails(self.last, shorter):
                    self.earlier, block = shorter, min(block, len(shorter) // 2)
                    break
            else:
                block //= 2

    def shrink_calls(self) -> None:
        """Shrinks all calls in step, then the last alone, and then each earlier one, until nothing changes."""
        space, index, start = self._space, self._failure.index, None
        while start != (self.last, self.earlier):
            start = self.last, self.earlier
            for keeps_distance in (True, False):
                fails = partial(self._fails_in_step, keeps_distance)
                last, self.is_complete = shrink_case(space, self.last, fails, index)
                self.last, self.earlier = last, self._in_step(last, keeps_distance)
            self.last, _ = shrink_case(space, self.last, partial(self._fails, earlier=self.earlier), index)
            if len(self.earlier) <= _MOST_SHRUNK_ALONE:
                for position in range(len(self.earlier)):
                    call, _ = shrink_case(space, self.earlier[position], partial(self._fails_with_call, position))
                    self.earlier = self._with_call(position, call)

    def _with_call(self, position: int, call: Case) -> tuple[Case, ...]:
        return (*self.earlier[:position], call, *self.earlier[position + 1 :])

    def _fails_with_call(self, position: int, call: Case) -> bool:
        return self._fails(self.last, self._with_call(position, call))

    def _in_step(self, last: Case, keeps_distance: bool) -> tuple[Case, ...]:
        """Returns the earlier calls, changed in the same way as the last one."""
        calls = []
        for call in self.earlier:
            values = {name: _follow(call[name], self.last[name], last[name], keeps_distance) for name in call}
            calls.append(self._space.nearest_valid(values) or call)
        return tuple(calls)

    def _fails_in_step(self, keeps_distance: bool, last: Case) -> bool:
        return self._fails(last, self._in_step(last, keeps_distance))


def _follow(own: Any, old: Any, new: Any, keeps_distance: bool) -> Any:
    """Returns a field of an earlier call, once that of the last call has gone from `old` to `new`.

    A value that was equal stays equal. With `keeps_distance`, a number also stays as far from the last call's.
    """
    if isinstance(own, list) and len(own) == len(old) == len(new):
        return [_follow(*values, keeps_distance) for values in zip(own, old, new, strict=True)]
    if keeps_distance and all(map(is_integer, (own, old, new))):
        return own + new - old
    return new if own == old else own
