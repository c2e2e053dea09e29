"""Suggests the `where` that keeps clear of a kernel's own assertion, from the cases that it took and refused."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilefuzz.core.domain import Domain
from tilefuzz.core.op import EXAMPLE
from tilefuzz.fuzz.reporting.case_text import value_text
from tilefuzz.fuzz.reporting.declaration_text import domain_text

if TYPE_CHECKING:
    from tilefuzz.fuzz.reporting.results import TargetRun

Fields = Mapping[str, Any]
_POWERS = [2**power for power in range(19)]
_MOST_FIELDS = 4


class _Restriction(NamedTuple):
    field: str
    text: str  # its value in `where`
    allows: Callable[[Fields], bool]


def refusal_advice(run: "TargetRun", line: str) -> str:
    if where := suggested_where(run, line):
        return f"to draw only what it takes, add {where}" + ("" if run.accepted else ". That is a guess, as none ran")
    smallest = min(run.refused[line], key=run.space.op.cost)
    sizes = " ".join(f"{name}={value_text(smallest[name])}" for name in _sizes(run))
    return f"such as {sizes}. Narrow the sizes with where=, or give a rule with requires="


def suggested_where(run: "TargetRun", line: str) -> str | None:
    """Returns a `where` that allows every case which ran and none that this line refused, if there is a plain one."""
    taken, refused = [*run.accepted, run.space.op.presets[EXAMPLE]], run.refused[line]
    written = sorted({int(number) for number in re.findall(r"\b[1-9]\d{0,5}\b", line.partition(": ")[2])} - {1})
    candidates = [
        restriction
        for name in _sizes(run)
        for restriction in _restrictions(run, name, written, taken)
        if all(restriction.allows(case) for case in taken if name in case)
    ]
    chosen: list[_Restriction] = []
    while left := _allowed(refused, chosen):
        unused = [
            restriction for restriction in candidates if all(restriction.field != other.field for other in chosen)
        ]
        best = min(unused, key=lambda restriction: len(_allowed(left, [restriction])), default=None)
        if best is None or len(chosen) == _MOST_FIELDS or len(_allowed(left, [best])) == len(left):
            return None
        chosen.append(best)
    # The greedy choice is the narrowest, so each is swapped for the widest that still does.
    for restriction in list(chosen):
        chosen.remove(restriction)
        if left := _allowed(refused, chosen):
            chosen.append(
                next(other for other in candidates if other.field == restriction.field and not _allowed(left, [other]))
            )
    return "where={" + ", ".join(f'"{restriction.field}": {restriction.text}' for restriction in chosen) + "}"


def _sizes(run: "TargetRun") -> list[str]:
    return list(run.space.op.presets[EXAMPLE])


def _allowed(cases: Sequence[Fields], restrictions: Sequence[_Restriction]) -> list[Fields]:
    return [case for case in cases if all(restriction.allows(case) for restriction in restrictions)]


def _restrictions(run: "TargetRun", name: str, written: list[int], taken: Sequence[Fields]) -> Iterator[_Restriction]:
    """Yields the ways to restrict one size, the widest first. The numbers `written` in the assertion lead."""
    domain = run.space.domains[name]
    last = domain.numbers[-1]
    domains: list[Sequence[int]] = []
    for numbers in (written, _POWERS[1:]):
        domains += [range(number, last + 1, number) for number in numbers]
        domains += [range(1, number + extra) for number in reversed(numbers) for extra in (1, 0)]
        domains += [range(number + extra, last + 1) for number in numbers for extra in (0, 1)]
    domains.append(_POWERS)
    for allowed in (domain & Domain.of(values) for values in domains if values):
        yield _Restriction(name, domain_text(allowed), lambda case, allowed=allowed: case[name] in allowed)  # type: ignore[misc]
    for other in _sizes(run)[: _sizes(run).index(name)]:
        yield _Restriction(name, f'"{other}"', lambda case, other=other: case[name] == case[other])  # type: ignore[misc]
    seen = Domain.of(case[name] for case in taken)
    if len(seen) <= _MOST_FIELDS:
        yield _Restriction(name, domain_text(seen), lambda case: case[name] in seen)
