"""The labels of a case. It has one on each facet, as in `dtype=float16`, `cols=73..720` or `seq_len%block_size=1`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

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
class Facet:
    field: str
    label: Callable[[Values], str]
    # For each label, the changes that give it to a case.
    mutators: dict[str, Callable[[Values], dict[str, Any]]]


def _resized(space: Space, case: Values, name: str, size: Any) -> dict[str, Any]:
    if not space.fields[name].per:
        return {name: size}
    return {name: [size, *(min(length, size) for length in case[name][1:])]}


def value_facet(space: Space, name: str) -> Facet:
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
    return Facet(name, label, {text: mutator(value) for text, value in values.items()})


def tail_facet(space: Space, name: str) -> Facet:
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

    return Facet(name, label, {text: mutator(tail) for tail, text in texts.items()})


def has_a_tail(space: Space, name: str) -> bool:
    field, domain = space.fields[name], space.domains[name]
    wide = field.role is Role.SHAPE and field.usual > _TILE and len(domain) > _MOST_LISTED
    return not domain.named and (field.tile is not None or wide)
