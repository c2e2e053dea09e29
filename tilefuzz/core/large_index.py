"""A small problem at the end of huge tensors, where offsets no longer fit 32 bits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilefuzz.core.domain import Domain

PAST_INT32 = "past_int32"
# Values of the `strides` field, and the elements that then lie before the problem.
_MARKS = {PAST_INT32: 2**31, "past_uint32": 2**32}


def elements_before(strides: str) -> int:
    """Returns how many elements a value of `strides` puts before the problem, which for most values is none."""
    return _MARKS.get(strides.partition(":")[0], 0)


@dataclass(frozen=True)
class LargeIndex:
    """One way in which an op's tensors grow: each that has the `axis` gets entries of zeros before its own.

    It is also a constraint across fields, which keeps entries so large that there need not be too many of them.

    Attributes:
        field: the size that limits the axis.
        sizes: the fields whose product is the elements in one entry, or a part of those.
        least: of that product.
        is_indexed: whether a kernel only reads the entries that it is told to. Otherwise it computes them all.
        measured: the tensor that must pass the mark, if not the one with the largest entries.
        shifted: the arguments that hold indices along the axis, or its size, each with its value for padding.
        slots: if those indices count slots, the field with the slots in an entry.
        repeated: the integers whose first entry is repeated instead, since zeros may mean nothing there.
        is_certain: if not, the oracle checks on each case that the zeros change no result.
        is_first: whether it is the op's first. The others have their axis in the value of `strides`.
    """

    axis: str
    field: str
    sizes: tuple[str, ...]
    least: int
    is_indexed: bool = False
    measured: str = ""
    shifted: tuple[tuple[str, int | None], ...] = ()
    slots: str = ""
    repeated: tuple[str, ...] = ()
    is_certain: bool = True
    is_first: bool = True

    @property
    def strides(self) -> tuple[str, ...]:
        """The values of `strides` that ask for it. The first is past int32."""
        return tuple(mark if self.is_first else f"{mark}:{self.axis}" for mark in _MARKS)

    @property
    def text(self) -> str:
        return f"huge tensors need {' · '.join(self.sizes)} of at least {self.least}" if self.least > 1 else ""

    def repair(self, values: dict[str, Any], domains: Mapping[str, Domain]) -> bool:
        if not elements_before(values["strides"]) or values["strides"] not in self.strides:
            return True
        for name in self.sizes:
            others = math.prod(max(values[other], 1) for other in self.sizes if other != name)
            needed = -(-self.least // others)
            if values[name] >= needed:
                return True
            values[name] = domains[name].ceil(needed) or domains[name].numbers[-1]
        return bool(math.prod(values[name] for name in self.sizes) >= self.least)
