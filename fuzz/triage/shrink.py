"""Shrinks a case through its fields' domains. It knows no op and no failure, only a predicate.

A case replaces the best so far only if it is valid, ranks lower in `Space.rank`, and fails. So shrinking ends, and it
can be stopped at any moment with a failing case in hand.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.experiments import OutOfTime

# One number of a case: a field, and for a list of lengths the position in it.
Number = tuple[str, int | None]
Changes = dict[str, Any]

# Failing sizes repeat with the period of some tile, so a smaller one often lies one of these below.
_TILES = (256, 128, 96, 64, 48, 32, 24, 16, 12, 8, 7, 6, 5, 4, 3, 2)
# A longer list of numbers is shrunk in blocks, and not one by one.
_SHORT_LIST = 8
# For a size that no tile explains, every size and every period up to this is tried.
_EXHAUSTIVE = 320
_MOST_SUSPECTS = 6


def shrink_case(
    space: Space, case: Case, fails: Callable[[Case], bool], index: tuple[int, ...] = ()
) -> tuple[Case, bool]:
    """Returns the simplest failing case found, and whether the search ended before `fails` raised OutOfTime.

    `index` is a hint: the position of the element that went wrong.
    """
    shrinker = _Shrinker(space, case, fails, index)
    with contextlib.suppress(OutOfTime):
        shrinker.run()
        return shrinker.best, True
    return shrinker.best, False


def focused(space: Space, case: Case, index: tuple[int, ...]) -> Iterator[Case]:
    """Yields simpler cases that keep the inputs of the element at `index`."""
    if not index:
        return
    for changes in space.op.focus(case, index):
        if (other := space.nearest_valid({**case, **changes})) and space.rank(other) < space.rank(case):
            yield other


def suspect_sequences(space: Space, case: Case, index: tuple[int, ...]) -> list[int]:
    """Returns the sequences most likely to fail on their own: that of the element at `index`, the longest, others."""
    lengths = case[space.ragged[0]]
    holder = min(space.op.sequence_of(case, index or (0,)), len(lengths) - 1)
    return list(dict.fromkeys([holder, lengths.index(max(lengths)), *range(len(lengths))]))[:_MOST_SUSPECTS]


class _Shrinker:
    def __init__(self, space: Space, case: Case, fails: Callable[[Case], bool], index: tuple[int, ...]) -> None:
        self.space, self.best, self._fails, self._index = space, case, fails, index
        # A simpler case can cost more, as when a smaller page means a much longer loop.
        self._most_cost = max(2 * space.op.cost(case), space.budget.ceiling / 4)

    def run(self) -> None:
        """Repeats all passes until none makes progress.

        Passes that can remove most of a case in one call come first, since they make every later call cheap. Values
        are simplified only once the structure stands, since simple values hide most bugs at most sizes.
        """
        space = self.space
        self._try_first(map(dict, focused(space, self.best, self._index)))
        self._reset(space.structure)
        self._keep_one_sequence()
        while True:
            start = self.best
            self._reset(space.named(Role.SETTING, Role.ARRANGEMENT))
            for name in space.structure:
                self._reset([name])
            self._drop_sequences()
            for name in space.structure:
                self._lower_field(name)
            self._lower_together()
            if self.best == start:
                self._simplify_contents()
            if self.best == start:
                self._lower_with_other_values()
            if self.best == start:
                return

    def _try(self, changes: Changes) -> bool:
        """Makes the changed case the best one if it is simpler and fails. Returns whether it did."""
        case = self.space.nearest_valid({**self.best, **changes})
        if case is None or self.space.rank(case) >= self.space.rank(self.best):
            return False
        if self.space.op.cost(case) > self._most_cost or not self._fails(case):
            return False
        self.best = case
        return True

    def _try_first(self, alternatives: Iterable[Changes]) -> bool:
        """Tries each change until one is taken. Returns whether one was."""
        return any(map(self._try, alternatives))

    def _still_fails_with(self, changes: Changes) -> bool:
        """Runs the changed case, but leaves the best one as it is."""
        case = self.space.nearest_valid({**self.best, **changes})
        return case is None or self._fails(case)

    def _numbers(self, names: Iterable[str]) -> list[Number]:
        """Returns the whole numbers in these fields that are above their least."""
        numbers: list[Number] = []
        for name in names:
            positions = range(len(self.best[name])) if self.space.fields[name].per else [None]
            numbers += [(name, position) for position in positions]
        return [number for number in numbers if is_integer(value := self._get(number)) and value > self._least(number)]

    def _get(self, number: Number) -> Any:
        name, position = number
        return self.best[name] if position is None else self.best[name][position]

    def _least(self, number: Number) -> int:
        return self.space.domains[number[0]].numbers[0]

    def _setting(self, values: dict[Number, int]) -> Changes:
        """Returns the changes that give these numbers these values."""
        changes: Changes = {}
        for (name, position), value in values.items():
            if position is None:
                changes[name] = value
            else:
                changes.setdefault(name, list(self.best[name]))[position] = value
        return changes

    def _reset(self, names: Iterable[str]) -> bool:
        return self._try({name: [] if self.space.fields[name].per else self.space.domains[name][0] for name in names})

    def _keep(self, sequences: Iterable[int]) -> bool:
        fewer = self.space.only(self.best, list(sequences))
        # The others may matter only for how wide they make the table, or how large the pool.
        return self._try(fewer) or self._try(self.space.op.keep_shapes(self.best, fewer))

    def _keep_one_sequence(self) -> None:
        if not self.space.ragged:
            return
        for sequence in suspect_sequences(self.space, self.best, self._index):
            if self._keep([sequence]):
                return

    def _drop_sequences(self) -> None:
        """Drops blocks of sequences from anywhere in the batch. Lowering the batch size only cuts from its end."""
        batch = self.space.batch_field
        if batch is None:
            return
        block = self.best[batch] // 2
        while block and self.best[batch] <= _SHORT_LIST * block:
            count = self.best[batch]
            starts = range(0, count, block) if block < count else ()
            if not any(self._keep([*range(start), *range(start + block, count)]) for start in starts):
                block //= 2

    def _lower_field(self, name: str) -> None:
        if not self.space.fields[name].per:
            self._try_first({name: value} for value in self.space.domains[name].named)
        if len(numbers := self._numbers([name])) > _SHORT_LIST:
            self._flatten(numbers)
        if len(numbers := self._numbers([name])) > _SHORT_LIST:
            self._lower([number for number in numbers if self._get(number) == max(self.best[name])])
            return
        for number in numbers:
            self._lower([number])

    def _flatten(self, numbers: list[Number], depth: int = 0) -> None:
        """Sets as many as possible of a long list's lengths to the least, half by half."""
        if self._try(self._setting({number: self._least(number) for number in numbers})) or len(numbers) == 1:
            return
        if depth < 3:
            self._flatten(numbers[len(numbers) // 2 :], depth + 1)
            self._flatten(numbers[: len(numbers) // 2], depth + 1)

    def _lower(self, equal: list[Number]) -> None:
        """Moves numbers that hold one value down together, to the least value of their domain that fails."""
        name = equal[0][0]
        domain = self.space.domains[name]

        def index() -> int:
            return domain.index(self._get(equal[0])) - len(domain.named)

        def setting(new_index: int) -> Changes:
            return self._setting(dict.fromkeys(equal, domain.numbers[new_index]))

        def move_to(new_index: int) -> bool:
            return 0 <= new_index < index() and self._try(setting(new_index))

        def descend(step: int) -> None:
            """Searches the indices that are `step` apart: from below by doubling, and then by bisection."""
            base, passing, steps = index() % step, -1, 0
            while steps < index() // step and not move_to(base + steps * step):
                passing, steps = steps, max(1, 2 * steps)
            if not move_to(index() - step):
                return
            while (middle := (passing + index() // step) // 2) > passing:
                if not move_to(base + middle * step):
                    passing = middle

        def step_down(steps: Iterable[int]) -> int | None:
            """Moves down by the first of these steps that still fails, and returns that step."""
            return next((step for step in steps if step > 1 and move_to(index() - step)), None)

        descend(1)
        own_tile = self.space.fields[name].tile
        tiles, is_periodic = (self.best[own_tile], *_TILES) if own_tile else _TILES, False
        while period := step_down(tiles):
            is_periodic = True
            descend(period)
            descend(1)
        if is_periodic or not 8 <= index() < len(domain.numbers) - 1 or self._still_fails_with(setting(index() + 1)):
            return
        # The size fails between two that pass, and no tile explains that. So try the small ones, and then any period.
        self._try_first(map(setting, range(min(index(), _EXHAUSTIVE))))
        if period := step_down(range(9, _EXHAUSTIVE)):
            descend(period)

    def _lower_together(self) -> None:
        """Lowers sizes that fail only in step with each other, such as equal ones, or a length and its page size."""
        numbers = self._numbers(self.space.structure)
        if not 1 < len(numbers) <= _SHORT_LIST:
            return

        def can_be_lowered(group: Iterable[Number]) -> bool:
            return set(group) <= set(self._numbers(self.space.structure))

        for group in dict.fromkeys([tuple(numbers), *combinations(numbers, 2)]):
            if not can_be_lowered(group):
                return
            if self._try(self._setting({number: self._get(number) // 2 for number in group})):
                return
            distance = 1
            while self._try(self._setting({number: self._get(number) - distance for number in group})):
                distance *= 2
                if not can_be_lowered(group):
                    return
        self._try_first(self._with_smaller_tiles())

    def _with_smaller_tiles(self) -> Iterator[Changes]:
        """Yields lengths with as many tiles as now, each shorter, and with the tail measured from either end."""
        for name, field in self.space.fields.items():
            if not field.tile:
                continue
            tile, domain = self.best[field.tile], self.space.domains[field.tile]
            splits = [divmod(length, tile) for length in self.best[name]]
            for new in dict.fromkeys(map(domain.clamp, (1, 2, 3, tile // 2, tile - 1))):
                from_start = [full * new + min(tail, new - 1) for full, tail in splits]
                from_end = [full * new + (max(1, tail + new - tile) if tail else 0) for full, tail in splits]
                yield {field.tile: new, name: from_start}
                yield {field.tile: new, name: from_end}

    def _simplify_contents(self) -> None:
        space = self.space
        if self._reset(space.named(Role.CONTENT)):
            return
        for name in space.named(Role.CONTENT):
            for value in space.domains[name].named:
                if self._try({name: value, space.seed_field: space.seeds[0]}) or self._try({name: value}):
                    break
        self._try_first({space.seed_field: seed} for seed in space.seeds[:24])

    def _lower_with_other_values(self) -> None:
        """Tries smaller sizes with other seeds and recipes, since a smaller case may have passed only by chance."""
        space, numbers = self.space, self._numbers(self.space.structure)
        other_seeds: list[Changes] = [{space.seed_field: seed} for seed in space.seeds[1:7]]
        if not numbers:
            return
        if all(map(self._still_fails_with, other_seeds[:2])):
            # Chance matters only at the bug's very edge, where its error is smallest.
            if self.best[space.recipe_field] != space.recipes()[0] and len(numbers) == 1:
                one_less = self._setting({numbers[0]: self._get(numbers[0]) - 1})
                self._try_first(one_less | seed for seed in other_seeds[:2])
            return
        other_values = other_seeds + [{space.recipe_field: recipe} for recipe in space.recipes()]
        for number in numbers[:_SHORT_LIST]:
            size = self._get(number)
            for smaller in dict.fromkeys((self._least(number), size // 2, size - 1)):
                if self._try_first(self._setting({number: smaller}) | values for values in other_values):
                    return
