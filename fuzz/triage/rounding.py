"""Tells weak arithmetic from a logic bug whose error happens to be small, by trying other values in the same shapes."""

import contextlib
from collections.abc import Iterator
from itertools import product

from tilefuzz.core.failure import Kind
from tilefuzz.core.recipes import Trait
from tilefuzz.fuzz.triage.experiments import Experiments, OutOfTime
from tilefuzz.fuzz.triage.failing_case import FailingCase


def _on_other_values(experiments: Experiments, failing: FailingCase) -> Iterator[FailingCase]:
    """Yields the finite wrong results of the same output in the same shapes.

    With one dominant value an error is hardest to excuse, so such recipes get the most seeds.
    """
    space = experiments.space
    tries = [*product(space.recipes(), space.seeds[:2]), *product(space.recipes(Trait.AMPLIFYING), space.seeds[2:12])]
    with contextlib.suppress(OutOfTime):
        for recipe, seed in tries:
            case = space.with_values(failing.case, recipe, seed)
            for failure in experiments.failures(case) or ():
                is_finite_error = failure.wrong_result and not failure.non_finite
                if case and is_finite_error and failure.output == failing.failure.output:
                    yield FailingCase(case, failure)


def beyond_rounding(experiments: Experiments, failing: FailingCase) -> FailingCase | None:
    """Returns the same shapes with values on which weak arithmetic cannot explain the error, if there are any."""
    others = _on_other_values(experiments, failing)
    return next((other for other in others if other.failure.kind is not Kind.PRECISION), None)


def is_always_gross(experiments: Experiments, failing: FailingCase) -> bool:
    """Whether the error is as large as the result whenever there is one.

    Weak arithmetic can ruin a long sum, but then it also gives small errors on other values.
    """
    return failing.failure.is_gross and all(other.failure.is_gross for other in _on_other_values(experiments, failing))
