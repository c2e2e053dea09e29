"""A covering design of strength three, over the axes that are past one tile, the options and the recipes.

Each cell has an axis past a tile, and two more of: another such axis, a value of an option, and a recipe.
"""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.cases import with_sizes
from tilefuzz.strategies.sampling.facets import Cell, Facet, has_a_tail
from tilefuzz.strategies.sampling.mutate import small_case
from tilefuzz.strategies.sampling.sizes import FEW

# Few kernels have larger tiles.
_TILE = 128
# A size lies in the last of this many tiles. Odd counts break a kernel that takes its tiles in pairs, and 9
# one that orders its grid in groups of eight.
_COUNTS = (2, 2, 3, 3, 5, 9)
# A size with no more values than this is an option: kernels have a variant for each.
_MOST_VARIANTS = 6
# In ceilings: what the axes of one cell may cost, and what a case may cost once it takes in more cells.
_MOST_COST, _USUAL_COST = 1 / 2, 1 / 16


class Covering:
    def __init__(self, space: Space, facets: Mapping[str, Facet], possible: Collection[Cell]) -> None:
        """`facets` label the value of each field that varies. `possible` has the labels and pairs that cases have."""
        self._space, self._simplest = space, space.simplest()
        tiled = [name for name in facets if space.fields[name].is_long or has_a_tail(space, name)]
        self._axes = {f"{name}>{_TILE}": name for name in tiled if self._can_pass_a_tile(name)}
        names = [name for name in facets if self._is_option(name)] + [space.recipe_field] * (
            space.recipe_field in facets
        )
        self._options = [facets[name] for name in names]
        self._labels = [[label for label in facet.mutators if (label,) in possible] for facet in self._options]
        self._option_of = {label: facet for facet in self._options for label in facet.mutators}
        self._order = {label: at for at, label in enumerate([*self._axes, *self._option_of])}
        self.cells = list(self._possible_cells(possible))

    def _can_pass_a_tile(self, name: str) -> bool:
        numbers = self._space.domains[name].numbers
        return len(numbers) > FEW and numbers[-1] > _TILE and not self._space.domains[name].named

    def _is_option(self, name: str) -> bool:
        field = self._space.fields[name]
        if field.role is Role.SHAPE:
            return not field.per and len(self._space.domains[name]) <= _MOST_VARIANTS
        return field.role is not Role.CONTENT and not field.is_long

    def _possible_cells(self, possible: Collection[Cell]) -> Iterator[Cell]:
        """Yields the cells whose pairs some case has."""
        options = {
            axis: [[label for label in labels if self._least_case((axis, label))] for labels in self._labels]
            for axis in self._axes
            if self._least_case((axis,))
        }
        for axis, own in options.items():
            if len(own) == 1:
                yield from product([axis], own[0])
            for first, second in combinations(own, 2):
                has_recipe = bool(second) and self._option_of[second[0]].field == self._space.recipe_field
                pairs = product(first, second)
                yield from ((axis, *pair) for pair in pairs if has_recipe or pair in possible or pair[::-1] in possible)
        for first_axis, second_axis in combinations(options, 2):
            if self._least_case((first_axis, second_axis)):
                for first, second in zip(options[first_axis], options[second_axis], strict=True):
                    yield from ((first_axis, second_axis, label) for label in first if label in second)

    def _changes(self, case: Case, labels: Sequence[str], rng: random.Random | None) -> dict[str, Any]:
        """Returns the values that give a case these labels. Without `rng`, sizes are the least that do."""
        changes: dict[str, Any] = {}
        for label in labels:
            if label in self._option_of:
                changes |= self._option_of[label].mutators[label](case)
                continue
            name = self._axes[label]
            domain, count = self._space.domains[name], rng.choice(_COUNTS) if rng else 2
            least = domain.ceil(_TILE + 1)
            size = domain.ceil((count - 1) * _TILE + 1 + rng.randrange(_TILE)) or least if rng else least
            changes[name] = [size, *case[name][1:]] if self._space.fields[name].per else size
        return changes

    def _least_case(self, labels: Sequence[str], start: Case | None = None) -> Case | None:
        space, start = self._space, start or self._simplest
        case = space.with_room_for(start, self._changes(start, labels, None))
        return case if case and space.op.cost(case) <= _MOST_COST * space.budget.ceiling else None

    def _labels_of(self, case: Case) -> tuple[list[str], list[str]]:
        axes = [label for label, name in self._axes.items() if self._space.size(case, name) > _TILE]
        return axes, [facet.label(case) for facet in self._options] if axes else []

    def of(self, case: Case) -> list[Cell]:
        """Returns the cells that a case lies in, among others that are no cells."""
        axes, options = self._labels_of(case)
        rest = list(combinations(options, 2)) if len(options) > 1 else [(label,) for label in options]
        with_two_axes = [(*pair, label) for pair in combinations(axes, 2) for label in options]
        return [(axis, *labels) for axis in axes for labels in rest] + with_two_axes

    def cases(self, rng: random.Random) -> Iterator[Case]:
        """Yields cases until every cell has one. Each starts from a cell that is left, and takes in all it can."""
        space = self._space
        # A cell with two axes is dear, so the others come first.
        queue = sorted(rng.sample(self.cells, len(self.cells)), key=lambda cell: cell[1] in self._axes)
        left = set(queue)
        for cell in queue:
            if cell not in left:
                continue
            start = small_case(space, rng)
            case = self._filled(cell, start, left, rng)
            if case is None or cell not in self.of(case) or space.op.cost(case) > space.budget.ceiling:
                plain = space.with_values(self._simplest, start[space.recipe_field], start[space.seed_field])
                case = self._least_case(cell, plain)
            if case:
                left.difference_update(self.of(case))
                yield case

    def _filled(self, cell: Cell, start: Case, left: set[Cell], rng: random.Random) -> Case | None:
        space, usual_cost = self._space, _USUAL_COST * self._space.budget.ceiling
        chosen = list(cell)
        sizes = self._changes(start, [label for label in cell if label in self._axes], rng)
        if (case := with_sizes(space, start, sizes, usual_cost)) is None:
            return None
        for axis in rng.sample(list(self._axes), len(self._axes)):
            if axis not in chosen and self._gain(axis, chosen, left):
                more = sizes | self._changes(case, [axis], rng)
                if (larger := with_sizes(space, case, more, usual_cost)) and space.op.cost(larger) <= usual_cost:
                    case, sizes = larger, more
                    chosen.append(axis)
        for labels in rng.sample(self._labels, len(self._labels)):
            if labels and not set(labels) & set(cell):
                chosen.append(max(rng.sample(labels, len(labels)), key=lambda label: self._gain(label, chosen, left)))
        # A band of numbers keeps the one that was drawn, if that lies in it.
        options = [
            label for label in chosen if label in self._option_of and self._option_of[label].label(case) != label
        ]
        changed = space.nearest_valid({**case, **self._changes(case, options, rng)})
        return changed and (space.with_room_for(changed, sizes) or changed)

    def _gain(self, label: str, chosen: list[str], left: set[Cell]) -> int:
        """Returns how many of the cells that are left a label would add to those chosen so far."""
        ordered = sorted([*chosen, label], key=self._order.__getitem__)
        before, after = ordered[: ordered.index(label)], ordered[ordered.index(label) + 1 :]
        cells = [
            *((*pair, label) for pair in combinations(before, 2)),
            *((first, label, last) for first in before for last in after),
            *((label, *pair) for pair in combinations(after, 2)),
        ]
        return len(left.intersection(cells))
