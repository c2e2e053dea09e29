"""A failure together with its case, and all that triage has learnt about it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from tilefuzz.core.case import Case
from tilefuzz.core.failure import Failure
from tilefuzz.core.rate import Rate
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.triage.experiments import FIRST_CALL, FLAKY, PLAIN, ReproSteps
from tilefuzz.fuzz.triage.neighbours import Neighbours


class Stage(Enum):
    SEEN = auto()  # as a case first showed it
    UNREPRODUCED = auto()  # seen once, and never again
    PARTLY_SHRUNK = auto()  # time ran out
    SHRUNK = auto()


@dataclass
class FailingCase:
    """One case on which a kernel fails in one way.

    Attributes:
        rate: how often it fails, if not on every call.
        may_be_rounding: whether the error of a shrunk case is small enough for that.
        shapes: those of its input tensors, if it is a case that was drawn.
        newly_failing: neighbours that passed when a known finding was saved, and fail now. They show another bug.
        newly_wrong_outputs: likewise, the other outputs that were right on its case then.
        recent_repeats: the shapes and settings of the last few cases that were counted as repeats of this one.
    """

    case: Case
    failure: Failure
    steps: ReproSteps = PLAIN
    stage: Stage = Stage.SEEN
    neighbours: Neighbours = field(default_factory=Neighbours)
    shrink_calls: int = 0
    rate: Rate | None = None
    may_be_rounding: bool = False
    shapes: tuple[tuple[int, ...], ...] = ()
    newly_failing: list[Case] = field(default_factory=list)
    newly_wrong_outputs: set[str] = field(default_factory=set)
    recent_repeats: list[object] = field(default_factory=list)

    @staticmethod
    def of(finding: Finding) -> "FailingCase":
        """Returns a finding's case and failure as they were saved, without its neighbours."""
        steps = ReproSteps(before=tuple(finding.before)) if finding.before else FLAKY if finding.flaky else PLAIN
        steps = FIRST_CALL if finding.is_first_call else steps
        stage = Stage.SHRUNK if finding.shrunk else Stage.SEEN
        return FailingCase(finding.case, finding.failure, steps, stage, rate=finding.rate)
