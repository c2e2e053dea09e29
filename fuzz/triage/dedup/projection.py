"""The experiment that tells a repeat from a new bug.

The finding's smallest case takes on the new case's values, for just the fields that set the finding's bug off. If this
projection still fails, the known bug is present in the new case. If it passes, something else is.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.field import Role
from tilefuzz.core.op import Fields
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.dedup.comparison import Comparison, Decision, different, has_the_sizes_of, same
from tilefuzz.fuzz.triage.dedup.symptoms import fails_like, same_symptom
from tilefuzz.fuzz.triage.experiments import OutOfTime
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.shrink import focused, suspect_sequences


def by_projection(comparison: Comparison) -> Decision:
    """Raises OutOfTime."""
    space, known = comparison.space, comparison.known
    case, failure = comparison.new.case, comparison.new.failure
    with contextlib.suppress(OutOfTime):
        case, failure = failing_part(comparison) or (case, failure)
    parts = [part for part in _sequences(comparison, case, failure) if has_the_sizes_of(space, part, known)]
    if not parts:
        return different(f"it is smaller than the finding's smallest case in {' or '.join(known.neighbours.below)}")
    # With this case's sizes, the projection could fail by another bug even though the option is off.
    for name, passing in known.neighbours.below.items():
        if space.fields[name].feature and passing[name] is None and case[name] is None:
            return different(f"the finding needs {name}, which this case does not use")
    if known.failure.slow_to_repeat:
        return same("it has the sizes that the finding needs, and experiments on a hang would take too long")
    fields = ", ".join(sorted(known.neighbours.relevant))
    if not _has_the_bug(comparison, parts, failure):
        return different(f"the finding's smallest case passes with this case's {fields or 'values'}")
    if is_wrong_on_commoner_values(comparison, case, failure, parts):
        return different("the finding needs special values, and this case is wrong on ordinary ones")
    if not fields:
        return same("it has the same symptom, and the finding fails whatever the sizes and settings")
    return same(f"the finding's smallest case still fails with this case's {fields}")


def failing_part(comparison: Comparison) -> tuple[Case, Failure] | None:
    """Returns a part of the new case that fails on its own. The rest would only make it look like something new."""
    new = comparison.new
    for part in focused(comparison.space, new.case, new.failure.index):
        for failure in comparison.experiments.failures(part) or ():
            if same_symptom(new.failure, failure):
                return part, failure
    return None


def _sequences(comparison: Comparison, case: Case, failure: Failure) -> list[Fields]:
    """Returns the case as the known bug would meet it: one sequence at a time, unless the batch matters."""
    space = comparison.space
    if not space.ragged or space.batch_field in comparison.known.neighbours.relevant:
        return [case]
    suspects = suspect_sequences(space, case, failure.index)
    return [space.op.keep_shapes(case, space.only(case, [sequence])) for sequence in suspects]


def _projections(comparison: Comparison, parts: list[Fields], names: Collection[str]) -> list[Case]:
    """Returns the finding's smallest case with each part's values for these fields."""
    changed = (comparison.space.changed(comparison.known.case, {name: part[name] for name in names}) for part in parts)
    return list(dict.fromkeys(filter(None, changed)))


def _has_the_bug(comparison: Comparison, parts: list[Fields], failure: Failure) -> bool:
    space, known = comparison.space, comparison.known
    # A length means little without its page size, and a part little without its whole.
    context = set()
    for field in map(space.fields.__getitem__, known.neighbours.relevant):
        related = (field.tile, field.within, field.per if field.within else None)
        context |= {name for name in related if isinstance(name, str)}
    contents: list[dict[str, Any]] = [{}]
    # A NaN that needs no special values shows on the finding's own, wherever its bug is present.
    if comparison.tries_other_values and not (failure.non_finite and _is_nan_on_plain_values(space, known)):
        contents += other_contents(comparison, parts[0])
    # A field that can only switch the bug off might also switch another on, so the bug must show without those too.
    for names in ({*known.neighbours.below, *context}, known.neighbours.relevant | context):
        cases = [case for case in _projections(comparison, parts, names) if not _is_outside_rule(known, case)]
        if not any(_shows_the_bug(comparison, case, values) for values in contents for case in cases):
            return False
    return True


def other_contents(comparison: Comparison, part: Fields) -> Iterator[dict[str, Any]]:
    """Yields values that might show the bug, likeliest first. At another size, the finding's own may hide it."""
    space = comparison.space
    own = {name: part[name] for name in (space.dtype_field, *space.named(Role.CONTENT))}
    yield own
    if comparison.known.failure.wrong_result:
        for seed in (space.seeds[0], part[space.seed_field]):
            yield from (own | {space.recipe_field: recipe, space.seed_field: seed} for recipe in space.recipes())


def _shows_the_bug(comparison: Comparison, projection: Case, contents: dict[str, Any]) -> bool:
    def fails(case: Case) -> bool | None:
        changed = comparison.space.nearest_valid({**case, **contents})
        return fails_like(comparison.experiments, changed, comparison.known.failure)

    verdict = fails(projection)
    if verdict is None:  # it cannot run, so only the sizes can speak
        return True
    # Other values that fail even below the finding's sizes show some other bug.
    return verdict and not (contents and any(map(fails, comparison.known.neighbours.below.values())))


def is_wrong_on_commoner_values(comparison: Comparison, case: Case, failure: Failure, parts: list[Fields]) -> bool:
    """Whether the known bug needs special values, while the new case is wrong on ordinary ones."""
    space, known = comparison.space, comparison.known
    typical = next(iter(space.recipes(Trait.TYPICAL)), None)
    if not failure.wrong_result or typical in (None, known.case[space.recipe_field]):
        return False

    def wrong_kinds(other: Case, recipe: str | None, seed: int) -> set[Kind]:
        changed = space.with_values({**other, space.dtype_field: case[space.dtype_field]}, recipe, seed)
        failures = comparison.experiments.failures(changed) or ()
        return {found.kind for found in failures if found.wrong_result and found.output == failure.output}

    projections = _projections(comparison, parts, known.neighbours.relevant)
    contents = [(typical, 0), (case[space.recipe_field], case[space.seed_field]), (typical, 1), (typical, 2)]
    if any(wrong_kinds(projection, recipe, seed) for recipe, seed in contents for projection in projections):
        return False
    # A small error on ordinary values may be one more symptom of the known bug.
    excused = set() if failure.kind is Kind.PRECISION else {Kind.PRECISION}
    return all(wrong_kinds(case, typical, seed) - excused for seed in (0, 1))


def _is_outside_rule(shrunk: FailingCase, case: Fields) -> bool:
    """Whether the rule of a shrunk case says that its bug is absent from another case."""
    return shrunk.neighbours.rule is not None and shrunk.neighbours.rule.excludes(case)


def _is_nan_on_plain_values(space: Space, shrunk: FailingCase) -> bool:
    """Whether a result is not finite even on the plainest values, so that no overflow is to blame."""
    is_plainest = shrunk.case[space.recipe_field] == space.recipes()[0]
    return shrunk.failure.wrong_result and shrunk.failure.non_finite and is_plainest
