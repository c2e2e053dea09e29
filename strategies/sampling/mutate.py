"""Cases that follow a drawn one. They cost far less than another draw from Hypothesis."""

import random

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.cases import pick_sizes
from tilefuzz.strategies.sampling.sizes import SizeClass, pick_choice, pick_size

_NUDGE = 6


def with_new_contents(space: Space, case: Case, rng: random.Random, *, first: bool, last: bool) -> Case:
    """Returns the case with new contents in the same shapes. It is the `first` or `last` to have these shapes."""
    redrawn = [space.seed_field] if first else space.named(Role.CONTENT, Role.ARRANGEMENT)
    if last and not first and rng.random() < 0.5:
        # Two calls that differ in one setting expose a cache whose key leaves that setting out.
        redrawn.append(rng.choice(space.named(Role.SETTING)))
    variant = _redrawn(space, case, rng, redrawn)
    return _other_lengths(space, variant, rng) if space.ragged and not first else variant


def with_nudged_size(space: Space, case: Case, rng: random.Random) -> Case:
    """Moves the largest size a little, which fills in the residues between tile edges.

    Now and then that size takes another size's value, since kernels guess at layouts from shapes.
    """
    sizes = sorted((name for name in space.named(Role.SHAPE) if is_integer(case[name])), key=lambda name: -case[name])
    if not sizes:
        return case
    chance, largest = rng.random(), case[sizes[0]]
    if chance < 0.15 and sizes[1:]:
        largest = case[rng.choice(sizes[1:3])]
    elif chance < 0.65 and largest > 2 * _NUDGE:
        largest += rng.randint(-_NUDGE, _NUDGE)
    return space.nearest_valid({**case, sizes[0]: largest}) or case


def with_redrawn_fields(space: Space, case: Case, rng: random.Random) -> Case:
    """Draws a few of the case's shapes and settings again, as long as it stays small.

    Now and then most of its sizes become production's instead, which is cheap while the lengths are short.
    """
    names = space.named(Role.SHAPE, Role.SETTING)
    other = _redrawn(space, case, rng, rng.sample(names, (len(names) + 2) // 3))
    if rng.random() < 0.2:
        sizes = [name for name in names if space.fields[name].popular and not space.fields[name].per]
        chosen = rng.sample(sizes, len(sizes) * 3 // 4)
        other = (
            space.nearest_valid({**other, **{name: rng.choice(space.fields[name].popular) for name in chosen}}) or other
        )
    return other if space.op.cost(other) <= space.budget.large else case


def with_other_value(space: Space, case: Case, name: str, rng: random.Random) -> list[Case]:
    """Returns the same call with another value of one field, if it has any."""
    others = [value for value in space.domains.get(name, ()) if value != case[name]]
    other = space.nearest_valid({**case, name: rng.choice(others)}) if others else None
    return [other] if other and other != case else []


def small_case(space: Space, rng: random.Random) -> Case:
    """Returns a case of usual sizes, with any settings and contents."""
    return _redrawn(space, space.simplest(), rng, list(space.fields))


def _redrawn(space: Space, case: Case, rng: random.Random, names: list[str]) -> Case:
    values = dict(case)
    for name in names:
        field, domain = space.fields[name], space.domains[name]
        if field.usual and domain.numbers:
            values[name] = pick_sizes(rng.randrange, space, field, SizeClass.USUAL, values)
        else:
            values[name] = pick_choice(rng.randrange, field, domain)
    return space.nearest_valid(values) or case


def _other_lengths(space: Space, case: Case, rng: random.Random) -> Case:
    """Draws new lengths inside the same tensors, which a compiled kernel takes as run-time values."""
    name = space.ragged[0]
    field, domain = space.fields[name], space.domains[name]
    if field.tile is None:  # the sequences lie end to end, so only their order can change
        order = rng.sample(range(len(case[name])), len(case[name]))
        return (
            space.nearest_valid({**case, **{each: [case[each][at] for at in order] for each in space.ragged}}) or case
        )
    tile, anywhere = case[field.tile], rng.random() < 0.4
    lengths = []
    for length in case[name]:
        room = -(-length // tile) * tile
        if anywhere:
            other = pick_size(rng.randrange, field, domain, SizeClass.USUAL, tile)
        else:
            other = room - rng.choice((0, tile - 1, rng.randrange(tile), rng.randrange(tile)))
        lengths.append(other if other in domain and other <= room else length)
    changed = space.op.keep_shapes(case, {**case, name: lengths})
    valid = space.nearest_valid(changed)
    return valid if valid is not None and valid == changed else case
