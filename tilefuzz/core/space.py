"""The cases that a target accepts: an op, its optional arguments, and a domain for each field."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

from tilefuzz.core.budget import DEFAULT_BUDGET, Budget
from tilefuzz.core.case import Case
from tilefuzz.core.constraints import Constraint, make_room
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import Field, Purpose, Role, knob
from tilefuzz.core.large_index import elements_before
from tilefuzz.core.op import Fields, Op
from tilefuzz.core.recipes import Trait, has_trait

MOST_SEQUENCES = 2**20
# One constraint's repair may undo another's, so they are applied in turn, up to this many times.
_REPAIR_ROUNDS = 3
_AS_GOOD_AS_UNLIMITED = 2**24


@dataclass(frozen=True)
class Space:
    """The engine finds fields here by their role or purpose, so that it never needs their names."""

    op: Op
    optional: tuple[str, ...]
    fields: Mapping[str, Field]
    domains: Mapping[str, Domain]
    budget: Budget = DEFAULT_BUDGET

    @staticmethod
    def of(op: Op, optional: Iterable[str] = (), knobs: Mapping[str, Domain] | None = None) -> "Space":
        """Returns the default space of an op, with these optional arguments and knobs."""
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
        """Returns the default space with these optional arguments, those of these fields, and all that they need."""
        named = [*optional, *(field.needs for field in op.fields if field.needs and field.name in fields)]
        needed = [argument.needs for argument in op.arguments if argument.needs and argument.name in named]
        return Space.of(op, named + needed)

    def field(self, name: str) -> Field:
        """Returns the field that a user named. Raises UsageError if there is none."""
        if name in self.fields:
            return self.fields[name]
        for field in self.op.fields:
            if field.name == name:
                raise UsageError(f"the field {name} exists only if the kernel takes the argument {field.needs}.")
        raise unknown(f"{self.op.name} field", name, self.fields)

    def named(self, *roles: Role) -> list[str]:
        """Returns the names of the fields that have one of these roles."""
        return [name for name, field in self.fields.items() if field.role in roles]

    @cached_property
    def knobs(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.type == "knob"]

    @cached_property
    def structure(self) -> list[str]:
        """The names of all fields but those that only decide the numbers in the tensors."""
        return self.named(Role.SHAPE, Role.SETTING, Role.ARRANGEMENT)

    @cached_property
    def dtype_field(self) -> str:
        return self.op.field_for(Purpose.DTYPE).name

    @cached_property
    def recipe_field(self) -> str:
        return self.op.field_for(Purpose.RECIPE).name

    @cached_property
    def strides_field(self) -> str:
        return self.op.field_for(Purpose.STRIDES).name

    @cached_property
    def seed_field(self) -> str:
        return self.op.field_for(Purpose.SEED).name

    @property
    def seeds(self) -> Sequence[int]:
        return self.domains[self.seed_field].numbers

    def recipes(self, *traits: Trait) -> list[str]:
        """Returns the recipes that have any of these traits, or all recipes if none is given. The simplest is first."""
        recipes = self.domains[self.recipe_field]
        return [recipe for recipe in recipes if not traits or any(has_trait(recipe, trait) for trait in traits)]

    @cached_property
    def ragged(self) -> list[str]:
        """The names of the fields that hold one length for each sequence of a batch."""
        return [name for name, field in self.fields.items() if isinstance(field.per, str) and not field.within]

    @cached_property
    def batch_field(self) -> str | None:
        """The name of the field that counts the sequences, if any field is ragged."""
        return str(self.fields[self.ragged[0]].per) if self.ragged else None

    def size(self, case: Fields, name: str) -> Any:
        """Returns the value of a field. A list of lengths stands for its longest."""
        return max(case[name]) if self.fields[name].per else case[name]

    def with_size(self, case: Fields, name: str, size: Any) -> Any:
        """Returns the value of a field with its `size` replaced. In a list, only the longest lengths change."""
        if not self.fields[name].per:
            return size
        longest = max(case[name])
        return [size if length == longest else length for length in case[name]]

    def only(self, case: Fields, sequences: Sequence[int]) -> dict[str, Any]:
        """Returns the case's values without its other sequences."""
        kept = {name: [case[name][sequence] for sequence in sequences] for name in self.ragged}
        return {**case, **kept, str(self.batch_field): len(sequences)}

    def changed(self, case: Fields, changes: Fields) -> Case | None:
        """Returns the valid case nearest to a changed one. A larger batch repeats the sequences that it had."""
        values = {**case, **changes}
        for name in self.ragged:
            values[name] = list(islice(cycle(values[name]), values[str(self.batch_field)]))
        return self.nearest_valid(values)

    def with_room_for(self, case: Fields, changes: Fields) -> Case | None:
        """Returns the valid case that has these values, with other sizes raised to hold them. None if there is none."""
        values = {**case, **changes}
        for name, field in self.fields.items():
            if isinstance(field.per, str) and name in changes:
                values[field.per] = len(changes[name])
        for name in self.ragged:
            values[name] = list(islice(cycle(values[name]), values[str(self.batch_field)]))
        values = self._clamped(values)
        for _ in range(_REPAIR_ROUNDS):  # a size that was raised may need room itself
            for constraint in self.op.constraints:
                make_room(constraint, values, self.domains, changes)
        valid = self.nearest_valid(values)
        return valid if valid and all(valid[name] == value for name, value in changes.items()) else None

    def with_values(self, case: Fields, recipe: str | None = None, seed: int | None = None) -> Case | None:
        """Returns the valid case nearest to one that has another recipe, another seed or both."""
        values = dict(case)
        if recipe is not None:
            values[self.recipe_field] = recipe
        if seed is not None:
            values[self.seed_field] = seed
        return self.nearest_valid(values)

    def where(self, given: Mapping[str, Any] | None, *, narrow: bool = False) -> "Space":
        """Returns this space with some domains replaced, or only narrowed. Raises UsageError if no case is left."""
        if given is not None and not isinstance(given, Mapping):
            raise UsageError(f"where must be a dict of field names and their values, not {given!r}.")
        domains = {name: self.field(name).domain(values) for name, values in (given or {}).items()}
        if narrow:
            for name, wanted in domains.items():
                domains[name] = self.domains[name] & wanted
                if not domains[name]:
                    raise NoValueLeft(f"no value of {name} is left: {wanted} lies outside {self.domains[name]}.")
        for name, field in self.fields.items():
            if field.follows in domains and name not in domains:
                followed = domains[field.follows]
                inside = followed & (self.domains[name] if narrow else Domain.of(range(1, 2**31)))
                domains[name] = inside or self.domains[name]
        space = replace(self, domains={**self.domains, **domains})
        space.simplest()
        # A stride for large indices that no case can have would otherwise be passed over in silence.
        for strides in filter(elements_before, space.domains[self.strides_field]):
            replace(space, domains={**space.domains, self.strides_field: Domain((strides,))}).simplest()
        return space

    def is_limited(self, name: str) -> bool:
        """Whether someone has given a size an end of their own, which the kernel may then rely on."""
        domain, most = self.domains[name], self.fields[name].most
        return bool(most and domain.numbers) and not most - domain.step < domain.numbers[-1] <= most

    def with_huge_tensors(self) -> "Space":
        """Returns this space with each large index as an unlisted value of `strides`, unless its axis is limited."""
        domain = self.domains[self.strides_field]
        huge = [
            strides
            for growth in self.op.large_indices
            for strides in growth.strides
            if not self.is_limited(growth.field) or self.domains[growth.field].numbers[-1] >= _AS_GOOD_AS_UNLIMITED
        ]
        unlisted = tuple(value for value in huge if value not in domain.named)
        return replace(self, domains={**self.domains, self.strides_field: replace(domain, unlisted=unlisted)})

    def within(self, budget: Budget) -> "Space":
        """Returns this space with a run's budget. Raises UsageError if even its smallest case costs too much."""
        budget.check(self.op, self.simplest(), "the smallest case in these domains")
        return replace(self, budget=budget)

    def nearest_valid(self, wanted: Fields) -> Case | None:
        """Returns the valid case closest to these values. Missing fields take their simplest value."""
        values = self._clamped(wanted)
        return None if self._repair(values) else Case(self.op.name, values, self.optional)

    def _repair(self, values: dict[str, Any]) -> Constraint | None:
        """Changes the values until all constraints hold. Returns a constraint that cannot be made to hold, if any."""
        last_changed = None
        for _ in range(_REPAIR_ROUNDS):
            last_changed = None
            for constraint in self.op.constraints:
                before = dict(values)
                if not constraint.repair(values, self.domains):
                    return constraint
                if values != before:
                    last_changed = constraint
            if not last_changed:
                break
        return last_changed

    def _clamped(self, wanted: Fields) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, field in self.fields.items():
            domain = self.domains[name]
            if field.per is None:
                values[name] = domain.clamp(wanted[name]) if name in wanted else domain[0]
                continue
            count = values[field.per] if isinstance(field.per, str) else field.per
            if count > MOST_SEQUENCES:
                raise UsageError(f"{field.per}={count} is past the limit of {MOST_SEQUENCES}. Choose less.")
            lengths = [domain.clamp(length) for length in wanted.get(name, ())[:count]]
            values[name] = lengths + [domain[0]] * (count - len(lengths))
        return values

    def simplest(self) -> Case:
        """Returns the case with the least value of every field. Raises UsageError if no case is valid."""
        values = self._clamped({})
        if constraint := self._repair(values):
            raise UsageError(f"no case fits these domains, because {constraint.text}. Widen one of them.")
        return Case(self.op.name, values, self.optional)

    def pinned_to(self, values: Fields) -> "Space":
        """Returns this space with each domain replaced by one case's values, which may lie outside it."""
        given = {name: values[name] if field.per else [values[name]] for name, field in self.fields.items()}
        return replace(self, domains={name: self.fields[name].domain(listed) for name, listed in given.items()})

    def outside(self, case: Fields) -> list[str]:
        """Returns the fields on which a case leaves this space."""
        nearest: Fields = self.nearest_valid(case) or {}
        return [name for name in self.fields if name in case and nearest.get(name) != case[name]]

    def rank(self, case: Case) -> tuple[int, ...]:
        """Returns a key that orders cases by simplicity: structure first, then contents."""
        ranks: list[int] = []
        for name in (*self.structure, *self.named(Role.CONTENT)):
            values = case[name] if self.fields[name].per else [case[name]]
            ranks.extend(self.domains[name].index(value) for value in values)
        return tuple(ranks)

    def not_tried(self) -> list[str]:
        """Returns the optional arguments and opt-in values that no case in this space has."""
        notes = [name for name in self.op.optional if name not in self.optional]
        for name, field in self.fields.items():
            if missing := [str(value) for value in field.opt_in if value not in self.domains[name]]:
                notes.append(f"{name}={','.join(missing)}")
        return notes


class NoValueLeft(UsageError):
    """Narrowing a domain left it empty."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem  # without the remedy, which suits only the command line

    def __str__(self) -> str:
        return f"{self.problem} Use --force-where to go outside a target's domain."
