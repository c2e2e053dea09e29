"""How a user describes one tensor of their own op."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import FLOAT8S, WIDE_FLOATS, dtype_name

_WHOLE_RANGES = {f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 32, 64)} | {"bool": range(2)}
# The most axes that values can be drawn for.
MOST_AXES = 5
_FACTOR = r"([A-Za-z_]\w*|[1-9]\d{0,5})"
_AXIS = re.compile(rf"{_FACTOR}([*+]{_FACTOR})*", re.ASCII)


@dataclass(frozen=True)
class Tensor:
    """An argument that is more than its axes.

    Attributes:
        axes: names separated by spaces. An axis may also be a sum of products, such as "3", "2*half" or "batch+1".
        dtype: a fixed dtype, which may be an integer one or "bool". Without it, the tensor is in the case's dtype.
        low: its least value.
        high: its greatest value. For integers this may be an axis, as for lengths.
        below: for integers, an axis that they index.
        positive: whether it holds only numbers above zero.
    """

    axes: str
    _: KW_ONLY
    dtype: str | None = None
    low: float | None = None
    high: float | str | None = None
    below: str | None = None
    positive: bool = False

    def __post_init__(self) -> None:
        axes = re.sub(r"\s*([*+])\s*", r"\1", self.axes).replace(",", " ").split() if isinstance(self.axes, str) else []
        if not 0 < len(axes) <= MOST_AXES or not all(map(_AXIS.fullmatch, axes)):
            raise UsageError(f'a tensor has 1 to {MOST_AXES} axes, written like "m n" or "m 2*n", not {self.axes!r}.')
        axis_limits = [limit for limit in (self.below, self.high) if isinstance(limit, str)]
        default_dtype = "int32" if axis_limits else None
        dtype = default_dtype if self.dtype is None else dtype_name(self.dtype)
        valid = (*WIDE_FLOATS, *FLOAT8S, *_WHOLE_RANGES)
        if dtype not in (None, *valid):
            raise unknown("dtype of a Tensor", self.dtype, valid)
        object.__setattr__(self, "axes", " ".join(axes))
        object.__setattr__(self, "dtype", dtype)
        if axis_limits and (dtype not in ("int32", "int64") or not all(map(_AXIS.fullmatch, axis_limits))):
            raise UsageError(f'only int32 and int64 are limited by an axis, as in below="vocab", unlike {self}.')
        if self.below is not None and (self.high is not None or not axis_limits):
            raise UsageError(f"below names an axis, and goes without high, unlike in {self}.")
        self._check_numbers()

    def _check_numbers(self) -> None:
        for name in ("low", "high"):
            if (value := getattr(self, name)) is None or (name == "high" and isinstance(value, str)):
                continue
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise UsageError(f"Tensor({name}={value!r}) must be a finite number.")
            object.__setattr__(self, name, int(value) if isinstance(value, numbers.Integral) else float(value))
            if self.is_whole and math.trunc(value) not in _WHOLE_RANGES[str(self.dtype)]:
                raise UsageError(f"{self.dtype} cannot hold {name}={value}. Choose a wider dtype.")
        low = -math.inf if self.low is None else self.low
        if self.is_whole and self.low is not None:
            low = math.ceil(self.low)
        if isinstance(self.high, int | float) and (low > self.high or (self.positive and self.high <= 0)):
            raise UsageError(f"no value fits {self}.")

    @property
    def is_whole(self) -> bool:
        return self.dtype in _WHOLE_RANGES

    @property
    def names(self) -> list[str]:
        """The sizes that it mentions."""
        limits = [limit for limit in (self.below, self.high) if isinstance(limit, str)]
        return re.findall(r"[A-Za-z_]\w*", " ".join([self.axes, *limits]))

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axis_size(axis, sizes) for axis in self.axes.split())


def axis_size(axis: str, sizes: Mapping[str, int]) -> int:
    terms = (term.split("*") for term in axis.split("+"))
    return sum(math.prod(int(factor) if factor.isdigit() else sizes[factor] for factor in term) for term in terms)
