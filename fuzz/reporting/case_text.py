"""A case as text."""

import json
from collections.abc import Collection
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.field import TRITON_CONFIG
from tilefuzz.core.space import Space

_LONGEST_LIST = 12


def value_text(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    text = json.dumps(value[:_LONGEST_LIST], separators=(",", ":"))
    return f"{text[:-1]},… {len(value)} in all]" if len(value) > _LONGEST_LIST else text


def case_text(space: Space, case: Case, also: Collection[str] = ()) -> str:
    """Lists the fields that are not at their simplest, those that every finding shows, and those in `also`."""
    default = Space.of(space.op, space.optional)
    # The simplest value of another field can depend on these.
    given = {name: case[name] for name in (space.dtype_field, space.batch_field) if name}
    simplest = default.nearest_valid(given) or default.simplest()

    def is_shown(name: str) -> bool:
        if name == space.batch_field and case[name] > 1:
            return True
        if name == TRITON_CONFIG:  # which most kernels have no use for
            return name in also or bool(case[name])
        return space.fields[name].headline or name in also or name not in simplest or case[name] != simplest[name]

    return " ".join(f"{name}={value_text(case[name])}" for name in space.fields if is_shown(name))
