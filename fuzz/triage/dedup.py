"""Whether two failures are the same fault.

Messages and error sizes say little about that, so it is settled by experiment. A failure belongs to a known
finding if the finding's smallest case still fails after taking on the new case's values for just the fields
that trigger it. If it passes, the known fault is not at work there, and something else is.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.cache import PLAIN, CachedExecutor, OutOfBudget, ReproSteps
from tilefuzz.fuzz.triage.neighbours import Trigger, largest
from tilefuzz.fuzz.triage.shrink import focused, suspects

Values = Mapping[str, Any]

# The line that raised, or the tensor that was written, says which fault it is.
_KNOWN_BY_PLACE = {
    Kind.EXCEPTION, Kind.INPUT_MODIFIED, Kind.OUT_OF_BOUNDS, Kind.WRONG_SHAPE, Kind.RACE,
    Kind.COMPILE_ERROR, Kind.MISMATCH,
}  # fmt: skip
_PLAIN_RECIPES = ("ones", "normal", "integers", "counting")
# Sizes tried in a row when looking for a fault's period, and the seconds that this may take.
_SCAN, _SCAN_SECONDS = 96, 5.0


@dataclass
class FailingCase:
    """A smallest case of a finding. A fault with two separate triggers has two."""

    case: Case
    failure: Failure
    method: ReproSteps
    trigger: Trigger
    # Learnt on demand: a field, a period, and the residues at which the fault is absent.
    quiet: list[tuple[str, int, set[int]]] | None = field(default=None, repr=False)
    # Neighbours that passed when a known finding was saved, and fail now. Its fault is not what they show.
    beyond: list[Case] = field(default_factory=list)


def same_symptom(known: Failure, new: Failure) -> bool:
    if known.signature == new.signature:
        return True
    if known.slow_to_repeat and new.slow_to_repeat:
        return True  # which limit a runaway reaches first depends on the limits
    if known.wrong_result and new.wrong_result:
        return known.place != "lse"  # a wrong result may show only in the lse on some values
    return known.wrong_result and known.kind is new.kind is Kind.READS_DEAD_MEMORY


def shows(prober: CachedExecutor, case: Case, failure: Failure, method: ReproSteps = PLAIN) -> bool | None:
    found = prober.failures(case, method)
    return None if found is None else any(same_symptom(each, failure) for each in found)


def at_least(space: Space, case: Values, witness: FailingCase) -> bool:
    """Whether a case has every size that the witness could not do without."""
    for name in witness.trigger.essential:
        needed, value = largest(space, witness.case, name), largest(space, case, name)
        if is_integer(needed) and not (is_integer(value) and value >= needed):
            return False
    return True


def is_beyond(witness: FailingCase, case: Case) -> bool:
    return any(all(case[name] == each[name] for name in witness.trigger.relevant) for each in witness.beyond)


def is_structural_nan(space: Space, witness: FailingCase) -> bool:
    """Whether the result is not finite even on the plainest values, so that no overflow is to blame."""
    plainest = witness.case["values"] == space.domains["values"][0]
    return witness.failure.wrong_result and witness.failure.non_finite and plainest


def explains(
    prober: CachedExecutor, witness: FailingCase, case: Case, failure: Failure, *, thorough: bool = True
) -> bool:
    """Unless `thorough`, it may say no where other values would have shown the witness's fault."""
    known = witness.failure
    if witness.method.before:
        return False  # only a fresh worker can tell
    if not same_symptom(known, failure):
        return False
    if is_beyond(witness, case):
        return False
    if known.kind is Kind.PRECISION:
        return failure.kind is Kind.PRECISION
    if known.kind in _KNOWN_BY_PLACE or not witness.trigger.complete:
        return True
    if witness.method != PLAIN:
        return at_least(prober.space, case, witness)
    with contextlib.suppress(OutOfBudget):
        case, failure = _narrowed(prober, case, failure)
    views = [
        each for each in _views(prober.space, witness, case, failure.index) if at_least(prober.space, each, witness)
    ]
    if known.slow_to_repeat or not views:
        return bool(views)
    # A NaN that needs no special values shows on the witness's own, wherever its fault is at work.
    thorough &= not (failure.non_finite and is_structural_nan(prober.space, witness))
    try:
        return _at_work(prober, witness, views, thorough) and not _needs_rarer_values(
            prober, witness, case, views, failure
        )
    except OutOfBudget:
        return True


def _narrowed(prober: CachedExecutor, case: Case, failure: Failure) -> tuple[Case, Failure]:
    """The part of a case that fails on its own. The rest would only make it look like something new."""
    for part in focused(prober.space, case, failure.index):
        for found in prober.failures(part) or ():
            if same_symptom(failure, found):
                return part, found
    return case, failure


def _views(space: Space, witness: FailingCase, case: Case, index: tuple[int, ...]) -> list[Values]:
    """The case as the witness's fault would meet it: one sequence at a time, unless the batch matters."""
    if not space.batched or "batch" in witness.trigger.relevant:
        return [case]
    return [space.op.keep_shapes(case, space.only(case, [seq])) for seq in suspects(case, index)]


def _at_work(prober: CachedExecutor, witness: FailingCase, views: list[Values], thorough: bool) -> bool:
    space, trigger = prober.space, witness.trigger
    # A length means little without its page size, and a part little without its whole.
    fields = [space.fields[name] for name in trigger.relevant]
    tiles = {
        name for each in fields for name in (each.tile, each.within, each.within and each.per) if isinstance(name, str)
    }
    # Fields that merely can switch the fault off might also switch another one on, so the fault has to
    # show without them too.
    for names in dict.fromkeys([frozenset({*trigger.essential, *tiles}), frozenset(trigger.relevant | tiles)]):
        moved = [each for each in _projections(space, witness, views, names) if not is_quiet(prober, witness, each)]
        contents = _contents(space, witness, views[0]) if thorough else [{}]
        if not any(_fires(prober, witness, each, values) for values in contents for each in moved):
            return False
    return True


def _projections(space: Space, witness: FailingCase, views: list[Values], names: Collection[str]) -> list[Case]:
    """The witness, with each view's values for these fields."""
    projections = []
    for view in views:
        values = {**witness.case, **{name: view[name] for name in names}}
        filled = {name: list(islice(cycle(values[name]), values["batch"])) for name in space.batched}
        projections.append(space.nearest_valid(values | filled))
    return list(dict.fromkeys(filter(None, projections)))


def _contents(space: Space, witness: FailingCase, case: Values) -> Iterator[dict[str, Any]]:
    """Values that might show the fault, likeliest first. The witness's own can go quiet at another size."""
    yield {}
    own = {name: case[name] for name in ("dtype", *space.named(Role.CONTENT))}
    yield own
    if witness.failure.wrong_result:
        for seed in (space.domains["seed"][0], case["seed"]):
            yield from (own | {"values": recipe, "seed": seed} for recipe in space.domains["values"])


def _fires(prober: CachedExecutor, witness: FailingCase, projection: Case, contents: dict[str, Any]) -> bool:
    def fails(case: Case) -> bool | None:
        other = prober.space.nearest_valid({**case, **contents})
        return None if other is None else shows(prober, other, witness.failure)

    verdict = fails(projection)
    if verdict is None:  # it cannot run, so only the sizes can speak
        return True
    # If other values fail even without the trigger, they show some other fault.
    return verdict and not (contents and any(fails(cure) for cure in witness.trigger.essential.values()))


def _needs_rarer_values(
    prober: CachedExecutor, witness: FailingCase, case: Case, views: list[Values], failure: Failure
) -> bool:
    """Whether the known fault needs special values, while this case is wrong on ordinary ones."""
    space = prober.space
    if not failure.wrong_result or witness.case["values"] == "normal" or "normal" not in space.domains["values"]:
        return False

    def wrong(other: Case, recipe: str, seed: int, *, grossly: bool = False) -> bool:
        settled = space.nearest_valid({**other, "values": recipe, "seed": seed, "dtype": case["dtype"]})
        found = (settled and prober.failures(settled)) or ()
        return any(each.wrong_result and not (grossly and each.kind is Kind.PRECISION) for each in found)

    projections = _projections(space, witness, views, witness.trigger.relevant)
    contents = [("normal", 0), (case["values"], case["seed"]), ("normal", 1), ("normal", 2)]
    if any(wrong(each, *values) for values in contents for each in projections):
        return False
    # A faint error on ordinary values may be one more symptom of the known fault.
    return all(wrong(case, "normal", seed, grossly=failure.kind is not Kind.PRECISION) for seed in (0, 1))


def is_quiet(prober: CachedExecutor, witness: FailingCase, case: Case) -> bool:
    """Whether the case has a size at which the witness's fault is known to be absent."""
    if witness.trigger.condition and witness.trigger.condition.excludes(case):
        return True
    if witness.quiet is None:
        witness.quiet = []
        with contextlib.suppress(OutOfBudget), prober.budget(_SCAN_SECONDS):
            witness.quiet = list(_scan(prober, witness))
    for name, period, residues in witness.quiet:
        size, tile = largest(prober.space, case, name), prober.space.fields[name].tile
        if tile is None or case[tile] == witness.case[tile]:
            return bool(size % period in residues)
        # The period may be in pages or in slots, so only a multiple of both is certain.
        return 0 in residues and size % (period * case[tile]) == 0
    return False


def _scan(prober: CachedExecutor, witness: FailingCase) -> Iterator[tuple[str, int, set[int]]]:
    """Looks for the period of a fault that depends on one size alone and that some larger sizes pass."""
    space, start = prober.space, witness.case
    tiles = {each.tile for each in space.fields.values()}
    sizes = [name for name in witness.trigger.relevant - tiles if space.domains[name].numbers]
    if len(sizes) != 1 or (name := sizes[0]) not in witness.trigger.passes_above or prober.executor.compiles:
        return
    first = largest(space, start, name)
    if start["values"] not in _PLAIN_RECIPES or witness.trigger.by_chance or not is_integer(first):
        return
    pattern = []
    for size in range(first, first + _SCAN):
        case = space.nearest_valid({**start, name: [size] if space.fields[name].per else size})
        if case is None or largest(space, case, name) != size:
            return
        pattern.append(shows(prober, case, witness.failure))
    period = next((step for step in range(1, _SCAN // 2) if pattern[step:] == pattern[:-step]), None)
    if period is None and not any(pattern[-64:]):
        period = 64  # a lone stretch, which may come back at a multiple of a larger tile
    if period and None not in pattern:
        yield name, period, {(first + offset) % period for offset in range(period) if not pattern[offset]}
