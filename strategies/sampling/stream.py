"""An endless, seeded supply of cases for a campaign.

The stream comes in chunks. Each follows from the seed and its own number alone, so any process can draw it.
"""

import random
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, count, islice

from tilefuzz.core.case import Case
from tilefuzz.core.op import EXAMPLE
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.strategies.inputs import sweeps
from tilefuzz.strategies.sampling.cases import at_size
from tilefuzz.strategies.sampling.coverage import Coverage
from tilefuzz.strategies.sampling.hypothesis_bridge import draw_cases
from tilefuzz.strategies.sampling.mutate import with_new_contents, with_nudged_size, with_redrawn_fields
from tilefuzz.strategies.sampling.sizes import FEW

# Campaign state counts positions in chunks of this size, so it cannot change.
CHUNK = 1024
# How many cases one drawn shape serves, by the share of the budget's ceiling that it may cost. Cheap shapes serve more,
# so that the rare large ones do not take all the time. Where a new shape costs a compilation, every shape serves many.
_CASES_FOR_A_SHAPE = ((1 / 400, 8), (1 / 40, 3), (1 / 10, 2), (float("inf"), 1))
_CASES_FOR_A_COMPILED_SHAPE = ((1 / 10, 16), (float("inf"), 8))
# The share of the ceiling below which a case is small.
_SMALL = 1 / 50
# Where a new shape costs a compilation, the drawn cases between two that each need a shape for themselves alone.
_BETWEEN_COMPILED_SINGLES = 48
# Aiming at gaps in coverage starts after this many cases. Until then nearly every drawn case is new ground anyway.
_UNAIMED, _BETWEEN_AIMED = 128, 6
# Where a new shape is cheap, a run opens with this many different ones, since most bugs show at once.
_OPENING = 16
# Drawn cases between one sweep or preset and the next, so that a short run still sees mostly new shapes.
_BETWEEN_FIXED, _BETWEEN_LIMITS = 32, 8
# The drawn cases before the shape of the user's example. They show how slow the kernel is.
_BEFORE_EXAMPLE = 3
# A preset may cost this many ceilings. That admits NSA's full configuration, at a few seconds a case.
_LARGEST_PRESET = 20
# The same for the shape of the user's example, whose kernel may well be interpreted.
LARGEST_EXAMPLE = 3


def stream(space: Space, run_seed: str, *, compiles: bool, first: int = 0) -> Iterator[Case]:
    """Yields the cases from the chunk with the number `first` on."""
    coverage = Coverage(space)
    all_fixed = islice(_fixed(space, random.Random(run_seed), compiles), first * CHUNK, None)
    for number in count(first):
        fixed = islice(all_fixed, CHUNK)
        yield from islice(_chunk(coverage, fixed, run_seed, number, compiles), CHUNK)
        deque(fixed, maxlen=0)  # the next chunk must start at the same place as in a stream that begins with it


def _chunk(
    coverage: Coverage, fixed: Iterator[Case | None], run_seed: str, number: int, compiles: bool
) -> Iterator[Case]:
    """Yields fixed and drawn cases, and now and then one that is aimed at a cell which this chunk has yet to reach."""
    space, rng = coverage.space, random.Random(f"{run_seed} {number}")
    fixed = chain(fixed, _limits(space, random.Random(rng.random()), compiles, is_exact=False))
    drawn = _drawn(space, rng, compiles, opening=0 if compiles or number else _OPENING)
    between_aimed = _BETWEEN_COMPILED_SINGLES if compiles else _BETWEEN_AIMED
    reached = 0
    for position in count():
        case = next(fixed, None) or next(drawn)
        has_gaps = reached.bit_count() < len(coverage.cells)
        if has_gaps:
            reached |= coverage.of(case)
        yield case
        is_due = position >= _UNAIMED and position % between_aimed == 0
        if is_due and has_gaps and (aimed := _aimed(coverage, case, reached, rng)):
            reached |= coverage.of(aimed)
            yield aimed


def _is_small(space: Space, case: Case) -> bool:
    return space.op.cost(case) <= _SMALL * space.budget.ceiling


def _aimed(coverage: Coverage, case: Case, reached: int, rng: random.Random) -> Case | None:
    """Aims a small case at a few of the gaps in turn, and returns the version that fills the most."""
    space, missing = coverage.space, coverage.missing(reached)
    start = case
    if not _is_small(space, case):
        start = space.nearest_valid({name: case[name] for name in (space.seed_field, space.recipe_field)}) or case
    # Large cases are slow, so they get a turn only once few gaps are left.
    most_cost = space.budget.large if len(missing) > len(coverage.cells) / 10 else space.budget.ceiling / 2
    best, best_gain = None, 0
    for cell in rng.sample(missing, min(len(missing), 4)):
        aimed = coverage.aim(best or start, cell)
        if aimed and space.op.cost(aimed) <= most_cost:
            gain = (coverage.of(aimed) & ~reached).bit_count()
            if gain > best_gain:
                best, best_gain = aimed, gain
    return best


def _fixed(space: Space, rng: random.Random, compiles: bool) -> Iterator[Case | None]:
    """Yields the cases that are too important to leave to chance, early in a run. None stands for a drawn case."""
    for group in chain(sweeps(space), _presets(space, rng)):
        yield from [None] * (_BEFORE_EXAMPLE if EXAMPLE in space.op.presets else _BETWEEN_FIXED)
        yield from group
    yield from _limits(space, rng, compiles, is_exact=True)


def _limits(space: Space, rng: random.Random, compiles: bool, *, is_exact: bool) -> Iterator[Case | None]:
    """Yields each size at the end of its domain, or just short of it, with the others small. Indices wrap there."""
    sizes = [name for name, field in space.fields.items() if field.usual and len(space.domains[name].numbers) > FEW]
    # A window, or a shuffled table, would keep the kernel away from the far end.
    plain = {name: space.domains[name][0] for name, field in space.fields.items() if field.feature and not field.per}
    # Such a case is too dear to repeat, so it gets values in which reading any wrong element shows.
    recipes = space.recipes(Trait.DISTINCT) or space.recipes()
    yield from [None] * _BETWEEN_FIXED
    for name, case in zip(sizes, _drawn(space, rng, compiles=False, opening=len(sizes)), strict=False):
        numbers = space.domains[name].numbers
        size = numbers[-1 if is_exact else -1 - rng.randrange(len(numbers) // 32 + 1)]
        yield from [None] * (_BETWEEN_COMPILED_SINGLES if compiles else _BETWEEN_LIMITS)
        if is_exact:
            case = space.nearest_valid({**case, **plain}) or case
        if large := at_size(space, case, name, size):
            yield _with_recipe(space, large, rng.choice(recipes))


def _with_recipe(space: Space, case: Case, recipe: str) -> Case:
    return Case(case.op, {**case, space.recipe_field: recipe}, case.optional)


def _presets(space: Space, rng: random.Random) -> Iterator[list[Case]]:
    """Yields the cases for each preset that the target takes as it is. A large preset gets only one."""
    recipes = _shuffled_forever(space.recipes(Trait.TYPICAL, Trait.AMPLIFYING) or space.recipes(), rng)
    for name, preset in space.op.presets.items():
        case = space.nearest_valid(preset)
        must_match = preset.keys() & space.fields.keys() - {space.dtype_field, space.recipe_field}
        if not case or any(case[name] != preset[name] for name in must_match):
            continue
        ceilings = space.op.cost(case) / space.budget.ceiling
        if ceilings <= (LARGEST_EXAMPLE if name == EXAMPLE else _LARGEST_PRESET):
            group = []
            for _ in range(1 if ceilings > 1 else 2):
                variant = with_new_contents(space, case, rng, first=False, last=False)
                group.append(space.nearest_valid({**variant, **preset, space.recipe_field: next(recipes)}) or case)
            yield group


def _drawn(space: Space, rng: random.Random, compiles: bool, opening: int) -> Iterator[Case]:
    """Yields each shape that Hypothesis draws a few times, with variations. The `opening` shapes come once each."""
    # Each dtype meets every recipe once before it meets any twice.
    recipes_for: defaultdict[str, Iterator[str]] = defaultdict(lambda: _shuffled_forever(space.recipes(), rng))
    plainest_recipe = space.recipes()[0]
    cases_for_a_shape = _CASES_FOR_A_COMPILED_SHAPE if compiles else _CASES_FOR_A_SHAPE
    while True:
        drawn = draw_cases(space, rng.getrandbits(64))
        if opening:
            drawn.sort(key=lambda case: not _is_small(space, case))
        for case in drawn:
            cost = space.op.cost(case)
            repeats = next(number for share, number in cases_for_a_shape if cost <= share * space.budget.ceiling)
            if opening:
                opening, repeats = opening - 1, 1
            for turn in range(repeats):
                variant = with_new_contents(space, case, rng, first=turn == 0, last=turn == repeats - 1)
                if not compiles and turn >= 2:
                    variant = (with_nudged_size if turn == 2 else with_redrawn_fields)(space, variant, rng)
                recipes = recipes_for[variant[space.dtype_field]]
                recipe = next(recipes)
                # The plainest recipe is for shrinking. It hides most bugs, so it is not worth a shape's only case.
                if repeats == 1 and recipe == plainest_recipe:
                    recipe = next(recipes)
                yield _with_recipe(space, variant, recipe)


def _shuffled_forever(recipes: list[str], rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(recipes, len(recipes))
