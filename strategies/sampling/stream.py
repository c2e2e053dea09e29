"""An endless, seeded supply of cases for a campaign."""

import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.space import Space
from tilefuzz.strategies.ops.elementwise import sweeps
from tilefuzz.strategies.sampling.cases import CEILING, at_size, cases_in
from tilefuzz.strategies.sampling.coverage import Coverage
from tilefuzz.strategies.sampling.mutate import mutated, nudged, refilled
from tilefuzz.strategies.sampling.sizes import FEW

CHUNK = 1024
# The fields that Hypothesis draws in one go, which takes about as long as a call of a kernel.
_EPOCH = 192
# For the most work that a case may take, how many cases its shapes serve. Cheap ones serve more, so that the rare
# large ones do not take all the time. Where a new shape costs a compilation, every run is long.
_RUNS = ((CEILING / 400, 8), (CEILING / 40, 3), (CEILING / 10, 2), (math.inf, 1))
_COMPILED_RUNS = ((CEILING / 10, 16), (math.inf, 8))
# There, the cases between those that take a shape for themselves alone.
_BETWEEN_SINGLES = 48
# Until then nearly every drawn case is new ground anyway.
_UNSTEERED, _BETWEEN_AIMED = 128, 6
# Where a new shape is cheap, a run opens with this many different ones, since most faults show at once.
_OPENING = 16
# Drawn cases between one sweep or preset and the next, so that a short run still sees mostly new shapes.
_BETWEEN_FIXED, _BETWEEN_LIMITS = 32, 8
# Admits NSA's full configuration, at a few seconds a case.
_LARGEST_PRESET = 20 * CEILING


def stream(space: Space, run_seed: str, *, compiles: bool, first: int = 0) -> Iterator[Case]:
    """The cases from the `first` chapter on. A chapter follows from the seed alone, so any process can draw it."""
    coverage = Coverage(space)
    for number in count(first):
        yield from islice(_chunk(coverage, run_seed, number, compiles), CHUNK)


def _chunk(coverage: Coverage, run_seed: str, number: int, compiles: bool) -> Iterator[Case]:
    """Drawn cases, and now and then one more that is aimed at a cell which this chapter has yet to reach."""
    space, rng = coverage.space, random.Random(f"{run_seed} {number}")
    fixed: Iterator[Case | None] = islice(_fixed(space, random.Random(run_seed), compiles), number * CHUNK, None)
    fixed = chain(fixed, _limits(space, random.Random(rng.random()), compiles, is_exact=False))
    drawn, reached = _drawn(space, rng, compiles, opening=0 if compiles or number else _OPENING), 0
    for position in count():
        case = next(fixed, None) or next(drawn)
        is_open = reached.bit_count() < len(coverage.cells)
        reached |= coverage.of(case) if is_open else 0
        yield case
        # Less often where a new shape costs a compilation.
        is_due = position >= _UNSTEERED and position % (_BETWEEN_SINGLES if compiles else _BETWEEN_AIMED) == 0
        if is_due and is_open and (aimed := _aimed(coverage, case, reached, rng)):
            reached |= coverage.of(aimed)
            yield aimed


def _aimed(coverage: Coverage, case: Case, reached: int, rng: random.Random) -> Case | None:
    """Of a few tries, the small case that fills the most gaps."""
    space, missing = coverage.space, coverage.missing(reached)
    small = (
        case
        if space.op.cost(case) < CEILING / 50
        else space.nearest_valid({"seed": case["seed"], "values": case["values"]})
    )
    best, gain = None, 0
    for cell in rng.sample(missing, min(len(missing), 4)):
        aimed = coverage.aim(best or small or case, cell)
        # Large cases are slow, so they get a turn only once few gaps are left.
        if aimed and space.op.cost(aimed) <= CEILING / (10 if len(missing) > len(coverage.cells) / 10 else 2):
            best, gain = max((best, gain), (aimed, (coverage.of(aimed) & ~reached).bit_count()), key=itemgetter(1))
    return best


def _fixed(space: Space, rng: random.Random, compiles: bool) -> Iterator[Case | None]:
    """The cases that are too important to leave to chance, early in a run. None stands for a drawn case."""
    for group in chain(sweeps(space), _presets(space, rng)):
        yield from [None] * _BETWEEN_FIXED
        yield from group
    yield from _limits(space, rng, compiles, is_exact=True)


def _limits(space: Space, rng: random.Random, compiles: bool, *, is_exact: bool) -> Iterator[Case | None]:
    """Each size at the end of its domain, or just short of it, with the others small. Narrow indices wrap there."""
    sizes = [name for name, each in space.fields.items() if each.usual and len(space.domains[name].numbers) > FEW]
    # A window, or a shuffled table, would keep the kernel away from the far end.
    plain = {name: space.domains[name][0] for name, each in space.fields.items() if each.feature and not each.per}
    yield from [None] * _BETWEEN_FIXED
    for name, case in zip(sizes, _drawn(space, rng, compiles=False, opening=len(sizes)), strict=False):
        numbers = space.domains[name].numbers
        size = numbers[-1 if is_exact else -1 - rng.randrange(len(numbers) // 32 + 1)]
        yield from [None] * (_BETWEEN_SINGLES if compiles else _BETWEEN_LIMITS)
        if large := at_size(space, space.nearest_valid({**case, **plain}) or case if is_exact else case, name, size):
            yield _with_values(large, rng.choice(_telling(space)))


def _telling(space: Space) -> list[str]:
    """The recipes for a case that is too dear to repeat: those in which every element differs from its neighbours."""
    recipes = space.domains["values"]
    return list(recipes & Domain(("normal", "spike", "wild")) or recipes)


def _with_values(case: Case, recipe: str) -> Case:
    return Case(case.op, {**case, "values": recipe}, case.optional)


def _presets(space: Space, rng: random.Random) -> Iterator[list[Case]]:
    """Those that the target takes as they are. The large ones get one recipe each."""
    recipes = _dealt(list(space.domains["values"] & Domain(("normal", "spike")) or space.domains["values"]), rng)
    for preset in space.op.presets.values():
        case = space.nearest_valid(preset)
        wanted = preset.keys() & space.fields.keys() - {"dtype", "values"}
        if case and all(case[name] == preset[name] for name in wanted) and space.op.cost(case) <= _LARGEST_PRESET:
            tries = 1 if space.op.cost(case) > CEILING else 2
            variants = (refilled(space, case, rng, first=False, last=False) for _ in range(tries))
            yield [space.nearest_valid({**each, **preset, "values": next(recipes)}) or case for each in variants]


def _drawn(space: Space, rng: random.Random, compiles: bool, opening: int) -> Iterator[Case]:
    """Cases in runs that share their shapes. The runs are longer for a kernel that `compiles`."""
    # Each dtype meets every recipe once before it meets any twice.
    decks: defaultdict[str, Iterator[str]] = defaultdict(lambda: _dealt(list(space.domains["values"]), rng))
    while True:
        structures = _epoch(space, rng.getrandbits(64))
        if opening:
            structures.sort(key=lambda case: space.op.cost(case) > CEILING / 50)
        for case in structures:
            work = space.op.cost(case)
            repeats = next(length for most, length in (_COMPILED_RUNS if compiles else _RUNS) if work <= most)
            if opening:
                opening, repeats = opening - 1, 1
            for turn in range(repeats):
                variant = refilled(space, case, rng, first=turn == 0, last=turn == repeats - 1)
                if not compiles and turn >= 2:
                    variant = (nudged if turn == 2 else mutated)(space, variant, rng)
                recipe = next(decks[variant["dtype"]])
                # The plainest recipe is for shrinking. It hides most faults, so it is not worth a shape's only case.
                is_wasted = repeats == 1 and recipe == space.domains["values"][0]
                yield _with_values(variant, next(decks[variant["dtype"]]) if is_wasted else recipe)


def _dealt(cards: list[str], rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(cards, len(cards))


class _EpochDone(BaseException):
    """Not an Exception, which Hypothesis would take for a failure to shrink."""


@contextlib.contextmanager
def _without_literals() -> Iterator[None]:
    """Hypothesis mixes in literals from whichever modules are imported, and has no setting for it.

    The same seed would then give other cases in another process.
    """
    provider: Any = providers.HypothesisProvider
    usual = getattr(provider, "_maybe_draw_constant", None)
    provider._maybe_draw_constant = lambda *_, **__: None
    try:
        yield
    finally:
        provider._maybe_draw_constant = usual


def _epoch(space: Space, epoch_seed: int) -> list[Case]:
    # All of an epoch's cases are drawn inside one Hypothesis example. Separate examples would be
    # mutations of each other, and the first tenth of them minimal, which wastes a campaign's time.
    drawn: list[Case] = []
    strategy = cases_in(space)

    @seed(epoch_seed)
    @settings(
        max_examples=9, database=None, deadline=None, phases=[Phase.generate], verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    @given(st.integers(0, 63), st.data())
    def collect(nonzero: int, data: st.DataObject) -> None:
        if nonzero:  # the first example is always all zeros
            while len(drawn) * len(space.fields) < _EPOCH:
                drawn.append(data.draw(strategy))
            raise _EpochDone

    with contextlib.suppress(_EpochDone), _without_literals():
        collect()
    return drawn
