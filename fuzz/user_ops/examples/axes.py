"""The axes of an example.

A slot is one size in the example, such as the second dimension of `x`. An axis is a set of slots that must change
together, or a formula of other axes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tilefuzz.core.axes import axis_names, axis_size

Values = tuple[int, ...]  # of every slot
Probe = Callable[[Values], bool]


class Slot(NamedTuple):
    """One size in an example.

    Attributes:
        name: what its axis is called, if it is the first slot of that axis.
        shape: of the tensor that it is a dimension of, or () for a number.
    """

    name: str
    value: int
    owner: str
    position: int = 0
    shape: tuple[int, ...] = ()


@dataclass
class Axes:
    """What was found.

    Attributes:
        formulas: for each slot, its axis, which may be a formula or a number.
        sizes: small and distinct sizes at which the reference runs.
        start: those that can be smaller still, for the traces that show an op's results and its cost.
        example: the example's own sizes.
        ranges: the least size and the step of each axis for which those are not 1.
        limits: pairs of axes, of which the first may not exceed the second.
    """

    formulas: list[str]
    sizes: dict[str, int]
    example: dict[str, int]
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    limits: list[tuple[str, str]] = field(default_factory=list)
    start: dict[str, int] = field(default_factory=dict)

    def values(self, /, **changes: int) -> Values:
        sizes = self.sizes | changes
        return tuple(axis_size(formula, sizes) if formula != "0" else 0 for formula in self.formulas)

    def substitute(self, name: str, formula: str) -> None:
        """Replaces an axis with a formula everywhere."""
        self.formulas = [substituted(own, name, formula) for own in self.formulas]
        self.limits = [
            (substituted(small, name, formula), substituted(large, name, formula)) for small, large in self.limits
        ]
        if name not in axis_names(formula):
            for known in (self.sizes, self.example, self.ranges, self.start):
                known.pop(name, None)


def substituted(text: str, name: str, formula: str) -> str:
    return (
        formula
        if text == name
        else re.sub(rf"\b{name}\b", formula if formula.isalnum() or formula.isidentifier() else f"({formula})", text)
    )
