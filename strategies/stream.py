"""An endless, seeded supply of cases for a campaign."""

import contextlib
import random
from collections import defaultdict
from collections.abc import Iterator

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

from tilefuzz.core.case import Case
from tilefuzz.core.domain import is_integer
from tilefuzz.core.field import Role
from tilefuzz.core.space import Space
from tilefuzz.strategies.paged import other_lengths
from tilefuzz.strategies.picks import Reach, pick_choice, pick_size
from tilefuzz.strategies.structure import CEILING, cases_in

_EPOCH = 32
# Where a new shape is cheap, a run opens with this many different ones, since most faults show at once.
_OPENING = 16
_NUDGE = 6


def stream(space: Space, run_seed: str, *, compiles: bool) -> Iterator[Case]:
    """Cases in runs that share their shapes. The runs are longer for a kernel that `compiles`."""
    rng = random.Random(run_seed)
    opening = 0 if compiles else _OPENING
    # Each dtype meets every recipe once before it meets any twice.
    decks: defaultdict[str, Iterator[str]] = defaultdict(lambda: _dealt(list(space.domains["values"]), rng))
    while True:
        structures = _epoch(space, rng.getrandbits(64))
        if opening:
            structures.sort(key=lambda case: space.op.work(case) > CEILING / 50)
        for case in structures:
            repeats = 16 if compiles else 3
            if space.op.work(case) > CEILING / 10:
                repeats = max(2, repeats // 2)
            if opening:
                opening, repeats = opening - 1, 1
            for turn in range(repeats):
                variant = _variant(space, case, rng, first=turn == 0, last=turn == repeats - 1)
                if not compiles and turn == 2:
                    variant = _nudged(space, variant, rng)
                yield Case(variant.op, {**variant, "values": next(decks[variant["dtype"]])}, variant.optional)


def _dealt(cards: list[str], rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(cards, len(cards))


def _nudged(space: Space, case: Case, rng: random.Random) -> Case:
    """Half the time, the largest size moves a little, which fills in the residues between tile edges."""
    sizes = [name for name in space.named(Role.SHAPE) if is_integer(case[name]) and case[name] > 2 * _NUDGE]
    if not sizes or rng.random() < 0.5:
        return case
    name = max(sizes, key=lambda each: case[each])
    return space.settle({**case, name: case[name] + rng.randint(-_NUDGE, _NUDGE)}) or case


class _EpochDone(BaseException):
    """Not an Exception, which Hypothesis would take for a failure to shrink."""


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
            while len(drawn) < _EPOCH:
                drawn.append(data.draw(strategy))
            raise _EpochDone

    with contextlib.suppress(_EpochDone):
        collect()
    return drawn


def _variant(space: Space, case: Case, rng: random.Random, *, first: bool, last: bool) -> Case:
    """The same shapes with new contents."""
    redrawn = ["seed"] if first else space.named(Role.CONTENT, Role.ARRANGEMENT)
    if last and not first and rng.random() < 0.5:
        # Two calls that differ in one setting expose a cache whose key leaves that setting out.
        redrawn.append(rng.choice(space.named(Role.SETTING)))
    values = dict(case)
    for name in redrawn:
        field, domain = space.fields[name], space.domains[name]
        if field.usual:
            values[name] = pick_size(rng.randrange, field, domain, Reach.USUAL)
        else:
            values[name] = pick_choice(rng.randrange, field, domain)
    variant = space.settle(values) or case
    return other_lengths(space, variant, rng) if "block_size" in case and not first else variant
