"""What an oracle says about one output."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array, Format, nan_to_num

EPSILON = FLOAT32.roundoff


@dataclass
class Expected:
    """float64 arrays of the output's shape.

    Attributes:
        value: the exact result. NaN asks for any non-finite value, unless `only_nan`.
        bound: how far a sound kernel may be from it. Infinity accepts anything.
        size: the magnitude of the terms behind each element, against which a bound counts as wide.
        under: a tighter bound for results below the value.
        others: further answers, any of which an element may match instead.
        operands: for a finding to show, the inputs behind each element.
        bits: the very array that a result of the same dtype must equal.
        either_sign: whether an infinite value may come with the other sign.
        final: whether the rounding of the result is already accounted for.
        given: if the answer depends on a valid choice in another output, that output's name, and a function from its
            array to the answer. This one then allows for every choice as best it can.
        is_statistical: a mask of the elements whose bound is statistical, and not the worst case.
    """

    value: Array
    bound: Array
    size: Array
    under: Array | None = None
    others: list["Expected"] = field(default_factory=list)
    operands: dict[str, Array] = field(default_factory=dict)
    bits: Array | None = None
    either_sign: bool = False
    only_nan: bool = False
    final: bool = False
    is_statistical: Array | None = None
    given: tuple[str, Callable[[Array], "Expected"]] | None = None

    @staticmethod
    def zeros(shape: tuple[int, ...]) -> "Expected":
        return Expected(np.zeros(shape), np.zeros(shape), np.zeros(shape))

    @staticmethod
    def of(value: Array, bound: Array, is_whole: bool) -> "Expected":
        """Wraps a declared op's answer. Its terms are unknown, so a bound is wide against the result's typical size."""
        size = nan_to_num(np.abs(value), posinf=0.0)
        return Expected(value, bound, np.maximum(size, size.mean() if size.any() else 1.0), final=is_whole)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.value, self.bound, self.size

    def rearranged(self, move: Callable[[Array], Array]) -> "Expected":
        """Returns this answer with the elements of each array moved in the same way."""
        value, bound, size = map(move, self.arrays)
        under = None if self.under is None else move(self.under)
        others = [other.rearranged(move) for other in self.others]
        return replace(self, value=value, bound=bound, size=size, under=under, others=others)

    def reshaped(self, shape: tuple[int, ...]) -> "Expected":
        return self.rearranged(lambda array: array.reshape(shape))

    def rounded_to(self, format: Format) -> "Expected":
        """Returns this answer with room for rounding the result to nearest."""
        if self.final:
            return self
        room = format.rounding_error(nan_to_num(np.abs(self.value) + self.bound, nan=0.0, posinf=0.0))
        under = None if self.under is None else self.under + room
        others = [other.rounded_to(format) for other in self.others]
        return replace(self, bound=self.bound + room, under=under, others=others)

    def undecided(self, format: Format) -> Array:
        """Returns a mask of the elements whose bound is so wide that a plainly wrong answer would pass."""
        with np.errstate(invalid="ignore"):  # a signalling NaN
            is_decided = self.bound <= np.maximum(self.size / 4, 16 * format.underflow)
            if not is_decided.all():
                is_decided |= np.isnan(self.value) & (self.bound < np.inf)
        return np.asarray(~is_decided)
