"""What sets a shrunk failure off: the fields that matter, and the nearest cases that pass."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from math import lcm
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.cache import OutOfBudget
from tilefuzz.fuzz.triage.rule import Condition
from tilefuzz.fuzz.triage.rule_fitting import fit

# With "ones" the seed changes nothing. With the others it moves the one value that matters.
_PLACED_BY_SEED = ("ones", "spike", "marked")

# True if the case fails as the finding does, False if not, None if it cannot run.
Shows = Callable[[Case], bool | None]


@dataclass
class Trigger:
    # Structural fields that the shrinker could not reset, each with a simpler case that passes.
    essential: dict[str, Case] = field(default_factory=dict)
    # Fields for which some larger or other value passes.
    passes_above: dict[str, Case] = field(default_factory=dict)
    # The same for the contents. They are shown, but say nothing of which fault it is.
    contents: dict[str, Case] = field(default_factory=dict)
    # Of those neighbours, the ones that fail in some other way.
    failing_otherwise: list[Case] = field(default_factory=list)
    no_effect: list[str] = field(default_factory=list)
    # Whether other draws of the same values pass. Its sizes may then only have given it more chances.
    by_chance: bool = False
    complete: bool = False
    condition: Condition | None = None

    @property
    def relevant(self) -> set[str]:
        return {*self.essential, *self.passes_above}

    def to_json(self, case: Case) -> dict[str, Any] | None:
        """Each neighbour as its differences from the case."""
        if not self.complete:
            return None
        return {
            key: {
                name: {each: other[each] for each in case if other[each] != case[each]} for name, other in cases.items()
            }
            for key, cases in (("below", self.essential), ("above", self.passes_above))
        } | ({"rule": self.condition.to_json()} if self.condition else {})

    @staticmethod
    def from_json(space: Space, case: Case, record: Any) -> "Trigger":
        """Incomplete, and so studied afresh, unless the record holds in this space."""
        try:
            below, above = (
                {name: Case(case.op, {**case, **changes}, case.optional) for name, changes in record[key].items()}
                for key in ("below", "above")
            )
            if all(
                name in case and space.nearest_valid(other) == other for name, other in (*below.items(), *above.items())
            ):
                condition = Condition.from_json(record["rule"], case) if "rule" in record else None
                return Trigger(below, above, complete=True, condition=condition)
        except (KeyError, TypeError, AttributeError, ValueError):
            pass
        return Trigger()


def study(space: Space, case: Case, shows: Shows) -> Trigger:
    trigger = Trigger()
    with contextlib.suppress(OutOfBudget):
        free = []
        for name in space.structure:
            if cure := next((each for each in _simpler(space, case, name) if shows(each) is False), None):
                trigger.essential[name] = cure
            elif _can_vary(space, case, name):
                free.append(name)
        for name in trigger.essential:
            if cure := next((each for each in _larger(space, case, name) if _absent(space, each, shows)), None):
                trigger.passes_above[name] = cure
        _vary(space, case, shows, free, trigger)
        for name in sorted({"values", "poison"} & case.keys()):
            if cure := next((each for each in _simpler(space, case, name) if shows(each) is False), None):
                trigger.contents[name] = cure
        if case["values"] not in _PLACED_BY_SEED or space.op.has_own_inputs:
            others = (each for seed in range(1, 6) for each in _changed(space, case, {"seed": case["seed"] + seed}))
            trigger.by_chance = any(shows(each) is False for each in others)
        trigger.complete = True
    return trigger


def find_condition(space: Space, case: Case, trigger: Trigger, shows: Shows) -> Condition | None:
    """Raises OutOfBudget."""
    tiles = {space.fields[name].tile for name in trigger.relevant}
    names = [name for name in space.structure if name in trigger.relevant | tiles]

    def louder(other: Case) -> Iterator[Case]:
        return _changed(space, other, {"values": "spike"}) if "spike" in space.domains["values"] else iter(())

    # A fault fades as sizes grow. Louder values bring it back, unless they show some other fault anyway.
    can_amplify = not any(shows(each) for cure in trigger.essential.values() for each in louder(cure))

    def is_at_work(other: Case) -> bool | None:
        verdict = shows(other)
        return any(map(shows, louder(other))) if verdict is False and can_amplify else verdict

    neighbours = [*trigger.essential.values(), *trigger.passes_above.values()]
    return fit(space, case, neighbours, sorted(names, key=lambda name: name in tiles), is_at_work)


def _absent(space: Space, case: Case, shows: Shows) -> bool:
    """Whether the fault is gone, and not just too faint to see on these values."""
    louder = _changed(space, case, {"values": "spike"}) if case["values"] == "normal" else ()
    return shows(case) is False and not any(map(shows, louder))


def _changed(space: Space, case: Case, changes: dict[str, Any]) -> Iterator[Case]:
    if "batch" in changes:  # more of the same sequences
        changes = changes | {
            name: list(islice(cycle(changes.get(name, case[name])), changes["batch"])) for name in space.batched
        }
    if (other := space.nearest_valid({**case, **changes})) is not None and other != case:
        yield other


def _can_vary(space: Space, case: Case, name: str) -> bool:
    """Not if its domain, or a rule, leaves it one value."""
    others = ({name: _other_value(space, case, name, round)} for round in range(3))
    return any(other for changes in others for other in _changed(space, case, changes))


def _with_longest(space: Space, case: Case, name: str, value: Any) -> Any:
    if not space.fields[name].per:
        return value
    return [value if each == max(case[name]) else each for each in case[name]]


def largest(space: Space, case: Mapping[str, Any], name: str) -> Any:
    return max(case[name]) if space.fields[name].per else case[name]


def _simpler(space: Space, case: Case, name: str) -> Iterator[Case]:
    domain, value = space.domains[name], largest(space, case, name)
    index = domain.index(value)
    for lower in dict.fromkeys([index - 1, 0] if is_integer(value) else [0]):
        if 0 <= lower < index:
            yield from _changed(space, case, {name: _with_longest(space, case, name, domain[lower])})


def _larger(space: Space, case: Case, name: str) -> Iterator[Case]:
    """The next size up, and the next tile edges."""
    value, tile = largest(space, case, name), space.fields[name].tile
    if is_integer(value):
        tiles = (1, case[tile] if tile else 8, 1 << value.bit_length())
        for edge in dict.fromkeys((value // each + 1) * each for each in tiles):
            if edge in space.domains[name]:
                yield from _changed(space, case, {name: _with_longest(space, case, name, edge)})


def _vary(space: Space, case: Case, shows: Shows, free: list[str], trigger: Trigger) -> None:
    """Changes all fields that sit at their simplest at once, and one by one only if that passes."""
    varied: set[str] = set()
    for round in range(3):
        changes = {name: _other_value(space, case, name, round) for name in free if name not in trigger.relevant}
        if all(shows(other) for other in _changed(space, case, changes)):
            varied |= set(changes)
            continue
        for name in [name for name in free if name in changes]:
            for other in _changed(space, case, {name: changes[name]}):
                if _absent(space, other, shows):
                    trigger.passes_above[name] = other
                elif shows(other):
                    varied.add(name)
    trigger.no_effect = [name for name in free if name in varied - trigger.relevant]


def _other_value(space: Space, case: Case, name: str, round: int) -> Any:
    domain, field = space.domains[name], space.fields[name]
    value = domain[min(round + 1, len(domain) - 1)]
    if field.usual and domain.numbers and round:
        # An odd size, then a whole tile.
        whole_tile = lcm(case[field.tile], 16) if field.tile else 1 << field.usual.bit_length() - 1
        wanted = 3 if round == 1 else max(1, -(-domain.numbers[0] // whole_tile)) * whole_tile
        value = domain.ceil(wanted) if domain.ceil(wanted) is not None else domain.numbers[-1]
    elif len(domain) > 4:
        value = domain[min(2 * round + 1, len(domain) - 1)]
    return [value] * len(case[name]) if field.per else value
