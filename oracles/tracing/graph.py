"""The record of one run of a reference.

Every element that the reference reads or computes has an id. A tensor is an array of ids, so views, indexing and
assignment only move ids around, and need no rules. Each step that computes something makes new ids.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.formats import FLOAT32, Array, Format
from tilefuzz.oracles.bounds.interval import Bounded

# The id of an exact zero. Moves that pad with zeros so need no care.
ZERO = 0
# Each element takes about 50 bytes while the bounds are worked out.
MOST_ELEMENTS = 2**26
# In the units of `Op.cost`. A step costs as much as a small array, and a term of a product far less than an element.
_WORK_PER_STEP, _WORK_PER_ELEMENT, _WORK_PER_TERM = 1000, 3, 1 / 8


class CannotBound(UsageError):
    def __init__(self, what: str, why: str = "tilefuzz has no rule for its error", place: str = "") -> None:
        super().__init__(
            f"cannot bound {what}: {why}. Write that step with other operations, or give the bound yourself with "
            "tilefuzz.custom_op."
        )
        self.place = place  # the reference's line, if the traceback does not show it


@dataclass(frozen=True)
class Primitive:
    """One sort of step.

    Attributes:
        exact: computes it in float64. It must allow for a further leading axis on all its operands.
        bound: takes a `Calculator` and the operands as `Bounded`, and returns the result as one.
        is_pointwise: whether each element depends only on the operands' elements at its own position.
        is_discrete: whether its result jumps, as a comparison's does.
        data: what its gradient needs to know besides its operands.
    """

    name: str
    exact: Callable[..., Array]
    bound: Callable[..., Bounded]
    is_pointwise: bool = False
    is_discrete: bool = False
    data: Array | None = None


class Operand(NamedTuple):
    ids: Array
    sources: tuple[int, ...]  # the steps that made them, without the zero
    offset: int  # of the first element within its step, if there is only one step


@dataclass(eq=False)
class Step:
    """An input, a constant or a computation.

    Attributes:
        name: of an input.
        error: of a constant or an input, or what a computation has besides that of its rule.
        kept_in: the reference rounded it to this. That counts once it is used, as a result may be rounded anyway.
        is_whole: whether it is done in integers, and so is exact if its operands are.
        is_certain: whether it holds integers that no float has had a say in.
    """

    start: int
    shape: tuple[int, ...]
    stop: int
    primitive: Primitive | None = None
    operands: tuple[Operand, ...] = ()
    name: str = ""
    error: Array | float = 0.0
    kept_in: Format = FLOAT32
    is_whole: bool = False
    is_certain: bool = False

    @property
    def ids(self) -> Array:
        return np.arange(self.start, self.stop, dtype=np.int32).reshape(self.shape)

    def keep_in(self, format: Format) -> None:
        self.kept_in = min(self.kept_in, format, key=lambda candidate: candidate.bits)


class Assumption(NamedTuple):
    """Elements that left the graph as plain numbers, and the error to raise if they turn out not to be exact."""

    operand: Operand
    error: Exception


class Graph:
    """The steps of a reference, in order, with their exact values.

    Attributes:
        rounds_as_written: whether each operation of the reference may round its result to that result's dtype.
        is_differentiated: whether gradients will be taken.
        read_whole: the elements that count as read although no step may use them, as with a strided convolution.
        work: the cost of each step.
    """

    def __init__(self, *, rounds_as_written: bool = False, is_differentiated: bool = False) -> None:
        self.rounds_as_written, self.is_differentiated = rounds_as_written, is_differentiated
        self.steps: list[Step] = []
        self.assumptions: list[Assumption] = []
        self.read_whole: list[Array] = []
        self.work: list[float] = []
        self.values, self.step_of = np.empty(1024), np.empty(1024, np.int32)
        self.size = self._elements_read = 0
        self._is_whole = False
        self._numbers: dict[tuple[float, float], Array] = {}
        self._add(np.zeros(())).is_certain = True

    def _add(self, value: Array) -> Step:
        start, stop = self.size, self.size + value.size
        if stop > len(self.values):
            if stop > MOST_ELEMENTS:
                raise Unsupported(f"the reference has more than {MOST_ELEMENTS:,} elements in all")
            values, step_of = np.empty(2 * stop), np.empty(2 * stop, np.int32)
            values[:start], step_of[:start] = self.values[:start], self.step_of[:start]
            self.values, self.step_of = values, step_of
        self.values[start:stop], self.step_of[start:stop], self.size = value.ravel(), len(self.steps), stop
        self.steps.append(Step(start, value.shape, stop))
        return self.steps[-1]

    def count_work(self, elements: int) -> None:
        self.work.append(_WORK_PER_ELEMENT * max(elements, 1))

    def constant(self, value: object, error: Array | float | None = None, *, name: str = "") -> Array:
        """Adds a constant, or with a name an input, and returns its ids. A constant may be held in float32."""
        array = np.asarray(value)
        self.count_work(array.size)
        is_whole, key = array.dtype.kind in "iub", None
        if not array.ndim and error is None and not name and not is_whole:
            key = float(array), float(np.copysign(1, array))
            if key in self._numbers:
                return self._numbers[key].copy()
        step = self._add(array.astype(np.float64, copy=False))
        step.name, step.is_certain = name, is_whole and error is None
        if error is not None or not is_whole:
            step.error = Bounded.constant(array).error if error is None else error
        if key:
            self._numbers[key] = step.ids
        return step.ids

    def operand(self, ids: Array) -> Operand:
        if not ids.size:
            return Operand(ids.copy(), (), 0)
        lowest = int(ids.min())
        first, last = int(self.step_of[lowest]), int(self.step_of[ids.max()])
        if first == last:
            return Operand(ids.copy(), (first,) if first else (), lowest - self.steps[first].start)
        sources = np.flatnonzero(np.bincount(self.step_of.take(ids).ravel()))
        return Operand(ids.copy(), tuple(sources[sources > 0].tolist()), 0)

    def compute(self, primitive: Primitive, *operands: Array) -> Array:
        """Adds a step on these arrays of ids, and returns the ids of its result."""
        self._elements_read += sum(ids.size for ids in operands)
        if self._elements_read > 2 * MOST_ELEMENTS or any(ids.size > MOST_ELEMENTS // 2 for ids in operands):
            raise Unsupported(f"the reference reads more than {2 * MOST_ELEMENTS:,} elements in all")
        read = tuple(map(self.operand, operands))
        step = self._add(np.asarray(primitive.exact(*map(self.values.take, operands)), np.float64))
        step.primitive, step.operands, step.is_whole = primitive, read, self._is_whole
        size = max(step.stop - step.start, 1)
        self.work += [_WORK_PER_STEP, _WORK_PER_ELEMENT * size]
        if not primitive.is_pointwise:
            self.count_work(max(ids.size for ids in operands))
        if primitive.name == "matmul":
            self.work.append(_WORK_PER_TERM * size * max(operands[0].shape[-1], 1))
        return step.ids

    @contextmanager
    def in_integers(self, is_whole: bool = True) -> Iterator[None]:
        """Marks the steps that are added inside as done in integers."""
        before, self._is_whole = self._is_whole, self._is_whole or is_whole
        try:
            yield
        finally:
            self._is_whole = before

    def is_certain(self, ids: Array) -> bool:
        return all(self.steps[source].is_certain for source in self.operand(ids).sources)

    def plain(self, ids: Array, error: Exception | None = None) -> Array:
        """Returns the values of some elements. Unless they prove to be exact, bounding the graph raises `error`."""
        operand = self.operand(ids)
        if not all(self.steps[source].is_certain for source in operand.sources):
            error = error or Unsupported("a tie or rounding decides an index or a branch of the reference")
            self.assumptions.append(Assumption(operand, error))
        return np.asarray(self.values.take(ids))

    def round_as_written(self, ids: Array, format: Format, since: int) -> None:
        """Lets the result of one of the reference's operations, which began at the step `since`, be rounded."""
        if self.rounds_as_written and format.bits < FLOAT32.bits and len(self.steps) > since:
            for source in self.operand(ids).sources:
                if source >= since:
                    self.steps[source].keep_in(format)

    def ancestors(self, operands: Sequence[Operand]) -> list[int]:
        """Returns the steps that these operands depend on, in order."""
        needed = {source for operand in operands for source in operand.sources}
        for number in range(max(needed, default=0), 0, -1):
            if number in needed:
                for operand in self.steps[number].operands:
                    needed.update(operand.sources)
        return sorted(needed)
