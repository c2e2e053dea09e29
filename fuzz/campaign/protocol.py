"""The messages between the coordinator and its jobs. A job sends one, and waits for the reply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from tilefuzz.core.element_counts import ElementCounts
from tilefuzz.core.ran_on import RanOn
from tilefuzz.fuzz.triage.messages import Message, Reply
from tilefuzz.targets.worker.messages import Configs


@dataclass(frozen=True)
class Allowance:
    """The time that a task has.

    Attributes:
        share: its seconds in all, or infinity without --time.
        spent: its seconds so far, for each job.
        is_long: whether the run is long enough for huge tensors.
    """

    share: float = math.inf
    spent: float = 0.0
    is_long: bool = False


@dataclass(frozen=True)
class Batch:
    """A range of positions in one task's stream of cases. Those that the job does not report on are requeued."""

    task: int
    positions: range
    shrink_seconds: float  # from now, in which failures may be worked on
    allowance: Allowance


class NoBatch(Enum):
    ASK_AGAIN = auto()  # other jobs have all the cases that are left, but may hand some back
    DONE = auto()


class CaseStatus(Enum):
    PASSED = auto()
    FAILED = auto()
    REJECTED = auto()  # by `requires`
    DECLINED = auto()  # by raising Unsupported
    AVOIDED = auto()  # as a likely repeat of a hang
    TOO_SLOW = auto()
    LEFT_OUT = auto()  # an optional case for which there was no time or memory


class CaseResult(NamedTuple):
    """What became of one case on one target."""

    status: CaseStatus
    reason: str = ""  # for declining
    elements: tuple[tuple[str, ElementCounts], ...] = ()  # of each output, if the case passed
    closest: float = 0.0
    findings: tuple[str, ...] = ()
    cells: int = 0
    has_launched: bool = True  # a kernel, if it passed and one was expected
    # For a kernel that comes with an example, a case that it took or refused. Those show what it asserts.
    case: Mapping[str, Any] | None = None
    is_sampled: bool = False
    huge: tuple[str, str] | None = None  # an axis, and why tensors could not be huge along it, or "" if they were
    note: str = ""
    sizes: tuple[tuple[str, int], ...] = ()  # those in which it is the largest that the job has run
    configs: Configs = ()  # those that the job had not run before

    @property
    def ran(self) -> bool:
        return self.status in (CaseStatus.PASSED, CaseStatus.FAILED)


@dataclass(frozen=True)
class NextBatch(Message[Batch | NoBatch]):
    """Hands back what is left of the job's batch, and asks for another."""


@dataclass(frozen=True)
class JobReport(Message[bool]):
    """Reports on the next positions of the job's batch, and asks whether to go on with it.

    Attributes:
        results: for each position, a result for each side of the task, up to the first on which it did not run.
        ran_on: for each side, once the workers are up.
        notes: for each side, the outside events since the last report, such as a worker that was killed.
    """

    doing: str
    results: list[list[CaseResult]]
    ran_on: list[RanOn]
    notes: list[list[str]]


@dataclass(frozen=True)
class CannotRun(Message[None]):
    """Says that the job cannot run its task. Other jobs may, and other tasks may be in working order."""

    reason: str
    is_unavailable: bool  # for want of a device or a module, and not because of an error


@dataclass(frozen=True)
class ToStore(Message[Reply]):
    """Passes a message from triage on to the store of one side of the job's task."""

    side: int
    message: Message[Reply]
