"""Whether a failure needs a shape unlike that of the example which its op was inferred from."""

import contextlib
from itertools import combinations
from typing import NamedTuple

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure
from tilefuzz.core.op import EXAMPLE
from tilefuzz.core.recipes import Trait
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.reporting.case_text import value_text
from tilefuzz.fuzz.triage.dedup.symptoms import same_symptom
from tilefuzz.fuzz.triage.experiments import PLAIN, follow_steps
from tilefuzz.strategies.sampling.stream import LARGEST_EXAMPLE


class AtExample(NamedTuple):
    needs_other_shape: bool | None  # None if that could not be tried
    text: str


def at_example(executor: Executor, case: Case, failure: Failure) -> AtExample:
    """Runs a failing case with the example's sizes, on its own values and on a few others."""
    space, sizes = executor.space, executor.space.op.presets[EXAMPLE]
    shape = " ".join(f"{name}={value_text(size)}" for name, size in sizes.items())
    if all(case[name] == size for name, size in sizes.items()):
        return AtExample(False, "this is the example's own shape")
    resized = space.changed(case, sizes)
    if resized is None or any(resized[name] != size for name, size in sizes.items()) or not executor.accepts(resized):
        return AtExample(None, f"its shape, {shape}, is not valid with this case's other fields, and was not tried")
    if space.op.cost(resized) > LARGEST_EXAMPLE * space.budget.ceiling:
        return AtExample(None, f"its shape, {shape}, is too large to try")
    try:
        for recipe in dict.fromkeys([case[space.recipe_field], *space.recipes(Trait.TYPICAL, Trait.AMPLIFYING)]):
            found = follow_steps(executor, executor.prepare(space.with_values(resized, recipe) or resized), PLAIN)
            if any(other.slow_to_repeat for other in found):
                return AtExample(None, f"its shape, {shape}, is too slow to try")
            if any(same_symptom(failure, other) for other in found):
                return AtExample(False, f"it also fails at the example's shape, {shape}, with values={recipe}")
    except Unsupported as reason:
        return AtExample(None, f"its shape, {shape}, was declined: {reason}")
    return AtExample(
        True, f"it needs a shape unlike the example's, since {shape} passes{_tie_text(executor, case, failure)}"
    )


def _tie_text(executor: Executor, case: Case, failure: Failure) -> str:
    """Says so if the failure goes away whichever of two sizes, which the example has equal, is given to both."""
    space, sizes = executor.space, executor.space.op.presets[EXAMPLE]
    for first, second in combinations(sizes, 2):
        if sizes[first] != sizes[second] or case[first] == case[second]:
            continue
        tied = [space.changed(case, {first: size, second: size}) for size in (case[first], case[second])]
        with contextlib.suppress(Unsupported):
            found = [other for own in tied if own for other in follow_steps(executor, executor.prepare(own), PLAIN)]
            if not any(same_symptom(failure, other) for other in found):
                return f'.\nIf the kernel takes {second} to equal {first}, say so: where={{"{second}": "{first}"}}'
    return ""
