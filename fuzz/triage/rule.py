"""A simple rule for when a bug shows, such as `cols > 32 and cols % 32 != 0`."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

from tilefuzz.core.domain import is_integer

_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<=": operator.le,
}  # fmt: skip


@dataclass(frozen=True)
class Clause:
    """A product of fields, perhaps modulo a number or a field, compared with a value or with a field."""

    names: tuple[str, ...]
    modulus: int | str | None = None
    relation: str = "=="
    value: Any = None
    other: str | None = None

    def left(self, values: Mapping[str, Any]) -> Any:
        """Evaluates the left side, on one case or on columns of cases."""
        left = values[self.names[0]] if len(self.names) == 1 else math.prod(values[name] for name in self.names)
        return left % values.get(str(self.modulus), self.modulus) if self.modulus else left

    def holds(self, values: Mapping[str, Any]) -> Any:
        return _RELATIONS[self.relation](self.left(values), values[self.other] if self.other else self.value)

    def __str__(self) -> str:
        product = " * ".join(self.names)
        left = f"{product} % {self.modulus}" if self.modulus else product
        return f"{left} {self.relation} {self.other or self.value}"


@dataclass(frozen=True)
class Rule:
    """Clauses that all hold where the bug shows."""

    clauses: tuple[Clause, ...]
    cases: int  # that were run, and that it told apart without a miss

    def excludes(self, case: Mapping[str, Any]) -> bool:
        """Whether the rule says that a case passes."""
        return self.holds(case) is False

    def holds(self, case: Mapping[str, Any]) -> bool | None:
        """Whether all clauses hold for some sequence of a case. None if one cannot be evaluated, as for no window."""
        lists = {name: case[name] for name in self.names if isinstance(case[name], list)}
        for position in range(max(map(len, lists.values()), default=1)):
            values = {**case, **{name: lengths[position % len(lengths)] for name, lengths in lists.items()}}
            try:
                if all(clause.holds(values) for clause in self.clauses):
                    return True
            except (TypeError, ZeroDivisionError):
                return None
        return False

    @property
    def names(self) -> set[str]:
        """The fields that it mentions."""
        mentioned = (name for clause in self.clauses for name in (*clause.names, clause.modulus, clause.other))
        return {name for name in mentioned if isinstance(name, str)}

    def __str__(self) -> str:
        return " and ".join(map(str, self.clauses))

    def to_json(self) -> dict[str, Any]:
        return {"clauses": [astuple(clause) for clause in self.clauses], "cases": self.cases}

    @staticmethod
    def from_json(record: Any, case: Mapping[str, Any]) -> "Rule":
        """Reads a saved rule. Raises KeyError, TypeError or ValueError unless it is one, and fits its case."""
        clauses = tuple(Clause(tuple(names), *rest) for names, *rest in record["clauses"])
        rule = Rule(clauses, record["cases"])
        if rule.excludes(case) or not is_integer(rule.cases):
            raise ValueError
        return rule
