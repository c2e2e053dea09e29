"""Shrinks any case through its fields' domains, knowing nothing of the op or the failure."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.cache import OutOfBudget
from tilefuzz.strategies.sampling.cases import CEILING

# A field, and for a list of lengths the position in it.
Slot = tuple[str, int | None]

# Failing sizes repeat with the period of some tile, so a smaller one often lies one of these below.
_STEPS = (256, 128, 96, 64, 48, 32, 24, 16, 12, 8, 7, 6, 5, 4, 3, 2)
_SHORT_LIST = 8
_EXHAUSTIVE = 320


def reduce(space: Space, case: Case, fails: Callable[[Case], bool], index: tuple[int, ...] = ()) -> tuple[Case, bool]:
    """The simplest failing case found, and whether the search ran to its end.

    `index` hints at the element that went wrong.
    """
    reducer = _Reducer(space, case, fails, index)
    with contextlib.suppress(OutOfBudget):
        reducer.run()
        return reducer.best, True
    return reducer.best, False


def focused(space: Space, case: Case, index: tuple[int, ...]) -> Iterator[Case]:
    """Simpler cases that keep what went into the result at `index`."""
    for changes in space.op.focus(case, index) if index else ():
        if (other := space.nearest_valid({**case, **changes})) and space.rank(other) < space.rank(case):
            yield other


def slots(space: Space, case: Case, names: Iterable[str]) -> list[Slot]:
    """The whole numbers in these fields that are above their least."""
    every: list[Slot] = []
    for name in names:
        every += [(name, at) for at in range(len(case[name]))] if space.fields[name].per else [(name, None)]
    return [slot for slot in every if is_integer(value := get(case, slot)) and value > _least(space, slot)]


def get(case: Case, slot: Slot) -> Any:
    name, at = slot
    return case[name] if at is None else case[name][at]


def with_slots(case: Case, changes: dict[Slot, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {name: list(case[name]) if at is not None else None for name, at in changes}
    for (name, at), value in changes.items():
        if at is None:
            values[name] = value
        else:
            values[name][at] = value
    return values


def _least(space: Space, slot: Slot) -> int:
    return space.domains[slot[0]].numbers[0]


class _Reducer:
    def __init__(self, space: Space, case: Case, fails: Callable[[Case], bool], index: tuple[int, ...]) -> None:
        self.space, self.best, self._fails, self._index = space, case, fails, index
        # A smaller page can mean a much longer loop.
        self._most_work = max(2 * space.op.cost(case), CEILING / 4)

    def run(self) -> None:
        any(self._try(dict(each)) for each in focused(self.space, self.best, self._index))
        self._reset(self.space.structure)
        self._keep_one_sequence()
        while True:
            start = self.best
            self._reset(self.space.named(Role.SETTING, Role.ARRANGEMENT))
            for name in self.space.structure:
                self._reset([name])
            self._drop_sequences()
            for name in self.space.structure:
                self._lower_field(name)
            self._lower_together()
            if self.best == start:
                self._simplify_contents()
            if self.best == start:
                self._try_other_luck()
            if self.best == start:
                return

    def _try(self, changes: dict[str, Any]) -> bool:
        case = self.space.nearest_valid({**self.best, **changes})
        if case is None or self.space.rank(case) >= self.space.rank(self.best):
            return False
        if self.space.op.cost(case) > self._most_work or not self._fails(case):
            return False
        self.best = case
        return True

    def _still_fails_with(self, changes: dict[str, Any]) -> bool:
        """Looks without moving."""
        case = self.space.nearest_valid({**self.best, **changes})
        return case is None or self._fails(case)

    def _reset(self, names: Iterable[str]) -> bool:
        return self._try({name: [] if self.space.fields[name].per else self.space.domains[name][0] for name in names})

    def _keep(self, positions: Iterable[int]) -> bool:
        fewer = self.space.only(self.best, list(positions))
        # The others may matter only for how wide they make the table, or how large the pool.
        return self._try(fewer) or self._try(self.space.op.keep_shapes(self.best, fewer))

    def _keep_one_sequence(self) -> None:
        if self.space.batched:
            any(self._keep([at]) for at in suspects(self.best, self._index))

    def _drop_sequences(self) -> None:
        """Cutting from the end is `batch`'s own shrinking; this drops from anywhere."""
        if not self.space.batched:
            return
        chunk = self.best["batch"] // 2
        while chunk and self.best["batch"] <= _SHORT_LIST * chunk:
            count = self.best["batch"]
            starts = range(0, count, chunk) if chunk < count else ()
            if not any(self._keep(at for at in range(count) if not start <= at < start + chunk) for start in starts):
                chunk //= 2

    def _lower_field(self, name: str) -> None:
        domain = self.space.domains[name]
        if not self.space.fields[name].per:
            any(self._try({name: value}) for value in domain.named)
        if len(many := slots(self.space, self.best, [name])) > _SHORT_LIST:
            self._flatten(many)
        if len(many := slots(self.space, self.best, [name])) > _SHORT_LIST:
            self._lower([slot for slot in many if get(self.best, slot) == max(self.best[name])])
            return
        for slot in many:
            self._lower([slot])

    def _flatten(self, many: list[Slot], depth: int = 0) -> None:
        """Sets as many as possible of a long list's lengths to the least, half by half."""
        if self._try(with_slots(self.best, {slot: _least(self.space, slot) for slot in many})) or len(many) == 1:
            return
        if depth < 3:
            self._flatten(many[len(many) // 2 :], depth + 1)
            self._flatten(many[: len(many) // 2], depth + 1)

    def _lower(self, together: list[Slot]) -> None:
        """Moves slots that hold one value down to the least that fails."""
        name = together[0][0]
        domain = self.space.domains[name]
        numbers = domain.numbers

        def at() -> int:
            return domain.index(get(self.best, together[0])) - len(domain.named)

        def move(index: int) -> bool:
            return 0 <= index < at() and self._try(with_slots(self.best, dict.fromkeys(together, numbers[index])))

        def descend(step: int) -> None:
            """From below by doubling, then by bisection, among the positions `step` apart."""
            base, passing, count = at() % step, -1, 0
            while count < at() // step and not move(base + count * step):
                passing, count = count, max(1, 2 * count)
            if not move(at() - step):
                return
            while (middle := (passing + at() // step) // 2) > passing:
                if not move(base + middle * step):
                    passing = middle

        descend(1)
        tile = self.space.fields[name].tile
        steps = (self.best[tile], *_STEPS) if tile else _STEPS
        periodic = False
        while step := next((step for step in steps if step > 1 and move(at() - step)), 0):
            periodic = True
            descend(step)
            descend(1)
        if periodic or at() < 8 or at() + 1 >= len(numbers):
            return
        if not self._still_fails_with(with_slots(self.best, dict.fromkeys(together, numbers[at() + 1]))):
            # An isolated size that no tile explains: try the small ones, then look for any period.
            any(move(index) for index in range(min(at(), _EXHAUSTIVE)))
            if step := next((step for step in range(9, _EXHAUSTIVE) if move(at() - step)), 0):
                descend(step)

    def _lower_together(self) -> None:
        """For sizes that only fail in step with each other, such as equal ones or a length and its page."""
        large = slots(self.space, self.best, self.space.structure)
        if not 1 < len(large) <= _SHORT_LIST:
            return
        for group in [large, *map(list, combinations(large, 2))][: 1 if len(large) == 2 else None]:
            if not set(group) <= set(slots(self.space, self.best, self.space.structure)):
                return
            if self._try(with_slots(self.best, {slot: get(self.best, slot) // 2 for slot in group})):
                return
            distance = 1
            while self._try(with_slots(self.best, {slot: get(self.best, slot) - distance for slot in group})):
                distance *= 2
                if not set(group) <= set(slots(self.space, self.best, self.space.structure)):
                    return
        any(self._try(changes) for changes in self._smaller_pages())

    def _smaller_pages(self) -> Iterator[dict[str, Any]]:
        """The same number of pages, each shorter, with the tail measured from either end."""
        for name, field in self.space.fields.items():
            if field.tile:
                tile, domain = self.best[field.tile], self.space.domains[field.tile]
                splits = [divmod(length, tile) for length in self.best[name]]
                for new in dict.fromkeys(map(domain.clamp, (1, 2, 3, tile // 2, tile - 1))):
                    yield {field.tile: new, name: [full * new + min(tail, new - 1) for full, tail in splits]}
                    ends = [full * new + (tail and max(1, tail + new - tile)) for full, tail in splits]
                    yield {field.tile: new, name: ends}

    def _simplify_contents(self) -> None:
        contents = self.space.named(Role.CONTENT)
        if self._reset(contents):
            return
        first_seed = self.space.domains["seed"][0]
        for name in contents:
            for value in self.space.domains[name].named:
                if self._try({name: value, "seed": first_seed}) or self._try({name: value}):
                    break
        any(self._try({"seed": seed}) for seed in self.space.domains["seed"].numbers[:24])

    def _try_other_luck(self) -> None:
        """When only some values fail, a smaller shape may pass by chance. Gives it other values."""
        seeds = self.space.domains["seed"].numbers[1:7]
        large = slots(self.space, self.best, self.space.structure)
        if not large or all(self._still_fails_with({"seed": seed}) for seed in seeds[:2]):
            # A fault is faintest at its very edge, where one draw of the values may hide it.
            if self.best["values"] != self.space.domains["values"][0] and len(large) == 1:
                less = with_slots(self.best, {large[0]: get(self.best, large[0]) - 1})
                any(self._try(less | {"seed": seed}) for seed in seeds[:2])
            return
        contents: list[dict[str, Any]] = [{"seed": seed} for seed in seeds]
        contents += [{"values": recipe} for recipe in self.space.domains["values"]]
        for slot in large[:_SHORT_LIST]:
            value = get(self.best, slot)
            for smaller in dict.fromkeys((_least(self.space, slot), value // 2, value - 1)):
                if any(self._try(with_slots(self.best, {slot: smaller}) | other) for other in contents):
                    return


def suspects(case: Case, index: tuple[int, ...], most: int = 6) -> list[int]:
    """The sequences of a batch most likely to be at fault: the one holding the result at `index`, first."""
    row = index[0] if index else 0
    lengths, holder = case["seq_len"], row
    for seq, queries in enumerate(case.get("q_len") or ()):
        holder, row = (seq, row - queries) if row >= 0 else (holder, row)
    order = [min(holder, len(lengths) - 1), lengths.index(max(lengths)), *range(len(lengths))]
    return list(dict.fromkeys(order))[:most]
