"""The two sides of a sum of products, for every op that has one."""

from dataclasses import dataclass

import numpy as np

from tilefuzz.core.formats import FLOAT16, INT8, Array, Format
from tilefuzz.strategies.values.logits import Tokens, edges
from tilefuzz.strategies.values.noise import Noise

# Rows made at once, in elements, so that a matrix of 200 million needs no temporaries of its own size.
_CHUNK = 2**22


@dataclass(frozen=True)
class Factors:
    """Makes the two sides. Each is [line term]: a line of one side meets a line of the other, term by term."""

    recipe: str
    noise: Noise

    def left(self, name: str, lines: Array, terms: int, format: Format) -> Array:
        return self._side(name, lines, terms, format, 1.0, is_left=True)

    def right(self, name: str, lines: Array, terms: int, format: Format, gain: float = 1.0) -> Array:
        return self._side(name, lines, terms, format, gain, is_left=False)

    def _side(self, name: str, lines: Array, terms: int, format: Format, gain: float, *, is_left: bool) -> Array:
        stored = np.empty((len(lines), terms), format.dtype)
        step = max(1, _CHUNK // max(terms, 1))
        for start in range(0, len(lines), step):
            values = self._values(name, lines[start : start + step], terms, format, is_left)
            stored[start : start + step] = format.encode(values * np.float32(gain))
        return stored

    def _values(self, name: str, lines: Array, terms: int, format: Format, is_left: bool) -> Array:
        recipe, noise = self.recipe, self.noise
        x = noise.normal(name, lines, terms)
        if recipe == "ones":
            return np.ones_like(x)
        if recipe == "integers":  # the answer is exact, so one lost term among thousands shows
            return np.asarray(np.rint(2 * x))
        if recipe == "extremes":
            # The whole range of an 8-bit format. int8 is not symmetric, and pairs of products overflow int16.
            largest = 128.0 if format is INT8 else min(format.largest, 2.0**15)
            return np.where(np.abs(x) < 0.5, x * largest, np.copysign(largest, x))
        if recipe == "spike" and is_left:
            tile = noise.option("tile", (16, 32, 64, 128))
            at = edges(noise, Tokens.of([terms] * len(lines)), None, tile)
            x = (np.arange(terms) == at[:, None]) * (4 + x)
        elif recipe == "flat":  # sums of one sign, where rounding errors pile up
            x = 1.5 + x / 8
        elif recipe == "cancel" and terms > 2:
            # The first and the last product cancel, and a narrow accumulator loses the others with them.
            x[:, 0] = 64
            x[:, -1] = 64 if is_left else -64
        elif recipe == "huge" and is_left:
            x = (4 + x / 2) * (FLOAT16.largest / 16)
        elif recipe == "tiny" and is_left:
            zero_blocks = noise.below("zeros", 3, lines, np.arange(terms) // 32) == 0
            x = np.ldexp(x * ~zero_blocks, min(format.min_exponent, -3) + noise.option("depth", (-2, 3, 12)))
        elif recipe == "wild":
            max_exponent = 20 if format.largest > 2**20 else 4
            x = np.ldexp(x, noise.below(f"{name} lines", 2 * max_exponent + 1, lines, 1) - max_exponent)
        return x * 16 if format is INT8 else x

    def exponents(self, name: str, *axes: int) -> Array:
        """Returns the exponents of scales that differ from their neighbours, for "wild" by many orders of magnitude."""
        max_exponent = {"ones": 0, "integers": 2, "wild": 20}.get(self.recipe, 5)
        return self.noise.below(name, 2 * max_exponent + 1, *axes) - max_exponent

    def scales(self, name: str, *axes: int) -> Array:
        """Returns float32 scales, which are powers of two where the answer is meant to be exact."""
        fractions = np.ones(axes, np.float32)
        if self.recipe not in ("ones", "integers", "extremes"):
            fractions = self.noise.normal(f"{name} fraction", *axes)
            fractions = np.copysign(1 + np.abs(fractions) / 4, fractions + 1)
        scales: Array = np.ldexp(fractions, self.exponents(name, *axes)).astype(np.float32)
        return scales
