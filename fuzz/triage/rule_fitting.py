"""Finds a fault's condition by experiment.

The simplest rule that fits the cases run so far is put to the test on new ones, on both sides of each of its clauses,
until it stands or none is left.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, permutations
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.formats import Array
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.rule import Clause, Condition
from tilefuzz.strategies.sampling.cases import CEILING

_MOST_FIELDS = _MOST_CLAUSES = 4
_ROUNDS, _MIXED = 8, 160
_INSIDE, _OUTSIDE, _NEARBY = 10, 3, 64  # new cases in each round: within the rule, outside each clause, and all around
_MODULI = (*(2**power for power in range(1, 13)), 3, 6, 12, 24, 48, 96)
_STEPS = (-1, 1, 8, 16, 48, 64)
# A rule that costs more than this would fit by accident.
_DEAREST = 5.5


@dataclass(frozen=True)
class _Candidate:
    cost: float
    clause: Clause
    holds: Array  # on each case of the pool


def fit(
    space: Space, case: Case, neighbours: list[Case], names: list[str], shows: Callable[[Case], bool | None]
) -> Condition | None:
    """Over these fields, with the others as in `case`."""
    has_list_knob = any(isinstance(each, list) for name in names for each in space.domains[name].named)
    if not 0 < len(names) <= _MOST_FIELDS or has_list_knob:
        return None
    rng = random.Random(0)
    pool = _pool(space, case, neighbours, names, rng)
    columns = {name: _column([_size(each, name) for each in pool]) for name in names}
    verdicts: dict[int, bool | None] = {0: True}
    trials = rng.sample(range(1, len(pool)), min(8, len(pool) - 1))
    trials += [at for name in names for at in _alone(columns, name)]
    trials += [at for at, each in enumerate(pool) if each in neighbours]
    rule: list[_Candidate] | None = None
    for _ in range(_ROUNDS):
        verdicts |= {at: shows(pool[at]) for at in dict.fromkeys(trials)}
        failing, passing = ([at for at, each in verdicts.items() if each is wanted] for wanted in (True, False))
        if rule and _inside(rule)[failing].all() and not _inside(rule)[passing].any():
            clauses = tuple(sorted((each.clause for each in rule), key=partial(_reading_order, names)))
            return Condition(clauses, len(failing) + len(passing)) if _is_sharp(space, rule, columns, passing) else None
        candidates = list(_candidates(columns, failing))
        if not (rule := _cheapest(candidates, passing)):
            return None
        trials = _trials(rule, candidates, columns, verdicts, rng)
    return None


def _reading_order(names: list[str], clause: Clause) -> tuple[int, bool, bool]:
    return names.index(clause.names[0]), bool(clause.modulus), clause.relation != ">"


def _size(case: Case, name: str) -> Any:
    return max(case[name]) if isinstance(case[name], list) else case[name]


def _column(values: list[Any]) -> Array:
    return np.array(values, np.int64 if all(map(is_integer, values)) else object)


def _pool(space: Space, case: Case, neighbours: list[Case], names: list[str], rng: random.Random) -> list[Case]:
    """The case first. A list of lengths keeps its shape, and only its longest change."""
    options = {name: _options(space, name, _size(case, name), rng) for name in names}
    sizes = [name for name in names if is_integer(_size(case, name))]
    changes = [{name: _size(each, name) for name in names} for each in neighbours]
    changes += [{name: value} for name in names for value in options[name]]
    for _ in range(_MIXED * (len(names) > 1)):
        changes.append(mixed := {name: rng.choice(options[name]) for name in names})
        a, b = rng.sample(names, 2)
        if is_integer(mixed[a]) and is_integer(mixed[b]):
            changes.append(mixed | {a: mixed[b] * rng.choice((1, 1, 2, 3)) + rng.choice((0, 0, 1, -1))})
    pool, most_work = (
        {tuple(str(_size(case, name)) for name in names): case},
        max(8 * space.op.cost(case), CEILING / 16),
    )
    for change in changes:
        for name in change.keys() & {name for name in names if space.fields[name].per}:
            change[name] = [change[name] if each == _size(case, name) else each for each in case[name]]
        if "batch" in change:
            change |= {name: change.get(name, case[name]) * change["batch"] for name in space.batched}
        other = space.nearest_valid({**case, **change})
        # A size stays a size. That no window passes, say, is among the neighbours.
        if other and space.op.cost(other) <= most_work and all(is_integer(_size(other, name)) for name in sizes):
            pool.setdefault(tuple(str(_size(other, name)) for name in names), other)
    return list(pool.values())


def _options(space: Space, name: str, own: Any, rng: random.Random) -> list[Any]:
    domain = space.domains[name]
    if len(domain) <= 16 or not is_integer(own):
        return [domain[at] for at in range(min(len(domain), 16))]
    reach = max(4 * own, 2 * space.fields[name].usual)
    edges = [
        own,
        *(halves * max(own - 1, 1) // 2 for halves in range(3, 9)),
        *(each for each in _MODULI if each <= reach),
    ]
    sizes = [edge + step for edge in edges for step in (-1, 0, 1)] + [rng.randint(1, reach) for _ in range(16)]
    return list(dict.fromkeys(map(domain.clamp, [1, *sizes, *(own + each for each in _STEPS), *range(own, own + 32)])))


def _alone(columns: dict[str, Array], name: str) -> list[int]:
    """The case with only this field changed: to the next size down, to sizes a tile or so up, or to other values."""
    column = columns[name]
    alone = np.flatnonzero(np.all([(each == each[0]) != (key == name) for key, each in columns.items()], axis=0))
    if column.dtype == object or not len(alone):
        return list(map(int, alone[:3]))
    wanted = [column[0] + step for step in _STEPS]
    return [int(alone[np.abs(column[alone] - size).argmin()]) for size in wanted]


def _candidates(columns: dict[str, Array], failing: list[int]) -> Iterator[_Candidate]:
    """Every clause that holds on all failing cases, and is as narrow as its form allows."""
    sizes = [name for name, each in columns.items() if each.dtype != object]
    clauses: list[tuple[float, Clause]] = []
    for name in (each for each in columns if each not in sizes):
        clauses += [(1.0, Clause((name,), None, "==", columns[name][0]))]
        clauses += [(1.1, Clause((name,), None, "!=", each)) for each in dict.fromkeys(columns[name])]
    forms = [(0.0, Clause((name,))) for name in sizes] + [(0.6, Clause(pair)) for pair in combinations(sizes, 2)]
    forms += [(0.2, Clause((a,), b)) for a, b in permutations(sizes, 2) if columns[b].min() > 0]
    for name in sizes:
        own = int(columns[name][0])
        moduli = (*_MODULI, own - 1, own, int(np.gcd.reduce(columns[name][failing] - own)))
        forms += [(0.3 + at / 1000, Clause((name,), each)) for at, each in enumerate(moduli) if each > 1]
    for extra, form in forms:
        values = form.left(columns)[failing]
        least, most = int(values.min()), int(values.max())
        if form.modulus:
            clauses += [(1.0 + extra, replace(form, relation="!=", value=0)), (1.2 + extra, replace(form, value=least))]
            extra += 0.6
        elif len(form.names) == 1:
            clauses.append((1.2 + extra, replace(form, value=least)))
        clauses.append((1.0 + extra, replace(form, relation=">", value=least - 1)))
        clauses.append((1.4 + extra, replace(form, relation="<=", value=most)))
    for a, b in permutations(sizes, 2):
        clauses += [(1.1, Clause((a,), None, relation, other=b)) for relation in (">", ">=", "==", "!=")]
    for cost, clause in clauses:
        holds = clause.holds(columns)
        if holds[failing].all() and not holds.all():
            yield _Candidate(cost, clause, holds)


def _inside(rule: list[_Candidate]) -> Array:
    return np.asarray(np.all([each.holds for each in rule], axis=0))


def _cheapest(candidates: list[_Candidate], passing: list[int]) -> list[_Candidate] | None:
    """The clauses that between them exclude every passing case."""
    by_excluded: dict[int, _Candidate] = {}
    for each in sorted(candidates, key=lambda each: each.cost):
        by_excluded.setdefault(sum(1 << bit for bit, at in enumerate(passing) if not each.holds[at]), each)
    best: list[_Candidate] | None = None
    best_cost = _DEAREST

    def search(left: int, chosen: list[_Candidate], cost: float) -> None:
        nonlocal best, best_cost
        if not left:
            best, best_cost = chosen, cost
            return
        for excluded, each in by_excluded.items() if len(chosen) < _MOST_CLAUSES else ():
            if excluded & left & -left and cost + each.cost + bool(left & ~excluded) < best_cost:
                search(left & ~excluded, [*chosen, each], cost + each.cost)

    search((1 << len(passing)) - 1, [], 0.0)
    return best


def _trials(
    rule: list[_Candidate], candidates: list[_Candidate], columns: dict[str, Array], run: dict[int, bool | None],
    rng: random.Random,
) -> list[int]:  # fmt: skip
    def new(wanted: Array) -> list[int]:
        return [int(at) for at in np.flatnonzero(wanted) if at not in run]

    inside, trials = new(_inside(rule)), list[int]()
    # First those that would refute the most of the narrower rules that also fit so far.
    rivals = np.array([each.holds for each in candidates])
    likeness = rivals.sum(0)  # to the failing cases
    while inside and len(trials) < _INSIDE // 2 and (refuted := (~rivals[:, inside]).sum(0)).any():
        trials.append(inside[refuted.argmax()])
        rivals = rivals[rivals[:, trials[-1]]]
    trials += rng.sample(inside, min(len(inside), _INSIDE - len(trials)))
    for one in rule:
        others = np.all([each.holds for each in rule if each is not one], axis=0)
        outside, clause = new(others & ~one.holds), one.clause
        if is_integer(clause.value) and (left := clause.left(columns)).dtype != object:
            trials += sorted(outside, key=lambda at: abs(left[at] - clause.value))[:2]
            trials += sorted(outside, key=lambda at: -columns[clause.names[0]][at])[:2]
        trials += sorted(outside, key=lambda at: -likeness[at])[:2]
        trials += rng.sample(outside, min(len(outside), _OUTSIDE))
    # A rule that few cases meet is hardly tested from within. If the fault comes back, it is most likely nearby.
    if _inside(rule).sum() < _INSIDE:
        sizes = [each for each in columns.values() if each.dtype != object]
        trials += sorted(new(~_inside(rule)), key=lambda at: sum(abs(each[at] - each[0]) for each in sizes))[:_NEARBY]
    return trials


def _is_sharp(space: Space, rule: list[_Candidate], columns: dict[str, Array], passing: list[int]) -> bool:
    """Whether the size just past each limit was seen to pass. If not, the true limit may lie anywhere between."""
    for clause in (each.clause for each in rule):
        if clause.relation in (">", "<=") and not (clause.modulus or clause.other or clause.names[1:]):
            domain = space.domains[clause.names[0]]
            next_size = domain.floor(clause.value) if clause.relation == ">" else domain.ceil(clause.value + 1)
            if next_size not in clause.left(columns)[passing]:
                return False
    return True
