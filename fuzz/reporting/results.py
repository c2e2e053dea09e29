"""The records of a run and of a replay."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from tilefuzz.core.element_counts import ElementCounts
from tilefuzz.core.failure import Failure
from tilefuzz.core.op import EXAMPLE
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.reporting.terminal import count, share
from tilefuzz.strategies.sampling.coverage import Coverage
from tilefuzz.strategies.sampling.sizes import FEW
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.processes import OutsideEvent

# Fewer cases than this say too little of a kernel to call it ok.
FEWEST_CASES = 10
_MANY_KILLS = 10


class Status(StrEnum):
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    OK = "ok"
    NOT_RUN = "not-run"


@dataclass
class FindingStats:
    """A finding, and how often this campaign has met it."""

    entry: Entry
    new: bool = True  # whether this campaign filed it
    repeats: int = 0  # the drawn cases that showed it
    found_at_case: int = 0  # 0 if only its saved case failed
    other_corpus: Path | None = None  # where it was saved, if the run's own corpus could not be written

    @property
    def seen(self) -> int:
        """How many cases showed it. A new finding has at least one, even if the run stopped before counting it."""
        return max(self.repeats, 1) if self.new else self.repeats


@dataclass
class TargetRun:
    """The counts and findings of one target, during a campaign and after it."""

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
    fewest_cases: int = FEWEST_CASES  # for it to be called ok
    undecided: int = 0  # passing cases in which most of some output could not be judged
    elements: dict[str, ElementCounts] = field(default_factory=dict)  # of each output, over the passing cases
    rejected: int = 0
    declined: Counter[str] = field(default_factory=Counter)  # by reason
    # Some cases that the kernel took, and for each of its own assertions some that it refused.
    accepted: list[Mapping[str, Any]] = field(default_factory=list)
    refused: dict[str, list[Mapping[str, Any]]] = field(default_factory=dict)
    without_launch: int = 0  # passing cases on which a Triton or PyPTO target launched no kernel
    avoided: int = 0  # likely repeats of a hang
    too_slow: int = 0
    closest: float = 0.0  # the largest error over bound that passed
    margins: list[int] = field(default_factory=lambda: [0] * 10)  # decided passes, by each tenth of their `closest`
    seconds: float = 0.0  # added up over jobs
    reached: int = 0  # a set of `coverage`'s cells
    last_discovery: int = 0  # the case that last reached a new cell, or showed a new finding
    findings: dict[str, FindingStats] = field(default_factory=dict)  # by id
    now_passing: dict[str, str | None] = field(default_factory=dict)  # saved findings by id, each with its known mark
    problems: list[str] = field(default_factory=list)  # saved findings that could not be read, or a broken set-up
    notes: Counter[str] = field(default_factory=Counter)  # on events that were no fault of the kernel's
    sampled: int = 0  # cases so large that a sample was judged
    huge: dict[str, str] = field(default_factory=dict)  # for each axis, why tensors were not huge along it, or ""
    largest: dict[str, int] = field(default_factory=dict)  # that ran, of each size
    # For each autotuned Triton kernel, the configurations that ran, and how many it has.
    configs: dict[str, tuple[set[str], int]] = field(default_factory=dict)

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.space)

    @property
    def failed(self) -> bool:
        return any(not stats.entry.finding.known for stats in self.findings.values())

    @property
    def out_of_reach(self) -> dict[str, int]:
        """The largest that ran of each size whose given domain goes well beyond it, to cases that cost too much."""
        space, unreached = self.space, {}
        for name, size in self.largest.items():
            numbers = space.domains[name].numbers
            if not space.is_limited(name) or size >= numbers[-1] / (2 if len(numbers) > FEW else 1):
                continue
            least = space.with_room_for(
                space.simplest(), {name: [numbers[-1]] if space.fields[name].per else numbers[-1]}
            )
            if least and (self.too_slow or space.op.cost(least) > space.budget.ceiling):
                unreached[name] = size
        return unreached

    @property
    def doubts(self) -> list[str]:
        """Why it cannot be called ok even without a finding, each with the remedy."""
        doubts = [
            f"{share(counts.undecided, counts.total)} of {name} is undecided: {_TOO_WIDE}"
            for name, counts in self.elements.items()
            if counts.is_mostly_undecided
        ]
        if not self.elements:  # as in a campaign that the first release began
            doubts = doubts_of_cases(self.undecided, self.cases)
        if 0 < self.without_launch == self.cases - self.failing:
            language = self.spec.kernel_language
            doubts.append(
                f"it never launched a {language} kernel, so only its Python code was tested. Check its wrapper"
            )
        example = self.space.op.presets.get(EXAMPLE, {})
        for line, cases in self.refused.items():
            if any(example.items() <= case.items() for case in cases):
                doubts.append(f"it refused the example's own sizes, at {line}. Check that it takes the example")
        if 0 < self.cases < self.fewest_cases:
            doubts.append(f"only {count(self.cases, 'case')} ran. {self._remedy_for_few_cases}")
        if (kills := self.notes[OutsideEvent.KILLED]) >= max(_MANY_KILLS, self.cases / 20):
            doubts.append(f"its worker was killed {kills:,} times. Unless you did that, check its use of memory")
        return doubts

    @property
    def _remedy_for_few_cases(self) -> str:
        if self.problems:
            return "Mend the error that stopped it"
        if self.declined.total() + self.rejected > self.cases:
            return "Most were declined or rejected, so narrow the domains to what the kernel takes"
        return "Give it more time, or smaller sizes with --where"

    @property
    def status(self) -> Status:
        if self.failed:
            return Status.FAILED
        if not self.cases:
            return Status.NOT_RUN
        return Status.INCONCLUSIVE if self.doubts else Status.OK


_TOO_WIDE = (
    "its bounds are too wide to refuse a wrong result. Try smaller sizes or a wider dtype with --where, "
    "or give a tighter bound with custom_op"
)


def doubts_of_cases(undecided: int, cases: int) -> list[str]:
    """Returns the doubts that a count of whole undecided cases gives, where elements were not counted."""
    return [f"{share(undecided, cases)} of the cases are undecided: {_TOO_WIDE}"] if 2 * undecided > cases else []


# The attributes of a run that the state file holds as they are, each with its key there. The keys are format 1's.
STATE_KEYS = {
    "ran_on": "ran_on", "version": "version", "cases": "cases", "failing": "failing", "undecided": "vacuous",
    "rejected": "rejected", "avoided": "avoided", "too_slow": "too_slow", "closest": "closest", "seconds": "seconds",
    "last_discovery": "last_news",
}  # fmt: skip


def snapshot(run: TargetRun) -> dict[str, Any]:
    """Returns a run as the state file holds it, and as tables show it."""
    findings = [
        {
            "id": stats.entry.finding.id,
            "kind": stats.entry.finding.kind,
            "output": stats.entry.finding.output,
            "known": stats.entry.finding.known,
            "smallest": stats.entry.finding.report.smallest,
            "new": stats.new,
            "repeats": stats.repeats,
            "found_at_case": stats.found_at_case,
        }
        for stats in run.findings.values()
    ]
    return {
        "name": run.spec.name,
        "op": run.spec.op,
        "against": run.against,
        "skipped": run.skipped,
        "doing": run.doing,
        **{key: getattr(run, attribute) for attribute, key in STATE_KEYS.items()},
        "status": run.status,
        "doubts": run.doubts,
        "elements": {name: list(counts) for name, counts in run.elements.items()},
        "notes": dict(run.notes),
        "sampled": run.sampled,
        "huge_tensors": dict(run.huge),
        "largest": dict(run.largest),
        "configs": {kernel: [sorted(ran), count] for kernel, (ran, count) in run.configs.items()},
        "without_launch": run.without_launch,
        "declined": dict(run.declined),
        "findings": findings,
        "now_passing": dict(run.now_passing),
        "margins": list(run.margins),
        "not_tried": run.space.not_tried(),
        "coverage": {"reached": run.reached.bit_count(), "cells": len(run.coverage.cells) if run.cases else 0},
    }


@dataclass(frozen=True)
class CampaignResult:
    """How a campaign ended.

    Attributes:
        problems: errors in the set-up, and targets that tested nothing. Each is a message for the user.
        is_complete: whether it used its whole budget, so that there is nothing to resume.
    """

    seed: int | str
    runs: list[TargetRun]
    jobs: int
    problems: list[str]
    is_complete: bool
    is_interrupted: bool
    is_strict: bool = False  # whether an inconclusive target counts as a problem

    @property
    def inconclusive(self) -> list[TargetRun]:
        return [run for run in self.runs if run.status is Status.INCONCLUSIVE]

    @property
    def all_problems(self) -> list[str]:
        """The problems, and under --strict one for each inconclusive target."""
        doubted = self.inconclusive if self.is_strict else []
        return self.problems + [f"{run.spec.name} is inconclusive: {'; '.join(run.doubts)}." for run in doubted]


class ReplayStatus(StrEnum):
    FAILING = "failing"
    FIXED = "fixed"
    FLAKY = "flaky"
    NOT_SEEN = "not seen"
    COULD_NOT_RUN = "could not run"


@dataclass(frozen=True)
class Replayed:
    """What became of a saved finding's case on one target."""

    finding: Finding
    target: str
    status: ReplayStatus
    failure: Failure | None = None
    is_saved_bug: bool = False  # whether `failure` is the one that was saved
    note: str = ""
    ran_on: str = ""
    results: str = ""  # of both kernels of a pair
    rate: float | None = None  # the share of calls on which a flaky one fails

    @property
    def _is_marked(self) -> bool:
        return bool(self.finding.known) and self.target == self.finding.target

    @property
    def has_stale_mark(self) -> bool:
        return self._is_marked and self.status is ReplayStatus.FIXED

    @property
    def known(self) -> bool:
        """Whether a mark covers the failure. It covers only the bug that was marked, on the kernel that had it."""
        return self._is_marked and self.is_saved_bug
