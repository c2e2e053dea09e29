"""The rules for a failure that has been shrunk. One bug can have several smallest cases, and these rules link them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.failure import Kind
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.dedup import unshrunk
from tilefuzz.fuzz.triage.dedup.comparison import (
    Comparison,
    Decision,
    different,
    has_the_sizes_of,
    same,
)
from tilefuzz.fuzz.triage.dedup.symptoms import difference, fails_like, same_symptom
from tilefuzz.fuzz.triage.experiments import PLAIN
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage

# What a loop gives when it never runs.
EMPTY_LOOP_KINDS = {Kind.EXCEPTION, Kind.UNWRITTEN_OUTPUT}
_MEMORY_KINDS = {Kind.OUT_OF_BOUNDS, Kind.UNWRITTEN_OUTPUT, Kind.INPUT_MODIFIED, Kind.READS_DEAD_MEMORY}
_NOT_FROM_A_STRAY_INDEX = {Kind.CRASH, Kind.HANG, Kind.EXCEPTION, Kind.PRECISION, Kind.MISMATCH, Kind.COMPILE_ERROR}


def _look_alike(comparison: Comparison) -> bool:
    """Whether the two have one symptom, in whichever outputs."""
    known, new = replace(comparison.known.failure, output=None), comparison.new.failure
    if (known.kind is Kind.PRECISION) != (new.kind is Kind.PRECISION):
        return False
    return same_symptom(known, new) or same_symptom(new, known)


def _other_symptom(comparison: Comparison) -> Decision:
    return different(difference(replace(comparison.known.failure, output=None), comparison.new.failure))


def _kinds(comparison: Comparison) -> set[Kind]:
    return {comparison.known.failure.kind, comparison.new.failure.kind}


def _have_one_structure(comparison: Comparison) -> bool:
    return all(comparison.known.case[name] == comparison.new.case[name] for name in comparison.space.structure)


def _shared_essentials(comparison: Comparison) -> set[str]:
    """Returns the fields that neither case could do without."""
    return comparison.known.neighbours.below.keys() & comparison.new.neighbours.below.keys()


def keeps_state(comparison: Comparison) -> Decision | None:
    """Links failures that need earlier calls, whatever their kinds. State misleads every check that compares calls."""
    known, new = comparison.known, comparison.new
    if known.steps.before and new.stage is Stage.UNREPRODUCED:
        return same("it passes in a fresh worker, and the finding shows that the kernel keeps state")
    return unshrunk.needs_earlier_calls(comparison)


def flaky(comparison: Comparison) -> Decision | None:
    """Compares only symptoms if a case does not fail on every call, since its smallest form is then partly luck."""
    space, known, new = comparison.space, comparison.known, comparison.new
    if known.steps == PLAIN and new.steps == PLAIN:
        return None
    is_nested = has_the_sizes_of(space, new.case, known) or has_the_sizes_of(space, known.case, new)
    if comparison.is_marked and not is_nested:
        return different("each needs a size that the other lacks")
    if same_symptom(replace(known.failure, output=None), new.failure):
        return same("it has the same symptom, and one of the two does not fail on every call")
    return _other_symptom(comparison)


def stray_index(comparison: Comparison) -> Decision | None:
    """Links a failure of memory with another failure that has the same smallest case."""
    kinds = _kinds(comparison)
    is_stray = kinds & _MEMORY_KINDS and not kinds & _NOT_FROM_A_STRAY_INDEX
    if is_stray and comparison.known.neighbours.below and _have_one_structure(comparison):
        return same(
            "they have one smallest case, where one stray index can overrun, leave unwritten and spoil a result"
        )
    return None


def empty_loop(comparison: Comparison) -> Decision | None:
    """Links a wrong value with an exception or an unwritten output that shows at every size below it.

    A loop that stops early gives the first, and the second where it never runs at all.
    """
    space = comparison.space
    for short, long in ((comparison.known, comparison.new), (comparison.new, comparison.known)):
        differing = [name for name in space.structure if short.case[name] != long.case[name]]
        if short.failure.kind not in EMPTY_LOOP_KINDS or not long.failure.wrong_result or len(differing) != 1:
            continue
        (name,) = differing
        if not space.fields[name].usual or space.size(short.case, name) != 1:
            continue
        end = space.size(long.case, name)
        between = (
            space.changed(short.case, {name: space.with_size(short.case, name, size)}) for size in (end // 2, end - 2)
        )
        if all(fails_like(comparison.experiments, case, short.failure) for case in between):
            return same(f"one takes over from the other as {name} grows, as when a loop first runs")
    return None


def other_symptom(comparison: Comparison) -> Decision | None:
    return None if _look_alike(comparison) else _other_symptom(comparison)


def same_structure(comparison: Comparison) -> Decision | None:
    return same("their smallest cases have the same sizes and settings") if _have_one_structure(comparison) else None


def found_by_chance(comparison: Comparison) -> Decision | None:
    if comparison.is_marked:
        return None
    for lucky, other in ((comparison.known, comparison.new), (comparison.new, comparison.known)):
        if lucky.neighbours.by_chance and has_the_sizes_of(comparison.space, lucky.case, other):
            return same("one fails only for some seeds, and has the sizes that the other needs")
    return None


def same_option(comparison: Comparison) -> Decision | None:
    options = sorted(name for name in _shared_essentials(comparison) if comparison.space.fields[name].feature)
    return same(f"both need {options[0]}, which switches on a code path of its own") if options else None


def same_arrangement(comparison: Comparison) -> Decision | None:
    shared = comparison.known.neighbours.relevant & comparison.new.neighbours.relevant
    names = sorted(shared.intersection(comparison.space.named(Role.ARRANGEMENT)))
    return same(f"both depend on {names[0]}, and a bug in addressing has many smallest cases") if names else None


def same_relation(comparison: Comparison) -> Decision | None:
    """Links two cases that depend on a relation between the same sizes, such as a count of blocks.

    That is not done if each needs a field that the other ignores: a window of 1 hides every bug that needs two keys.
    """
    known, new = comparison.known.neighbours, comparison.new.neighbours
    shared = known.relevant & new.relevant
    is_all_that_one_needs = known.below.keys() <= shared or new.below.keys() <= shared
    if not comparison.is_marked and len(shared) > 1 and is_all_that_one_needs and known.above.keys() & new.above.keys():
        return same(f"both depend on a relation between {' and '.join(sorted(shared))}")
    return None


def by_product(comparison: Comparison) -> Decision | None:
    """Links an output with its by-product if the by-product's case needs nothing that the other lacks.

    That case may be simpler: a wrong score spoils the lse of one key, but only a result of two.
    """
    known, new = comparison.known, comparison.new
    if not (known.failure.output and new.failure.output) or known.failure.output == new.failure.output:
        return None
    is_by_product = comparison.space.op.tensors[new.failure.output].by_product_of is not None
    needed, shared = (new if is_by_product else known).neighbours.below.keys(), _shared_essentials(comparison)
    if needed and needed <= shared and all(known.case[name] == new.case[name] for name in shared):
        return same(f"{known.failure.output} and {new.failure.output} are computed together, and need the same sizes")
    return different(f"{known.failure.output} and {new.failure.output} go wrong on different cases")


def finding_repeats_it(comparison: Comparison) -> Decision | None:
    """Links two cases if the finding's is a repeat of the new one, which is then the smaller."""
    known = comparison.known
    reverse = replace(comparison, known=comparison.new, new=FailingCase(known.case, known.failure))
    for rule in unshrunk.RULES:
        if (decision := rule(reverse)) is not None:
            return same("the finding's own case is a repeat of this one") if decision else None
    return None


def sizes_trade_off(comparison: Comparison) -> Decision | None:
    """Links two cases if one just short of both still fails. Two separate bugs would both be absent there."""
    space, known, new = comparison.space, comparison.known, comparison.new

    def just_short_of(own: FailingCase, other: FailingCase) -> Iterator[Case]:
        for name, neighbour in own.neighbours.below.items():
            needed, others = space.size(own.case, name), space.size(other.case, name)
            if is_integer(needed) and is_integer(others) and others < needed:
                yield neighbour

    for first in just_short_of(known, new):
        for second in just_short_of(new, known):
            joint = space.nearest_valid(
                {**known.case, **{name: _larger(space, name, first, second) for name in space.structure}}
            )
            while joint and space.op.cost(joint) > 4 * space.budget.ceiling:
                halves = {name: _halved(joint[name]) for name in known.neighbours.below | new.neighbours.below}
                smaller = space.nearest_valid({**joint, **halves})
                joint = None if smaller == joint else smaller
            if joint and fails_like(comparison.experiments, joint, known.failure):
                return same("a case just short of both also fails, so their sizes trade off")
            if joint:
                return None
    return None


def _halved(value: Any) -> Any:
    return list(map(_halved, value)) if isinstance(value, list) else value // 2 if is_integer(value) else value


def _larger(space: Space, name: str, first: Case, second: Case) -> Any:
    if space.fields[name].per:
        return [max(*first[name], *second[name])] * max(len(first[name]), len(second[name]))
    return max(first[name], second[name], key=space.domains[name].index)


RULES = (
    unshrunk.unrelated_outputs,
    unshrunk.used_to_pass,
    keeps_state,
    flaky,
    stray_index,
    empty_loop,
    other_symptom,
    same_structure,
    found_by_chance,
    same_option,
    same_arrangement,
    same_relation,
    by_product,
    finding_repeats_it,
    sizes_trade_off,
)
