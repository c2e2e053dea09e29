"""An exact array together with how far a sound kernel's copy of it may be off."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array, Format, nan_to_num


@dataclass(frozen=True)
class Lineage:
    """Where a value comes from, which decides what mainstream kernels round it to."""

    # Each is a name, and the offset of the part that was read. Positions, masks and other constants have none.
    inputs: frozenset[tuple[str, int]] = frozenset()
    is_computed: bool = False  # more than an input that was moved, or scaled by a constant
    is_weight: bool = False  # it came out of an exponential
    terms: int = 0  # how many products it is the sum of, if it has since been scaled at most

    def __or__(self, other: "Lineage") -> "Lineage":
        return Lineage(
            self.inputs | other.inputs,
            self.is_computed or other.is_computed,
            self.is_weight or other.is_weight,
            max(self.terms, other.terms),
        )


@dataclass(frozen=True)
class Bounded:
    """An exact value, and how far a sound kernel's copy of each element may be off.

    An infinite error means that a sound kernel could have anything there, NaN included.
    An infinite value with a finite error is exact, as a mask is. A truth value whose error is 1 could go either way.
    """

    value: Array
    error: Array
    lineage: Lineage = field(default_factory=Lineage)

    @staticmethod
    def constant(value: object, format: Format = FLOAT32) -> "Bounded":
        """Returns a number with the error that it has when a kernel holds it in this format."""
        if isinstance(value, Bounded):
            return value
        array = np.asarray(value, np.float64)
        return Bounded(array, nan_to_num(np.abs(format.round(array) - array)))

    @cached_property
    def size(self) -> Array:
        """The magnitude that errors scale with."""
        return magnitude(self.value)

    @property
    def most(self) -> Array:
        return np.asarray(self.size + self.error)

    def __neg__(self) -> "Bounded":
        return replace(self, value=-self.value)

    def moved(self, move: Callable[[Array], Array]) -> "Bounded":
        return Bounded(move(self.value), move(self.error), self.lineage)

    def rounded_to(self, format: Format) -> "Bounded":
        """Adds the error of rounding to a format. Where the value is exact, that error is known exactly."""
        if format is FLOAT32:
            return self
        most = self.most
        worst_rounding = np.minimum(format.rounding_error(magnitude(most)), most)
        error = self.error + np.where(self.error == 0, magnitude(format.round(self.size) - self.size), worst_rounding)
        return replace(self, error=np.where(most > format.largest, np.inf, error))


def magnitude(value: Array) -> Array:
    size = np.abs(value)
    return np.where(size < np.inf, size, 0.0)
