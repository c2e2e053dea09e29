"""How a user describes one argument of their own op."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from tilefuzz.core.axes import Sizes, axis_names, axis_size, is_axis, split_axes
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import E8M0, FLOAT8_E4M3FNUZ, FLOAT8_E5M2FNUZ, FLOAT8S, WIDE_FLOATS, dtype_name

_FLOATS = (*WIDE_FLOATS, *FLOAT8S, FLOAT8_E4M3FNUZ.name, FLOAT8_E5M2FNUZ.name, E8M0.name)
WHOLE_RANGES = {
    **{f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(2**bits) for bits in (8, 32)},
    "bool": range(2),
}
# Formats of several numbers in one element, each with the dtype that holds them.
PACKED = {"float4_e2m1fn_x2": "uint8", "int4_x2": "uint8", "int4_x8": "int32"}
STRUCTURES = (
    "weights",
    "unit_rows",
    "probabilities",
    "signs",
    "zeros_and_ones",
    "additive_mask",
    "upper",
    "lower",
    "symmetric",
)
# The most axes that values can be drawn for.
MOST_AXES = 8


@dataclass(frozen=True)
class Tensor:
    """An argument that is more than its axes.

    Attributes:
        axes: names separated by spaces, or "" for none. An axis may be a formula, such as "2*half" or "cdiv(k,128)".
        dtype: a fixed dtype, which may be an integer one, "bool" or a packed format. Without it, the tensor is in the
            case's dtype. The axes of a packed format count the elements that hold it.
        low: its least value.
        high: its greatest value. For integers this may be an axis, as for lengths.
        below: for integers, an axis that they index.
        positive: whether it holds only numbers above zero.
        unique: whether the indices along its last axis are distinct.
        pad: the value, such as -1, that some of its integers have in place of an index.
        structure: for floats, one of `STRUCTURES`. "weights" are scaled down by the root of their fan-in.
    """

    axes: str
    _: KW_ONLY
    dtype: str | None = None
    low: float | None = None
    high: float | str | None = None
    below: str | None = None
    positive: bool = False
    unique: bool = False
    pad: int | None = None
    structure: str | None = None

    def __post_init__(self) -> None:
        axes = split_axes(self.axes) if isinstance(self.axes, str) else ["?"]
        if len(axes) > MOST_AXES or not all(map(is_axis, axes)):
            raise UsageError(
                f'a tensor has up to {MOST_AXES} axes, written like "m n" or "m cdiv(k,128)", not {self.axes!r}.'
            )
        object.__setattr__(self, "axes", " ".join(axes))
        for name in ("below", "high"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, " ".join(split_axes(getattr(self, name))))
        default_dtype = "int32" if self._axis_limits else None
        object.__setattr__(self, "dtype", default_dtype if self.dtype is None else dtype_name(self.dtype))
        if self.dtype not in (None, *(valid := (*_FLOATS, *WHOLE_RANGES, *PACKED))):
            raise unknown("dtype of a Tensor", self.dtype, valid)
        if self._axis_limits and (self.dtype not in ("int32", "int64") or not all(map(is_axis, self._axis_limits))):
            raise UsageError(f'only int32 and int64 are limited by an axis, as in below="vocab", unlike {self}.')
        if self.below is not None and (self.high is not None or not isinstance(self.below, str)):
            raise UsageError(f"below names an axis, and goes without high, unlike in {self}.")
        if self.unique and not (self.below and axes):
            raise UsageError(f"unique needs an axis, and the axis that it indexes as `below`, unlike in {self}.")
        if self.pad is not None and not (type(self.pad) is int and self.pad in WHOLE_RANGES.get(str(self.dtype), ())):
            raise UsageError(f"pad must be an integer that the tensor's dtype holds, unlike in {self}.")
        if self.structure is not None and (self.structure not in STRUCTURES or self.is_whole):
            raise unknown("structure of a Tensor of floats", self.structure, STRUCTURES)
        if self.structure in ("upper", "lower", "symmetric") and (
            len(axes) < 2 or (self.structure == "symmetric" and axes[-1] != axes[-2])
        ):
            raise UsageError(f"its last two axes make no such matrix, in {self}.")
        self._check_numbers()

    def _check_numbers(self) -> None:
        for name in ("low", "high"):
            if (value := getattr(self, name)) is None or (name == "high" and isinstance(value, str)):
                continue
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise UsageError(f"Tensor({name}={value!r}) must be a finite number.")
            object.__setattr__(self, name, int(value) if isinstance(value, numbers.Integral) else float(value))
            if self.is_whole and math.trunc(value) not in WHOLE_RANGES[str(self.held_as)]:
                raise UsageError(f"{self.dtype} cannot hold {name}={value}. Choose a wider dtype.")
        low = -math.inf if self.low is None else self.low
        if self.is_whole and self.low is not None:
            low = math.ceil(self.low)
        if isinstance(self.high, int | float) and (low > self.high or (self.positive and self.high <= 0)):
            raise UsageError(f"no value fits {self}.")

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"{type(self).__name__}({self.axes!r}{options})".replace("'", '"')

    @property
    def options(self) -> dict[str, Any]:
        """The attributes after `axes` that are not at their defaults."""
        given = {field.name: (getattr(self, field.name), field.default) for field in fields(self)[1:]}
        return {name: value for name, (value, default) in given.items() if value is not default}

    @property
    def held_as(self) -> str | None:
        """The dtype of its array."""
        return PACKED.get(str(self.dtype), self.dtype)

    @property
    def is_whole(self) -> bool:
        return self.held_as in WHOLE_RANGES

    @property
    def _axis_limits(self) -> list[str]:
        return [limit for limit in (self.below, self.high) if isinstance(limit, str)]

    @property
    def formulas(self) -> list[str]:
        """Its axes, and those that limit its values."""
        return [*self.axes.split(), *self._axis_limits]

    @property
    def names(self) -> list[str]:
        """The sizes that it mentions."""
        return [name for formula in self.formulas for name in axis_names(formula)]

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(axis_size(axis, sizes) for axis in self.axes.split())


@dataclass(frozen=True, kw_only=True, repr=False)
class Offsets(Tensor):
    """The cumulative lengths of ragged sequences, from 0 to `total`: `Offsets("seq", total="token")` is [seq + 1].

    The lengths are the field NAME_lengths. Unless it is `cumulative`, it holds those lengths themselves, as [seq].
    """

    total: str = ""
    cumulative: bool = True

    def __post_init__(self) -> None:
        if not all(str(axis).isidentifier() for axis in (self.count, self.total)) or self.count == self.total:
            raise UsageError(f'Offsets takes the names of two axes, as in Offsets("seq", total="token"), not {self}.')
        object.__setattr__(self, "axes", f"{self.count}+1" if self.cumulative else self.count)
        object.__setattr__(self, "dtype", self.dtype or "int32")
        super().__post_init__()

    @property
    def count(self) -> str:
        return str(self.axes).removesuffix("+1")

    @property
    def formulas(self) -> list[str]:
        return [self.axes, self.total]


@dataclass(frozen=True, repr=False)
class Lengths(Tensor):
    """One length for each sequence, as in `Lengths("seq", high="column*slot")`. They are the field of its name."""

    def __post_init__(self) -> None:
        if not (str(self.axes).isidentifier() and isinstance(self.high, str)):
            raise UsageError(f'Lengths takes one axis and its limit, as in Lengths("seq", high="key"), not {self}.')
        super().__post_init__()


@dataclass(frozen=True, kw_only=True, repr=False)
class BlockTable(Tensor):
    """The pages of each sequence: `BlockTable("seq column", below="page", lengths="seq_lens", page_size="slot")`.

    Attributes:
        lengths: the argument, a `Lengths`, that says how much of each row is in use. The rest names a dead page.
        page_size: the axis of a page's slots.
    """

    lengths: str = ""
    page_size: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.axes.split()) != 2 or not (self.below and self.lengths and is_axis(str(self.page_size))):
            example = 'BlockTable("seq column", below="page", lengths="seq_lens", page_size="slot")'
            raise UsageError(f"a table is written like {example}, not {self}.")

    @property
    def formulas(self) -> list[str]:
        return [*super().formulas, self.page_size]


@dataclass(frozen=True)
class Size:
    """A Python integer that is the size of an axis, or a formula of axes, such as `Size("heads*dim")`."""

    axis: str

    def __post_init__(self) -> None:
        if not (isinstance(self.axis, str) and is_axis(" ".join(split_axes(self.axis)))):
            raise UsageError(f'Size takes one axis, as in Size("n"), not {self.axis!r}.')
        object.__setattr__(self, "axis", split_axes(self.axis)[0])

    def __repr__(self) -> str:
        return f'Size("{self.axis}")'
