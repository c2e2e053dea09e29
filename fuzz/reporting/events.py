"""What a campaign tells its reporters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilefuzz.fuzz.reporting.results import FindingStats, TargetRun


@dataclass(frozen=True)
class Resumed:
    """An earlier campaign, as it stood."""

    id: int
    targets: Sequence[str]
    cases: int
    seconds: float
    has_budget_left: bool


@dataclass(frozen=True)
class Started:
    tasks: int
    are_pairs: bool
    seed: int | str
    corpus: Path
    resumed: Resumed | None


@dataclass(frozen=True)
class Progress:
    runs: Sequence[TargetRun]
    elapsed: float


class AboutToSave:
    """A finding is about to be written. If the state file has it first, a killed campaign still knows it as its own."""


@dataclass(frozen=True)
class Found:
    run: TargetRun
    stats: FindingStats


@dataclass(frozen=True)
class Compared:
    """Says whether a failure is the same bug as a finding, and why."""

    run: TargetRun
    text: str


@dataclass(frozen=True)
class Finished:
    run: TargetRun


@dataclass(frozen=True)
class Notice:
    text: str


Event = Started | Progress | AboutToSave | Found | Compared | Finished | Notice
Listener = Callable[[Event], None]
