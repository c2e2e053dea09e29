"""What large cases need of the oracle: a sample to judge, or proof that entries of zeros change no result.

Where an op does not say which of its axes allow that, its reference is asked, on the case at hand.
"""

import math
from collections.abc import Callable

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unaffordable, Unsupported, UsageError
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Fields
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.sampled import sample_of, taken
from tilefuzz.oracles.selection import Selection
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build_inputs
from tilefuzz.targets.worker.large_index import Grown, end_of, with_moved_integers

# Both are odd, so that a result which follows the parity of a position shows.
_TRIAL_ENTRIES = (1, 5)
# Two runs of a reference in float64 may sum in other orders.
_SAME = 1e-12
_TRIAL_SAMPLE = 12


def choose_sample(
    space: Space, case: Case, answers_for: Callable[[Inputs], Answers]
) -> tuple[dict[str, Array], dict[str, int]] | None:
    """Returns the positions to judge on each separable axis, and the axes' sizes. None stands for the whole case.

    Raises Unaffordable if neither is within the budget.
    """
    op, budget, separable = space.op, space.budget, space.op.separable
    if separable is None or (cost := op.cost(case)) <= budget.production:
        return None
    sizes = separable.sizes(case)
    if not separable.is_certain:
        sizes = {axis: size for axis, size in sizes.items() if _is_separable(space, case, axis, answers_for)}
    counts = dict(sizes)
    while (part_cost := op.cost(separable.part(case, counts))) > budget.sample:
        if not (axes := [axis for axis in counts if counts[axis] > (2 if part_cost < budget.limit / 4 else 1)]):
            break
        axis = max(axes, key=lambda axis: counts[axis] / math.sqrt(sizes[axis]))
        counts[axis] = max(1, counts[axis] * 3 // 4)
    if part_cost > budget.limit:
        raise Unaffordable("the reference cannot be run on so large a case, nor on a part of it")
    if part_cost >= cost:
        return None
    return {axis: sample_of(sizes[axis], counts[axis], case[space.seed_field]) for axis in sizes}, sizes


def _is_separable(space: Space, case: Case, axis: str, answers_for: Callable[[Inputs], Answers]) -> bool:
    """Whether a sample along one axis has the same results as in the whole axis. The other candidates are cut short."""
    op, separable = space.op, space.op.separable
    assert separable is not None
    sizes = separable.sizes(case)
    fields: Fields = separable.part(case, {other: min(size, 3) for other, size in sizes.items() if other != axis})
    recipe = next(iter(space.recipes(Trait.TYPICAL)), None)
    trial = Case(case.op, {**fields, space.recipe_field: recipe, space.strides_field: "contiguous"}, case.optional)
    if recipe is None or sizes[axis] <= 2 or op.cost(trial) > space.budget.production:
        return False
    positions = sample_of(sizes[axis], min(_TRIAL_SAMPLE, sizes[axis] // 2), 0)
    try:
        inputs = build_inputs(op, trial)
        whole, part = answers_for(inputs), answers_for(taken(op, inputs, case.optional, {axis: positions}))
    except (Unsupported, UsageError):
        return False
    for name, answer in whole.items():
        axes = op.axes(name, case.optional)
        if axis not in axes or not _agrees(part[name], answer, (*[slice(None)] * axes.index(axis), positions)):
            return False
    return True


def check_zeros_change_nothing(judge: Judge, case: Case, grown: Grown) -> None:
    """Raises Unsupported unless a case's results stay as they are behind a few entries of zeros."""
    op, growth = judge.op, judge.op.large_index(case)
    assert growth is not None
    problem = Unsupported(f"the results depend on the entries before them along {growth.axis}")
    for entries in () if growth.is_certain else _TRIAL_ENTRIES:
        inputs = with_moved_integers(op, case, judge.inputs, entries)
        for name in grown.axes.keys() & inputs.keys():
            zeros = np.zeros_like(inputs[name].take([0] * entries, grown.axes[name]))
            inputs[name] = np.concatenate([zeros, inputs[name]], grown.axes[name])
        try:
            moved = Judge(op, inputs, judge.optional, judge.precision, judge.conventions).answers
        except (Unsupported, UsageError):
            raise problem from None
        for name, answer in judge.answers.items():
            if not _agrees(answer, moved[name], end_of(grown.axes[name], entries) if name in grown.axes else ()):
                raise problem


def _agrees(part: Expected | Selection, whole: Expected | Selection, index: tuple[slice | Array, ...]) -> bool:
    """Whether one answer is the part of another at this index."""
    if isinstance(part, Selection) or isinstance(whole, Selection):
        assert isinstance(part, Selection) and isinstance(whole, Selection)
        pairs = zip(part.certain_and_possible(), whole.certain_and_possible(), strict=True)
        return all(len(index) < other.ndim and np.array_equal(own, other[index]) for own, other in pairs)
    if len(index) > whole.value.ndim or (value := whole.value[index]).shape != part.shape:
        return False
    with np.errstate(all="ignore"):
        is_same = (value == part.value) | (np.isnan(value) & np.isnan(part.value))
        return bool((is_same | (np.abs(value - part.value) <= _SAME * part.size)).all())
