"""What an oracle says about one output."""

from dataclasses import dataclass

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array, Format

EPSILON = FLOAT32.roundoff


@dataclass
class Expected:
    """float64 arrays of the output's shape.

    Attributes:
        value: the exact result. NaN asks for any non-finite value.
        bound: how far a sound kernel may be from it. Infinity accepts anything.
        size: the magnitude of the terms behind each element, against which a bound counts as wide.
        either_sign: whether an infinite value may come with the other sign.
    """

    value: Array
    bound: Array
    size: Array
    either_sign: bool = False

    @staticmethod
    def zeros(shape: tuple[int, ...]) -> "Expected":
        return Expected(np.zeros(shape), np.zeros(shape), np.zeros(shape))

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.value, self.bound, self.size

    def reshaped(self, shape: tuple[int, ...]) -> "Expected":
        value, bound, size = (array.reshape(shape) for array in self.arrays)
        return Expected(value, bound, size, self.either_sign)

    def rounded_to(self, format: Format) -> "Expected":
        """With room for rounding the result to nearest."""
        finite = np.nan_to_num(np.abs(self.value) + self.bound, nan=0.0, posinf=0.0)
        return Expected(self.value, self.bound + format.rounding_error(finite), self.size, self.either_sign)

    def is_vacuous(self, format: Format) -> bool:
        """Whether every bound is so wide that a plainly wrong answer would pass."""
        decisive = self.bound <= np.maximum(self.size / 4, 16 * format.underflow)
        return self.bound.size > 0 and not (decisive | (np.isnan(self.value) & (self.bound < np.inf))).any()
