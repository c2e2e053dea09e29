"""What large cases need of the oracle: a sample to judge, or proof that entries of zeros change no result.

Where an op does not say which of its axes allow that, its reference is asked, on the case at hand.
"""

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unaffordable, Unsupported, UsageError
from tilefuzz.core.formats import Array, decoded, format_of
from tilefuzz.core.op import Op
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
_TRIAL_SAMPLE, _TRIAL_ELEMENTS = 12, 2**19
_NARROW, _SHORT, _LARGE = 2, 64, 2.0**24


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
    """Whether a sample along one axis has the same results as in the whole axis, whatever the rest of it holds."""
    op, trial = space.op, _trial_along(space, case, axis)
    if trial is None:
        return False
    size = trial[axis]
    positions = sample_of(size, min(_TRIAL_SAMPLE, size // 2), 0)
    try:
        inputs = build_inputs(op, trial)
        part = answers_for(taken(op, inputs, case.optional, {axis: positions}))
        # A dependence on other rows, such as a clipped norm, may start only above a threshold.
        others = np.setdiff1d(np.arange(size), positions)
        wholes = [answers_for(each) for each in (inputs, _with_large_values(op, trial, inputs, axis, others))]
    except (Unsupported, UsageError):
        return False
    for whole, name in product(wholes, part):
        axes = op.axes(name, case.optional)
        if axis not in axes or not _agrees(part[name], whole[name], (*[slice(None)] * axes.index(axis), positions)):
            return False
    return True


def _trial_along(space: Space, case: Case, axis: str) -> Case | None:
    """Returns an affordable case with typical values, and one axis as long as it is in this one."""
    op, separable = space.op, space.op.separable
    assert separable is not None
    short = {other: min(size, 3) for other, size in separable.sizes(case).items() if other != axis}
    recipe = next(iter(space.recipes(Trait.TYPICAL)), None)
    fields = {**separable.part(case, short), space.recipe_field: recipe, space.strides_field: "contiguous"}
    summed = [name for name, field in space.fields.items() if field.is_long and not field.per and name != axis]
    while op.cost(fields) > space.budget.ceiling and (long := [name for name in summed if fields[name] > _SHORT]):
        fields[max(long, key=fields.__getitem__)] //= 2
    if recipe is None or case[axis] <= 2 or op.cost(fields) > space.budget.production:
        return None
    return Case(case.op, fields, case.optional)


def _with_large_values(op: Op, case: Case, inputs: Inputs, axis: str, positions: Array) -> Inputs:
    """Returns the inputs with the floats at these positions of an axis made as large as is safe."""
    changed = dict(inputs)
    for name, x in inputs.items():
        if isinstance(x, np.ndarray) and not op.tensors[name].is_integer:
            changed[name], format = x.copy(), format_of(x.dtype)
            for at in np.flatnonzero(np.array(op.named_axes(name, case.optional, x.ndim)) == axis):
                index: tuple[slice | Array, ...] = (*[slice(None)] * int(at), positions)
                large = decoded(x[index]) * min(format.largest / 8, _LARGE)
                changed[name][index] = format.encode(np.clip(large, -format.largest, format.largest))
    return changed


def check_zeros_change_nothing(judge: Judge, case: Case, grown: Grown) -> None:
    """Raises Unsupported unless a case's results stay as they are behind entries of zeros."""
    op, growth = judge.op, judge.op.large_index(case)
    assert growth is not None
    if growth.is_certain:
        return
    try:
        is_same = all(_is_same_behind(entries, judge, case, grown) for entries in _TRIAL_ENTRIES)
        # A reference may treat large indices apart, as by a clamp. With narrow entries, it can be run on as many.
        narrow = Case(case.op, {**case, **{name: min(case[name], _NARROW) for name in growth.sizes}}, case.optional)
        judge = Judge(op, build_inputs(op, narrow), judge.optional, judge.precision, judge.conventions)
        entry = max(x.size // x.shape[grown.axes[name]] for name, x in judge.inputs.items() if name in grown.axes)
        is_same = is_same and _is_same_behind(min(grown.skipped, _TRIAL_ELEMENTS // entry), judge, narrow, grown)
    except (Unsupported, UsageError):
        is_same = False
    if not is_same:
        raise Unsupported(f"the results depend on the entries before them along {growth.axis}")


def _is_same_behind(entries: int, judge: Judge, case: Case, grown: Grown) -> bool:
    inputs = with_moved_integers(judge.op, case, judge.inputs, entries)
    for name in grown.axes.keys() & inputs.keys():
        zeros = np.zeros_like(inputs[name].take([0] * entries, grown.axes[name]))
        inputs[name] = np.concatenate([zeros, inputs[name]], grown.axes[name])
    moved = Judge(judge.op, inputs, judge.optional, judge.precision, judge.conventions).answers
    return all(
        _agrees(answer, moved[name], end_of(grown.axes[name], entries) if name in grown.axes else ())
        for name, answer in judge.answers.items()
    )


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
