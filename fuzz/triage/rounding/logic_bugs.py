"""Looks for a logic bug in the shapes of a case, whose errors must not be put down to rounding."""

import contextlib
from itertools import product

from tilefuzz.core.case import Case
from tilefuzz.core.failure import Kind
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.experiments import Experiments, OutOfTime
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.rounding.evidence import Group
from tilefuzz.fuzz.triage.rounding.pattern import Pattern, Sample

_SECONDS = 6.0
_SEEDS, _MOST_NOT_STEADY = 6, 1
# A sum in a 16-bit format stops growing after a few hundred terms. Its error is then steady, though it is rounding.
_LONGEST_SHORT_SUM = 48


def beyond_rounding(experiments: Experiments, failing: FailingCase) -> FailingCase | None:
    """Returns the same shapes with values on which weak arithmetic cannot explain the error, if there are any.

    With one dominant value an error is hardest to excuse, so such recipes get the most seeds.
    """
    space = experiments.space
    tries = [*product(space.recipes(), space.seeds[:2]), *product(space.recipes(Trait.AMPLIFYING), space.seeds[2:12])]
    with contextlib.suppress(OutOfTime), experiments.for_at_most(_SECONDS):
        for recipe, seed in tries:
            case = space.with_values(failing.case, recipe, seed)
            for failure in experiments.failures(case) or ():
                is_beyond = failure.wrong_result and not failure.non_finite and failure.kind is not Kind.PRECISION
                if case and is_beyond and failure.output == failing.failure.output:
                    return FailingCase(case, failure)
    return None


def steady_error(experiments: Experiments, case: Case) -> Sample | None:
    """Returns an error in a case's shapes, if those give a steady one on nearly all ordinary or dominant values.

    Chance, underflow and constants can make a rounding error steady too, but not so often on such values.
    """
    space = experiments.space
    for recipe in space.recipes(Trait.TYPICAL, Trait.AMPLIFYING) or [case[space.recipe_field]]:
        steady, others = list[Sample](), 0
        for seed in space.seeds[:_SEEDS]:
            if others <= _MOST_NOT_STEADY and not experiments.is_out_of_time:
                samples = Group.of(experiments, [space.with_values(case, recipe, seed)]).samples
                found = [
                    sample for sample in samples if not sample.has_coarse_inputs and sample.pattern is Pattern.STEADY
                ]
                steady, others = steady + found[:1], others + (not found)
        if steady and others <= _MOST_NOT_STEADY and not experiments.is_out_of_time:
            return steady[0]
    return None


def with_short_sums(space: Space, case: Case) -> Case:
    """Returns a case with no long axis, as far as its domain allows."""

    def shortened(value: object) -> object:
        if isinstance(value, list):
            return list(map(shortened, value))
        return min(value, _LONGEST_SHORT_SUM) if isinstance(value, int) else value

    sizes = {name: shortened(case[name]) for name, field in space.fields.items() if field.usual}
    return space.changed(case, sizes) or case
