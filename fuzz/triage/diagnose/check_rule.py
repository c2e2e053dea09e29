"""Tests a rule on new cases from the whole domain. A finding states it only if it predicts them all.

A rule is fitted near the smallest case. Elsewhere other values may hide the bug, or other sizes bring it on.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice, product
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.failure import Kind
from tilefuzz.core.field import Role
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.fuzz.reporting.case_text import value_text
from tilefuzz.fuzz.triage.dedup.symptoms import same_symptom
from tilefuzz.fuzz.triage.experiments import Experiments, OutOfTime, ReproSteps
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.strategies.sampling.stream import drawn_only

_DRAWN_CASES, _FEWEST_CASES, _FEWEST_FAILING = 256, 100, 10
_SECONDS = 6.0
# Larger cases take most of the time, and each crash takes a new worker. So only this many of either are run.
_MOST_SLOW_CASES = 24
# A rule that needs more fields held says too little to be worth reading.
_MOST_HELD = 4
_LEAST_LIMIT = 128
_OTHER_VALUES = 48
_CLEAR_RATIO = 3.0
# Multiples of every common tile, so that a size keeps its remainder.
_FAR_STEPS = (768, 3072, 12288, 24576, 196608)


@dataclass(frozen=True)
class Scope:
    """The cases of which a rule speaks.

    Attributes:
        held: the fields that have one value.
        up_to: the most for a size. A fixed error can fade into the bound as sums grow.
    """

    held: dict[str, Any] = field(default_factory=dict)
    up_to: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [f"{name}={value_text(value)}" for name, value in self.held.items()]
        return " ".join(parts + [f"{name}<={most}" for name, most in self.up_to.items()])

    def nearest(self, space: Space, case: Case) -> Case | None:
        """Returns a case with the held values, or None if that is invalid or too large."""
        changed = space.nearest_valid({**case, **self.held})
        if changed is None or any(changed[name] != value for name, value in self.held.items()):
            return None
        return None if any(_size(space, changed, name) > most for name, most in self.up_to.items()) else changed


def _size(space: Space, case: Case, name: str) -> int:
    return size if is_integer(size := space.size(case, name)) else 0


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
        self._drawn = list(
            islice(drawn_only(space, "rule", compiles=experiments.executor.runner.compiles), _DRAWN_CASES)
        )

    def check(self) -> tuple[Scope, int] | None:
        """Returns where the rule is true, and on how many cases it was. None if it is not, or if time runs out."""
        space, own = self._space, dict(self._failing.case)
        recipes = [own[space.recipe_field], *space.recipes(Trait.TYPICAL), *space.recipes(Trait.AMPLIFYING)]
        with contextlib.suppress(OutOfTime), self._experiments.for_at_most(_SECONDS):
            for recipe in dict.fromkeys(recipes):
                values = own | {space.recipe_field: recipe}
                scope: Scope | None = Scope({} if recipe == recipes[0] else {space.recipe_field: recipe})
                while scope is not None and len(scope.held) + len(scope.up_to) <= _MOST_HELD:
                    if isinstance(outcome := self._first_miss(scope), int):
                        return (scope, outcome) if outcome >= _FEWEST_CASES else None
                    self._misses.insert(0, outcome)
                    scope = self._with_more_held(scope, outcome, values) or self._with_a_limit(scope, outcome)
        return None

    def _fails(self, case: Case) -> bool | None:
        """Returns None if the case cannot run, or if another bug stops the call.

        A case that should fail has to do so clearly. If one only just does, others like it will pass.
        """
        sought = self._failing.failure
        failures = self._experiments.failures(case, ReproSteps(only=sought))
        if failures is None:
            return None
        if ratios := [failure.ratio for failure in failures if same_symptom(sought, failure)]:
            return max(ratios) > _CLEAR_RATIO or not sought.wrong_result or not self._predicts(case)
        return None if any(failure.output is None for failure in failures) else False

    def _first_miss(self, scope: Scope) -> Case | int:
        """Returns a case that the rule gets wrong, or else how many it got right, if enough of those failed."""
        passing = failing = large = 0
        space, is_crash = self._space, self._failing.failure.kind is Kind.CRASH or bool(self._failing.failure.flush)
        aimed = [
            case for other in chain(self._other_values(), self._far_cases()) if (case := scope.nearest(space, other))
        ]
        with contextlib.suppress(OutOfTime):
            for case in chain(dict.fromkeys(aimed), self._cases(scope)):
                cost = space.op.cost(case)
                if cost > space.budget.experiment / 8 and case not in aimed:
                    large += 1
                    if large > _MOST_SLOW_CASES or cost > space.budget.large:
                        continue
                predicted = self._predicts(case)
                if is_crash and predicted and failing >= _MOST_SLOW_CASES:
                    continue
                if (fails := self._fails(case)) not in (None, predicted):
                    return case
                passing, failing = passing + (fails is False), failing + (fails is True)
        return passing + failing if failing >= _FEWEST_FAILING else 0

    def _other_values(self) -> Iterator[Case]:
        """Yields the smallest case with other contents. It has the fewest wrong elements, which values easily hide."""
        space, smallest = self._space, self._failing.case
        dtypes = [smallest[space.dtype_field]] if space.dtype_field in self._names else space.domains[space.dtype_field]
        contents = cycle(product(space.recipes(), dtypes))
        for seed, (recipe, dtype) in zip(space.seeds[:_OTHER_VALUES], contents, strict=False):
            if case := space.with_values({**smallest, space.dtype_field: dtype}, recipe, seed):
                yield case

    def _far_cases(self) -> Iterator[Case]:
        """Yields the smallest case with each size in the rule made far larger, where an error is likeliest to fade."""
        space, smallest = self._space, self._failing.case
        for name in sorted(self._names):
            domain, own = space.domains[name], _size(space, smallest, name)
            if space.fields[name].usual and own:
                for step in _FAR_STEPS:
                    size = space.with_size(smallest, name, domain.clamp(own + step))
                    case = space.changed(smallest, {name: size})
                    if case and space.op.cost(case) <= space.budget.ceiling / 2:
                        yield case

    def _cases(self, scope: Scope) -> Iterator[Case]:
        """Yields earlier misses, and then drawn cases. One outside the rule is now and then moved inside it."""
        space, rng, inside = self._space, random.Random(0), [self._failing.case]
        for drawn in (*self._misses, *self._drawn):
            if (case := scope.nearest(space, drawn)) is None:
                continue
            if self._predicts(case):
                inside.append(case)
                yield case
                continue
            # A recipe is held only so that the bug shows inside the rule. It must not hide the bug outside.
            yield (rng.random() < 1 / 2 and space.with_values(case, drawn[space.recipe_field])) or case
            if self._names and rng.random() < 1 / 2:
                model = rng.choice(inside)
                moved = space.changed(case, {name: model[name] for name in self._names})
                if moved and (moved := scope.nearest(space, moved)):
                    yield moved

    def _with_more_held(self, scope: Scope, miss: Case, values: dict[str, Any]) -> Scope | None:
        """Holds the fewest more fields at these values under which a miss is none. None if there are no such."""
        space = self._space
        kept = {} if self._predicts(miss) else {space.recipe_field: miss[space.recipe_field]}

        def is_mended(more: dict[str, Any]) -> bool:
            case = Scope(scope.held | more | kept).nearest(space, miss)
            return case is not None and self._fails(case) in (None, self._predicts(case))

        unheld = (name for name in self._holdable if name not in scope.held and name not in kept)
        more = {name: values[name] for name in unheld if miss[name] != values[name]}
        if not more or not is_mended(more):
            return None
        for name in reversed(list(more)):
            if is_mended(fewer := {key: value for key, value in more.items() if key != name}):
                more = fewer
        return replace(scope, held=scope.held | more) if more else None

    def _with_a_limit(self, scope: Scope, miss: Case) -> Scope | None:
        """Limits the largest size of a case that should have failed, if that leaves far more than the smallest case."""
        space = self._space
        sizes = {name: _size(space, miss, name) for name, field in space.fields.items() if field.usual}
        if not (sizes and self._predicts(miss) and self._failing.failure.wrong_result):
            return None
        name = max(sizes, key=sizes.__getitem__)
        most = 1 << max(sizes[name].bit_length() - 2, 0)
        if most < max(_LEAST_LIMIT, 4 * _size(space, self._failing.case, name)):
            return None
        return replace(scope, up_to=scope.up_to | {name: most})
