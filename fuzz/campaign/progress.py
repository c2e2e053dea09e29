"""One task's counts, and which of its cases are done, lent or still to come."""

from collections import Counter
from dataclasses import dataclass, field

from tilefuzz.fuzz.campaign.protocol import CaseStatus, Result
from tilefuzz.fuzz.reporting.events import TargetRun
from tilefuzz.strategies.sampling.stream import CHUNK

# A target that turns down this many cases in a row is not going to take one.
_MOST_REFUSALS = 5000
# The second of a pair is given up sooner, since each of its refusals costs a whole case on the first.
_MOST_ALONE = 200
_MOST_REASONS = 100
# Cases after which a target's record starts to count for its share of the time.
_FEW_CASES = 8


@dataclass(eq=False)
class TaskProgress:
    runs: list[TargetRun]
    drawn: int = 0  # every position below this is done, lent or owed
    lent: dict[int, range] = field(default_factory=dict)  # by lane
    # Stretches that came back unfinished, each with the lane that can go on without drawing the chapter again.
    owed: dict[range, int | None] = field(default_factory=dict)
    refusals: int = 0
    turns: int = 0
    start_up: float = 0.0  # seconds from the start of a turn until its worker is up
    barred: set[int] = field(default_factory=set)  # lanes that cannot run it
    losses: Counter[int] = field(default_factory=Counter)  # lanes lost, by the position that they had reached
    given_up: bool = False
    announced: bool = False  # as finished

    @property
    def cases(self) -> int:
        return self.runs[-1].cases

    def is_over(self, wanted: int | None) -> bool:
        hopeless = self.refusals >= _MOST_REFUSALS or (not self.cases and self.runs[0].cases >= _MOST_ALONE)
        return self.given_up or hopeless or (wanted is not None and self.cases >= wanted)

    @property
    def is_broken(self) -> bool:
        """Whether hardly a case passes."""
        return any(run.cases >= _FEW_CASES and run.failing >= 0.95 * run.cases for run in self.runs)

    @property
    def weight(self) -> float:
        """Its claim on the time, which is greatest while the later half of its cases has brought news."""
        has_news = any(run.cases <= 2 * max(run.last_news, _FEW_CASES) for run in self.runs)
        return 1 / 32 if self.is_broken else 1.0 if has_news else 1 / 4

    def unlent(self, wanted: int | None) -> int:
        """Since no more are ever out than are lacking, the cases that run are the same with any number of lanes."""
        return CHUNK if wanted is None else wanted - self.cases - sum(map(len, self.lent.values()))

    def lend(self, lane: int, most: int, *, in_order: bool) -> range:
        if self.owed:
            stretch = min(self.owed, key=lambda each: (not in_order and self.owed[each] != lane, each.start))
            del self.owed[stretch]
            if rest := stretch[most:]:
                self.owed[rest] = lane
        else:
            stretch = range(self.drawn, (self.drawn // CHUNK + 1) * CHUNK)
            self.drawn = stretch[:most].stop
        self.lent[lane] = stretch[:most]
        return self.lent[lane]

    def take_back(self, lane: int) -> None:
        if rest := self.lent.pop(lane):
            self.owed[rest] = lane

    def book(self, lane: int, results: list[Result]) -> None:
        """Counts the next position that the lane holds."""
        self.lent[lane] = self.lent[lane][1:]
        self.refusals = 0 if results[-1].ran else self.refusals + 1
        for run, result in zip(self.runs, results, strict=False):
            _count(run, result)


def _count(run: TargetRun, result: Result) -> None:
    run.cases += result.ran
    run.failing += result.fate is CaseStatus.FAILED
    run.rejected += result.fate is CaseStatus.REJECTED
    run.avoided += result.fate is CaseStatus.AVOIDED
    run.too_slow += result.fate is CaseStatus.TOO_SLOW
    run.vacuous += result.vacuous
    run.closest = max(run.closest, result.closest)
    if result.fate is CaseStatus.PASSED and not result.vacuous:
        run.margins[min(int(result.closest * len(run.margins)), len(run.margins) - 1)] += 1
    if result.fate is CaseStatus.DECLINED:
        is_listed = result.reason in run.declined or len(run.declined) < _MOST_REASONS
        run.declined[result.reason if is_listed else "other reasons"] += 1
    if result.cells & ~run.reached:
        run.reached, run.last_news = run.reached | result.cells, run.cases
    for sighting in filter(None, map(run.findings.get, result.findings)):
        if not sighting.repeats:
            sighting.found_at_case, run.last_news = sighting.found_at_case or run.cases, run.cases
        sighting.repeats += 1
