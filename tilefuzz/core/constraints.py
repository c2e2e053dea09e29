"""Constraints across fields.

Each has a `repair` method, which changes a case's values in place until the constraint holds, and returns whether it
could. So nothing that was drawn is thrown away.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tilefuzz.core.axes import axis_names, axis_size
from tilefuzz.core.domain import Domain
from tilefuzz.core.large_index import LargeIndex

Values = dict[str, Any]
Domains = Mapping[str, Domain]

# How many of a domain's values a repair tries, in each direction.
_SEARCH = 1024


def _outwards(domain: Domain, size: int) -> Iterator[int]:
    """Yields a domain's sizes from this one downwards, and then upwards."""
    at = domain.index(domain.clamp(size))
    return chain(domain.numbers[at::-1][:_SEARCH], domain.numbers[at + 1 :][:_SEARCH])


@dataclass(frozen=True)
class AllowedPairs:
    """Only some pairs of values go together. `dependent` gives way first."""

    dependent: str
    other: str
    allowed: Callable[[Any, Any], bool]
    text: str

    def repair(self, values: Values, domains: Domains) -> bool:
        if self.dependent not in values or self.allowed(values[self.dependent], values[self.other]):
            return True
        domain = domains[self.dependent]
        for other in (values[self.other], *domains[self.other]):
            for dependent in (*domain.named, *domain.numbers[:1]):
                if self.allowed(dependent, other):
                    values[self.dependent], values[self.other] = dependent, other
                    return True
        return False


@dataclass(frozen=True)
class AtMost:
    """Each length in `small` is at most its partner in `large`, and is 0 where that is 0."""

    small: str
    large: str
    text: str
    when: Callable[[Values], bool] = lambda values: True
    # The values that lift the constraint, for domains in which it cannot hold.
    escape: tuple[str, Any] | None = None

    def repair(self, values: Values, domains: Domains) -> bool:
        if self.small not in values or not self.when(values):
            return True
        pairs = []
        for small, large in zip(values[self.small], values[self.large], strict=True):
            if small > large:
                lower = domains[self.small].floor(large) if large else 0
                small = domains[self.small][0] if lower is None else lower
                large = domains[self.large].ceil(small) if small > large else large
            if large is None:
                return self._escape(values, domains)
            pairs.append((small, large))
        values[self.small], values[self.large] = map(list, zip(*pairs, strict=True))
        return True

    def _escape(self, values: Values, domains: Domains) -> bool:
        if self.escape is None or self.escape[1] not in domains[self.escape[0]]:
            return False
        values[self.escape[0]] = self.escape[1]
        return True


@dataclass(frozen=True)
class Within:
    """The sizes in `parts`, plus `gap`, add up to at most `total`. Later parts give way first."""

    parts: tuple[str, ...]
    total: str
    text: str
    gap: int = 0

    def repair(self, values: Values, domains: Domains) -> bool:
        if self.parts[0] not in values:
            return True

        def needed() -> int:
            return int(sum(values[name] for name in self.parts) + self.gap)

        for name in reversed(self.parts):
            if needed() > values[self.total]:
                values[name] = domains[name].clamp(values[name] + values[self.total] - needed())
        total = domains[self.total].ceil(max(needed(), values[self.total]))
        values[self.total] = total or values[self.total]
        return total is not None


@dataclass(frozen=True)
class Divides:
    """`unit` divides each of `multiples`, which give way first."""

    unit: str
    multiples: tuple[str, ...]
    text: str

    def repair(self, values: Values, domains: Domains) -> bool:
        names = [name for name in self.multiples if name in values]
        if self.unit not in values or all(values[name] % values[self.unit] == 0 for name in names):
            return True
        for unit in _outwards(domains[self.unit], values[self.unit]):
            fitting = {name: domains[name] & Domain.of(range(unit, 2**31, unit)) for name in names}
            if all(fitting.values()):
                values |= {self.unit: unit} | {name: fitting[name].clamp(values[name]) for name in names}
                return True
        return False


@dataclass(frozen=True)
class Multiples:
    """Some sizes are multiples of a number, as packed or paired elements need."""

    step: int
    sizes: tuple[str, ...]
    text: str

    def repair(self, values: Values, domains: Domains) -> bool:
        for name in (name for name in self.sizes if values.get(name, 0) % self.step):
            if not (fitting := domains[name] & Domain.of(range(self.step, 2**31, self.step))):
                return False
            values[name] = fitting.clamp(values[name])
        return True


@dataclass(frozen=True)
class SumsTo:
    """The list `parts`, and `rest` if there is one, add up to `total`. The last part takes up the slack."""

    parts: str
    total: str
    text: str
    rest: str | None = None

    def repair(self, values: Values, domains: Domains) -> bool:
        domain, rest = domains[self.parts], values[self.rest] if self.rest else 0
        left, parts = values[self.total] - rest, []
        for position, part in enumerate(values[self.parts][:-1], 1):
            reserved = domain[0] * (len(values[self.parts]) - position)
            parts.append(domain.clamp(min(part, left - reserved)))
            left -= parts[-1]
        # Where the parts' domain has gaps or ends, the total has to follow.
        taken = sum(parts) + rest
        for last in _outwards(domain, left):
            if taken + last in domains[self.total]:
                values[self.parts], values[self.total] = [*parts, last], taken + last
                return True
        return False


@dataclass(frozen=True)
class Fits:
    """The axis `small` is at most the axis `large`, which gives way first. Either may be a formula.

    If it `is_a_wish`, it is enough that `large` is not negative where the domains allow no more.
    """

    small: str
    large: str
    text: str
    is_a_wish: bool = False

    def repair(self, values: Values, domains: Domains) -> bool:
        def room(changes: Values) -> int:
            sizes = values | changes
            return axis_size(self.large, sizes) - axis_size(self.small, sizes)

        if room({}) >= 0 or (self.is_a_wish and room({}) == -1 and 0 in map(values.get, axis_names(self.large))):
            return True
        for name in dict.fromkeys(axis_names(self.large) + axis_names(self.small)):
            numbers, at = domains[name].numbers, domains[name].index(values[name])
            for sizes in (numbers[at:], numbers[at::-1]):
                nearest = bisect_left(sizes, True, key=lambda size: room({name: size}) >= 0)
                if nearest < len(sizes):
                    values[name] = sizes[nearest]
                    return True
        return self.is_a_wish and room({}) == -1


@dataclass(frozen=True)
class LengthsFit:
    """Each length in the list `lengths` is at most the axis `room`. Longer ones wrap around, and so stay uneven."""

    lengths: str
    room: str
    text: str

    def repair(self, values: Values, domains: Domains) -> bool:
        domain = domains[self.lengths]
        if domain[0] and not Fits(str(domain[0]), self.room, self.text).repair(values, domains):
            return False
        room = axis_size(self.room, values)
        wrapped = (
            length if length <= room else (length - 1) % max(room, 1) + min(room, 1) for length in values[self.lengths]
        )
        values[self.lengths] = list(map(domain.clamp, wrapped))
        return True


@dataclass(frozen=True)
class Capped:
    """A size is at most what `limit` makes of the other fields. If it cannot be, `otherwise` becomes its simplest."""

    size: str
    limit: Callable[[Values], int]
    text: str
    otherwise: str | None = None

    def repair(self, values: Values, domains: Domains) -> bool:
        if self.size not in values or values[self.size] <= self.limit(values):
            return True
        if domains[self.size].floor(self.limit(values)) is None and self.otherwise in values:
            values[str(self.otherwise)] = domains[str(self.otherwise)][0]
        size = domains[self.size].floor(min(self.limit(values), values[self.size]))
        values[self.size] = size or values[self.size]
        return size is not None


Constraint = AllowedPairs | Capped | Multiples | AtMost | Within | Divides | SumsTo | Fits | LengthsFit | LargeIndex


def make_room(constraint: Constraint, values: Values, domains: Domains, kept: Collection[str]) -> None:
    """Raises the sizes that a constraint's repair would otherwise lower one of the `kept` fields to fit."""

    def at_least(name: str, size: int) -> int:
        return domains[name].ceil(size) or domains[name].clamp(size)

    match constraint:
        case AtMost(small, large) if small in kept and large not in kept and constraint.when(values):
            values[large] = [at_least(large, max(pair)) for pair in zip(values[small], values[large], strict=True)]
        case Within(parts, total) if parts[0] in values and total not in kept:
            needed = sum(values[name] for name in parts) + constraint.gap
            values[total] = at_least(total, max(needed, values[total]))
        case SumsTo(parts, total, _, rest) if parts in kept:
            values[total] = at_least(total, sum(values[parts]) + (values[rest] if rest else 0))
        case LengthsFit(lengths, room, text) if lengths in kept and max(values[lengths]):
            Fits(str(max(values[lengths])), room, text).repair(values, domains)
