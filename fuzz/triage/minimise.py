"""From a failure seen once to a witness: reproduce it in a fresh worker, shrink it, and check the result."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain, is_integer
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.fuzz.execute.cache import PLAIN, CachedExecutor, OutOfBudget, ReproSteps, attempt, prepare
from tilefuzz.fuzz.execute.executor import Executor, PreparedCase
from tilefuzz.fuzz.triage.dedup import FailingCase, same_symptom, shows
from tilefuzz.fuzz.triage.neighbours import Trigger, find_condition, study
from tilefuzz.fuzz.triage.shrink import reduce

SHRINK_SECONDS = 120.0
_RULE_SECONDS, _FEWEST_RULE_CALLS = 8.0, 100
# Calls that a flaky failure gets to show itself. At one in five, it is missed once in a thousand tries.
FLAKY = ReproSteps(repeats=32)


class OnlySlow(Exception):
    """The call that timed out was slow, not stuck."""


@dataclass
class Shrunk:
    witness: FailingCase
    complete: bool
    calls: int


def in_fresh_worker(prober: CachedExecutor, subject: PreparedCase, method: ReproSteps) -> list[Failure]:
    # A few calls tell an erratic kernel from a wrong one; a quick kernel can afford more.
    repeats = max(method.repeats, 8 if prober.executor.slowest < 0.5 else 2)
    try:
        return attempt(
            prober.executor, subject, replace(method, fresh_worker=True, repeats=1 if method.before else repeats)
        )
    except Unsupported:
        return []


def reproduce(
    prober: CachedExecutor, subject: PreparedCase, history: list[Case] | None
) -> tuple[ReproSteps, list[Failure]]:
    """What it takes to see a failure in a fresh worker, and what is then seen: nothing, if all fails.

    With no `history`, only a plain rerun is tried.
    """
    if found := in_fresh_worker(prober, subject, PLAIN):
        if not any(each.kind is Kind.NONDETERMINISTIC for each in found):
            return PLAIN, found
        second = _only_on_second_call(prober.executor, subject)
        return (ReproSteps(before=(subject.case,)), [second]) if second else (FLAKY, found)
    if history is None:
        return PLAIN, []
    with contextlib.suppress(OutOfBudget), prober.budget(SHRINK_SECONDS):
        if found := prober.failures(subject.case, replace(FLAKY, fresh_worker=True)) or []:
            return FLAKY, found
        length = 1
        while history and length < 2 * len(history):
            method = ReproSteps(before=tuple(history[-length:]))
            if found := prober.failures(subject.case, method) or []:
                return method, [after_earlier_calls(prober.executor, subject, method) or found[0]]
            length *= 2
    return FLAKY, []


def _only_on_second_call(executor: Executor, subject: PreparedCase) -> Failure | None:
    """Reruns also differ when the first call leaves state behind. Chance would not keep that order six times."""
    second = None
    for _ in range(6):
        if after_earlier_calls(executor, subject, ReproSteps(fresh_worker=True)):
            return None
        if not (second := after_earlier_calls(executor, subject, PLAIN)):
            return None
    return second


def after_earlier_calls(executor: Executor, subject: PreparedCase, method: ReproSteps) -> Failure | None:
    """The first call's own failure. Reruns change a stateful kernel's state, so they cannot diagnose it."""
    prepare(executor, method)
    with contextlib.suppress(Unsupported):
        seen = executor.observe(subject)
        if seen.failure and seen.failure.kind is Kind.PRECISION:  # no rounding depends on earlier calls
            return replace(seen.failure, kind=Kind.WRONG_VALUE)
        return seen.failure or next(iter(seen.outcome.damage), None)
    return None


def shrink(
    prober: CachedExecutor, case: Case, failure: Failure, method: ReproSteps, is_known: Callable[[Case, Failure], bool],
    seconds: float = SHRINK_SECONDS,
) -> Shrunk:  # fmt: skip
    """The smallest case that fails in the same way and that no known finding explains."""
    calls, keep_kind = 0, False
    # The smallest case gets every check, so those on the way can do with a glance, if that shows the failure.
    quick = ReproSteps(only=failure) if method == PLAIN and not failure.slow_to_repeat else None

    def matching(found: list[Failure] | None) -> Failure | None:
        alike = (each for each in found or () if same_symptom(each, failure))
        return next((each for each in alike if not keep_kind or each.kind is not Kind.PRECISION), None)

    def fails(candidate: Case) -> bool:
        found = matching(prober.failures(candidate, quick or method))
        return found is not None and not is_known(candidate, found)

    with prober.budget(seconds):
        if method.before:
            return _shrink_with_history(prober, case, failure, method)
        for _ in range(4):
            before = prober.executor.calls
            with contextlib.suppress(OutOfBudget):
                quick = quick if quick and matching(prober.failures(case, quick)) else None
            small, complete = reduce(prober.space, case, fails, failure.index)
            calls += prober.executor.calls - before
            if not complete and small == case:
                break
            found = _confirm(prober, small, failure, method)
            if (final := matching(found)) is None:
                erratic = next((each for each in found if each.kind is Kind.NONDETERMINISTIC), None)
                was_quick, quick = quick, None
                if was_quick and not erratic:
                    continue
                # The warm worker misled the shrinker: by chance, by its state, or by a short timeout.
                failure, method = (
                    erratic or failure,
                    FLAKY if erratic or method != PLAIN else ReproSteps(fresh_worker=True),
                )
                continue
            gross = gross_on_other_values(prober, small) if final.kind is Kind.PRECISION else None
            if (gross and not is_known(*gross)) or (not gross and _never_faint(prober, small, final)):
                final = replace(final, kind=Kind.WRONG_VALUE)
            if final.kind is Kind.PRECISION and failure.kind is not Kind.PRECISION and complete:
                keep_kind = True  # it slid from a gross error into a subtle one
                continue
            witness = witness_for(prober, small, final, replace(method, fresh_worker=False), study_it=complete)
            return Shrunk(witness, complete, calls)
    return Shrunk(FailingCase(case, failure, replace(method, fresh_worker=False), Trigger()), False, calls)


def witness_for(
    prober: CachedExecutor, case: Case, failure: Failure, method: ReproSteps, *, study_it: bool
) -> FailingCase:
    trigger = Trigger()
    if study_it and not method.before:
        trigger = study(prober.space, case, lambda other: shows(prober, other, failure, method))
        neighbours = [*trigger.essential.values(), *trigger.passes_above.values(), *trigger.contents.values()]
        trigger.failing_otherwise = [each for each in neighbours if prober.remembered(each, method)]
        # Where the values or luck decide, no rule over the sizes would hold.
        is_steady = method == PLAIN and not (
            trigger.by_chance or failure.slow_to_repeat or failure.kind is Kind.PRECISION
        )
        with contextlib.suppress(OutOfBudget), prober.budget(_RULE_SECONDS):
            if trigger.complete and is_steady and prober.executor.fastest * _FEWEST_RULE_CALLS < _RULE_SECONDS:
                trigger.condition = find_condition(prober.space, case, trigger, partial(shows, prober, failure=failure))
    return FailingCase(case, failure, method, trigger)


def _confirm(prober: CachedExecutor, case: Case, failure: Failure, method: ReproSteps) -> list[Failure]:
    executor = prober.executor
    timeout = executor.runner.limits.timeout
    if failure.kind is not Kind.HANG or executor.slowest < timeout / 4:
        return in_fresh_worker(prober, executor.subject(case), method)
    # Calls that returned have come close to the timeout. If time grows with size, the smallest case
    # that times out is only just over it.
    executor.timeout, began = 4 * timeout, time.monotonic()
    try:
        seen = executor.observe(executor.subject(case))
    finally:
        executor.timeout = None
    if seen.outcome.stop is None and time.monotonic() - began > timeout / 4:
        raise OnlySlow
    return [failure] if seen.outcome.stop else []


def _on_other_values(prober: CachedExecutor, case: Case) -> Iterator[tuple[Case, Failure]]:
    """The same shape's finite wrong results. One dominant score is hardest to excuse, so it gets the most tries."""
    space = prober.space
    recipes, seeds = space.domains["values"], space.domains["seed"].numbers
    with contextlib.suppress(OutOfBudget):
        for recipe, seed in [*product(recipes, seeds[:2]), *product(recipes & Domain(("spike",)), seeds[2:12])]:
            if other := space.nearest_valid({**case, "values": recipe, "seed": seed}):
                found = prober.failures(other) or ()
                yield from ((other, each) for each in found if each.wrong_result and not each.non_finite)


def gross_on_other_values(prober: CachedExecutor, case: Case) -> tuple[Case, Failure] | None:
    """The same shape with louder values, on which weak arithmetic stops being an excuse."""
    return next((each for each in _on_other_values(prober, case) if each[1].kind is not Kind.PRECISION), None)


def _never_faint(prober: CachedExecutor, case: Case, failure: Failure) -> bool:
    """Weak arithmetic can ruin a long sum, but then it also gives small errors on other values."""
    is_gross = failure.kind is Kind.PRECISION and failure.is_gross
    return is_gross and all(each.is_gross for _, each in _on_other_values(prober, case))


def _shrink_with_history(prober: CachedExecutor, case: Case, failure: Failure, method: ReproSteps) -> Shrunk:
    """Drops the earlier calls that do not matter, then shrinks all that are left in step."""
    space, calls, before = prober.space, prober.executor.calls, method.before
    complete = False

    def fails(last: Case, earlier: tuple[Case, ...]) -> bool:
        if not prober.failures(last, ReproSteps(before=earlier)):
            return False
        alone, after = ReproSteps(fresh_worker=True), ReproSteps(before=earlier)
        subject = prober.executor.subject(last)
        return not after_earlier_calls(prober.executor, subject, alone) and bool(
            after_earlier_calls(prober.executor, subject, after)
        )

    def in_step(last: Case, keep_distance: bool) -> tuple[Case, ...]:
        """The earlier calls, changed as the last one was wherever they had agreed with it."""
        moved = ({name: _follow(each[name], case[name], last[name], keep_distance) for name in each} for each in before)
        return tuple(space.nearest_valid(values) or each for values, each in zip(moved, before, strict=True))

    def fails_in_step(keep_distance: bool, last: Case) -> bool:
        return fails(last, in_step(last, keep_distance))

    def replaced(at: int, earlier: Case) -> tuple[Case, ...]:
        return (*before[:at], earlier, *before[at + 1 :])

    def fails_after(at: int, earlier: Case) -> bool:
        return fails(case, replaced(at, earlier))

    with contextlib.suppress(OutOfBudget):
        chunk = len(before) // 2
        while chunk:
            shorter = (before[:start] + before[start + chunk :] for start in range(0, len(before), chunk))
            found = next((each for each in shorter if each and fails(case, each)), None)
            before, chunk = found or before, min(chunk, len(found) // 2) if found else chunk // 2
        start = None
        while start != (case, before):
            start = case, before
            for keep_distance in (True, False):
                small, complete = reduce(space, case, partial(fails_in_step, keep_distance), failure.index)
                case, before = small, in_step(small, keep_distance)
            case = reduce(space, case, partial(fails, earlier=before), failure.index)[0]
            for at in range(len(before) if len(before) <= 4 else 0):
                before = replaced(at, reduce(space, before[at], partial(fails_after, at))[0])
    method = ReproSteps(before=before)
    final = after_earlier_calls(prober.executor, prober.executor.subject(case), method) or failure
    return Shrunk(FailingCase(case, final, method, Trigger()), complete, prober.executor.calls - calls)


def _follow(own: Any, old: Any, new: Any, keep_distance: bool) -> Any:
    """A field of an earlier call, once the last call's has gone from `old` to `new`."""
    if isinstance(own, list) and len(own) == len(old) == len(new):
        return [_follow(*values, keep_distance) for values in zip(own, old, new, strict=True)]
    if keep_distance and all(map(is_integer, (own, old, new))):
        return own + new - old
    return new if own == old else own
