"""An endless, seeded supply of cases for a campaign.

The stream comes in chunks. Each follows from the seed and its own number alone, so any process can draw it.
"""

import random
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, count, islice

from tilefuzz.core.case import Case, OptionalCase
from tilefuzz.core.field import TORCH_COMPILE, TRITON_CONFIG, Role
from tilefuzz.core.op import EXAMPLE
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.strategies.inputs import sweeps
from tilefuzz.strategies.sampling.cases import at_size
from tilefuzz.strategies.sampling.coverage import Coverage
from tilefuzz.strategies.sampling.hypothesis_bridge import draw_cases
from tilefuzz.strategies.sampling.large import huge_cases, production_cases
from tilefuzz.strategies.sampling.mutate import (
    small_case,
    with_new_contents,
    with_nudged_size,
    with_other_value,
    with_redrawn_fields,
)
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
# A run opens with this many different shapes, since most bugs show at once. They are fewer where each is compiled.
_OPENING, _COMPILED_OPENING = 16, 5
# Drawn cases between one sweep or preset and the next, so that a short run still sees mostly new shapes.
_BETWEEN_FIXED, _BETWEEN_LIMITS = 32, 8
# The drawn cases before the shape of the user's example. They show how slow the kernel is.
_BEFORE_EXAMPLE = 3
# The edges and the covering design are gone through in one chunk of so many, with these shares of its cases.
_CHUNKS_FOR_A_DESIGN = 4
_DRAWN_SHARE, _EDGE_SHARE, _COVERING_SHARE = 3, 3, 2
_CASES_FOR_A_COMPILED_EDGE = 8
# The cases before the first with huge tensors, before the first of production size, and between any two such.
_BEFORE_LARGE, _BEFORE_PRODUCTION, _BETWEEN_LARGE = 24, 200, 12
# The share of the drawn shapes whose last call is made again with another dtype or other strides.
_FOLLOWED_UP = 1 / 3
# A preset may cost this many ceilings. That admits NSA's full configuration, at a few seconds a case.
_LARGEST_PRESET = 20
# The same for the shape of the user's example, whose kernel may well be interpreted.
LARGEST_EXAMPLE = 3


def stream(
    space: Space, run_seed: str, *, compiles: bool, first: int = 0, with_optional: bool = False
) -> Iterator[Case]:
    """Yields the cases from the chunk with the number `first` on.

    Only a caller that knows how fast its kernel is can decide on an `OptionalCase`, and so should ask for them.
    """
    coverage = Coverage(space)
    all_fixed = islice(_fixed(space, random.Random(run_seed), compiles), first * CHUNK, None)
    for number in count(first):
        fixed = islice(all_fixed, CHUNK)
        cases = _chunk(coverage, fixed, run_seed, number, compiles)
        cases = (case for case in cases if with_optional or not isinstance(case, OptionalCase))
        yield from islice(_with_configs_in_turn(space, cases, number, compiles), CHUNK)
        deque(fixed, maxlen=0)  # the next chunk must start at the same place as in a stream that begins with it


def drawn_only(space: Space, seed: str, *, compiles: bool) -> Iterator[Case]:
    """Yields only cases that are drawn, most of which are small. They are for experiments."""
    return chain.from_iterable(_drawn(space, random.Random(seed), compiles, opening=0 if compiles else _OPENING))


def _chunk(
    coverage: Coverage, fixed: Iterator[Case | None], run_seed: str, number: int, compiles: bool
) -> Iterator[Case]:
    """Yields fixed, drawn and designed cases, and now and then a large one or one that is aimed at a gap."""
    space, rng = coverage.space, random.Random(f"{run_seed} {number}")
    fixed = chain(fixed, _limits(space, random.Random(rng.random()), compiles, is_exact=False))
    is_designed, other_rng = number % _CHUNKS_FOR_A_DESIGN == 0, random.Random(f"{run_seed} {number} design")
    groups = _drawn(space, rng, compiles, opening=0 if number else _COMPILED_OPENING if compiles else _OPENING)
    if is_designed:
        groups = _with_designed(coverage, groups, other_rng, compiles, is_first=not number)
    drawn = chain.from_iterable(groups)
    huge, production = huge_cases(space, other_rng) if is_designed else iter(()), production_cases(space, other_rng)
    between_aimed = _BETWEEN_COMPILED_SINGLES if compiles else _BETWEEN_AIMED
    reached = 0
    for position in count():
        case = next(fixed, None) or next(drawn)
        has_gaps = reached != coverage.aimable
        if has_gaps:
            reached |= coverage.of(case, only_aimable=True)
        yield case
        is_due = position >= _UNAIMED and position % between_aimed == 0
        if is_due and has_gaps and (aimed := _aimed(coverage, case, reached, rng)):
            reached |= coverage.of(aimed, only_aimable=True)
            yield aimed
        if position >= _BEFORE_LARGE and position % _BETWEEN_LARGE == 0:
            yield from islice(chain(huge, production if position >= _BEFORE_PRODUCTION else ()), 1)


def _with_designed(
    coverage: Coverage, drawn: Iterator[list[Case]], rng: random.Random, compiles: bool, *, is_first: bool
) -> Iterator[list[Case]]:
    """Mixes the edges and the covering design in among groups of drawn cases, after the opening."""
    space = coverage.space
    edges, covering = coverage.edges.cases(rng, is_first=is_first, largest_first=compiles), coverage.covering.cases(rng)
    deciding = space.recipes(Trait.LAST_DECIDES)

    def with_recipes(case: Case, recipes: list[str]) -> list[Case]:
        return [case, *(_with_recipe(space, case, recipe) for recipe in recipes if recipe != case[space.recipe_field])]

    def serving_an_edge(case: Case) -> list[Case]:
        """Returns cases with the shapes of one, so that compiling for those is worth it."""
        group = with_recipes(case, deciding)
        for recipe in islice(_shuffled_forever(space.recipes(), rng), _CASES_FOR_A_COMPILED_EDGE - len(group)):
            group.append(_with_recipe(space, with_new_contents(space, case, rng, first=False, last=False), recipe))
        return group

    at_edges = (serving_an_edge(case) if compiles else [case] for case in edges)
    crossed = (with_recipes(case, space.recipes() if compiles else []) for case in covering)
    sources = {drawn: _DRAWN_SHARE, at_edges: _EDGE_SHARE, crossed: _COVERING_SHARE}
    # Where so many cases share each shape, the largest edges would otherwise come too late.
    given = {drawn: -_OPENING, at_edges: 0, crossed: _COVERING_SHARE * coverage.edges.implying_all * 2 * compiles}
    while True:
        source = min(given, key=lambda source: given[source] / sources[source])
        if (group := next(source, None)) is None:
            del given[source]
            continue
        given[source] += len(group)
        yield group


def _with_configs_in_turn(space: Space, cases: Iterator[Case], number: int, compiles: bool) -> Iterator[Case]:
    """Gives each new problem the next of Triton's configurations, so that n problems try all n."""
    if TRITON_CONFIG not in space.domains:
        yield from cases
        return
    configs, turn, last = space.domains[TRITON_CONFIG], number * CHUNK // 3 - 1, None
    names = [name for name in space.named(Role.SHAPE) if name not in space.ragged] + [space.seed_field] * (not compiles)
    for case in cases:
        if (problem := [case[name] for name in names]) != last:
            turn, last = turn + 1, problem
        yield type(case)(case.op, {**case, TRITON_CONFIG: configs[turn % len(configs)]}, case.optional)


def _is_small(space: Space, case: Case) -> bool:
    return space.op.cost(case) <= _SMALL * space.budget.ceiling


def _aimed(coverage: Coverage, case: Case, reached: int, rng: random.Random) -> Case | None:
    """Aims a small case at a few of the gaps in turn, and returns the version that fills the most."""
    space, missing = coverage.space, coverage.missing(reached | ~coverage.aimable)
    start = case
    if not _is_small(space, case):
        start = space.nearest_valid({name: case[name] for name in (space.seed_field, space.recipe_field)}) or case
    # Large cases are slow, so they get a turn only once few gaps are left.
    most_cost = space.budget.large if len(missing) > coverage.aimable.bit_length() / 10 else space.budget.ceiling / 2
    best, best_gain = None, 0
    for cell in rng.sample(missing, min(len(missing), 4)):
        aimed = coverage.aim(best or start, cell)
        if aimed and space.op.cost(aimed) <= most_cost:
            gain = (coverage.of(aimed, only_aimable=True) & ~reached).bit_count()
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
    sizes = [name for name, field in space.fields.items() if field.usual and len(space.domains[name].numbers) > 1]
    sizes = [name for name in sizes if len(space.domains[name].numbers) > FEW or (is_exact and space.is_limited(name))]
    # A window, or a shuffled table, would keep the kernel away from the far end.
    plain = {name: space.domains[name][0] for name, field in space.fields.items() if field.feature and not field.per}
    # Such a case is too dear to repeat, so it gets values in which reading any wrong element shows.
    recipes = space.recipes(Trait.DISTINCT) or space.recipes()
    yield from [None] * _BETWEEN_FIXED
    for name in sizes:
        case, numbers = small_case(space, rng), space.domains[name].numbers
        size = numbers[-1 if is_exact else -1 - rng.randrange(len(numbers) // 32 + 1)]
        yield from [None] * (_BETWEEN_COMPILED_SINGLES if compiles else _BETWEEN_LIMITS)
        if is_exact:
            case = space.nearest_valid({**case, **plain}) or case
        if (large := at_size(space, case, name, size)) is None:
            continue
        # Whoever gave the domain its end wants that tried, so it is left to the run to say if it cannot be.
        is_asked_for = is_exact and space.is_limited(name) and not space.budget.problem(space.op, large)
        if is_asked_for or space.op.cost(large) <= 2 * space.budget.ceiling:
            yield _with_recipe(space, large, rng.choice(recipes))
    # Sizes that someone has listed are meant to meet, although no drawn case can afford the largest of each at once.
    listed = {name: numbers[-1] for name in sizes if len(numbers := space.domains[name].numbers) <= FEW}
    if len(listed) > 1:
        sized = {name: [size] if space.fields[name].per else size for name, size in listed.items()}
        corner = space.with_room_for(space.simplest(), sized)
        if corner and space.op.cost(corner) > space.budget.large and not space.budget.problem(space.op, corner):
            yield space.with_values(corner, rng.choice(recipes), seed=rng.choice(space.seeds)) or corner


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


def _drawn(space: Space, rng: random.Random, compiles: bool, opening: int) -> Iterator[list[Case]]:
    """Yields for each shape that Hypothesis draws a few cases, with variations. The `opening` shapes get one each."""
    # Each dtype meets every recipe once before it meets any twice.
    recipes_for: defaultdict[str, Iterator[str]] = defaultdict(lambda: _shuffled_forever(space.recipes(), rng))
    # A cache of plans or of compiled kernels has a key of shapes, and may have forgotten these.
    may_be_left_out_of_a_key = [
        name for name in (space.dtype_field, space.strides_field) if len(space.domains[name]) > 1
    ]
    plainest_recipe = space.recipes()[0]
    cases_for_a_shape = _CASES_FOR_A_COMPILED_SHAPE if compiles else _CASES_FOR_A_SHAPE
    while True:
        drawn = draw_cases(space, rng.getrandbits(64))
        if opening:
            drawn.sort(key=lambda case: not _is_small(space, case))
        for case in drawn:
            cost = space.op.cost(case)
            repeats = next(number for share, number in cases_for_a_shape if cost <= share * space.budget.ceiling)
            group, is_followed_up = [], not opening and repeats > 1 and rng.random() < _FOLLOWED_UP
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
                group.append(_with_recipe(space, variant, recipe))
            if is_followed_up and may_be_left_out_of_a_key:
                group += with_other_value(space, group[-1], rng.choice(may_be_left_out_of_a_key), rng)
            yield group + with_other_value(space, group[-1], TORCH_COMPILE, rng)


def _shuffled_forever(recipes: list[str], rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(recipes, len(recipes))
