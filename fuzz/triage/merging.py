"""Whether two shrunk failures, neither of which explains the other, are one fault after all."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.failure import Kind
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.cache import PLAIN, CachedExecutor, OutOfBudget
from tilefuzz.fuzz.triage.dedup import (
    FailingCase,
    at_least,
    explains,
    is_beyond,
    is_quiet,
    is_structural_nan,
    same_symptom,
    shows,
)
from tilefuzz.fuzz.triage.neighbours import Trigger, largest
from tilefuzz.strategies.sampling.cases import CEILING

_MEMORY_KINDS = {Kind.OUT_OF_BOUNDS, Kind.UNWRITTEN_OUTPUT, Kind.INPUT_MODIFIED, Kind.READS_DEAD_MEMORY}
_NOT_FROM_A_STRAY_INDEX = {Kind.CRASH, Kind.HANG, Kind.EXCEPTION, Kind.PRECISION}
EMPTY_LOOP_KINDS = {Kind.EXCEPTION, Kind.UNWRITTEN_OUTPUT}


def related(prober: CachedExecutor, old: FailingCase, new: FailingCase, *, is_known: bool) -> bool:
    """A finding that `is_known` fails no run, so it takes in nothing on a mere likelihood."""
    space, a, b = prober.space, old.failure, new.failure
    if {a.kind, b.kind} & {Kind.MISMATCH, Kind.COMPILE_ERROR}:
        return a.signature == b.signature
    if is_beyond(old, new.case):
        return False
    if old.method != PLAIN or new.method != PLAIN:
        if is_known and not (at_least(space, new.case, old) or at_least(space, old.case, new)):
            return False
        return same_symptom(a, b) and bool(old.method.before) == bool(new.method.before)
    alike = (same_symptom(a, b) or same_symptom(b, a)) and (a.kind is Kind.PRECISION) == (b.kind is Kind.PRECISION)
    if all(old.case[name] == new.case[name] for name in space.structure):
        # One stray index can overrun a buffer, leave part of it unwritten and spoil the result.
        stray = {a.kind, b.kind} & _MEMORY_KINDS and not {a.kind, b.kind} & _NOT_FROM_A_STRAY_INDEX
        return alike or bool(stray and old.trigger.essential)
    if not alike:
        return _is_empty_loop(prober, old, new) or _is_empty_loop(prober, new, old)
    if old.trigger.condition and str(old.trigger.condition) == str(new.trigger.condition):
        return True
    if a.kind is b.kind is Kind.READS_DEAD_MEMORY and not (a.wrong_result or b.wrong_result):
        # A missing mask shows wherever a tile happens to overhang. Only an option can make a second one.
        options = {name for name, each in space.fields.items() if each.feature} - set(space.knobs)
        return old.trigger.essential.keys() & options == new.trigger.essential.keys() & options
    if a.non_finite and b.non_finite and is_structural_nan(space, old) != is_structural_nan(space, new):
        return False
    for lucky, other in () if is_known else ((old, new), (new, old)):
        if lucky.trigger.by_chance and at_least(space, lucky.case, other):
            return True
    shared = old.trigger.essential.keys() & new.trigger.essential.keys()
    if any(space.fields[name].feature for name in shared):
        return True
    if old.trigger.relevant & new.trigger.relevant & set(space.named(Role.ARRANGEMENT)):
        return True  # both follow where pages lie, and a fault in addressing has many smallest cases
    if not is_known and (_share_a_relation(old.trigger, new.trigger) or _share_a_product(space, old, new)):
        return True
    if a.place != b.place:
        # A wrong score shows in the lse with one key, and in the result only with two.
        smaller = min(old, new, key=lambda each: each.failure.place == space.op.results[0]).trigger.essential.keys()
        return bool(smaller) and smaller <= shared and all(old.case[name] == new.case[name] for name in shared)
    with contextlib.suppress(OutOfBudget):
        within = new.trigger.essential.keys() <= old.trigger.relevant and at_least(space, new.case, old)
        if within and not is_quiet(prober, old, new.case):
            return True
        return (not within and explains(prober, new, old.case, a)) or _add_up(prober, old, new)
    return True


def _is_empty_loop(prober: CachedExecutor, short: FailingCase, long: FailingCase) -> bool:
    """Whether `short` is `long`'s fault at sizes so small that nothing is left to compute.

    A loop that stops early gives a wrong value, but raises or writes nothing when it never runs. The second
    symptom then covers every size from the least up to where the first begins.
    """
    space = prober.space
    differing = [name for name in space.structure if short.case[name] != long.case[name]]
    if short.failure.kind not in EMPTY_LOOP_KINDS or not long.failure.wrong_result:
        return False
    if len(differing) != 1 or not space.fields[name := differing[0]].usual or largest(space, short.case, name) != 1:
        return False
    end = largest(space, long.case, name)
    between = [
        space.nearest_valid({**short.case, name: [size] if space.fields[name].per else size})
        for size in (end // 2, end - 2)
    ]
    with contextlib.suppress(OutOfBudget):
        return all(each and shows(prober, each, short.failure) for each in between)
    return False


def _share_a_relation(old: Trigger, new: Trigger) -> bool:
    """A relation between the same sizes, such as a count of blocks, can be met in many ways.

    Not if each needs a field that the other ignores: a window of 1 cures every fault that needs two keys.
    """
    both = old.relevant & new.relevant
    is_all_that_one_needs = old.essential.keys() <= both or new.essential.keys() <= both
    return len(both) > 1 and is_all_that_one_needs and bool(old.passes_above.keys() & new.passes_above.keys())


def _share_a_product(space: Space, old: FailingCase, new: FailingCase) -> bool:
    """Whether both need the same few sizes, and one limit on their product tells each from its passing neighbours."""
    names = old.trigger.essential.keys()
    if (
        len(names) < 2
        or names != new.trigger.essential.keys()
        or any(space.fields[name].type != "size" for name in names)
    ):
        return False

    def product(case: Case) -> int:
        return math.prod(largest(space, case, name) or 0 for name in names)

    passing = [*old.trigger.essential.values(), *new.trigger.essential.values()]
    return max(map(product, passing)) < min(product(old.case), product(new.case))


def _add_up(prober: CachedExecutor, old: FailingCase, new: FailingCase) -> bool:
    """Whether two triggers trade off, as rows and columns do when the fault is in their product.

    Just short of both triggers at once, two separate faults are both absent, and one shared fault is not.
    """
    space = prober.space

    def cures(own: FailingCase, other: FailingCase) -> Iterator[Case]:
        for name, cure in own.trigger.essential.items():
            needed, rival = largest(space, own.case, name), largest(space, other.case, name)
            if is_integer(needed) and is_integer(rival) and rival < needed:
                yield cure

    for first in cures(old, new):
        for second in cures(new, old):
            joint = space.nearest_valid({name: _higher(space, name, first, second) for name in space.structure} | {
                name: old.case[name] for name in space.named(Role.CONTENT)
            })  # fmt: skip
            while joint and space.op.cost(joint) > 4 * CEILING:
                halves = {name: _halved(joint[name]) for name in old.trigger.essential | new.trigger.essential}
                smaller = space.nearest_valid({**joint, **halves})
                joint = None if smaller == joint else smaller
            if joint:
                return bool(shows(prober, joint, old.failure))
    return False


def _halved(value: Any) -> Any:
    return list(map(_halved, value)) if isinstance(value, list) else value // 2 if is_integer(value) else value


def _higher(space: Space, name: str, a: Case, b: Case) -> Any:
    if space.fields[name].per:
        return [max(*a[name], *b[name])] * max(len(a[name]), len(b[name]))
    return max(a[name], b[name], key=space.domains[name].index)
