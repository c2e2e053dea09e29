"""A small problem at the end of huge tensors, where offsets no longer fit 32 bits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilefuzz.core.domain import Domain

# Values of the `strides` field, and the elements that then lie before the problem.
LARGE_INDEX_STRIDES = {"past_int32": 2**31, "past_uint32": 2**32}


@dataclass(frozen=True)
class LargeIndex:
    """How an op's tensors grow: each that has the `axis` gets entries of zeros before its own.

    It is also a constraint across fields, which keeps entries so large that there need not be too many of them.
    """

    axis: str
    sizes: tuple[str, ...]  # the fields whose product is the elements in one entry
    least: int  # of that product
    shifted: str = ""  # an argument that holds indices along the axis

    @property
    def text(self) -> str:
        return f"huge tensors need {' · '.join(self.sizes)} of at least {self.least}"

    def skipped(self, case: Mapping[str, Any]) -> int:
        """Returns how many entries come before the problem's."""
        return int(-(-LARGE_INDEX_STRIDES.get(case["strides"], 0) // math.prod(case[name] for name in self.sizes)))

    def repair(self, values: dict[str, Any], domains: Mapping[str, Domain]) -> bool:
        if values["strides"] not in LARGE_INDEX_STRIDES:
            return True
        for name in self.sizes:
            needed = -(-self.least // math.prod(values[other] for other in self.sizes if other != name))
            if values[name] >= needed:
                return True
            values[name] = domains[name].ceil(needed) or domains[name].numbers[-1]
        return bool(math.prod(values[name] for name in self.sizes) >= self.least)
