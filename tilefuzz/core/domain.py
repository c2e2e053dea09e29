"""The set of values that a field may take, in order of simplicity."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import lcm
from typing import Any


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


@dataclass(frozen=True)
class Domain:
    """Named values first, then integers in ascending order. Shrinking moves towards index 0.

    Attributes:
        unlisted: names that are valid too, but too costly to be drawn or tried as neighbours. They rank last.
    """

    named: tuple[Any, ...] = ()
    numbers: Sequence[int] = ()
    unlisted: tuple[str, ...] = ()

    @staticmethod
    def of(values: Iterable[Any]) -> "Domain":
        if isinstance(values, range):
            return Domain((), values if values.step > 0 else values[::-1])
        named: list[Any] = []
        numbers: set[int] = set()
        for value in values:
            if is_integer(value):
                numbers.add(value)
            elif value not in named:
                named.append(value)
        return Domain(tuple(named), tuple(sorted(numbers)))

    def __len__(self) -> int:
        return len(self.named) + len(self.numbers)

    def __iter__(self) -> Iterator[Any]:
        yield from self.named
        yield from self.numbers

    def __getitem__(self, index: int) -> Any:
        return self.named[index] if index < len(self.named) else self.numbers[index - len(self.named)]

    def __contains__(self, value: object) -> bool:
        return value in self.numbers if is_integer(value) else value in self.named or value in self.unlisted

    def index(self, value: Any) -> int:
        """The position of a value; for an integer outside the domain, of the next one above it."""
        if is_integer(value):
            return len(self.named) + bisect_left(self.numbers, value)
        return len(self) + self.unlisted.index(value) if value in self.unlisted else self.named.index(value)

    @property
    def step(self) -> int:
        """The distance between its integers, or 1 if they are not evenly spaced."""
        return self.numbers.step if isinstance(self.numbers, range) else 1

    def floor(self, number: int) -> int | None:
        position = bisect_right(self.numbers, number)
        return self.numbers[position - 1] if position else None

    def ceil(self, number: int) -> int | None:
        position = bisect_left(self.numbers, number)
        return self.numbers[position] if position < len(self.numbers) else None

    def clamp(self, value: Any) -> Any:
        """The value itself if it belongs, else the closest simpler member."""
        if value in self:
            return value
        below = self.floor(value) if is_integer(value) else None
        return self[0] if below is None else below

    def __and__(self, other: "Domain") -> "Domain":
        named = tuple(value for value in self.named if value in other.named)
        a, b = self.numbers, other.numbers
        if isinstance(a, range) and isinstance(b, range):
            overlap = a[bisect_left(a, b.start) :][: b.step]
            start = next((number for number in overlap if number in b), None)
            common = () if start is None else range(start, min(a.stop, b.stop), lcm(a.step, b.step))
            return Domain(named, common)
        listed, tested = (b, a) if isinstance(a, range) else (a, b)
        return Domain(named, tuple(number for number in listed if number in tested))

    def __str__(self) -> str:
        numbers = self.numbers
        if isinstance(numbers, range) and len(numbers) > 2:
            shown = [f"{numbers[0]}..{numbers[-1]}" + (f":{numbers.step}" if numbers.step > 1 else "")]
        else:
            shown = [str(number) for number in numbers[:16]] + ["…"] * (len(numbers) > 16)
        return ", ".join([*map(str, self.named), *shown])

    def to_json(self) -> dict[str, Any]:
        numbers = self.numbers
        if isinstance(numbers, range):
            return {"values": list(self.named), "range": [numbers.start, numbers.stop, numbers.step]}
        return {"values": list(self)}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Domain":
        if "range" in record:
            return Domain(tuple(record["values"]), range(*record["range"]))
        return Domain.of(record["values"])
