"""Builds a case from the options of `tilefuzz export`."""

from dataclasses import dataclass
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.constraints import SumsTo
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.space import Space
from tilefuzz.fuzz.reporting.case_text import value_text


@dataclass(frozen=True)
class NewCase:
    """The options that choose a new case."""

    preset: str | None
    fields: dict[str, Any]
    optional: list[str]

    def case(self, op: Op, also_optional: tuple[str, ...]) -> Case:
        """Returns the valid case that has the given fields. Raises UsageError if there is none."""
        if self.preset is not None and self.preset not in op.presets:
            raise unknown(f"preset of {op.name}", self.preset, op.presets)
        preset = op.presets.get(self.preset or "", {})
        space = Space.for_fields(op, [*self.optional, *also_optional], {**preset, **self.fields})
        given: dict[str, Any] = {}
        for name, written in self.fields.items():
            if isinstance(written, range):
                raise UsageError(f"--set {name} takes values, not a range.")
            field, values = space.field(name), [item for value in written for item in _listed(value)]
            if not field.per and len(values) != 1:
                raise UsageError(f"--set {name} takes one value, not {len(values)}.")
            checked = [field.domain([value])[0] for value in values]
            given[name] = checked if field.per else checked[0]
        wanted = {"values": "normal", "poison": "nan", **preset, **given}
        for name, field in space.fields.items():
            if name in given and isinstance(field.per, str):
                wanted[field.per] = given.get(field.per, len(given[name]))
                wanted[name] = given[name] = given[name] * (wanted[field.per] if len(given[name]) == 1 else 1)
        for constraint in op.constraints:
            if isinstance(constraint, SumsTo):
                _share_out(wanted, constraint, count=str(space.fields[constraint.parts].per))
        # Pinning the given fields makes the others give way to the op's constraints.
        case = space.where(given).nearest_valid(wanted)
        if changed := [name for name in given if case is None or case[name] != given[name]]:
            constraints = "".join(f"; {constraint.text}" for constraint in op.constraints)
            listed = " ".join(f"{name}={value_text(given[name])}" for name in changed)
            raise UsageError(f"{listed} does not fit the other fields. A list needs one item for each{constraints}.")
        assert case is not None
        return case


def _share_out(wanted: dict[str, Any], constraint: SumsTo, count: str) -> None:
    """Fills in whichever of a total, its parts and its unused end was left open."""
    parts, total, rest = constraint.parts, constraint.total, constraint.rest or ""
    if parts not in wanted:
        groups = wanted.get(count, 1)
        wanted[parts] = [(wanted.setdefault(total, groups) - wanted.get(rest, 0)) // groups] * groups
    elif total in wanted:
        wanted.setdefault(rest, wanted[total] - sum(wanted[parts]))
    else:
        wanted[total] = sum(wanted[parts]) + wanted.get(rest, 0)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
