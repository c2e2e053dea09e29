"""What passes between the desk and its lanes."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


@dataclass(frozen=True)
class Batch:
    """A stretch of one task's stream of cases. Whatever the lane does not report on is lent again."""

    task: int
    positions: range
    patience: float  # seconds from now in which failures may be worked on


class CaseStatus(Enum):
    PASSED = auto()
    FAILED = auto()
    REJECTED = auto()
    DECLINED = auto()
    AVOIDED = auto()
    TOO_SLOW = auto()


@dataclass(frozen=True)
class Result:
    """What became of one case on one target."""

    fate: CaseStatus
    reason: str = ""  # for declining
    vacuous: bool = False
    closest: float = 0.0
    findings: tuple[str, ...] = ()
    cells: int = 0

    @property
    def ran(self) -> bool:
        return self.fate in (CaseStatus.PASSED, CaseStatus.FAILED)


@dataclass
class Report:
    doing: str = "starting"
    # For each position since the last report, a result for each side up to the first on which it did not run.
    results: list[list[Result]] = field(default_factory=list)
    ran_on: list[tuple[str, str]] = field(default_factory=list)  # for each side, with the framework's version


@dataclass(frozen=True)
class Question:
    """A call of a method of the desk, or of one of its dockets."""

    docket: tuple[int, int] | None  # the task and the side
    method: str
    arguments: tuple[Any, ...]
