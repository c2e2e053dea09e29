"""Tests a rule on new cases from the whole domain. A finding states it only if it predicts them all.

A rule is fitted near the smallest case. Elsewhere other values may hide the bug, or other sizes bring it on.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.field import Role
from tilefuzz.core.recipes import Trait
from tilefuzz.fuzz.triage.dedup.symptoms import same_symptom
from tilefuzz.fuzz.triage.experiments import Experiments, OutOfTime, ReproSteps
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.strategies.sampling.stream import stream

# The fields that are held at one value.
Held = dict[str, Any]

_DRAWN_CASES, _FEWEST_CASES, _FEWEST_FAILING = 400, 100, 10
_SECONDS = 6.0
# A rule that needs more fields held says too little to be worth reading.
_MOST_HELD = 4


@dataclass(frozen=True)
class CheckedRule:
    held: Held
    cases: int  # that it predicted, with no miss


class RuleChecker:
    """Tests a rule that mentions the fields in `names`, and `predicts` whether a case fails."""

    def __init__(
        self, experiments: Experiments, failing: FailingCase, names: Collection[str], predicts: Callable[[Case], bool]
    ) -> None:
        self._experiments, self._space, self._failing = experiments, experiments.space, failing
        self._names, self._predicts = names, predicts
        space = self._space
        # No size is ever held. A rule that is true at one size only is no rule.
        holdable = [space.recipe_field, space.dtype_field, *space.named(Role.CONTENT, Role.SETTING, Role.ARRANGEMENT)]
        self._holdable = [
            name
            for name in dict.fromkeys(holdable)
            if name not in (*names, space.seed_field) and not space.fields[name].per and len(space.domains[name]) > 1
        ]
        self._misses: list[Case] = []
        self._drawn = list(islice(stream(space, "rule", compiles=experiments.executor.runner.compiles), _DRAWN_CASES))

    def check(self) -> CheckedRule | None:
        """Returns what has to be held for the rule to be true, or None if it is not, or if time runs out."""
        space, own = self._space, dict(self._failing.case)
        recipes = [own[space.recipe_field], *space.recipes(Trait.TYPICAL), *space.recipes(Trait.AMPLIFYING)]
        with contextlib.suppress(OutOfTime), self._experiments.for_at_most(_SECONDS):
            for recipe in dict.fromkeys(recipes):
                values = own | {space.recipe_field: recipe}
                held: Held | None = {} if recipe == recipes[0] else {space.recipe_field: recipe}
                while held is not None and len(held) <= _MOST_HELD:
                    if isinstance(outcome := self._first_miss(held), int):
                        return CheckedRule(held, outcome) if outcome >= _FEWEST_CASES else None
                    self._misses.insert(0, outcome)
                    held = self._held_to_predict(outcome, held, values)
        return None

    def _fails(self, case: Case) -> bool | None:
        """Returns None if the case cannot run, or if another bug stops the call."""
        sought = self._failing.failure
        failures = self._experiments.failures(case, ReproSteps(only=sought))
        if failures is None:
            return None
        if any(same_symptom(sought, failure) for failure in failures):
            return True
        return None if any(failure.output is None for failure in failures) else False

    def _is_miss(self, case: Case) -> bool:
        return self._fails(case) not in (None, self._predicts(case))

    def _first_miss(self, held: Held) -> Case | int:
        """Returns a case that the rule gets wrong, or else how many it got right, if enough of those failed."""
        passing = failing = 0
        with contextlib.suppress(OutOfTime):
            for case in self._cases(held):
                fails = self._fails(case)
                if fails is not None and fails != self._predicts(case):
                    return case
                passing, failing = passing + (fails is False), failing + (fails is True)
        return passing + failing if failing >= _FEWEST_FAILING else 0

    def _cases(self, held: Held) -> Iterator[Case]:
        """Yields earlier misses, and then drawn cases. One outside the rule is now and then moved inside it."""
        space, rng, inside = self._space, random.Random(0), [self._failing.case]
        for drawn in (*self._misses, *self._drawn):
            if (case := self._with(drawn, held)) is None:
                continue
            if not self._predicts(case) and rng.random() < 1 / 2:
                # A recipe is held only so that the bug shows inside the rule. It must not hide the bug outside.
                case = space.with_values(case, drawn[space.recipe_field]) or case
            yield case
            if self._predicts(case):
                inside.append(case)
            elif self._names and rng.random() < 1 / 2:
                model = rng.choice(inside)
                changes = {name: model[name] for name in self._names}
                if (moved := space.changed(case, changes)) and (moved := self._with(moved, held)):
                    yield moved

    def _with(self, case: Case, held: Held) -> Case | None:
        changed = self._space.nearest_valid({**case, **held})
        if changed is None or any(changed[name] != value for name, value in held.items()):
            return None
        return changed if self._space.op.cost(changed) <= self._space.budget.large else None

    def _held_to_predict(self, miss: Case, held: Held, values: dict[str, Any]) -> Held | None:
        """Returns the held fields with the fewest more under which a miss is none, or None if there are no such."""

        kept: Held = {}

        def is_mended(more: Held) -> bool:
            case = self._with(miss, held | more | kept)
            return case is not None and not self._is_miss(case)

        more = {name: values[name] for name in self._holdable if name not in held and miss[name] != values[name]}
        if not self._predicts(miss):
            recipe = self._space.recipe_field
            more.pop(recipe, None)
            kept = {recipe: miss[recipe]}
        if not more or not is_mended(more):
            return None
        for name in reversed(list(more)):
            if is_mended(fewer := {key: value for key, value in more.items() if key != name}):
                more = fewer
        return held | more if more else None
