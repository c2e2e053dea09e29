"""Finds the rule for a bug by experiment.

The simplest rule that fits the cases run so far is tested on new ones, on both sides of each of its clauses. That goes
on until a rule stands or none is left. All cases come from one pool, and are known by their position in it.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.formats import Array
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.rule import Clause, Rule

# For each field, its value in every case of the pool. A list of lengths stands for its longest.
Columns = dict[str, Array]

_MOST_FIELDS = _MOST_CLAUSES = 4
_ROUNDS = 8
# Cases in the pool in which all fields differ at once.
_MIXED = 160
# New cases in each round: inside the rule, outside each clause, and around a rule that few cases meet.
_INSIDE, _OUTSIDE, _NEARBY = 10, 3, 64
_MODULI = (*(2**power for power in range(1, 13)), 3, 6, 12, 24, 48, 96)
_STEPS = (-1, 1, 8, 16, 48, 64)
# A plain clause costs 1, and a less likely form up to 1.3 more. Together they decide between rules that both fit.
# A rule that costs more than this has so much freedom that it would fit by accident.
_MOST_COST = 5.5


@dataclass(frozen=True)
class _Candidate:
    cost: float
    clause: Clause
    holds: Array  # on each case of the pool


def fit_rule(
    space: Space, case: Case, neighbours: list[Case], names: list[str], fails: Callable[[Case], bool | None]
) -> Rule | None:
    """Returns a rule over these fields that holds with the other fields as in `case`, if a simple one does."""
    has_list_knob = any(isinstance(value, list) for name in names for value in space.domains[name].named)
    if not 0 < len(names) <= _MOST_FIELDS or has_list_knob:
        return None
    rng = random.Random(0)
    pool = _pool(space, case, neighbours, names, rng)
    columns = {name: _column([space.size(other, name) for other in pool]) for name in names}
    verdicts: dict[int, bool | None] = {0: True}
    trials = rng.sample(range(1, len(pool)), min(8, len(pool) - 1))
    trials += [position for name in names for position in _with_one_change(columns, name)]
    trials += [position for position, other in enumerate(pool) if other in neighbours]
    rule: list[_Candidate] | None = None

    def reading_order(clause: Clause) -> tuple[int, bool, bool]:
        return names.index(clause.names[0]), bool(clause.modulus), clause.relation != ">"

    for _ in range(_ROUNDS):
        verdicts |= {position: fails(pool[position]) for position in dict.fromkeys(trials)}
        failing = [position for position, verdict in verdicts.items() if verdict]
        passing = [position for position, verdict in verdicts.items() if verdict is False]
        if rule and _inside(rule)[failing].all() and not _inside(rule)[passing].any():
            clauses = tuple(sorted((candidate.clause for candidate in rule), key=reading_order))
            return Rule(clauses, len(failing) + len(passing)) if _is_sharp(space, clauses, columns, passing) else None
        candidates = list(_candidates(columns, failing))
        if not (rule := _cheapest(candidates, passing)):
            return None
        trials = _trials(rule, candidates, columns, verdicts, rng)
    return None


def _column(values: list[Any]) -> Array:
    return np.array(values, np.int64 if all(map(is_integer, values)) else object)


def _pool(space: Space, case: Case, neighbours: list[Case], names: list[str], rng: random.Random) -> list[Case]:
    """Returns the case, and then many in which only these fields differ."""
    options = {name: _options(space, name, space.size(case, name), rng) for name in names}
    changes = [{name: space.size(neighbour, name) for name in names} for neighbour in neighbours]
    changes += [{name: value} for name in names for value in options[name]]
    for _ in range(_MIXED if len(names) > 1 else 0):
        mixed = {name: rng.choice(options[name]) for name in names}
        changes.append(mixed)
        first, second = rng.sample(names, 2)
        if is_integer(mixed[first]) and is_integer(mixed[second]):
            changes.append(mixed | {first: mixed[second] * rng.choice((1, 1, 2, 3)) + rng.choice((0, 0, 1, -1))})

    def key(other: Case) -> tuple[str, ...]:
        return tuple(str(space.size(other, name)) for name in names)

    sizes = [name for name in names if is_integer(space.size(case, name))]
    pool, most_cost = {key(case): case}, max(8 * space.op.cost(case), space.budget.experiment)
    for change in changes:
        other = space.changed(case, {name: space.with_size(case, name, value) for name, value in change.items()})
        # A size stays a size. That no window passes, say, is among the neighbours.
        if other and space.op.cost(other) <= most_cost and all(is_integer(space.size(other, name)) for name in sizes):
            pool.setdefault(key(other), other)
    return list(pool.values())


def _options(space: Space, name: str, own: Any, rng: random.Random) -> list[Any]:
    """Returns values to try for one field: sizes near its own, near multiples of that, and near tile edges."""
    domain = space.domains[name]
    if len(domain) <= 16 or not is_integer(own):
        return [domain[index] for index in range(min(len(domain), 16))]
    largest = max(4 * own, 2 * space.fields[name].usual)
    edges = [own, *(halves * max(own - 1, 1) // 2 for halves in range(3, 9))]
    # A modulus has to be tried above the size too, since all of its multiples below may pass for another reason.
    edges += [size for modulus in _MODULI for size in (modulus, (own // modulus + 1) * modulus) if size <= largest]
    sizes = [edge + step for edge in edges for step in (-1, 0, 1)] + [rng.randint(1, largest) for _ in range(16)]
    return list(dict.fromkeys(map(domain.clamp, [1, *sizes, *(own + step for step in _STEPS), *range(own, own + 32)])))


def _with_one_change(columns: Columns, name: str) -> list[int]:
    """Returns cases in which only this field differs: by one down, by a tile or so up, or by being another value."""
    column = columns[name]
    matches = [(values == values[0]) != (key == name) for key, values in columns.items()]
    positions = np.flatnonzero(np.all(matches, axis=0))
    if column.dtype == object or not len(positions):
        return list(map(int, positions[:3]))
    return [int(positions[np.abs(column[positions] - (column[0] + step)).argmin()]) for step in _STEPS]


def _candidates(columns: Columns, failing: list[int]) -> Iterator[_Candidate]:
    """Yields every clause that holds on all failing cases, and is as narrow as its form allows."""
    sizes = [name for name, values in columns.items() if values.dtype != object]
    clauses: list[tuple[float, Clause]] = []
    for name, values in columns.items():
        if name not in sizes:
            clauses.append((1.0, Clause((name,), None, "==", values[0])))
            clauses += [(1.1, Clause((name,), None, "!=", value)) for value in dict.fromkeys(values)]
    # The left sides, each with what it adds to a clause's cost.
    forms = [(0.0, Clause((name,))) for name in sizes] + [(0.6, Clause(pair)) for pair in combinations(sizes, 2)]
    forms += [(0.2, Clause((name,), other)) for name, other in permutations(sizes, 2) if columns[other].min() > 0]
    for name in sizes:
        own = int(columns[name][0])
        moduli = (*_MODULI, own - 1, own, int(np.gcd.reduce(columns[name][failing] - own)))
        forms += [(0.3 + rank / 1000, Clause((name,), modulus)) for rank, modulus in enumerate(moduli) if modulus > 1]
    for added, form in forms:
        values = form.left(columns)[failing]
        least, most = int(values.min()), int(values.max())
        if form.modulus:
            clauses += [(1.0 + added, replace(form, relation="!=", value=0)), (1.2 + added, replace(form, value=least))]
            added += 0.6
        elif len(form.names) == 1:
            clauses.append((1.2 + added, replace(form, value=least)))
        clauses.append((1.0 + added, replace(form, relation=">", value=least - 1)))
        clauses.append((1.4 + added, replace(form, relation="<=", value=most)))
    for name, other in permutations(sizes, 2):
        clauses += [(1.1, Clause((name,), None, relation, other=other)) for relation in (">", ">=", "==", "!=")]
    for cost, clause in clauses:
        holds = clause.holds(columns)
        if holds[failing].all() and not holds.all():
            yield _Candidate(cost, clause, holds)


def _inside(rule: list[_Candidate]) -> Array:
    return np.asarray(np.all([candidate.holds for candidate in rule], axis=0))


def _cheapest(candidates: list[_Candidate], passing: list[int]) -> list[_Candidate] | None:
    """Returns the cheapest clauses that between them exclude every passing case."""
    # A set of passing cases is an integer with one bit for each.
    by_excluded: dict[int, _Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.cost):
        excluded = sum(1 << bit for bit, position in enumerate(passing) if not candidate.holds[position])
        by_excluded.setdefault(excluded, candidate)
    best: list[_Candidate] | None = None
    best_cost = _MOST_COST

    def search(left: int, chosen: list[_Candidate], cost: float) -> None:
        nonlocal best, best_cost
        if not left:
            best, best_cost = chosen, cost
            return
        if len(chosen) == _MOST_CLAUSES:
            return
        first_left = left & -left
        for excluded, candidate in by_excluded.items():
            least_to_follow = 1 if left & ~excluded else 0
            if excluded & first_left and cost + candidate.cost + least_to_follow < best_cost:
                search(left & ~excluded, [*chosen, candidate], cost + candidate.cost)

    search((1 << len(passing)) - 1, [], 0.0)
    return best


def _trials(
    rule: list[_Candidate],
    candidates: list[_Candidate],
    columns: Columns,
    verdicts: dict[int, bool | None],
    rng: random.Random,
) -> list[int]:
    """Returns the untried cases that are most likely to refute a rule."""

    def untried(wanted: Array) -> list[int]:
        return [int(position) for position in np.flatnonzero(wanted) if position not in verdicts]

    inside, trials = untried(_inside(rule)), list[int]()
    # First come those that would refute the most of the narrower rules that also fit so far.
    narrower = np.array([candidate.holds for candidate in candidates])
    likeness = narrower.sum(0)  # to the failing cases
    while inside and len(trials) < _INSIDE // 2 and (refuted := (~narrower[:, inside]).sum(0)).any():
        trials.append(inside[refuted.argmax()])
        narrower = narrower[narrower[:, trials[-1]]]
    trials += rng.sample(inside, min(len(inside), _INSIDE - len(trials)))
    for tested in rule:
        others_hold = np.all([other.holds for other in rule if other is not tested], axis=0)
        outside, clause = untried(others_hold & ~tested.holds), tested.clause
        if is_integer(clause.value) and (left := clause.left(columns)).dtype != object:
            trials += sorted(outside, key=lambda position: abs(left[position] - clause.value))[:2]
            trials += sorted(outside, key=lambda position: -columns[clause.names[0]][position])[:2]
        trials += sorted(outside, key=lambda position: -likeness[position])[:2]
        trials += rng.sample(outside, min(len(outside), _OUTSIDE))
    # A rule that few cases meet is hardly tested from within. If the bug comes back, it is most likely nearby.
    if _inside(rule).sum() < _INSIDE:
        distance = sum(abs(values - values[0]) for values in columns.values() if values.dtype != object)
        distances = np.broadcast_to(distance, likeness.shape)
        trials += sorted(untried(~_inside(rule)), key=lambda position: distances[position])[:_NEARBY]
    return trials


def _is_sharp(space: Space, clauses: tuple[Clause, ...], columns: Columns, passing: list[int]) -> bool:
    """Whether the size just past each limit was seen to pass. If not, the true limit may lie anywhere between."""
    for clause in clauses:
        if clause.relation in (">", "<=") and not (clause.modulus or clause.other or clause.names[1:]):
            domain = space.domains[clause.names[0]]
            next_size = domain.floor(clause.value) if clause.relation == ">" else domain.ceil(clause.value + 1)
            if next_size not in clause.left(columns)[passing]:
                return False
    return True
