"""How much of an output was really judged."""

import operator
from typing import NamedTuple


class ElementCounts(NamedTuple):
    """The elements of an output that passed.

    Attributes:
        undecided: those that passed only in that their bounds are too wide to refuse a plainly wrong answer.
        overflowed: those that are not finite, and passed because their dtype may be too narrow for the truth.
        statistical: those that the statistical bound decided, since the worst case could not.
    """

    total: int = 0
    undecided: int = 0
    overflowed: int = 0
    statistical: int = 0

    def plus(self, other: "ElementCounts") -> "ElementCounts":
        return ElementCounts(*map(operator.add, self, other))

    def scaled_to(self, most: float) -> "ElementCounts":
        """Returns the same shares of at most this many elements."""
        return self if self.total <= most else ElementCounts(*(round(count * most / self.total) for count in self))

    @property
    def undecided_share(self) -> float:
        return self.undecided / self.total if self.total else 0.0

    @property
    def is_mostly_undecided(self) -> bool:
        return 2 * self.undecided > self.total
