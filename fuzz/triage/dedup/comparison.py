"""What the rules of deduplication look at, and what they answer."""

from dataclasses import dataclass
from enum import Enum, auto

from tilefuzz.core.domain import is_integer
from tilefuzz.core.op import Fields
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.fuzz.triage.failing_case import FailingCase


class Answer(Enum):
    DIFFERENT = auto()
    ASSUMED = auto()  # to be the same, since time ran out
    SAME = auto()
    IDENTICAL = auto()  # the same case, with the very same errors


@dataclass(frozen=True)
class Decision:
    """It is true unless the bugs are different."""

    answer: Answer
    reason: str

    def __bool__(self) -> bool:
        return self.answer is not Answer.DIFFERENT


def same(reason: str) -> Decision:
    return Decision(Answer.SAME, reason)


def different(reason: str) -> Decision:
    return Decision(Answer.DIFFERENT, reason)


@dataclass(frozen=True)
class Comparison:
    """Two failing cases of one target, and the means to run more.

    Attributes:
        is_marked: whether the known one is marked so that it fails no run. A wrong merge would then hide a new bug.
        tries_other_values: whether experiments may use other recipes and seeds, which takes many more calls.
    """

    experiments: Experiments
    known: FailingCase
    new: FailingCase
    is_marked: bool
    tries_other_values: bool

    @property
    def space(self) -> Space:
        return self.experiments.space


def has_the_sizes_of(space: Space, case: Fields, shrunk: FailingCase) -> bool:
    """Whether a case is at least as large as a shrunk one, in every size that the shrinker could not lower."""
    for name in shrunk.neighbours.below:
        needed, size = space.size(shrunk.case, name), space.size(case, name)
        if is_integer(needed) and not (is_integer(size) and size >= needed):
            return False
    return True
