"""Drawing whole cases."""

import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

from hypothesis import strategies as st

from tilefuzz.core.budget import DEFAULT_BUDGET
from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain, is_integer
from tilefuzz.core.field import Field, Role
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

# With one key or one column, most ops give the same result whatever they read.
_NOT_DEGENERATE = 2
# Hypothesis draws this many lengths of a batch; the rest follow from one seed.
_DRAWN_LENGTHS = 5


def cases(
    op: str | Callable[..., Any], *, where: Mapping[str, Any] | None = None, optional: Iterable[str] = ()
) -> st.SearchStrategy[Case]:
    """Returns a strategy for valid cases of an op. `materialise` turns one into arguments.

    Args:
        op: the name of the operation, or a function under `@tilefuzz.op`.
        where: replaces the domains of fields, each with one value, a list or a range.
        optional: the optional arguments to generate. Naming an argument's field in `where` also does.
    """
    named = [optional] if isinstance(optional, str) else optional
    return cases_in(Space.for_fields(find_op(op), named, where or ()).where(where).within(DEFAULT_BUDGET))


@st.composite
def cases_in(draw: st.DrawFn, space: Space) -> Case:
    return pick_case(picks_from(draw), space)


def pick_case(pick: Pick, space: Space) -> Case:
    """Picks a size profile, then each field in turn, and cuts the case down to what it may cost."""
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
            size_classes[name] = SizeClass.ANY  # a listed size has to run now and then, whatever the profile's cost
        values[name] = pick_sizes(pick, space, field, size_class, values)
        if field.beyond and (which := pick(2 * len(field.beyond)) - len(field.beyond)) >= 0:
            # With a window or a selection as large as production's, usual lengths would never reach its edge.
            threshold = math.prod(values[factor] for factor in field.beyond[which])
            values[name][0] += threshold + pick(threshold + 1) * pick(2)
            size_classes[name] = SizeClass.ANY if threshold > field.usual else size_classes[name]
    return _within_budget(space, space.nearest_valid(values) or space.simplest(), size_classes, profile.cost)


def pick_sizes(pick: Pick, space: Space, field: Field, size_class: SizeClass, drawn: dict[str, Any]) -> Any:
    """Picks a size, or a list of them, given the fields `drawn` so far."""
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
        tile = source.choice([tile for tile in (8, 16, 32, 64, 128) if tile <= max(total, 8)])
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


def _lean_cost(space: Space) -> float:
    """Returns what a case may cost once all but its one large axis have been cut."""
    return space.budget.ceiling // 8


def _within_budget(space: Space, case: Case, size_classes: dict[str, SizeClass], usual_cost: int) -> Case:
    """Cuts the ordinary axes first, so that an axis that was drawn large stays large, up to the budget's ceiling."""
    ordinary = {name: 1.0 for name, drawn_as in size_classes.items() if drawn_as not in (SizeClass.ANY, SizeClass.TOP)}
    for name in ordinary:
        # A model's sizes are cut only once its batch and lengths are down to half the usual.
        is_popular = size_classes[name] is SizeClass.POPULAR and case[name] in space.fields[name].popular
        if is_popular and name != space.batch_field:
            ordinary[name] = 2 * case[name] / space.fields[name].usual
    case = _cut(space, case, ordinary, usual_cost, keep=0.25)
    if case[space.seed_field] % 8:  # most bugs of a long axis need no other, and every other multiplies the cost
        case = _cut(space, case, ordinary, max(usual_cost, _lean_cost(space)), least=_NOT_DEGENERATE)
    return _cut(space, case, dict.fromkeys(size_classes, 1.0), space.budget.ceiling)


def with_sizes(space: Space, case: Case, sizes: Mapping[str, Any], most_cost: float) -> Case | None:
    """Returns the case with these values, and its other sizes cut towards a cost. None if no valid case has them."""
    if (large := space.with_room_for(case, sizes)) is None:
        return None
    others = {name: 1.0 for name, field in space.fields.items() if field.usual and name not in sizes}
    return _cut(space, large, others, most_cost, least=_NOT_DEGENERATE, kept=sizes)


def at_size(space: Space, case: Case, name: str, size: int) -> Case | None:
    """Returns the case with this size, or one such length, and its other sizes cut."""
    value = [size, *case[name][1:2]] if space.fields[name].per else size
    large = with_sizes(space, case, {name: value}, _lean_cost(space))
    if large is None or space.op.cost(large) > 2 * space.budget.ceiling:
        contents = {name: case[name] for name in (space.dtype_field, *space.named(Role.CONTENT))}
        return space.with_room_for(
            space.nearest_valid(contents) or case, {name: [size] if space.fields[name].per else size}
        )
    return large


def _cut(
    space: Space, case: Case, protection: dict[str, float], most_cost: float, keep: float = 0, least: int = 0,
    kept: Collection[str] = (),
) -> Case:  # fmt: skip
    """Halves the size that is furthest above its usual value, again and again, until the case is cheap enough.

    Only the fields in `protection` are cut, those with a higher factor later. A size stops at `keep` times its usual
    value, or at `least`. No cut may change a field that is `kept`.
    """

    def excess(name: str) -> float:
        size = space.size(case, name)
        can_halve = is_integer(size) and size >= 2 * least
        return float(size / space.fields[name].usual / protection[name]) if can_halve else 0.0

    cost = space.op.cost(case)
    while cost > most_cost:
        for name in sorted((name for name in protection if excess(name) > keep), key=excess, reverse=True):
            half = [length // 2 for length in case[name]] if space.fields[name].per else case[name] // 2
            smaller = space.nearest_valid({**case, name: half})
            if smaller and any(smaller[other] != case[other] for other in kept):
                continue
            if smaller and (lower_cost := space.op.cost(smaller)) < 0.95 * cost:
                case, cost = smaller, lower_cost
                break
        else:
            break
    return case
