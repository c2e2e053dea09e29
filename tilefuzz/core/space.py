"""The cases that a target accepts: an op, its optional arguments, and a domain for each field."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.constraints import Constraint
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import Field, Role, knob
from tilefuzz.core.large_index import LARGE_INDEX_STRIDES
from tilefuzz.core.op import Op

# The most work that one case may take; the oracle then needs a few gigabytes.
WORK_LIMIT = 2**29
MOST_SEQUENCES = 2**20


@dataclass(frozen=True)
class Space:
    op: Op
    optional: tuple[str, ...]
    fields: Mapping[str, Field]
    domains: Mapping[str, Domain]

    @staticmethod
    def of(op: Op, optional: Iterable[str] = (), knobs: Mapping[str, Domain] | None = None) -> "Space":
        """The default space of an op, with these optional arguments and knobs."""
        chosen = list(optional)
        for name in chosen:
            if name not in op.optional:
                raise unknown(f"optional argument of {op.name}", name, op.optional)
        for argument in op.arguments:
            if argument.name in chosen and argument.needs and argument.needs not in chosen:
                raise UsageError(f"{argument.name} needs the argument {argument.needs} as well.")
        fields = {field.name: field for field in op.fields if field.needs is None or field.needs in chosen}
        fields |= {name: knob(name, domain) for name, domain in (knobs or {}).items()}
        domains = {name: field.default for name, field in fields.items()}
        for argument_name, name, added in op.widens:
            if argument_name in chosen:
                domains[name] = Domain.of([*domains[name], *added])
        return Space(op, tuple(name for name in op.optional if name in chosen), fields, domains)

    @staticmethod
    def for_fields(op: Op, optional: Iterable[str], fields: Iterable[str]) -> "Space":
        """The default space with these optional arguments, those of these fields, and all that they need."""
        named = [*optional, *(field.needs for field in op.fields if field.needs and field.name in fields)]
        return Space.of(op, named + [each.needs for each in op.arguments if each.needs and each.name in named])

    @property
    def knobs(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.type == "knob"]

    def named(self, *roles: Role) -> list[str]:
        return [name for name, field in self.fields.items() if field.role in roles]

    @property
    def structure(self) -> list[str]:
        """Every field but the contents."""
        return self.named(Role.SHAPE, Role.SETTING, Role.ARRANGEMENT)

    @property
    def batched(self) -> list[str]:
        """The fields that hold one value for each sequence."""
        return [name for name, field in self.fields.items() if field.per == "batch"]

    def only(self, case: Case, sequences: Sequence[int]) -> dict[str, Any]:
        """The case's values without its other sequences."""
        kept = {name: [case[name][seq] for seq in sequences] for name in self.batched}
        return {**case, **kept, "batch": len(sequences)}

    def where(self, given: Mapping[str, Any] | None, *, narrow: bool = False) -> "Space":
        """This space with some domains replaced, or only narrowed."""
        if given is not None and not isinstance(given, Mapping):
            raise UsageError(f"where must be a dict of field names and their values, not {given!r}.")
        domains = {name: self.field(name).domain(values) for name, values in (given or {}).items()}
        if narrow:
            for name, wanted in domains.items():
                domains[name] = self.domains[name] & wanted
                if not domains[name]:
                    raise UsageError(
                        f"no value of {name} is left: {wanted} lies outside {self.domains[name]}. "
                        "Use --force-where to go outside a target's domain."
                    )
        for name, field in self.fields.items():
            if field.follows in domains and name not in domains:
                followed = domains[field.follows]
                inside = followed & (self.domains[name] if narrow else Domain.of(range(1, 2**31)))
                domains[name] = inside or self.domains[name]
        space = replace(self, domains={**self.domains, **domains})
        space.simplest()
        for strides in LARGE_INDEX_STRIDES.keys() & space.domains["strides"]:  # or it would be passed over in silence
            replace(space, domains={**space.domains, "strides": Domain((strides,))}).simplest()
        return space

    def field(self, name: str) -> Field:
        if name in self.fields:
            return self.fields[name]
        for field in self.op.fields:
            if field.name == name:
                raise UsageError(f"the field {name} exists only if the kernel takes the argument {field.needs}.")
        raise unknown(f"{self.op.name} field", name, self.fields)

    def nearest_valid(self, wanted: Mapping[str, Any]) -> Case | None:
        """The valid case closest to these values. Missing fields take their simplest value."""
        values = self._clamped(wanted)
        return None if self._repair(values) else Case(self.op.name, values, self.optional)

    def _repair(self, values: dict[str, Any]) -> Constraint | None:
        """Returns a rule that cannot be made to hold. One rule's repair may undo another's, hence the rounds."""
        unsettled = None
        for _ in range(3):
            unsettled = None
            for constraint in self.op.constraints:
                before = dict(values)
                if not constraint.repair(values, self.domains):
                    return constraint
                unsettled = constraint if values != before else unsettled
            if not unsettled:
                break
        return unsettled

    def _clamped(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, field in self.fields.items():
            domain = self.domains[name]
            if field.per is None:
                values[name] = domain.clamp(wanted.get(name, domain[0]))
                continue
            count = values[field.per] if isinstance(field.per, str) else field.per
            if count > MOST_SEQUENCES:
                raise UsageError(f"{field.per}={count} is past the limit of {MOST_SEQUENCES}. Choose less.")
            lengths = [domain.clamp(each) for each in wanted.get(name, ())[:count]]
            values[name] = lengths + [domain[0]] * (count - len(lengths))
        return values

    def simplest(self) -> Case:
        values = self._clamped({})
        if constraint := self._repair(values):
            raise UsageError(f"no case fits these domains, because {constraint.text}. Widen one of them.")
        case = Case(self.op.name, values, self.optional)
        refuse_if_too_large(self.op, case, "the smallest case in these domains")
        return case

    def pinned_to(self, values: Mapping[str, Any]) -> "Space":
        """This space, cut down to one case's values. They need be valid only, not inside its domains."""
        given = {name: values[name] if field.per else [values[name]] for name, field in self.fields.items()}
        return replace(self, domains={name: self.fields[name].domain(each) for name, each in given.items()})

    def outside(self, case: Mapping[str, Any]) -> list[str]:
        """The fields on which a case leaves this space."""
        settled: Mapping[str, Any] = self.nearest_valid(case) or {}
        return [name for name in self.fields if name in case and settled.get(name) != case[name]]

    def rank(self, case: Case) -> tuple[int, ...]:
        """Orders cases by simplicity: structure first, then contents."""
        ranks: list[int] = []
        for name in (*self.structure, *self.named(Role.CONTENT)):
            values = case[name] if self.fields[name].per else [case[name]]
            ranks.extend(self.domains[name].index(value) for value in values)
        return tuple(ranks)

    def not_tried(self) -> list[str]:
        """The optional arguments and opt-in values that no case in this space has."""
        notes = [name for name in self.op.optional if name not in self.optional]
        for name, field in self.fields.items():
            if missing := [str(value) for value in field.opt_in if value not in self.domains[name]]:
                notes.append(f"{name}={','.join(missing)}")
        return notes


def refuse_if_too_large(op: Op, case: Case, what: str) -> None:
    work = op.cost(case)
    if work > WORK_LIMIT:
        raise UsageError(
            f"{what} would touch about {work:.1e} elements, past the limit of {WORK_LIMIT:.1e}. Choose smaller sizes."
        )
