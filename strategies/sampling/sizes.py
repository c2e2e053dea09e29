"""How one field's value is drawn.

Everything here is written against `pick(n)`, a number below n, so that Hypothesis and a plain seeded
generator can share it. A size is one raw number, folded into the wanted part of its domain. No fold makes a
raw number larger, which is what lets Hypothesis shrink a size across those parts to its true minimum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from hypothesis import strategies as st

from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field

Pick = Callable[[int], int]


@lru_cache(maxsize=1024)
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


def picks_from(draw: Callable[[st.SearchStrategy[int]], int]) -> Pick:
    return lambda count: draw(_below(count)) if count > 1 else 0


class SizeClass(Enum):
    """How far into its domain a size goes."""

    ANY = auto()  # Hypothesis spreads a wide range about evenly over orders of magnitude
    TOP = auto()
    POPULAR = auto()
    MEDIUM = auto()
    USUAL = auto()
    TINY = auto()


@dataclass(frozen=True)
class SizeProfile:
    """Weights over the size classes. Each case picks one profile, from which the class of each axis is sampled.

    So most cases are small with at most one large axis, and a few are large, or true to production, on several at once.
    """

    weighted_classes: tuple[SizeClass, ...]  # each appears as often as its weight says
    cost: int  # the most that the axes which were not drawn large may cost


def _profile(*, popular: int, medium: int, rest: SizeClass = SizeClass.USUAL, cost: int = 300_000) -> SizeProfile:
    classes = [SizeClass.ANY, *[SizeClass.TOP] * 2, *[SizeClass.POPULAR] * popular, *[SizeClass.MEDIUM] * medium]
    return SizeProfile((*classes, *[rest] * (64 - len(classes))), cost)


_PROFILES = (
    *[_profile(popular=1, medium=3)] * 8,
    *[_profile(popular=10, medium=26, cost=600_000)] * 3,
    *[_profile(popular=58, medium=0, cost=2_000_000)] * 2,
    *[_profile(popular=1, medium=8, rest=SizeClass.TINY)] * 3,
)

# A domain this short is a list of things that the user wants tried, so each gets an equal share.
FEW = 16
_MANY_SIZES = 9
_WIDE = 2**62
# Four powers of two near a size, each twice. Where the op has a tile of its own, that replaces the second four.
_TILE_CHOICES = 8
# 2¹⁶ over the golden ratio. Multiplying by it spreads the numbers that Hypothesis favours evenly.
_SPREAD = 40503


def pick_profile(pick: Pick) -> SizeProfile:
    return _PROFILES[pick(len(_PROFILES))]


def pick_size_class(pick: Pick, profile: SizeProfile, sizes: int = _MANY_SIZES) -> SizeClass:
    """Picks the class of one axis. With fewer `sizes` in a case, each can afford to be medium more often."""
    classes = profile.weighted_classes
    index = pick(len(classes))
    promoted = len(classes) * (1 / sizes - 1 / _MANY_SIZES)
    if classes[index] is SizeClass.USUAL and index - classes.index(SizeClass.USUAL) < promoted:
        return SizeClass.MEDIUM
    return classes[index]


def pick_choice(pick: Pick, field: Field, domain: Domain) -> Any:
    """Picks one of a domain's values, and the field's favoured ones more often."""
    extra = [value for value in field.favour if value in domain]
    index = pick(len(domain) + len(extra))
    return domain[index] if index < len(domain) else extra[index - len(domain)]


def pick_size(pick: Pick, field: Field, domain: Domain, size_class: SizeClass, tile: int | None = None) -> Any:
    """Picks a size of this class from a domain, often next to a multiple of a tile."""
    numbers = domain.numbers
    if not numbers or (domain.named and pick(5) < 2):
        return domain.named[pick(len(domain.named))]
    if len(numbers) <= FEW:
        return numbers[pick(len(numbers))]
    popular = [numbers.index(size) for size in field.popular if size in numbers]
    # Hypothesis favours small numbers even in a wide range. The largest of a few is nearly always large.
    wide = size_class is SizeClass.TOP or (size_class is SizeClass.POPULAR and popular)
    raw = max(pick(_WIDE) for _ in range(6 if size_class is SizeClass.TOP else 3)) if wide else pick(len(numbers))
    if size_class is SizeClass.POPULAR and popular:
        return numbers[min(raw, popular[pick(len(popular))])]
    size = numbers[_fold(raw, domain, field.usual, size_class)]
    near_edge = _near_tile_edge(pick, size, tile)
    if near_edge in domain:
        size = near_edge
    # Length 0 and the like are one value among thousands, and would hardly ever come up.
    special = [value for value in (*field.opt_in, *field.favour) if value in numbers]
    return special[0] if special and pick(5) == 4 else size


def _fold(raw: int, domain: Domain, usual: int, size_class: SizeClass) -> int:
    """Maps a raw number to an index into the part of the domain that a size class covers."""
    count = len(domain.numbers)
    if size_class is SizeClass.ANY:
        return raw
    if size_class is SizeClass.TOP:
        return raw if raw < count else count - 1 - raw * _SPREAD % (count * 2 // 3)
    # Up to twice its least, one size of a domain costs about as much as another.
    usual = max(usual, domain.numbers[0])
    span = {SizeClass.TINY: 3, SizeClass.USUAL: usual}.get(size_class, 10 * usual)
    within = domain.index(domain.numbers[0] + span) - len(domain.named)
    return raw % min(count, max(within, min(span, 3)))


def _near_tile_edge(pick: Pick, size: int, own_tile: int | None) -> int:
    """Returns the size itself 3 times in 5, and otherwise a nearby multiple of a tile, give or take one."""
    edges = _TILE_CHOICES * 3
    unchanged = edges * 3 // 2
    edge = pick(unchanged + edges) - unchanged
    if edge < 0:
        return size
    which, step = divmod(edge, 3)
    tile = 1 << max(3, size.bit_length() - which % 4)
    if own_tile and which >= 4:
        tile = own_tile
    elif size < 6:
        return size
    return max(1, round(size / tile)) * tile + (0, 1, -1)[step]
