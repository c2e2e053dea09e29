"""Where a tensor's elements lie in memory, for each value of the `strides` field."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import LARGE_INDEX_STRIDES
from tilefuzz.core.op import Op

STYLES = ("contiguous", "misaligned", "padded_rows", "every_other", "transposed")
# For cotangents, as `sum()` and `sum(-1)` give them.
BROADCASTS = ("broadcast", "broadcast_rows")


@dataclass(frozen=True)
class Placement:
    """Where a tensor's elements lie, counted in elements from an aligned address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    span: int

    def view(self, buffer: Any, start: int, dtype: np.dtype[Any]) -> Array:
        """Returns the tensor inside `buffer`, where the aligned address is `start` bytes in."""
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, buffer, start + self.offset * dtype.itemsize, strides)


def style_for(op: Op, case: Case, name: str) -> str:
    """Returns the style of one tensor's strides.

    Seed 0 strides every tensor. Other seeds leave a third contiguous, so that strides differ.
    """
    if op.gradients and name in op.gradients.cotangents.values():
        return str(case["cotangent_strides"])
    style: str = "contiguous" if case["strides"] in LARGE_INDEX_STRIDES else case["strides"]
    if style != "contiguous" and case["seed"] and zlib.crc32(f"{case['seed']} {name}".encode()) % 3 == 0:
        return "contiguous"
    return style


@lru_cache(maxsize=1024)
def place(shape: tuple[int, ...], style: str) -> Placement:
    innermost_first = range(len(shape)) if style == "transposed" else reversed(range(len(shape)))
    strides = [0] * len(shape)
    span = 2 if style == "every_other" else 1
    for axis in innermost_first:
        if style == "broadcast" or (style == "broadcast_rows" and axis == len(shape) - 1):
            continue
        strides[axis] = span
        padding = 3 if style == "padded_rows" and axis == len(shape) - 1 else 0
        span *= max(shape[axis], 1) + padding
    offset = int(style == "misaligned")
    return Placement(shape, tuple(strides), offset, offset + span)
