"""Sizes at the edges of tiles. Every long axis meets each of them, with values that make its last element decide."""

import random
from collections.abc import Iterator
from enum import IntEnum, auto
from itertools import islice, product
from typing import Any, NamedTuple

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.cases import with_sizes
from tilefuzz.strategies.sampling.mutate import small_case
from tilefuzz.strategies.sampling.sizes import FEW

# Largest first. A multiple of one is also a multiple of all the smaller ones that divide it.
TILES = sorted([*(2**power for power in range(4, 14)), *(3 * 2**power for power in range(3, 12))], reverse=True)
# A persistent kernel starts its second wave once there are more tiles than a device runs programs at once.
_WAVE = range(81, 151)
_PAST_A_WAVE = (149, 133, 109, 145, 81)  # for the devices of 148, 132, 108, 144 and 80 multiprocessors
_COUNTED_TILES = (16, 32, 64, 128)
_ODD_COUNTS = (5, 7, 9)
_FIRST_TILES = (128, 1024)
_OTHER_MULTIPLES = 3
# In ceilings: the most that an edge may cost with all other sizes at their least, and what those are cut to.
_MOST_COST, _USUAL_COST = 4, 1 / 20


class Turn(IntEnum):
    """The order in which edges are tried."""

    FIRST = auto()  # middling ones, which show how long the largest will take
    LARGEST = auto()
    PAST = auto()  # one past a tile, where most bugs are
    OTHER = auto()


class Edge(NamedTuple):
    """One cell of coverage.

    Attributes:
        values: values of the field that lie in the cell. The first is the likeliest to show a bug.
    """

    label: str
    field: str
    values: list[Any]
    turn: Turn


def _tile_and_offset(size: int, step: int) -> tuple[int, int] | None:
    """Returns the largest tile that has a multiple at most one step from a size, and how far past it the size lies."""
    tiles = (tile for tile in TILES if tile >= 4 * step)
    near = (
        (tile, offset) for tile in tiles for offset in (0, step, -step) if size > offset and (size - offset) % tile == 0
    )
    return next(near, None)


def _label(name: str, tile: int, offset: int | None) -> str:
    return f"{name}%{tile}={'ragged' if offset is None else offset}"


def _count_label(name: str, tile: int, count: int) -> str:
    if count in _WAVE:
        return f"{name}/{tile}={_WAVE[0]}..{_WAVE[-1]}"
    return f"{name}/{tile}=odd" if count in _ODD_COUNTS else ""


class Edges:
    """The edges that a space's long axes can meet."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._axes = [name for name, field in space.fields.items() if field.is_long and len(space.domains[name]) > FEW]
        self._recipes = space.recipes(Trait.LAST_DECIDES)
        self._simplest = space.simplest()
        self.all = [edge for name in self._axes for edge in self._edges_of(name)]

    def _is_affordable(self, name: str, value: Any) -> bool:
        case = self._space.with_room_for(self._simplest, {name: value})
        return case is not None and self._space.op.cost(case) <= _MOST_COST * self._space.budget.ceiling

    def _edges_of(self, name: str) -> Iterator[Edge]:
        field, step = self._space.fields[name], self._space.domains[name].step
        # The total of a list of parts has edges of its own, which a single part would only repeat.
        if not (field.per and field.within):
            for offset in (step, -step, 0):
                yield from self._around_tiles(name, offset)
            yield from self._tile_counts(name)
        if isinstance(field.per, str):
            yield from self._around_tiles(name, None)

    def _around_tiles(self, name: str, offset: int | None) -> Iterator[Edge]:
        """Yields an edge for each tile: at this offset from it, or without one in a ragged batch."""
        domain, met = self._space.domains[name], list[int]()
        for tile in TILES:
            if offset is None:
                values = [self._ragged(name, multiple) for multiple in _sizes_at(domain, tile, 0)]
            else:
                values = [self._alone(name, size) for size in _sizes_at(domain, tile, offset)]
            if not (values and values[0] and self._is_affordable(name, values[0])):
                continue
            if not any(larger % tile == 0 for larger in met):
                turn = Turn.LARGEST
            elif offset == domain.step:
                turn = Turn.FIRST if tile in _FIRST_TILES else Turn.PAST
            else:
                turn = Turn.OTHER
            met.append(tile)
            yield Edge(_label(name, tile, offset), name, values, turn)

    def _tile_counts(self, name: str) -> Iterator[Edge]:
        """Yields the edges with an odd count of tiles, or one just past a wave. The last tile is half full."""
        domain = self._space.domains[name]
        for tile, counts in [*product((1, *_COUNTED_TILES), [_PAST_A_WAVE]), *product(_COUNTED_TILES, [_ODD_COUNTS])]:
            sizes = (domain.ceil(count * tile - tile // 2) for count in counts)
            values = [self._alone(name, size) for size in sizes if size and -(-size // tile) in counts]
            if values and self._is_affordable(name, values[0]):
                yield Edge(_count_label(name, tile, counts[0]), name, values, Turn.PAST)

    def _alone(self, name: str, size: int) -> Any:
        per = self._space.fields[name].per
        if per is None:
            return size
        return [size] * (per if isinstance(per, int) else self._space.domains[per].ceil(1) or 1)

    def _ragged(self, name: str, multiple: int) -> list[int]:
        """Returns a short length, and then those around a multiple of a tile."""
        domain, batch = self._space.domains[name], self._space.domains[str(self._space.fields[name].per)]
        short = domain.ceil(3) or domain.numbers[0]
        around = [length for step in (1, -1, 0) if (length := multiple + step * domain.step) in domain]
        count = batch.ceil(len(around) + 1) or batch.numbers[-1]
        return ([short] * count + around[:count])[-count:] if count > 1 else []

    def of(self, case: Case) -> list[str]:
        """Returns the labels of the edges that a case meets, among others that are no edge's."""
        space, labels = self._space, list[str]()
        does_last_decide = not self._recipes or (
            case[space.recipe_field] in self._recipes and case[space.seed_field] == space.seeds[0]
        )
        for name in self._axes:
            sizes = set(case[name]) if space.fields[name].per else {case[name]}
            labels += [_count_label(name, tile, -(-max(sizes) // tile)) for tile in (1, *_COUNTED_TILES)]
            for size in sizes if does_last_decide else ():
                if edge := _tile_and_offset(size, space.domains[name].step):
                    labels.append(_label(name, edge[0], edge[1] if len(sizes) == 1 else None))
        return labels

    @property
    def implying_all(self) -> int:
        """How many of the edges are those of the largest tiles, which imply all the others."""
        return sum(edge.turn is Turn.LARGEST for edge in self.all)

    def cases(self, rng: random.Random, *, is_first: bool, largest_first: bool) -> Iterator[Case]:
        """Yields a case for each edge. The first time, each has the first multiple of its tile."""
        space = self._space
        left = rng.sample(self.all, len(self.all))
        left.sort(key=lambda edge: (largest_first and edge.turn is not Turn.LARGEST, edge.turn))
        usual_cost = _USUAL_COST * space.budget.ceiling
        while left:
            edge = left.pop(0)
            sizes = {edge.field: edge.values[0] if is_first else rng.choice(edge.values)}
            start = self._start(rng)
            case = with_sizes(space, start, sizes, usual_cost)
            if case is None or space.op.cost(case) > space.budget.ceiling:
                contents = {name: start[name] for name in (space.dtype_field, space.recipe_field)}
                case = space.with_room_for(space.nearest_valid(contents) or start, {edge.field: edge.values[0]})
            if case is None:
                continue
            # A short edge of another axis mostly costs nothing more.
            for name in rng.sample(self._axes, len(self._axes)):
                shortest = min((other for other in left if other.field == name), key=_longest, default=None)
                if shortest and name not in sizes:
                    both = space.with_room_for(case, sizes | {name: shortest.values[0]})
                    if both and space.op.cost(both) <= usual_cost:
                        case, sizes[name] = both, shortest.values[0]
                        left.remove(shortest)
            yield case

    def _start(self, rng: random.Random) -> Case:
        space, case = self._space, small_case(self._space, rng)
        # A window would keep a kernel from splitting its keys at all.
        whole = {name: domain[0] for name, domain in space.domains.items() if domain.named and domain.numbers}
        recipe = rng.choice(self._recipes or space.recipes(Trait.DISTINCT) or space.recipes())
        return space.with_values({**case, **whole}, recipe, space.seeds[0] if self._recipes else None) or case


def _longest(edge: Edge) -> int:
    return int(max(edge.values[0]) if isinstance(edge.values[0], list) else edge.values[0])


def _sizes_at(domain: Domain, tile: int, offset: int) -> list[int]:
    """Returns a domain's first few sizes that are at this offset from a multiple of the tile, and of no larger one."""
    first = max(1, domain.numbers[0] // tile)
    sizes = (multiple * tile + offset for multiple in range(first, min(first + 16, domain.numbers[-1] // tile + 2)))
    fitting = (size for size in sizes if size in domain and _tile_and_offset(size, domain.step) == (tile, offset))
    return list(islice(fitting, _OTHER_MULTIPLES))
