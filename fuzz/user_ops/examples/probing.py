"""Works out the axes of an example, by changing its sizes and seeing whether the reference still runs."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, combinations, islice

from tilefuzz.core.axes import axis_names
from tilefuzz.fuzz.user_ops.examples.axes import Axes, Probe, Slot, Values
from tilefuzz.fuzz.user_ops.examples.refining import SMALL, Refiner

Group = tuple[int, ...]  # some slots, by position

_MOST_SUBSETS, _MOST_MULTIPLES = 1200, 21


def infer_axes(slots: Sequence[Slot], runs: Probe, traces: Probe = lambda values: True) -> Axes | None:
    """Returns the axes of these slots, or None if the reference runs neither on the example nor on a smaller one.

    `traces` is a slower and stricter probe, which has the last word on whether two equal sizes may differ.
    """
    prober = _Prober(slots, cache(lambda values: min(values, default=1) >= 0 and runs(values)), traces)
    if not prober.shrink():
        return None
    prober.grow_ones()
    axes = prober.split()
    refiner = Refiner(axes, prober.runs)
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
        large = sorted({value for value in self.values if value > SMALL})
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
