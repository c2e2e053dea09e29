"""`tilefuzz.run`: a campaign from Python."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.campaign.run import run_campaign
from tilefuzz.fuzz.execute.hosts import declared_targets
from tilefuzz.fuzz.reporting import json_records, text
from tilefuzz.fuzz.reporting.results import CampaignResult, FindingStats, TargetRun
from tilefuzz.fuzz.reporting.summary import summary_text
from tilefuzz.fuzz.settings import settings_from
from tilefuzz.targets.devices import is_in_worker

__all__ = ["run"]

TargetArgument = Callable[..., Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class FindingResult:
    """One bug. `str` gives the report that the command line prints.

    Attributes:
        kind: such as "wrong-value" or "crash".
        output: the output that is wrong, or None if the call as a whole failed.
        case: the smallest case that was found.
        known: why it fails no run, if it is marked known.
        path: its folder in the corpus.
    """

    id: str
    target: str
    kind: str
    output: str | None
    case: Case
    known: str | None
    path: Path
    _report: str = field(repr=False)

    def __str__(self) -> str:
        return self._report


@dataclass(frozen=True)
class TargetResult:
    """What became of one target. `str` gives the summary that the command line prints.

    Attributes:
        status: "failed", "inconclusive", "ok" or "not-run".
        cases: how many ran.
        undecided: how many of those passed with bounds too wide to judge most of some output.
        outputs: for each output, the share of its elements that no bound decided.
        skipped: why it did not run at all, or None.
        ran_on: the device, with a note if an interpreter or a model stood in for it.
    """

    name: str
    op: str
    status: str
    cases: int
    undecided: int
    outputs: dict[str, float]
    skipped: str | None
    ran_on: str
    findings: list[FindingResult]
    _summary: str = field(repr=False)

    def __str__(self) -> str:
        return self._summary


@dataclass(frozen=True)
class RunResult:
    """What `run` returns. `str` gives every finding and summary.

    Attributes:
        seed: pass it to `run` to get the same cases again.
        problems: a message for each broken set-up, for each target on which no case ran, and with `strict` for each
            that is inconclusive.
    """

    seed: int
    targets: list[TargetResult]
    problems: list[str]
    _record: dict[str, Any] = field(repr=False)

    @property
    def findings(self) -> list[FindingResult]:
        """The findings of all targets, known ones included."""
        return [finding for target in self.targets for finding in target.findings]

    @property
    def ok(self) -> bool:
        """Whether the command line would exit with status 0: there is no problem, and every finding is known."""
        return not self.problems and all(finding.known for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """Returns what `tilefuzz run --json` writes."""
        record: dict[str, Any] = json.loads(json.dumps({"format": json_records.FORMAT, **self._record}))
        return record

    def __str__(self) -> str:
        summaries = "\n".join([*map(str, self.targets), *(f"error: {problem}" for problem in self.problems)])
        return "\n\n".join([*map(str, self.findings), summaries])


def run(
    targets: TargetArgument | Iterable[TargetArgument],
    *,
    cases: int | None = None,
    time: float | str | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    where: Mapping[str, Any] | None = None,
    device: str | None = None,
    timeout: float | str | None = None,
    corpus: str | os.PathLike[str] | None = None,
    strict: bool | None = None,
) -> RunResult:
    """Fuzzes kernels as `tilefuzz run` does, saves what fails, and returns the results. It prints nothing.

    Workers import the file that declares a kernel. So in that file, call it under `if __name__ == "__main__":`.
    Options that are not given come from [tool.tilefuzz], as on the command line.

    Args:
        targets: a function under `@tilefuzz.target`, a TARGET as on the command line, or a list of those.
        cases: how many to run on each target.
        time: for the whole run, in seconds or written like "5m". Without it and `cases`, a run takes 60 seconds.
        seed: the same seed gives the same cases. It is random by default.
        jobs: how many kernels to run at once, each on a device of its own.
        where: narrows the domains of fields, each to one value, a list or a range.
        device: "cpu", "cuda", "npu" or "tpu", with ":N" for one of several. It is the best one by default.
        timeout: a kernel call that takes longer is a hang. It is 30 seconds by default.
        corpus: the folder for findings. It is tilefuzz-corpus in the working directory by default.
        strict: whether an inconclusive target is a problem.

    Raises:
        UsageError: if an argument is wrong, or no target can start.
    """
    if is_in_worker():
        raise UsageError('a worker is importing this file, so call tilefuzz.run under `if __name__ == "__main__":`.')
    options = {
        "cases": cases,
        "time": time,
        "seed": seed,
        "jobs": jobs,
        "where": where,
        "device": device,
        "strict": strict,
    }
    options |= {"timeout": timeout, "corpus": os.fspath(corpus) if isinstance(corpus, os.PathLike) else corpus}
    settings = settings_from({"targets": _arguments(targets), **options}, "")
    # The hosts must find every module that this process would.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    result = run_campaign(settings, environment={"PYTHONPATH": search_path})
    if result.is_interrupted:
        raise KeyboardInterrupt
    return _public(result, Path(settings.corpus) if settings.corpus else None)


def _arguments(targets: object) -> list[str]:
    """Returns the TARGET arguments that stand for the same targets on the command line."""
    is_many = isinstance(targets, Iterable) and not isinstance(targets, str) and not callable(targets)
    arguments = []
    for target in targets if is_many else [targets]:  # type: ignore[attr-defined]
        if isinstance(target, str | os.PathLike):
            arguments.append(os.fspath(target))
        else:
            arguments += [f"{os.path.relpath(found.home)}::{found.spec.name}" for found in declared_targets(target)]
    if not arguments:
        raise UsageError("run needs at least one target.")
    return arguments


def _public(result: CampaignResult, corpus: Path | None) -> RunResult:
    def finding_result(run: TargetRun, stats: FindingStats) -> FindingResult:
        finding, report = stats.entry.finding, text.found_text(run, stats, corpus)
        return FindingResult(
            finding.id, finding.target, str(finding.kind), finding.output, finding.case, finding.known,
            stats.entry.folder, report,
        )  # fmt: skip

    targets = [
        TargetResult(
            name=run.spec.name,
            op=str(run.spec.op),
            status=str(run.status),
            cases=run.cases,
            undecided=run.undecided,
            outputs={name: counts.undecided_share for name, counts in run.elements.items()},
            skipped=run.skipped or None,
            ran_on=run.ran_on,
            findings=[finding_result(run, stats) for stats in run.findings.values()],
            _summary=summary_text(run, result.jobs),
        )
        for run in result.runs
    ]
    return RunResult(int(result.seed), targets, result.all_problems, json_records.campaign_record(result))
