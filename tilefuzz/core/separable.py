"""The axes along which an op's results are independent, so that a large case can be judged on a sample of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Separable:
    """Each function takes a case.

    Attributes:
        sizes: returns the size of each such axis.
        part: also takes smaller sizes for some of those, and returns a case that costs what their sample does.
        elements: returns about how many its tensors hold in all.
        is_certain: if not, the axes are only candidates, and each is tried on the reference before it is sampled.
    """

    sizes: Callable[[_Fields], dict[str, int]]
    part: Callable[[_Fields, Mapping[str, int]], _Fields]
    elements: Callable[[_Fields], float]
    is_certain: bool = True

    @staticmethod
    def along(fields: Mapping[str, str], elements: Callable[[_Fields], float], is_certain: bool = True) -> "Separable":
        """Describes axes whose sizes are these fields."""
        return Separable(
            lambda case: {axis: case[field] for axis, field in fields.items()},
            lambda case, counts: {**case, **{fields[axis]: count for axis, count in counts.items()}},
            elements,
            is_certain,
        )
