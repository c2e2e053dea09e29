"""What a campaign tells its reporters."""

from collections import Counter
from dataclasses import dataclass, field

from tilefuzz.fuzz.triage import Bucket
from tilefuzz.targets.spec import Spec


@dataclass
class TargetRun:
    """The state of one target's run, and in the end its result."""

    spec: Spec
    source: str  # what to pass to --target to get this target again
    skipped: str = ""  # why it did not run at all
    against: str = ""  # the other kernel of a pair
    ran_on: str = ""
    version: str = ""
    cases: int = 0
    vacuous: int = 0
    rejected: int = 0
    declined: Counter[str] = field(default_factory=Counter)
    avoided: int = 0  # likely repeats of a hang
    too_slow: int = 0
    closest: float = 0.0
    seconds: float = 0.0
    not_tried: list[str] = field(default_factory=list)
    buckets: list[Bucket] = field(default_factory=list)
    now_passing: list[str] = field(default_factory=list)  # ids of saved findings
    problems: list[str] = field(default_factory=list)  # saved findings that could not be read, or a broken set-up

    @property
    def failed(self) -> bool:
        return any(not bucket.entry.finding.known for bucket in self.buckets)


@dataclass(frozen=True)
class Progress:
    run: TargetRun
    doing: str


@dataclass(frozen=True)
class Found:
    run: TargetRun
    bucket: Bucket


@dataclass(frozen=True)
class Finished:
    run: TargetRun


Event = Progress | Found | Finished
