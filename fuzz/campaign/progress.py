"""One task's counts, and which of its cases are done, assigned or still to come."""

from collections import Counter
from dataclasses import dataclass, field

from tilefuzz.fuzz.campaign.protocol import CaseResult, CaseStatus
from tilefuzz.fuzz.reporting.results import TargetRun
from tilefuzz.strategies.sampling.stream import CHUNK

# A target that turns down this many cases in a row is not going to take one.
_MOST_REFUSALS = 5000
# Nor is one that has never taken a case, and has spent this long on declining this many.
_SECONDS_OF_DECLINING, _MOST_SLOW_DECLINES = 60.0, 200
# The second of a pair is given up sooner, since each of its refusals costs a whole case on the first.
_MOST_CASES_ALONE = 200
_MOST_REASONS = 100
_MOST_KEPT_CASES = 300
# The cases after which a target's record starts to count for its share of the time.
_FEW_CASES = 8


@dataclass(eq=False)
class TaskProgress:
    """The coordinator's record of one target, or of one pair.

    Attributes:
        drawn: every position below this is done, assigned or requeued.
        assigned: the positions that each job has yet to report on.
        requeued: ranges that came back unfinished, each with the job that can go on without drawing the chunk again.
        refusals: how many cases in a row did not run.
        turns: how often a job has switched to this task.
        start_up: the seconds from the start of a turn until its worker is up.
        unable: the jobs that cannot run it.
        losses: how many jobs have died, by the position that they had reached.
    """

    runs: list[TargetRun]
    drawn: int = 0
    assigned: dict[int, range] = field(default_factory=dict)
    requeued: dict[range, int | None] = field(default_factory=dict)
    refusals: int = 0
    turns: int = 0
    start_up: float = 0.0
    unable: set[int] = field(default_factory=set)
    losses: Counter[int] = field(default_factory=Counter)
    is_given_up: bool = False
    is_announced: bool = False  # as finished

    @property
    def cases(self) -> int:
        return self.runs[-1].cases

    def is_over(self, wanted_cases: int | None) -> bool:
        is_hopeless = self.refusals >= _MOST_REFUSALS or (not self.cases and self.runs[0].cases >= _MOST_CASES_ALONE)
        if not self.cases and self.runs[-1].seconds > _SECONDS_OF_DECLINING:
            is_hopeless |= sum(self.runs[-1].declined.values()) >= _MOST_SLOW_DECLINES
        return self.is_given_up or is_hopeless or (wanted_cases is not None and self.cases >= wanted_cases)

    @property
    def is_broken(self) -> bool:
        """Whether hardly a case passes."""
        return any(run.cases >= _FEW_CASES and run.failing >= 0.95 * run.cases for run in self.runs)

    @property
    def weight(self) -> float:
        """Its weight in scheduling: 1 if the last half of its cases found new coverage or a finding, and 1/4 if not.

        It is 1/32 if 95% of its cases fail.
        """
        if self.is_broken:
            return 1 / 32
        return 1.0 if any(run.cases <= 2 * max(run.last_discovery, _FEW_CASES) for run in self.runs) else 1 / 4

    def unassigned(self, wanted_cases: int | None) -> int:
        """Returns how many more cases may be assigned.

        Assigned plus finished never exceeds `--cases`, so the set of cases does not depend on `--jobs`.
        """
        return CHUNK if wanted_cases is None else wanted_cases - self.cases - sum(map(len, self.assigned.values()))

    def assign(self, job: int, most: int, *, in_order: bool) -> range:
        """Gives a job requeued positions, or else new ones. Unless `in_order`, it gets its own requeued ones first."""
        if self.requeued:
            positions = min(self.requeued, key=lambda span: (not in_order and self.requeued[span] != job, span.start))
            del self.requeued[positions]
            if rest := positions[most:]:
                self.requeued[rest] = job
        else:
            positions = range(self.drawn, (self.drawn // CHUNK + 1) * CHUNK)
            self.drawn = positions[:most].stop
        self.assigned[job] = positions[:most]
        return self.assigned[job]

    def requeue(self, job: int) -> None:
        if rest := self.assigned.pop(job):
            self.requeued[rest] = job

    def record(self, job: int, results: list[CaseResult]) -> None:
        """Counts the next position that is assigned to the job."""
        self.assigned[job] = self.assigned[job][1:]
        self.refusals = 0 if results[-1].ran else self.refusals + 1
        for run, result in zip(self.runs, results, strict=False):
            _count(run, result)


def _count(run: TargetRun, result: CaseResult) -> None:
    match result.status:
        case CaseStatus.PASSED:
            run.cases += 1
            run.without_launch += not result.has_launched
            if result.case and len(run.accepted) < _MOST_KEPT_CASES:
                run.accepted.append(result.case)
            run.closest = max(run.closest, result.closest)
            for name, counts in result.elements:
                run.elements[name] = counts.plus(run.elements[name]) if name in run.elements else counts
            if any(counts.is_mostly_undecided for _, counts in result.elements):
                run.undecided += 1
            else:
                run.margins[min(int(result.closest * len(run.margins)), len(run.margins) - 1)] += 1
        case CaseStatus.FAILED:
            run.cases += 1
            run.failing += 1
        case CaseStatus.REJECTED:
            run.rejected += 1
        case CaseStatus.DECLINED:
            is_listed = result.reason in run.declined or len(run.declined) < _MOST_REASONS
            run.declined[result.reason if is_listed else "other reasons"] += 1
            if (
                result.case
                and is_listed
                and len(refused := run.refused.setdefault(result.reason, [])) < _MOST_KEPT_CASES
            ):
                refused.append(result.case)
        case CaseStatus.AVOIDED:
            run.avoided += 1
        case CaseStatus.TOO_SLOW:
            run.too_slow += 1
    run.notes.update(filter(None, [result.note]))
    run.sampled += result.is_sampled
    if result.huge and run.huge.get(result.huge[0]) != "":
        run.huge[result.huge[0]] = result.huge[1]
    for name, size in result.sizes:
        run.largest[name] = max(size, run.largest.get(name, 0))
    for kernel, config, count in result.configs:
        run.configs.setdefault(kernel, (set(), count))[0].add(config)
    if result.cells & ~run.reached:
        run.reached, run.last_discovery = run.reached | result.cells, run.cases
    for stats in filter(None, map(run.findings.get, result.findings)):
        if not stats.repeats:
            stats.found_at_case, run.last_discovery = stats.found_at_case or run.cases, run.cases
        stats.repeats += 1
