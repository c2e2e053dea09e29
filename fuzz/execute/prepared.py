"""A case that is ready to run, and what a call on it gave."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.failure import Failure
from tilefuzz.core.field import Purpose
from tilefuzz.core.flush import Flush
from tilefuzz.core.formats import Array, decoded
from tilefuzz.core.op import Op
from tilefuzz.core.ops import find_op
from tilefuzz.corpus.store import Recipes
from tilefuzz.oracles.verdict import Judge, Verdict
from tilefuzz.strategies.inputs import RECIPE_VERSION, build_inputs, dead_memory, with_dead_memory
from tilefuzz.targets.runner import FillBytes, Outcome
from tilefuzz.targets.worker.large_index import Grown

RECIPES = Recipes(RECIPE_VERSION, lambda case: build_inputs(find_op(case.op), case))

# Repeated, these bytes are NaN, a huge number, and an ordinary number in every float format.
_NAN, _HUGE, _ORDINARY = 0xFF, 0x7B, 0x3C


class Fill(Enum):
    ZERO = auto()
    FINITE = auto()  # ordinary numbers, which change a result only if they are really used
    POISON = auto()


@dataclass(frozen=True)
class MemoryFill:
    """What a call puts in the three sorts of memory on which no result may depend, and where its tensors lie."""

    dead: Fill
    guard: Fill
    fresh: Fill
    flush: Flush | None = None


POISONED = MemoryFill(Fill.POISON, Fill.POISON, Fill.POISON)
ZEROED = MemoryFill(Fill.ZERO, Fill.ZERO, Fill.ZERO)


@dataclass
class PreparedCase:
    """A case with its inputs, and the judge that knows what is right for them."""

    case: Case
    judge: Judge
    grown: Grown | None = None  # if its tensors are huge

    @property
    def op(self) -> Op:
        return self.judge.op

    @cached_property
    def dead(self) -> dict[str, Array]:
        """A mask for each input that has dead memory."""
        return dead_memory(self.op, self.case, self.judge.inputs)

    @property
    def has_poison(self) -> bool:
        """Whether the case's own poison is other than zeros."""
        poison = self.op.field_for(Purpose.POISON)
        return bool(self.case[poison.name] != poison.default[0])

    def inputs(self, dead: Fill = Fill.POISON) -> Inputs:
        """Returns the inputs with this in their dead memory."""
        if dead is Fill.POISON:
            return self.judge.inputs
        return with_dead_memory(self.judge.inputs, self.dead, are_zeros=dead is Fill.ZERO)

    def fill_bytes(self, fill: MemoryFill) -> FillBytes:
        # A maximum may skip NaN, and a zero weight hides a huge number, so the poison in guards takes turns.
        poison = _HUGE if self.case[self.op.field_for(Purpose.SEED).name] % 2 else _NAN
        if fill is POISONED:
            return FillBytes(poison, _HUGE, _NAN)
        return FillBytes(
            float_guard={Fill.ZERO: 0, Fill.FINITE: _ORDINARY, Fill.POISON: poison}[fill.guard],
            integer_guard=_HUGE if fill.guard is Fill.POISON else 0,
            fresh={Fill.ZERO: 0, Fill.FINITE: _ORDINARY, Fill.POISON: _NAN}[fill.fresh],
        )


@dataclass
class CallResult:
    """What one call did, with a verdict for each output."""

    prepared: PreparedCase
    outcome: Outcome

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """Empty if the call as a whole failed."""
        unreadable = {name: Verdict(failure) for name, failure in self.outcome.unreadable.items()}
        return self.prepared.judge.verdicts(self.outcome.outputs) | unreadable

    @property
    def failures(self) -> list[Failure]:
        """Why the call stopped, or else what is wrong with each output. Damage to memory is not among them."""
        if self.outcome.stop:
            return [self.outcome.stop]
        return [verdict.failure for verdict in self.verdicts.values() if verdict.failure]

    def failure_of(self, output: str) -> Failure | None:
        """Returns what is wrong with an output, which may be that the call stopped."""
        return self.outcome.stop or self.verdicts[output].failure


def differences(first: Array, second: Array) -> Array:
    """Marks the elements that differ in value. Zeros of either sign are equal, and so are all NaNs."""
    first, second = decoded(first), decoded(second)
    differ: Array = (first != second) & ~(np.isnan(first) & np.isnan(second))
    return differ
