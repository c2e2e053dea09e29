"""Runs many cases, and keeps the errors that weak arithmetic could explain."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, product

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.ops import is_builtin
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import ZEROED
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.fuzz.triage.rounding.pattern import Pattern, Sample
from tilefuzz.strategies.sampling.stream import drawn_only

_DRAWN_CASES = 160
_SMALL_SIZE, _LONG_SIZE = 4, 4096
# For one group, running its cases and finding their patterns may each take this long.
_SECONDS = 1.5
_MOST_PATTERNS = 12


@dataclass
class Group:
    """The calls on some cases that have something in common.

    Attributes:
        samples: the errors that weak arithmetic could explain.
        beyond: how many errors it could not, NaNs and infinities among them.
        finite_beyond: the same without those, which a narrow format can give by overflowing.
        patterns: of the first few samples.
    """

    samples: list[Sample] = field(default_factory=list)
    beyond: int = 0
    finite_beyond: int = 0
    patterns: Counter[Pattern] = field(default_factory=Counter)

    @staticmethod
    def of(experiments: Experiments, cases: Iterable[Case | None], seconds: float = _SECONDS) -> "Group":
        executor, group, deadline = experiments.executor, Group(), time.monotonic() + seconds
        deadline = min(deadline, experiments.deadline)
        for case in dict.fromkeys(filter(None, cases)):
            with contextlib.suppress(Unsupported):
                if executor.accepts(case):
                    result = executor.call(executor.prepare(case), ZEROED, executor.short_timeout)
                    for failure in result.failures:
                        if failure.kind is Kind.PRECISION and failure.output:
                            group.samples.append(Sample(experiments, result, failure.output))
                        elif failure.wrong_result:
                            group.beyond += 1
                            group.finite_beyond += not failure.non_finite
            if time.monotonic() > deadline:
                break
        return group

    def with_patterns(self) -> "Group":
        deadline = time.monotonic() + _SECONDS
        for sample in self.samples[:_MOST_PATTERNS]:
            if time.monotonic() > min(deadline, sample.experiments.deadline):
                break
            self.patterns[sample.pattern] += 1
        return self

    @property
    def examined(self) -> list[Sample]:
        return self.samples[: self.patterns.total()]


def with_other_values(space: Space, case: Case) -> Iterator[Case | None]:
    """Yields a case, and then its shapes with each recipe and dtype. Ordinary values come first."""
    yield case
    recipes = dict.fromkeys([*space.recipes(Trait.TYPICAL), *reversed(space.recipes())])
    for seed, recipe, dtype in product(space.seeds[:2], recipes, space.domains[space.dtype_field]):
        yield space.with_values({**case, space.dtype_field: dtype}, recipe, seed)


def small_cases(space: Space) -> Iterator[Case | None]:
    """Yields cases too small for any tile to matter."""
    sizes = {
        name: space.domains[name].clamp(_SMALL_SIZE)
        for name, field in space.fields.items()
        if field.usual and not field.feature
    }
    values = {name: [size] if space.fields[name].per else size for name, size in sizes.items()}
    if case := space.changed(space.simplest(), values):
        yield from with_other_values(space, case)


def with_long_sums(space: Space, case: Case) -> Iterator[Case | None]:
    """Yields a case with each of its sizes made long in turn. Only such cases tell a narrow sum from narrow terms."""
    for recipe in space.recipes():
        for name, size_field in space.fields.items():
            if size_field.usual and not size_field.feature:
                size = space.with_size(case, name, space.domains[name].clamp(_LONG_SIZE))
                longer = space.changed(case, {name: size, space.recipe_field: recipe})
                yield longer if longer and space.op.cost(longer) <= space.budget.experiment else None


def drawn_cases(executor: Executor) -> Iterator[Case]:
    space = executor.space
    drawn = islice(drawn_only(space, "precision", compiles=executor.runner.compiles), _DRAWN_CASES)
    return (case for case in drawn if space.op.cost(case) <= space.budget.experiment)


def reference_fails_too(samples: list[Sample]) -> bool:
    """Whether a user's reference, run as written in the inputs' dtype, is outside the bounds on any of these cases."""
    for sample in samples[:_MOST_PATTERNS]:
        judge = sample.result.prepared.judge
        with contextlib.suppress(Unsupported):
            got = (
                None
                if is_builtin(judge.op) or judge.op.gradients
                else judge.op.defined().run_as_written(judge.inputs).get(sample.output)
            )
            failure = None if got is None else judge.verdicts({sample.output: got})[sample.output].failure
            if failure and failure.wrong_result:
                return True
    return False
