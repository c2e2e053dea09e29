"""Random values that depend on a seed and on their own coordinates, and on nothing else.

A smaller shape therefore keeps the same data, which keeps a failure alive while it shrinks. Only integer
arithmetic and exactly rounded float operations are used, so every machine makes the same bits.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np

from tilefuzz.core.formats import Array

T = TypeVar("T")

# An axis is its size, or an array of coordinates.
Axis = int | Array


def _constants(*numbers: int) -> tuple[Array, ...]:
    """Returns each number as an array without axes, which numpy need not convert on every use."""
    return tuple(np.array(number, np.uint32) for number in numbers)


_AXIS_STEPS = _constants(0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1, 0xD3A2646D, 0xFD7046C5, 0xB55A4F09)
_MIXING_ROUNDS = _constants(16, 0x7FEB352D), _constants(15, 0x846CA68B)


@cache
def _normal_table() -> Array:
    """Returns 65,536 nearly normal values, each a sum of twelve uniform ones."""
    words = np.random.PCG64(0).random_raw(3 * 2**16).astype("<u8").view("<u2")
    total = words.reshape(-1, 12).sum(axis=1, dtype=np.int64)
    # The low bits come from the index, so that float32 values use their whole significand.
    table: Array = ((total - 6 * 2**16 + np.arange(2**16) % 251 / 251) / 2**16).astype(np.float32)
    return table


@dataclass(frozen=True)
class Noise:
    """Streams with different names are independent."""

    seed: int

    def _start(self, name: str) -> int:
        return zlib.crc32(f"{name} {self.seed}".encode())

    def bits(self, name: str, *axes: Axis) -> Array:
        """Returns 32 random bits for each combination of coordinates along these axes."""
        mixed: Array = np.array(self._start(name), np.uint32)
        for axis, step in zip(axes, _AXIS_STEPS, strict=False):
            coordinates = np.arange(axis, dtype=np.uint32) if isinstance(axis, int) else axis.astype(np.uint32)
            mixed = mixed[..., None] + coordinates * step
        for shift, factor in _MIXING_ROUNDS:
            mixed ^= mixed >> shift
            mixed *= factor
        return mixed

    def normal(self, name: str, *axes: Axis) -> Array:
        return _normal_table().take(self.bits(name, *axes) >> 16)

    def below(self, name: str, limit: int | Array, *axes: Axis) -> Array:
        numbers = (self.bits(name, *axes) >> 8).astype(np.int64)
        remainders: Array = numbers - numbers // limit * limit  # numpy's % is several times slower
        return remainders

    def option(self, name: str, options: Sequence[T]) -> T:
        """Returns one option for the whole case. Seed 0, where shrinking ends, takes the first."""
        return options[(self._start(name) * 0x9E3779B1 >> 20) % len(options) if self.seed else 0]
