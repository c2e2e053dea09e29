"""Works out the axes of an example, by changing its sizes and seeing whether the reference still runs.

A slot is one size in the example, such as the second dimension of `x`. An axis is a set of slots that must change
together, or a formula of other axes.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, combinations, islice, permutations, product
from typing import NamedTuple

from tilefuzz.core.axes import axis_names, axis_size

Values = tuple[int, ...]  # of every slot
Group = tuple[int, ...]  # some slots, by position
Probe = Callable[[Values], bool]

_SMALL = 16  # a size up to this is cheap enough to probe as it is
_STEPS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_DIVISORS = (16, 32, 64, 128, 256, 2, 4, 8)
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23)
_MOST_SUBSETS, _MOST_MULTIPLES = 1200, 21


class Slot(NamedTuple):
    """One size in an example.

    Attributes:
        name: what its axis is called, if it is the first slot of that axis.
        shape: of the tensor that it is a dimension of, or () for a number.
    """

    name: str
    value: int
    owner: str
    position: int = 0
    shape: tuple[int, ...] = ()


@dataclass
class Axes:
    """What was found.

    Attributes:
        formulas: for each slot, its axis, which may be a formula or a number.
        sizes: small and distinct sizes at which the reference runs.
        start: those that can be smaller still, for the traces that show an op's results and its cost.
        example: the example's own sizes.
        ranges: the least size and the step of each axis for which those are not 1.
        limits: pairs of axes, of which the first may not exceed the second.
    """

    formulas: list[str]
    sizes: dict[str, int]
    example: dict[str, int]
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    limits: list[tuple[str, str]] = field(default_factory=list)
    start: dict[str, int] = field(default_factory=dict)

    def values(self, **changes: int) -> Values:
        sizes = self.sizes | changes
        return tuple(axis_size(formula, sizes) if formula != "0" else 0 for formula in self.formulas)

    def substitute(self, name: str, formula: str) -> None:
        """Replaces an axis with a formula everywhere."""
        self.formulas = [substituted(own, name, formula) for own in self.formulas]
        self.limits = [
            (substituted(small, name, formula), substituted(large, name, formula)) for small, large in self.limits
        ]
        if name not in axis_names(formula):
            for known in (self.sizes, self.example, self.ranges, self.start):
                known.pop(name, None)


def substituted(text: str, name: str, formula: str) -> str:
    return (
        formula
        if text == name
        else re.sub(rf"\b{name}\b", formula if formula.isalnum() or formula.isidentifier() else f"({formula})", text)
    )


def infer_axes(slots: Sequence[Slot], runs: Probe, traces: Probe = lambda values: True) -> Axes | None:
    """Returns the axes of these slots, or None if the reference runs neither on the example nor on a smaller one.

    `traces` is a slower and stricter probe, which has the last word on whether two equal sizes may differ.
    """
    prober = _Prober(slots, cache(lambda values: min(values, default=1) >= 0 and runs(values)), traces)
    if not prober.shrink():
        return None
    prober.grow_ones()
    axes = prober.split()
    refiner = _Refiner(axes, prober.runs)
    refiner.find_block_counts()
    refiner.find_formulas()
    refiner.find_steps()
    refiner.make_distinct()
    refiner.find_limits()
    refiner.find_start()
    return axes


class _Prober:
    """Finds the sets of slots that change together."""

    def __init__(self, slots: Sequence[Slot], runs: Probe, traces: Probe) -> None:
        self.slots, self.runs, self._traces = slots, runs, traces
        self.values = tuple(slot.value for slot in slots)

    def _with(self, group: Group, value: int) -> Values:
        return tuple(value if at in group else own for at, own in enumerate(self.values))

    def _take(self, values: Values) -> bool:
        if runs := self.runs(values):
            self.values = values
        return runs

    def _take_mapped(self, changes: dict[int, int]) -> bool:
        """Replaces sizes by their values, provided that sizes which differed still do."""
        values = tuple(changes.get(value, value) for value in self.values)
        return len(set(values)) == len(set(self.values)) and self._take(values)

    def shrink(self) -> bool:
        """Makes the sizes small, so that the many probes to come are quick. Returns whether the reference ever ran."""
        large = sorted({value for value in self.values if value > _SMALL})
        if self._take_mapped(
            dict(zip(large, (size for size in range(8, 999, 2) if size not in self.values), strict=False))
        ):
            return True
        for groups in ([large], [[value] for value in reversed(large)], combinations(reversed(large), 2)):
            for group in groups:
                if set(group) <= set(self.values):
                    self._divide(group)
        return self.runs(self.values)

    def _divide(self, group: Sequence[int]) -> None:
        for power in range(min(group, default=0).bit_length() - 2, 0, -1):
            is_whole = len(group) == 1 or not any(value % 2**power for value in group)
            if is_whole and max(group) >> power >= 8 and self._take_mapped({value: value >> power for value in group}):
                return

    def grow_ones(self) -> None:
        """Makes an axis of each size of 1 that is no broadcast, such as a batch of one."""
        ones = [at for at, slot in enumerate(self.slots) if slot.value == 1 and set(slot.shape) != {1}]
        for position in dict.fromkeys(self.slots[at].position for at in ones):
            everywhere = tuple(at for at in ones if self.slots[at].position == position)
            # A tensor with more ones than the others, such as a mask or a table of angles, is likely broadcast.
            fewest = min(self.slots[at].shape.count(1) for at in everywhere)
            alike = tuple(at for at in everywhere if self.slots[at].shape.count(1) == fewest)
            unused = next(size for size in range(3, 999, 2) if size not in self.values)
            if not self._take(self._with(alike, unused)):
                self._take(self._with(everywhere, unused))

    def split(self) -> Axes:
        axes = Axes([str(value) for value in self.values], {}, {})
        for value in dict.fromkeys(value for value in self.values if value > 1):
            equal = tuple(at for at, own in enumerate(self.values) if own == value)
            for group in self._groups(equal):
                first = self.slots[group[0]]
                axes.sizes[first.name], axes.example[first.name] = value, first.value
                for at in group:
                    axes.formulas[at] = first.name
                if multiples := self._multiples(group):
                    factor = f"{self.slots[multiples[0]].name}_group"
                    axes.sizes[factor], axes.example[factor] = 2, 1
                    for at in multiples:
                        axes.formulas[at] = f"{first.name}*{factor}"
        order = dict.fromkeys(name for formula in axes.formulas for name in axis_names(formula))
        axes.sizes, axes.example = ({name: known[name] for name in order} for known in (axes.sizes, axes.example))
        return axes

    def _groups(self, equal: Group) -> Iterator[Group]:
        """Splits slots of one size into the smallest groups that can change on their own."""
        left = equal
        subsets = chain.from_iterable(combinations(equal, count) for count in range(1, len(equal)))
        # Two dimensions of one tensor are seldom tied, so other subsets come first.
        tried = sorted(
            islice(subsets, 20 * _MOST_SUBSETS),
            key=lambda group: len({self.slots[at].owner for at in group}) < len(group),
        )
        from_start = {at: self.slots[at].position for at in equal}
        from_end = {at: self.slots[at].position - len(self.slots[at].shape) for at in equal}
        by_position = [
            tuple(at for at in equal if positions[at] == position)
            for positions in (from_start, from_end)
            for position in sorted(set(positions.values()))
        ]
        for group in (*tried[:_MOST_SUBSETS], *by_position):
            if set(group) < set(left) and self._can_change(group):
                left = tuple(at for at in left if at not in group)
                yield group
        yield left

    def _multiples(self, group: Group) -> Group:
        """Returns the slots of a group that may be any multiple of the rest, as query heads may be of key heads."""
        value = self.values[group[0]]
        # A last axis may only seem so, since a reference often flattens its tensor to rows of the expected length.
        inner = [at for at in group if 0 < self.slots[at].position < len(self.slots[at].shape) - 1]
        for some in islice(chain(combinations(inner, 1), combinations(inner, 2)), _MOST_MULTIPLES):
            sizes = {2 * value: True, 3 * value: True, 2 * value + 1: False}
            if len(some) < len(group) and all(self.runs(self._with(some, size)) == sizes[size] for size in sizes):
                return some
        return ()

    def _can_change(self, group: Group) -> bool:
        """Whether slots can both grow and shrink. A loop takes a tensor that is too long, but no short one."""
        value = self.values[group[0]]
        larger, smaller = (
            [self._with(group, size) for size in sizes] for sizes in ((value + 1, 2 * value), (value - 1, value // 2))
        )
        return all(any(map(self.runs, probes)) for probes in (larger, smaller)) and all(
            any(map(self._traces, filter(self.runs, probes))) for probes in (larger, smaller)
        )


class _Refiner:
    """Finds how the axes depend on each other, and which sizes each may have."""

    def __init__(self, axes: Axes, runs: Probe) -> None:
        self.axes, self._runs = axes, runs

    def runs(self, **changes: int) -> bool:
        return min(changes.values(), default=1) > 0 and self._runs(self.axes.values(**changes))

    def _is_free(self, name: str) -> bool:
        size = self.axes.sizes[name]
        return (
            self.runs(**{name: size + 1})
            and self.runs(**{name: 2 * size + 1})
            and (size < 3 or self.runs(**{name: size - 1}))
        )

    def find_block_counts(self) -> None:
        """Finds the axes that count another's blocks, of which the last may be short."""
        example = self.axes.example
        for (name, other), block in product(list(permutations(example, 2)), _DIVISORS):
            if name in example and other in example and example[name] == -(-example[other] // block):
                probes = {(2, 2 * block): True, (2, 2 * block + 1): False, (3, 2 * block + 1): True}
                if all(self.runs(**{name: count, other: size}) == probes[count, size] for count, size in probes):
                    self.axes.substitute(name, f"cdiv({other},{block})")

    def find_formulas(self) -> None:
        sizes = self.axes.sizes
        bound, sources = [name for name in sizes if not self._is_free(name)], set[str]()
        for rank in range(2):
            for name in sorted(bound, key=sizes.__getitem__, reverse=True):
                if name in sources:
                    continue
                others = [other for other in bound if other != name]
                for formula in self._candidates(rank, name, others):
                    if self._follows(name, formula):
                        sources.update(axis_names(formula))
                        bound.remove(name)
                        self._adopt(name, formula)
                        break

    def _candidates(self, rank: int, name: str, others: list[str]) -> list[str]:
        """Returns formulas that give an axis its size, both now and in the example. A low rank is more specific."""
        sizes, example = self.axes.sizes, self.axes.example
        formulas = [
            [f"{a}{sign}{b}" for sign in ("*", "+", "+2*") for a, b in permutations(others, 2)],
            [
                *(f"{sizes[name] // sizes[other]}*{other}" for other in others if sizes[name] >= 2 * sizes[other]),
                *(f"{other}+{more}" for other in others for more in (1, 2)),
                *(f"{other}//{divisor}" for other in others for divisor in _DIVISORS),
            ],
        ][rank]
        return [
            formula
            for formula in formulas
            if all(axis_size(formula, known) == known[name] for known in (sizes, example))
        ]

    def _follows(self, name: str, formula: str) -> bool:
        """Whether the reference runs when an axis follows a formula, and does not always when it stays behind."""
        sizes = self.axes.sizes
        for source in axis_names(formula):
            size = sizes[source]
            probes = [{source: 2 * size + 1}, {source: 3 * size - 1}]
            if not all(self.runs(**probe, **{name: axis_size(formula, sizes | probe)}) for probe in probes):
                probes = [{source: 2 * size}, {source: 3 * size}]
                if not all(self.runs(**probe, **{name: axis_size(formula, sizes | probe)}) for probe in probes):
                    return False
            if all(self.runs(**probe) for probe in probes):
                return False
        return True

    def _adopt(self, name: str, formula: str) -> None:
        axes = self.axes
        factor, _, source = formula.partition("*")
        if factor.isdigit() and self.runs(**{name: (int(factor) + 1) * axes.sizes[source]}):  # as with grouped heads
            group = f"{name}_group"
            axes.sizes[group] = axes.example[group] = int(factor)
            formula = f"{source}*{group}"
        axes.substitute(name, formula)

    def find_steps(self) -> None:
        """Finds the least step by which each axis can change. One that cannot becomes a number."""
        for name, size in list(self.axes.sizes.items()):
            steps = sorted(
                step for step in {*_STEPS, *(size // parts for parts in range(1, 9))} if step and size % step == 0
            )
            for direction in (1, -1):
                found = next(
                    (
                        step
                        for step in steps
                        if all(
                            self.runs(**{name: size + direction * count * step})
                            for count in (1, 3 if direction > 0 else 1)
                        )
                    ),
                    None,
                )
                if found:
                    self.axes.ranges[name] = found, found
                    break
            else:
                self.axes.substitute(name, str(size))

    def make_distinct(self) -> None:
        """Gives each axis a size of its own, so that later probes can tell which one an index belongs to."""
        axes = self.axes
        unstepped = sorted((name for name in axes.sizes if axes.ranges[name][1] == 1), key=axes.sizes.__getitem__)
        primes = dict(zip(unstepped, _PRIMES, strict=False))  # whose products are distinct too
        if self.runs(**primes):
            axes.sizes.update(primes)
        for name, size in list(axes.sizes.items()):
            taken = {value for value, formula in zip(axes.values(), axes.formulas, strict=True) if formula != name}
            if size in taken or size < 3:
                step = axes.ranges[name][1]
                free = (
                    other
                    for other in range(size + step, size + 12 * step, step)
                    if not {other - 1, other, other + 1} & taken
                )
                axes.sizes[name] = next((other for other in islice(free, 2) if self.runs(**{name: other})), size)

    def find_limits(self) -> None:
        """Finds the axes that may not outgrow another, and then the least size of each."""
        axes, sizes = self.axes, self.axes.sizes
        for name, size in sizes.items():
            step = axes.ranges[name][1]
            large = (2 * max(sizes.values()) // step + 1) * step
            if large > 8 * max(size, _SMALL) or self.runs(**{name: large}):
                continue
            for other in sizes:
                enough = -(-large // axes.ranges[other][1]) * axes.ranges[other][1]
                if sizes[other] >= size and other != name and self.runs(**{name: large, other: enough}):
                    axes.limits.append((name, other))
                    break
        for name, (_, step) in list(axes.ranges.items()):
            smaller = [small for small, large in axes.limits if large == name]
            low, high = 1, sizes[name] // step  # in steps
            while low < high:
                middle = low if low == 1 else (low + high) // 2
                along = {small: min(sizes[small], middle * step) for small in smaller}
                low, high = (low, middle) if self.runs(**{name: middle * step}, **along) else (middle + 1, high)
            axes.ranges[name] = low * step, step
            if axes.ranges[name] == (1, 1):
                del axes.ranges[name]

    def find_start(self) -> None:
        axes = self.axes
        for name, size in axes.sizes.items():
            least, step = axes.ranges.get(name, (1, 1))
            # Next to its least size, as with a convolution, the work does not yet grow as it will.
            small = -(-max(4, least if least == step else 3 * least) // step) * step
            if small < size and self.runs(**axes.start, **{name: small}):
                axes.start[name] = small
