"""What a campaign tells its reporters."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilefuzz.core.space import Space
from tilefuzz.corpus.store import Entry
from tilefuzz.strategies.sampling.coverage import Coverage
from tilefuzz.targets.spec import Spec


@dataclass
class FindingStats:
    """A finding, as this campaign has met it."""

    entry: Entry
    new: bool = True
    repeats: int = 0  # the drawn cases that showed it
    found_at_case: int = 0  # 0 if only its saved case failed

    @property
    def seen(self) -> int:
        """The case that a new finding came from may not have been counted, if the run stopped first."""
        return max(self.repeats, 1) if self.new else self.repeats


@dataclass
class TargetRun:
    """The state of one target's run, and in the end its result."""

    spec: Spec
    space: Space
    source: str  # what to pass to --target to get this target again
    skipped: str = ""  # why it did not run at all
    against: str = ""  # the other kernel of a pair
    ran_on: str = ""
    version: str = ""
    doing: str = ""
    cases: int = 0
    failing: int = 0
    vacuous: int = 0
    rejected: int = 0
    declined: Counter[str] = field(default_factory=Counter)
    avoided: int = 0  # likely repeats of a hang
    too_slow: int = 0
    closest: float = 0.0
    margins: list[int] = field(default_factory=lambda: [0] * 10)  # decided passes, by each tenth of their `closest`
    seconds: float = 0.0  # added up over lanes
    reached: int = 0  # a set of `coverage`'s cells
    last_news: int = 0  # the case that last reached a new cell, or showed a new finding
    findings: dict[str, FindingStats] = field(default_factory=dict)  # by id
    now_passing: dict[str, str | None] = field(default_factory=dict)  # saved findings by id, each with its known mark
    problems: list[str] = field(default_factory=list)  # saved findings that could not be read, or a broken set-up

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.space)

    @property
    def failed(self) -> bool:
        return any(not each.entry.finding.known for each in self.findings.values())


PLAIN_COUNTS = (
    "ran_on", "version", "cases", "failing", "vacuous", "rejected", "avoided", "too_slow", "closest", "seconds",
    "last_news",
)  # fmt: skip


def snapshot(run: TargetRun) -> dict[str, Any]:
    """As the state file holds it, and as tables show it."""
    findings = []
    for each in run.findings.values():
        finding = each.entry.finding
        findings.append({
            "id": finding.id, "kind": finding.kind, "known": finding.known, "smallest": finding.report.smallest,
            "new": each.new, "repeats": each.repeats, "found_at_case": each.found_at_case,
        })  # fmt: skip
    return {
        "name": run.spec.name, "op": run.spec.op, "against": run.against, "skipped": run.skipped, "doing": run.doing,
        **{key: getattr(run, key) for key in PLAIN_COUNTS}, "declined": dict(run.declined), "findings": findings,
        "now_passing": dict(run.now_passing), "margins": list(run.margins), "not_tried": run.space.not_tried(),
        "coverage": {"reached": run.reached.bit_count(), "cells": len(run.coverage.cells) if run.cases else 0},
    }  # fmt: skip


@dataclass(frozen=True)
class Progress:
    runs: Sequence[TargetRun]
    elapsed: float


class Filing:
    """A finding is about to be written. If the state has it first, a killed campaign still knows it for its own."""


@dataclass(frozen=True)
class Found:
    run: TargetRun
    sighting: FindingStats


@dataclass(frozen=True)
class Finished:
    run: TargetRun


@dataclass(frozen=True)
class Notice:
    text: str


Event = Progress | Filing | Found | Finished | Notice
