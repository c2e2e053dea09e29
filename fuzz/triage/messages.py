"""What triage asks of the store that keeps a target's findings, which may be in another process or on another host."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from tilefuzz.core.case import Inputs
from tilefuzz.core.precision import Precision
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.triage.failing_case import FailingCase

Reply = TypeVar("Reply")


class Message(Generic[Reply]):
    """A request, with the type of its reply."""


class Send(Protocol):
    def __call__(self, message: Message[Reply], /) -> Reply:
        """Sends a message, and waits for its reply."""


@dataclass(eq=False)
class Bucket:
    """A finding, and the smallest cases by which its repeats are recognised. The first is the one that is saved."""

    entry: Entry
    cases: list[FailingCase]
    is_new: bool  # whether this campaign filed it
    explained_by: Precision | None = None  # the arithmetic that explains a `precision` finding

    @property
    def id(self) -> str:
        return self.entry.finding.id

    @property
    def is_marked(self) -> bool:
        return bool(self.entry.finding.known)


@dataclass(frozen=True)
class Findings:
    """The state of a store.

    Attributes:
        buckets: all of them, or None if the sender has this revision already.
        unchecked: the folders of saved findings that this campaign has not yet rerun.
    """

    revision: int
    buckets: list[Bucket] | None
    unchecked: list[Path]


@dataclass(frozen=True)
class Saved:
    entry: Entry
    inputs: Inputs


@dataclass(frozen=True)
class GetFindings(Message[Findings]):
    revision: int


@dataclass(frozen=True)
class Load(Message[Saved | None]):
    """Asks for a saved finding to rerun. There is none if it is damaged, or if someone else is dealing with it."""

    folder: Path


@dataclass(frozen=True)
class Checked(Message[None]):
    """Says that a saved finding has been rerun. It has `cases` if its bug is still there."""

    entry: Entry
    cases: list[FailingCase]
    passes: bool = False
    explained_by: Precision | None = None  # as in `Bucket`


@dataclass(frozen=True)
class SaveProvisional(Message[Entry]):
    """Saves a failure as it was first seen, so that it survives if the run is cut short."""

    finding: Finding


@dataclass(frozen=True)
class DiscardProvisional(Message[None]):
    """Removes a provisional finding, unless it has become a real one."""

    entry: Entry


@dataclass(frozen=True)
class AddFinding(Message[str | None]):
    """Files a new bug, and asks for its id. There is none if the store has changed since `revision`.

    With `replaces`, the finding takes the place and the id of that provisional one.
    """

    revision: int
    finding: Finding
    cases: list[FailingCase]
    replaces: Entry | None = None


@dataclass(frozen=True)
class ExtendFinding(Message[None]):
    """Adds smallest cases to a bucket. With `better`, the first of them becomes the one that is saved."""

    id: str
    cases: list[FailingCase]
    better: Finding | None = None


@dataclass(frozen=True)
class RevisePrecision(Message[None]):
    """Gives a `precision` finding another explanation. Without one, it becomes a `wrong-value`.

    Attributes:
        to_accept: its new line, or None to leave the saved finding as it is.
    """

    id: str
    explained_by: Precision | None
    to_accept: str | None


@dataclass(frozen=True)
class Doing(Message[None]):
    """Says what the sender is busy with, for the status line."""

    activity: str


@dataclass(frozen=True)
class Explain(Message[None]):
    """Says why a failure is, or is not, the bug of a finding."""

    text: str
