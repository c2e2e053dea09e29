"""A case: the small record from which all of a kernel call's inputs follow."""

import json
from collections.abc import Iterable, Iterator, KeysView, Mapping
from functools import cached_property
from typing import Any

# A kernel call's arguments by name: numpy arrays and Python scalars.
Inputs = dict[str, Any]


class Case(Mapping[str, Any]):
    """Fields by name, such as `case["dtype"]`. Lengths are lists, with one entry per sequence.

    Attributes:
        op: the name of the operation.
        optional: the optional arguments that the call includes.
    """

    def __init__(self, op: str, fields: Mapping[str, Any], optional: Iterable[str] = ()) -> None:
        self.op = op
        self.optional = tuple(optional)
        self._fields = dict(fields)

    @cached_property
    def _key(self) -> str:
        return json.dumps([self.op, self.optional, self._fields], sort_keys=True)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            raise KeyError(f"{name!r} is not a field of this case. Valid: {', '.join(self._fields)}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def get(self, name: str, default: Any = None, /) -> Any:
        return self._fields.get(name, default)

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Case) else self._fields == other

    def __repr__(self) -> str:
        optional = f", optional={list(self.optional)}" if self.optional else ""
        return f"Case({self.op!r}, {self._fields}{optional})"


class OptionalCase(Case):
    """A case so large that a run tries it only if there is time and memory to spare."""
