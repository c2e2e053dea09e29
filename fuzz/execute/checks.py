"""The checks that need no tolerance: call a kernel again with other memory contents, and see what its outputs follow.

Each output is checked on its own, so a failure in one hides nothing in another.
"""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.flush import End
from tilefuzz.core.formats import decoded
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.case_calls import MOST_CONFIRMATIONS, CaseCalls
from tilefuzz.fuzz.execute.overreads import USUAL_ALIGNMENT, find_overread, shows_overread
from tilefuzz.fuzz.execute.prepared import POISONED, ZEROED, CallResult, Fill, MemoryFill, differences
from tilefuzz.oracles.compare import describe_elements


@dataclass(frozen=True)
class MemoryCheck:
    """One sort of memory on which no output may depend, and what it means if one does."""

    attribute: str  # of `MemoryFill`
    kind: Kind
    depends_on: str

    def fill(self, fill: Fill) -> MemoryFill:
        """Returns zeros everywhere but in this sort of memory."""
        return replace(ZEROED, **dict[str, Any]({self.attribute: fill}))


DEAD = MemoryCheck("dead", Kind.READS_DEAD_MEMORY, "what dead memory holds")
FRESH = MemoryCheck("fresh", Kind.UNWRITTEN_OUTPUT, "what an output or scratch buffer held before the call")
GUARD = MemoryCheck("guard", Kind.OUT_OF_BOUNDS, "the guards around the tensors, so the kernel reads outside them")
MEMORY_CHECKS = (DEAD, FRESH, GUARD)

# No dependence on memory could explain these better.
_NEED_NO_DIAGNOSIS = (Kind.WRONG_SHAPE, Kind.OUT_OF_BOUNDS, Kind.RACE, Kind.COMPILE_ERROR)


def run_all_checks(
    calls: CaseCalls, *, repeats: int = 1, rerun_if_passing: bool = True, ends: Collection[End] | None = None
) -> list[Failure]:
    """Returns every failure that a case shows. Raises Unsupported if the target declines the case.

    Args:
        repeats: how often to make the first call, to see whether the kernel is deterministic.
        rerun_if_passing: whether an output that passes is still compared with a call on zeroed memory.
        ends: those of its tensors at which a case that passes meets an unmapped page. By default it is both if the
            kernel is known to read outside a tensor, and otherwise neither.
    """
    executor, first = calls.executor, calls.result(POISONED)
    damage = first.outcome.damage
    mismatches = pair.mismatches(executor, first) if executor.other and executor.other.must_match else []
    outputs = list(calls.prepared.judge.buffers)
    unstable: dict[str, Failure] = {}
    for repeat in range(1, repeats):
        if first.outcome.stop or len(unstable) == len(outputs):
            break
        again = calls.result(POISONED, repeat)
        damage = damage or again.outcome.damage
        if again.outcome.stop:
            first, unstable = again, {}
            break
        for output in outputs:
            if output not in unstable and not executor.agree(first, again, output):
                unstable[output] = _nondeterministic(first, again, output)
    failures = [*damage, *mismatches]
    for output in outputs:
        failure = unstable.get(output) or first.failure_of(output)
        if failure and (output in unstable or failure.slow_to_repeat or failure.kind in _NEED_NO_DIAGNOSIS):
            failures.append(failure)
        elif failure or rerun_if_passing:
            failures += _OutputDiagnosis(calls, output, first, repeats).failures()
    # A call that stopped gives the same failure for each of its outputs.
    failures = list(dict.fromkeys(failures))
    ends = (list(End) if executor.has_overread else []) if ends is None else ends
    return [_with_its_tensor(calls, failure) for failure in failures] if failures else find_overread(calls, ends)


def run_checks_in_place(calls: CaseCalls, *, rerun_if_passing: bool) -> tuple[list[Failure], CaseCalls]:
    """Runs all checks on a drawn case, whose tensors may lie flush. Returns its failures, and the calls behind them.

    Such tensors are not aligned as an allocator's are, which a kernel may rely on. So whatever goes wrong on them is
    tried again on ordinary ones. Raises Unsupported if the target declines the case.
    """

    def failures_of(own: CaseCalls, ends: Collection[End] = ()) -> list[Failure]:
        try:
            return run_all_checks(own, rerun_if_passing=rerun_if_passing, ends=ends)
        finally:
            own.discard_pending()

    def flush_failures(own: CaseCalls) -> list[Failure] | None:
        with contextlib.suppress(Unsupported, UsageError):
            return failures_of(own)
        return None

    if (flush := calls.flush) is None:
        return failures_of(calls), calls
    first = flush_failures(calls)
    if first is not None and (not first or any(failure.slow_to_repeat for failure in first)):
        return first, calls
    ordinary = CaseCalls(calls.executor, calls.prepared)
    if failures := failures_of(ordinary, [flush.end]):
        return failures, ordinary
    if first and flush_failures(CaseCalls(calls.executor, calls.prepared, flush=flush)) == []:
        return first, calls  # it was chance, or an earlier call
    calls.executor.flush_alignment = USUAL_ALIGNMENT
    return [], ordinary


def _with_its_tensor(calls: CaseCalls, failure: Failure) -> Failure:
    """Adds which tensor is overrun to the failure of an output that follows the guards."""
    if failure.kind is GUARD.kind and failure.output and not (failure.place or calls.flush):
        for found in find_overread(calls, list(End)):
            if found.flush:
                (name,) = found.flush.unmapped or ()
                return replace(failure, cause=f"reads {found.flush.end} of {name}: {failure.cause}")
    return failure


def run_one_check(calls: CaseCalls, sought: Failure) -> list[Failure]:
    """Looks for one failure with as few calls as can show it, which is mostly one. It may miss or misname others.

    Raises Unsupported if the target declines the case.
    """
    if sought.flush:
        return [sought] if shows_overread(calls, sought.flush) else []
    check = next((check for check in MEMORY_CHECKS if check.kind is sought.kind), None)
    if check is None or sought.place or sought.wrong_result:
        # Out-of-bounds writes and wrong values reproduce with zeroed memory, so one call is enough.
        zeroed = calls.result(ZEROED)
        return [*zeroed.outcome.damage, *zeroed.failures]
    poisoned = calls.result(check.fill(Fill.POISON))
    return [
        _dependence(check, poisoned, calls.result(ZEROED), output)
        for output in calls.prepared.judge.buffers
        if poisoned.failure_of(output) and not calls.executor.agree(poisoned, calls.result(ZEROED), output)
    ]


class _OutputDiagnosis:
    """Finds out whether one output is wrong in itself, or follows some sort of memory, or varies by chance."""

    def __init__(self, calls: CaseCalls, output: str, poisoned: CallResult, repeats: int) -> None:
        self._calls, self._output, self._repeats = calls, output, repeats
        self._poisoned, self._zeroed = poisoned, calls.result(ZEROED)

    def _agree(self, first: CallResult, second: CallResult) -> bool:
        return self._calls.executor.agree(first, second, self._output)

    def failures(self) -> list[Failure]:
        poisoned, zeroed, output, prepared = self._poisoned, self._zeroed, self._output, self._calls.prepared
        causes: dict[MemoryCheck, CallResult] = {}
        if not self._agree(poisoned, zeroed):
            causes = self._causes()
            if not causes:
                return [poisoned.outcome.stop or zeroed.outcome.stop or _nondeterministic(poisoned, zeroed, output)]
        found = {check: _dependence(check, result, zeroed, output) for check, result in causes.items()}
        # Calls that agree have the same verdict, and judging a wrong result takes several runs of the oracle.
        own = (zeroed if causes else poisoned).failure_of(output)
        if own is None or GUARD in causes:
            return list(found.values())
        if not own.wrong_result:
            return [*found.values(), own]
        # It is wrong even among zeros. That is a bug of its own, unless the zeros themselves went into the result.
        suspects = list(causes)
        if prepared.dead and not prepared.has_poison:
            suspects.append(DEAD)
        for check in suspects:
            finite = self._calls.result(check.fill(Fill.FINITE))
            if not self._agree(finite, zeroed):
                failure = found.get(check) or _dependence(check, zeroed, finite, output)
                found[check] = replace(failure, wrong_result=check is DEAD, output=output)
                return list(found.values())
        return [*found.values(), own]

    def _causes(self) -> dict[MemoryCheck, CallResult]:
        """Returns the sorts of memory that change the output on their own, or none if it varies by chance."""
        calls, zeroed = self._calls, self._zeroed
        applies = {DEAD: bool(calls.prepared.dead), GUARD: calls.executor.has_guards}
        causes = {}
        for check in MEMORY_CHECKS:
            if not applies.get(check, True):
                continue
            fill = check.fill(Fill.POISON)
            alone = calls.result(fill)
            if self._agree(alone, zeroed):
                continue
            # Either call may have gone wrong by chance, so both are always made again.
            confirmations = min(max(self._repeats - 1, 1), MOST_CONFIRMATIONS)
            for repeat in range(1, confirmations + 1):
                if not self._agree(calls.result(ZEROED, repeat), zeroed):
                    return {}
                if not self._agree(calls.result(fill, repeat), alone):
                    return {}
            causes[check] = alone
            if self._agree(alone, self._poisoned):
                return causes
        return causes if causes and self._agree(calls.result(POISONED, self._repeats), self._poisoned) else {}


def _dependence(check: MemoryCheck, filled: CallResult, zeroed: CallResult, output: str) -> Failure:
    """Returns the failure of an output that changes with one sort of memory."""
    shown = filled.failure_of(output) or _difference(filled, zeroed, output, "with zeros there")
    cause = f"the result depends on {check.depends_on}" + (f"; {shown.cause}" if shown.cause else "")
    return replace(shown, kind=check.kind, place="", exception="", cause=cause, wrong_result=False)


def _nondeterministic(first: CallResult, second: CallResult, output: str) -> Failure:
    cause = "the same inputs gave different results. If that is by design, declare atomics=True"
    if first.failure_of(output) or second.failure_of(output):
        cause = "the same inputs gave different results, at least one of them wrong"
    return replace(_difference(first, second, output, "on another call"), cause=cause)


def _difference(first: CallResult, second: CallResult, output: str, when: str) -> Failure:
    """Says where an output differs between two calls."""
    judge, one, other = first.prepared.judge, first.outcome.outputs.get(output), second.outcome.outputs.get(output)
    if one is not None and other is not None and one.shape == other.shape and not judge.shape_problem(output, one):
        differ = differences(one, other)
        if differ.any():
            index = tuple(map(int, np.unravel_index(differ.argmax(), differ.shape)))
            where = describe_elements(output, judge.axes(output), differ)
            worst = f"got {decoded(one)[index]:.9g}, but {decoded(other)[index]:.9g} {when}"
            return Failure(Kind.NONDETERMINISTIC, output=output, index=index, where=where, worst=worst)
    failure = first.failure_of(output) or second.failure_of(output)
    if failure is None:
        return Failure(Kind.NONDETERMINISTIC, output=output, worst="the results differ in dtype")
    return Failure(Kind.NONDETERMINISTIC, output=failure.output, worst=failure.cause)
