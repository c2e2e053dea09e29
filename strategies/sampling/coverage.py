"""The parts of a space that a run should reach, and how to aim a case at one.

A case shows one label on each facet, such as `dtype=float16`, `cols=73..720` or `seq_len%block_size=1`.
A cell is a combination of labels. A set of cells is an integer with one bit for each.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise, product
from operator import itemgetter
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.constraints import AllowedPairs
from tilefuzz.core.domain import is_integer
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space

Cell = tuple[str, ...]
Values = Mapping[str, Any]

# The tile of a size that has none among the fields. Nearly every real tile is a multiple of it.
_TILE = 16
_TAILS = ("0", "1", "other", "-1")
_MOST_LISTED = 16


@dataclass(frozen=True)
class _Facet:
    field: str
    label: Callable[[Values], str]
    # For each label, the changes that give it to a case.
    mutators: dict[str, Callable[[Values], dict[str, Any]]]


def _resized(space: Space, case: Values, name: str, size: Any) -> dict[str, Any]:
    if not space.fields[name].per:
        return {name: size}
    return {name: [size, *(min(length, size) for length in case[name][1:])]}


def _value_facet(space: Space, name: str) -> _Facet:
    """Returns a label for each value. A wide range gets four: its least, the usual sizes, ten times those, and more."""
    domain, usual = space.domains[name], max(space.fields[name].usual, 2)
    numbers = domain.numbers
    edges: Iterable[int] = range(len(numbers) + 1)
    if len(numbers) > _MOST_LISTED:
        ends = (domain.index(max(usual, numbers[0]) * times + 1) - len(domain.named) for times in (1, 10))
        edges = sorted({0, 1, *ends, len(numbers)})
    bands = {numbers[start]: numbers[stop - 1] for start, stop in pairwise(edges)}
    texts = {low: f"{name}={low}..{high}" if high > low else f"{name}={low}" for low, high in bands.items()}

    def label(case: Values) -> str:
        value = space.size(case, name)
        if not is_integer(value):
            return f"{name}={value}"
        return next((texts[low] for low, high in bands.items() if value <= high), "")

    def mutator(value: Any) -> Callable[[Values], dict[str, Any]]:
        return lambda case: _resized(space, case, name, value)

    values = {f"{name}={value}": value for value in domain.named} | {text: low for low, text in texts.items()}
    return _Facet(name, label, {text: mutator(value) for text, value in values.items()})


def _tail_facet(space: Space, name: str) -> _Facet:
    """Returns the labels for what is left of a size after its last whole tile."""
    own_tile, domain = space.fields[name].tile, space.domains[name]
    texts = {tail: f"{name}%{own_tile or _TILE}={tail}" for tail in _TAILS}

    def tail_of(size: int, tile: int) -> str:
        return {tile - 1: "-1", 1: "1", 0: "0"}.get(size % tile, "other")

    def mutator(tail: str) -> Callable[[Values], dict[str, Any]]:
        def changes(case: Values) -> dict[str, Any]:
            tile = case[own_tile] if own_tile else _TILE
            if own_tile and tail != "0" and tile < len(_TAILS):
                tile = space.domains[own_tile].ceil(len(_TAILS)) or tile
            size = space.size(case, name)
            nearby = domain.numbers[max(0, domain.index(size) - tile) :][: 3 * tile]
            fitting = (other for other in nearby if tail_of(other, tile) == tail)
            nearest = min(fitting, key=lambda other: abs(other - size), default=size)
            return _resized(space, case, name, nearest) | ({own_tile: tile} if own_tile else {})

        return changes

    def label(case: Values) -> str:
        return texts[tail_of(space.size(case, name), case[own_tile] if own_tile else _TILE)]

    return _Facet(name, label, {text: mutator(tail) for tail, text in texts.items()})


class Coverage:
    """The cells are every label, every pair of them, and dtype × tail × table × recipe."""

    def __init__(self, space: Space) -> None:
        self.space = space
        # The parts of a total follow from it, and cannot be aimed alone.
        free = [name for name, field in space.fields.items() if not (field.per and field.within)]
        free.remove(space.seed_field)
        values = {name: _value_facet(space, name) for name in free if len(space.domains[name]) > 1}
        tiled = [name for name in values if self._has_a_tail(name)]
        tails = [_tail_facet(space, name) for name in sorted(tiled, key=lambda name: -space.fields[name].usual)]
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
        self._bits = {cell: 1 << at for at, cell in enumerate(self.cells)}

    def _has_a_tail(self, name: str) -> bool:
        field, domain = self.space.fields[name], self.space.domains[name]
        wide = field.role is Role.SHAPE and field.usual > _TILE and len(domain) > _MOST_LISTED
        return not domain.named and (field.tile is not None or wide)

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

    def of(self, case: Case) -> int:
        """Returns the cells that a case lies in."""
        labels = tuple([facet.label(case) for facet in self._facets])
        return sum([self._bits.get(cell_of(labels), 0) for cell_of in self._cell_makers])

    def aim(self, case: Case, cell: Cell) -> Case | None:
        """Returns the case, changed as little as it takes to lie in the cell."""
        values = dict(case)
        for label in cell:
            values |= self._facet_of[label].mutators[label](values)
        aimed = self.space.nearest_valid(values)
        return aimed if aimed and all(self._facet_of[label].label(aimed) == label for label in cell) else None

    def missing(self, reached: int) -> list[Cell]:
        flags = f"{reached:0{len(self.cells)}b}"[::-1]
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
