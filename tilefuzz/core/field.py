"""Fields: the named aspects of a case."""

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from tilefuzz.core.domain import Domain, is_integer
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import dtype_name

LARGEST_SIZE = 2**31 - 1
# An axis that may be longer than this is one that kernels split into many tiles.
_LONG = 1024
# Knobs that tilefuzz adds itself. With their dots, they cannot be the name of a kernel's own.
TRITON_CONFIG, TORCH_COMPILE = "triton.config", "torch.compile"


class Role(Enum):
    """What a field decides, and so what may change without recompiling a kernel."""

    SHAPE = auto()
    SETTING = auto()  # keeps shapes, but kernels are often specialised on it
    ARRANGEMENT = auto()  # where things lie inside the same tensors
    CONTENT = auto()  # the numbers inside them


class Purpose(Enum):
    """Marks the fields that mean the same in every op."""

    DTYPE = auto()
    STRIDES = auto()
    RECIPE = auto()
    POISON = auto()
    SEED = auto()


@dataclass(frozen=True, kw_only=True)
class Field:
    """One aspect of a case, with its valid values and hints for sampling them."""

    name: str
    about: str
    default: Domain
    role: Role
    purpose: Purpose | None = None
    # A choice is one of a closed set; the others take any number in range; a knob takes anything,
    # and a scalar of a user's op whatever JSON can hold.
    type: Literal["choice", "dtype", "size", "real", "knob", "scalar"] = "choice"
    opt_in: tuple[Any, ...] = ()  # valid, but tried only when `where` asks
    favour: tuple[Any, ...] = ()  # values that are drawn more often, once more for each mention
    needs: str | None = None  # the optional argument without which the field does not exist
    feature: bool = False  # switches on a code path of its own, so faults that share it are related
    headline: bool = False  # a finding shows it even at its simplest value
    crossed: bool = False  # coverage crosses it with the dtype, the recipe and the tail of the longest axis
    is_new: bool = False  # the first release lacked it, so a saved case without it has its simplest value
    is_long: bool = False  # an axis that is tried at the edges of every tile size
    most: int = 0  # the end of a size's domain, unless someone has given it one
    usual: int = 0  # most draws of a size stay within this
    popular: tuple[int, ...] = ()  # sizes that production uses
    tile: str | None = None  # the field whose multiples are this one's edges
    edges: tuple[str, ...] = ()  # more such fields, used only in drawing
    beyond: tuple[tuple[str, ...], ...] = ()  # products of fields that lengths must often exceed
    within: str | None = None  # the field that this one is drawn up to; a list is drawn as parts of it
    per: str | int | None = None  # makes the value a list, of this length or as long as that field says
    follows: str | None = None  # takes that field's `where` when it has none of its own

    def domain(self, given: object) -> Domain:
        """Returns the domain that a user wrote for this field: one value, a collection or a range."""
        if isinstance(given, range):
            given = Domain.of(given)
        if not isinstance(given, Domain):
            many = isinstance(given, Collection) and not isinstance(given, str)
            values = list(given) if many else [given]  # type: ignore[call-overload]
            given = Domain.of(self._value(value) for value in values)
        elif self.type in ("size", "knob", "scalar"):
            for value in (*given.named, *given.numbers[:1], *given.numbers[-1:]):
                self._value(value)
        else:
            given = Domain.of(self._value(value) for value in given)
        if not given:
            raise UsageError(f"the domain of {self.name} is empty. Its default is {self.default}.")
        # The field's own order says what is simplest, whatever order the user wrote.
        known = [value for value in (*self.default.named, *self.opt_in) if value in given.named]
        return Domain((*known, *(value for value in given.named if value not in known)), given.numbers)

    def _value(self, value: Any) -> Any:
        if self.name == TRITON_CONFIG and not (is_integer(value) and value >= 0):
            raise UsageError(f"{self.name} takes the numbers of configurations, counted from 0, not {value!r}.")
        if self.type == "knob":
            return value
        if self.type == "scalar":
            return self._scalar(value)
        if self.type == "dtype":
            value = dtype_name(value)
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            return self._number(value)
        valid = (*self.default.named, *self.opt_in)
        if value is None and "none" in valid:  # on the command line, that word is read as None
            return "none"
        if isinstance(value, str | bool | None) and value in valid:
            return valid[valid.index(value)]
        if self.type in ("size", "real"):
            raise UsageError(f"{self.name} takes numbers, not {value!r}. Its default is {self.default}.")
        raise unknown(self.name, value, (*self.default, *self.opt_in))

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, str | bool | None):
            return value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UsageError(f"{self.name} takes finite numbers, booleans, text or None, not {value!r}.")
        return int(value) if isinstance(value, numbers.Integral) else float(value)

    def _number(self, value: Any) -> Any:
        if self.type == "real":
            if not math.isfinite(value) or (value <= 0 and value not in self.opt_in):
                allowed = "".join(f" or {special}" for special in self.opt_in)
                raise UsageError(f"{self.name} must be a finite positive number{allowed}, not {value!r}.")
            return float(value)
        if self.type != "size":
            if isinstance(value, numbers.Integral) and int(value) in self.default:
                return int(value)
            raise unknown(self.name, value, (*self.default, *self.opt_in))
        least = min(valid for valid in (self.default.numbers[0], *self.opt_in) if is_integer(valid))
        least = least if isinstance(self.default.numbers, range) or self.most else min(least, 1)  # as `listed` has it
        if not isinstance(value, numbers.Integral) or not least <= int(value) <= LARGEST_SIZE:
            raise UsageError(f"{self.name} takes whole numbers from {least} to {LARGEST_SIZE}, not {value!r}.")
        return int(value)


def size(
    name: str, about: str, most: int, *, usual: int, least: int = 1, role: Role = Role.SHAPE, **more: Any
) -> Field:
    """Returns a field of whole numbers, which decides a shape unless it is given another `role`."""
    default = Domain.of(range(least, most + 1))
    is_long = most > _LONG and (least == 1 or "per" in more)  # a size that starts at 0 is padding
    return Field(
        name=name, about=about, default=default, type="size", usual=usual, role=role, most=most, is_long=is_long, **more
    )


def listed(name: str, about: str, sizes: tuple[int, ...], **more: Any) -> Field:
    """Returns a setting that is one of a few sizes by default, and may be given any other."""
    default = Domain.of(sizes)
    return Field(
        name=name, about=about, default=default, type="size", usual=max(sizes), role=Role.SETTING, headline=True, **more
    )


def choice(name: str, about: str, values: tuple[Any, ...], role: Role, **more: Any) -> Field:
    """Returns a field of a few values, which are given simplest first."""
    return Field(name=name, about=about, default=Domain.of(values), role=role, **more)


def knob(name: str, domain: Domain) -> Field:
    """Returns the field for a setting of the kernel's own."""
    usual = 0 if name == TRITON_CONFIG else 16  # which is no size
    return Field(name=name, about="a knob", default=domain, role=Role.SETTING, type="knob", usual=usual, feature=True)
