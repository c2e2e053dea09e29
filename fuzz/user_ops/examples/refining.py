"""Works out the formulas, the steps and the limits of axes that are known to change together."""

from itertools import islice, permutations, product

from tilefuzz.core.axes import axis_names, axis_size
from tilefuzz.fuzz.user_ops.examples.axes import Axes, Probe

SMALL = 16  # a size up to this is cheap enough to probe as it is
_STEPS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_DIVISORS = (16, 32, 64, 128, 256, 2, 4, 8)
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23)


class Refiner:
    """Finds how the axes depend on each other, and which sizes each may have."""

    def __init__(self, axes: Axes, runs: Probe) -> None:
        self.axes, self._runs = axes, runs

    def runs(self, /, **changes: int) -> bool:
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
            if large > 8 * max(size, SMALL) or self.runs(**{name: large}):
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
