"""Finds the fields that set a shrunk failure off, by trying the cases next to it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import lcm
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.field import Role
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.experiments import OutOfTime
from tilefuzz.fuzz.triage.rule import Rule
from tilefuzz.fuzz.triage.rule_fitting import fit_rule

# True if a case fails as the finding does, False if it does not, and None if it cannot run.
Fails = Callable[[Case], bool | None]

# A field at its simplest is tried at this many other values.
_OTHER_VALUES = 3
_OTHER_SEEDS = 5


@dataclass
class Neighbours:
    """The cases next to a failing one that pass, each under the name of the one field in which it differs.

    Attributes:
        below: a simpler case, for each structural field that the shrinker could not reset. These fields are essential.
        above: a case with a larger or another value.
        contents: a case with simpler values or poison. They are shown, but say nothing of which bug it is.
        failing_otherwise: those of the neighbours that fail in some other way.
        no_effect: fields for which a few other values failed alike.
        by_chance: whether other seeds pass. The case's sizes may then only have given the bug more chances.
        is_complete: whether all of this has been tried.
    """

    below: dict[str, Case] = field(default_factory=dict)
    above: dict[str, Case] = field(default_factory=dict)
    contents: dict[str, Case] = field(default_factory=dict)
    failing_otherwise: list[Case] = field(default_factory=list)
    no_effect: list[str] = field(default_factory=list)
    by_chance: bool = False
    is_complete: bool = False
    rule: Rule | None = None

    @property
    def relevant(self) -> set[str]:
        """The structural fields that can make the case pass."""
        return {*self.below, *self.above}

    @property
    def structural(self) -> list[Case]:
        return [*self.below.values(), *self.above.values()]

    def to_json(self, case: Case) -> dict[str, Any] | None:
        """Returns each neighbour as its differences from the case."""
        if not self.is_complete:
            return None

        def differences(other: Case) -> dict[str, Any]:
            return {name: other[name] for name in case if other[name] != case[name]}

        record: dict[str, Any] = {
            "below": {name: differences(other) for name, other in self.below.items()},
            "above": {name: differences(other) for name, other in self.above.items()},
        }
        if self.rule:
            record["rule"] = self.rule.to_json()
        return record

    @staticmethod
    def from_json(space: Space, case: Case, record: Any) -> "Neighbours":
        """Reads saved neighbours. They are incomplete, and so will be tried afresh, unless all lie in this space."""
        with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError):
            below, above = (
                {name: Case(case.op, {**case, **changes}, case.optional) for name, changes in record[key].items()}
                for key in ("below", "above")
            )
            saved = (*below.items(), *above.items())
            if all(name in case and space.nearest_valid(other) == other for name, other in saved):
                rule = Rule.from_json(record["rule"], case) if "rule" in record else None
                return Neighbours(below, above, is_complete=True, rule=rule)
        return Neighbours()


def find_neighbours(space: Space, case: Case, fails: Fails) -> Neighbours:
    """Changes each field of a shrunk case in turn. The result is incomplete if time runs out."""

    def first_passing(cases: Iterator[Case]) -> Case | None:
        return next((other for other in cases if fails(other) is False), None)

    neighbours = Neighbours()
    with contextlib.suppress(OutOfTime):
        at_their_simplest = []
        for name in space.structure:
            if passing := first_passing(_simpler(space, case, name)):
                neighbours.below[name] = passing
            elif _can_vary(space, case, name):
                at_their_simplest.append(name)
        for name in neighbours.below:
            if passing := next((other for other in _larger(space, case, name) if _is_gone(space, other, fails)), None):
                neighbours.above[name] = passing
        _vary(space, case, fails, at_their_simplest, neighbours)
        for name in space.named(Role.CONTENT):
            if name != space.seed_field and (passing := first_passing(_simpler(space, case, name))):
                neighbours.contents[name] = passing
        # A user's own inputs may use the seed under any recipe.
        if case[space.recipe_field] not in space.recipes(Trait.STRUCTURED) or not space.op.rebuilds_inputs:
            seeds = range(case[space.seed_field] + 1, case[space.seed_field] + 1 + _OTHER_SEEDS)
            reseeded = (other for seed in seeds for other in _changed(space, case, {space.seed_field: seed}))
            neighbours.by_chance = first_passing(reseeded) is not None
        neighbours.is_complete = True
    return neighbours


def find_rule(space: Space, case: Case, neighbours: Neighbours, fails: Fails) -> Rule | None:
    """Fits a rule over the fields that matter. Raises OutOfTime."""
    tiles = {space.fields[name].tile for name in neighbours.relevant}
    names = [name for name in space.structure if name in neighbours.relevant | tiles]
    # An error fades as sizes grow. Amplifying values bring it back, unless they show some other bug anyway.
    can_amplify = not any(fails(other) for passing in neighbours.below.values() for other in _amplified(space, passing))

    def has_the_bug(other: Case) -> bool | None:
        verdict = fails(other)
        return any(map(fails, _amplified(space, other))) if verdict is False and can_amplify else verdict

    return fit_rule(space, case, neighbours.structural, sorted(names, key=lambda name: name in tiles), has_the_bug)


def _amplified(space: Space, case: Case) -> Iterator[Case]:
    for recipe in space.recipes(Trait.AMPLIFYING):
        yield from _changed(space, case, {space.recipe_field: recipe})


def _is_gone(space: Space, case: Case, fails: Fails) -> bool:
    """Whether a case is free of the bug, and not just one on whose values the error is too small to see."""
    if fails(case) is not False:
        return False
    return case[space.recipe_field] not in space.recipes(Trait.TYPICAL) or not any(map(fails, _amplified(space, case)))


def _changed(space: Space, case: Case, changes: dict[str, Any]) -> Iterator[Case]:
    """Yields the changed case, unless it is invalid or the same."""
    if (other := space.changed(case, changes)) is not None and other != case:
        yield other


def _can_vary(space: Space, case: Case, name: str) -> bool:
    """Whether the field's domain and the constraints leave it more than one value."""
    changes = ({name: _other_value(space, case, name, attempt)} for attempt in range(_OTHER_VALUES))
    return any(other for change in changes for other in _changed(space, case, change))


def _simpler(space: Space, case: Case, name: str) -> Iterator[Case]:
    """Yields the case with the next size down, and then with the field's simplest value."""
    domain, value = space.domains[name], space.size(case, name)
    index = domain.index(value)
    for lower in dict.fromkeys([index - 1, 0] if is_integer(value) else [0]):
        if 0 <= lower < index:
            yield from _changed(space, case, {name: space.with_size(case, name, domain[lower])})


def _larger(space: Space, case: Case, name: str) -> Iterator[Case]:
    """Yields the case with the next size up, and then with the next edges of tiles."""
    size, own_tile = space.size(case, name), space.fields[name].tile
    if is_integer(size):
        tiles = (1, case[own_tile] if own_tile else 8, 1 << size.bit_length())
        for edge in dict.fromkeys((size // tile + 1) * tile for tile in tiles):
            if edge in space.domains[name]:
                yield from _changed(space, case, {name: space.with_size(case, name, edge)})


def _vary(space: Space, case: Case, fails: Fails, names: list[str], neighbours: Neighbours) -> None:
    """Tries other values of these fields: all at once, and one by one only if that passes."""
    varied: set[str] = set()
    for attempt in range(_OTHER_VALUES):
        changes = {name: _other_value(space, case, name, attempt) for name in names if name not in neighbours.relevant}
        if all(fails(other) for other in _changed(space, case, changes)):
            varied |= set(changes)
            continue
        for name, value in changes.items():
            for other in _changed(space, case, {name: value}):
                if _is_gone(space, other, fails):
                    neighbours.above[name] = other
                elif fails(other):
                    varied.add(name)
    neighbours.no_effect = [name for name in names if name in varied - neighbours.relevant]


def _other_value(space: Space, case: Case, name: str, attempt: int) -> Any:
    """Returns another value for a field at its simplest. A size gets the next one, then 3, and then a whole tile."""
    domain, field = space.domains[name], space.fields[name]
    value = domain[min(attempt + 1, len(domain) - 1)]
    if field.usual and domain.numbers and attempt:
        whole_tile = lcm(case[field.tile], 16) if field.tile else 1 << field.usual.bit_length() - 1
        wanted = 3 if attempt == 1 else max(1, -(-domain.numbers[0] // whole_tile)) * whole_tile
        value = domain.ceil(wanted) or domain.numbers[-1]
    elif len(domain) > 4:
        value = domain[min(2 * attempt + 1, len(domain) - 1)]
    return [value] * len(case[name]) if field.per else value
