"""The parts of a space that a run should reach, and how to aim a case at one.

A cell is a combination of labels. A set of cells is an integer with one bit for each.
"""

from collections.abc import Iterator
from itertools import combinations, product
from operator import itemgetter

from tilefuzz.core.case import Case
from tilefuzz.core.constraints import AllowedPairs
from tilefuzz.core.field import TRITON_CONFIG, Role
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.covering import Covering
from tilefuzz.strategies.sampling.edges import Edges
from tilefuzz.strategies.sampling.facets import Cell, has_a_tail, tail_facet, value_facet


class Coverage:
    """The cells are every label, every pair of them, dtype × tail × table × recipe, the `edges` and the `covering`.

    Attributes:
        aimable: the cells that `aim` takes, as a set. The edges and the covering make cases of their own.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        # The parts of a total follow from it, and cannot be aimed alone.
        free = [name for name, field in space.fields.items() if not (field.per and field.within)]
        free = [name for name in free if name not in (space.seed_field, TRITON_CONFIG)]
        values = {name: value_facet(space, name) for name in free if len(space.domains[name]) > 1}
        tiled = [name for name in values if has_a_tail(space, name)]
        tails = [tail_facet(space, name) for name in sorted(tiled, key=lambda name: -space.fields[name].usual)]
        self._facets = [*values.values(), *tails]  # a tail is set last, since it starts from the size
        self._facet_of = {label: facet for facet in self._facets for label in facet.mutators}
        paired = [at for at, facet in enumerate(self._facets) if space.fields[facet.field].role is not Role.CONTENT]
        always_crossed = (space.dtype_field, space.recipe_field)
        crossed = [at for at, name in enumerate(values) if name in always_crossed or space.fields[name].crossed]
        if tails:
            crossed.append(len(values))
        groups = [
            *((at,) for at in range(len(self._facets))),
            *((a, b) for a, b in combinations(paired, 2) if self._facets[a].field != self._facets[b].field),
            tuple(crossed),
        ]
        self._groups = list(dict.fromkeys(filter(None, groups)))
        # Each takes a case's labels and returns a cell. With one position, only a slice would give a tuple.
        self._cell_makers = [
            itemgetter(*group) if len(group) > 1 else itemgetter(slice(group[0], group[0] + 1))
            for group in self._groups
        ]
        self.cells = list(self._possible_cells())
        self.aimable = (1 << len(self.cells)) - 1
        self.edges, self.covering = Edges(space), Covering(space, values, set(self.cells))
        self.cells = list(
            dict.fromkeys([*self.cells, *((edge.label,) for edge in self.edges.all), *self.covering.cells])
        )
        self._positions = {cell: at for at, cell in enumerate(self.cells)}

    def _possible_cells(self) -> Iterator[Cell]:
        """Yields the cells that some case lies in.

        Aiming at every cell would take a second, so it is done only where two labels move the same field.
        """
        simplest = self.space.simplest()
        moved = {}
        tied = [constraint for constraint in self.space.op.constraints if isinstance(constraint, AllowedPairs)]
        for label, facet in self._facet_of.items():
            if case := self.aim(simplest, (label,)):
                moved[label] = {facet.field, *(name for name in case if case[name] != simplest[name])}
                moved[label] |= {pairs.other for pairs in tied if pairs.dependent == facet.field}
        for group in self._groups:
            for cell in product(*([label for label in self._facets[at].mutators if label in moved] for at in group)):
                if all(moved[a].isdisjoint(moved[b]) for a, b in combinations(cell, 2)) or self.aim(simplest, cell):
                    yield cell

    def of(self, case: Case, *, only_aimable: bool = False) -> int:
        """Returns the cells that a case lies in."""
        labels = tuple([facet.label(case) for facet in self._facets])
        cells = [cell_of(labels) for cell_of in self._cell_makers]
        if not only_aimable:
            cells += [*((label,) for label in self.edges.of(case)), *self.covering.of(case)]
        bits = bytearray(len(self.cells) // 8 + 1)
        for cell in cells:
            if (at := self._positions.get(cell)) is not None:
                bits[at >> 3] |= 1 << (at & 7)
        return int.from_bytes(bits, "little")

    def aim(self, case: Case, cell: Cell) -> Case | None:
        """Returns the case, changed as little as it takes to lie in the cell."""
        values = dict(case)
        for label in cell:
            values |= self._facet_of[label].mutators[label](values)
        aimed = self.space.nearest_valid(values)
        return aimed if aimed and all(self._facet_of[label].label(aimed) == label for label in cell) else None

    def missing(self, reached: int) -> list[Cell]:
        flags = f"{reached & (1 << len(self.cells)) - 1:0{len(self.cells)}b}"[::-1]
        return [cell for cell, flag in zip(self.cells, flags, strict=False) if flag == "0"]

    def gaps(self, reached: int) -> list[str]:
        """Returns what was never reached, without the cells that follow from a simpler gap."""
        missing = self.missing(reached)
        absent = set(missing)
        return [
            " ".join(cell)
            for cell in missing
            if not any(part in absent for size in range(1, len(cell)) for part in combinations(cell, size))
        ]
