"""Drawing whole cases."""

import math
import random
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, islice, pairwise
from typing import Any

from hypothesis import strategies as st

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain, is_integer
from tilefuzz.core.field import Field
from tilefuzz.core.ops import find_op
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.sizes import (
    FEW,
    Pick,
    SizeClass,
    pick_choice,
    pick_profile,
    pick_size,
    pick_size_class,
    picks_from,
)

# In units of `Op.cost`. A case over its mood's budget gives up its ordinary axes first, so that the one axis
# that was drawn large stays large, up to the ceiling.
CEILING = 8_000_000
_LEAN = CEILING // 8
# With one key or one column, most ops give the same result whatever they read.
_NOT_DEGENERATE = 2
# Hypothesis draws this many lengths of a batch; the rest follow from one seed.
_DRAWN_LENGTHS = 5


def cases(
    op: str | Callable[..., Any], *, where: Mapping[str, Any] | None = None, optional: Iterable[str] = ()
) -> st.SearchStrategy[Case]:
    """Valid cases of an op. `materialise` turns one into arguments.

    Args:
        op: the name of the operation, or a function under `@tilefuzz.op`.
        where: replaces the domains of fields, each with one value, a list or a range.
        optional: the optional arguments to generate. Naming an argument's field in `where` also does.
    """
    named = [optional] if isinstance(optional, str) else optional
    return cases_in(Space.for_fields(find_op(op), named, where or ()).where(where))


@st.composite
def cases_in(draw: st.DrawFn, space: Space) -> Case:
    pick = picks_from(draw)
    profile = pick_profile(pick)
    values: dict[str, Any] = {}
    size_classes: dict[str, SizeClass] = {}
    sizes = sum(bool(field.usual) for field in space.op.fields)
    for name, field in space.fields.items():
        domain = space.domains[name]
        if not field.usual or not domain.numbers:
            values[name] = pick_choice(pick, field, domain)
            continue
        size_class = size_classes[name] = pick_size_class(pick, profile, sizes)
        if len(domain) <= FEW and size_class in (SizeClass.MEDIUM, SizeClass.POPULAR):
            size_classes[name] = SizeClass.ANY  # a listed size has to run now and then, whatever the mood's budget
        values[name] = pick_sizes(pick, space, field, size_class, values)
        if field.beyond and (lot := pick(2 * len(field.beyond)) - len(field.beyond)) >= 0:
            # With a window or a selection as large as production's, usual lengths would never reach its edge.
            threshold = math.prod(values[each] for each in field.beyond[lot])
            values[name][0] += threshold + pick(threshold + 1) * pick(2)
            size_classes[name] = SizeClass.ANY if threshold > field.usual else size_classes[name]
    return _within_budget(space, space.nearest_valid(values) or space.simplest(), size_classes, profile.budget)


def pick_sizes(pick: Pick, space: Space, field: Field, size_class: SizeClass, drawn: dict[str, Any]) -> Any:
    """A size, or a list of them, given the fields `drawn` so far."""
    domain = space.domains[field.name]
    if field.per:
        return (_pick_parts if field.within else _pick_lengths)(pick, space, field, size_class, drawn)
    if field.within:
        domain = domain & Domain.of(range(drawn[field.within] + 1)) or domain
    return pick_size(pick, field, domain, size_class)


def _pick_parts(pick: Pick, space: Space, field: Field, size_class: SizeClass, drawn: dict[str, Any]) -> list[int]:
    """Cuts a total into parts: anywhere, at tile edges, or evenly, and with some left empty."""
    count, total = drawn[str(field.per)], drawn[str(field.within)]
    style, source = pick(4), random.Random(pick(1024))
    if style == 3:
        return [total // count] * count
    cuts = [source.randint(0, total) for _ in range(count - 1)]
    if style == 2:
        tile = source.choice([each for each in (8, 16, 32, 64, 128) if each <= max(total, 8)])
        cuts = [max(0, cut // tile * tile + source.choice((0, 0, 0, 1, -1))) for cut in cuts]
    if style == 1:
        cuts = [source.choice((cut, cut, 0, total, cuts[0])) for cut in cuts]
    return [end - start for start, end in pairwise([0, *sorted(cuts), total])]


def _pick_lengths(pick: Pick, space: Space, field: Field, size_class: SizeClass, drawn: dict[str, Any]) -> list[int]:
    count = drawn[field.per] if isinstance(field.per, str) else field.per or 1
    tiles = [drawn[name] for name in (field.tile, *field.edges) if name]
    tile = tiles[pick(len(tiles))] if tiles else None
    lengths: list[int] = []
    source = pick
    for index in range(count):
        if index == _DRAWN_LENGTHS:
            source = random.Random(pick(64)).randrange
        # One long sequence among short ones is both typical and cheap.
        own_class = size_class if index == 0 or size_class not in (SizeClass.ANY, SizeClass.TOP) else SizeClass.USUAL
        lengths.append(pick_size(source, field, space.domains[field.name], own_class, tile))
    if count > 1 and pick(10) == 9:
        return lengths[:1] * count
    turn = pick(min(count, 4))
    return lengths[turn:] + lengths[:turn]


def _within_budget(space: Space, case: Case, size_classes: dict[str, SizeClass], budget: int) -> Case:
    ordinary = {
        name: 1.0 for name, size_class in size_classes.items() if size_class not in (SizeClass.ANY, SizeClass.TOP)
    }
    for name in ordinary:
        # A model's sizes are cut only once its batch and lengths are down to half the usual.
        if size_classes[name] is SizeClass.POPULAR and case[name] in space.fields[name].popular and name != "batch":
            ordinary[name] = 2 * case[name] / space.fields[name].usual
    case = _cut(space, case, ordinary, budget, keep=0.25)
    if case["seed"] % 8:  # most faults of a long axis need no other, and every other multiplies the cost
        case = _cut(space, case, ordinary, max(budget, _LEAN), least=_NOT_DEGENERATE)
    return _cut(space, case, dict.fromkeys(size_classes, 1.0), CEILING)


def at_size(space: Space, case: Case, name: str, size: int) -> Case | None:
    """The case with this size, or with one such length, and the others cut to make room. None if it is too large."""
    field = space.fields[name]
    values = {**case, name: [size, *case[name][1:]] if field.per else size}
    for count in (each for each in space.fields.values() if each.per == name):
        values[count.name] = list(islice(cycle(case[count.name]), size))
    while field.within:  # a part needs a whole that holds it
        field = space.fields[field.within]
        values[field.name] = max(values[field.name], size)
    grown = {each for each in values if values[each] != case[each] and space.fields[each].per != name}
    others = {each.name: 1.0 for each in space.fields.values() if each.usual and each.name not in grown}
    large = space.nearest_valid(values)
    large = large and _cut(space, large, others, _LEAN, least=_NOT_DEGENERATE)
    return large if large and space.op.cost(large) <= 2 * CEILING else None


def _cut(space: Space, case: Case, protection: dict[str, float], budget: int, keep: float = 0, least: int = 0) -> Case:
    """Halves the size that is furthest above its usual value, down to `keep` of that or to `least`, until it fits."""

    def excess(name: str) -> float:
        largest = max(case[name]) if space.fields[name].per else case[name]
        can_halve = is_integer(largest) and largest >= 2 * least
        return float(largest / space.fields[name].usual / protection[name]) if can_halve else 0.0

    work = space.op.cost(case)
    while work > budget:
        for name in sorted((name for name in protection if excess(name) > keep), key=excess, reverse=True):
            half = [each // 2 for each in case[name]] if space.fields[name].per else case[name] // 2
            smaller = space.nearest_valid({**case, name: half})
            if smaller and (less := space.op.cost(smaller)) < 0.95 * work:
                case, work = smaller, less
                break
        else:
            break
    return case
