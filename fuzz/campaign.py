"""Fuzzing one target after another, within a budget."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure
from tilefuzz.core.space import Space
from tilefuzz.corpus.store import SHIPPED, Corpus, Entry
from tilefuzz.fuzz import pair
from tilefuzz.fuzz.events import Event, Finished, Found, Progress, TargetRun
from tilefuzz.fuzz.examine import examine
from tilefuzz.fuzz.isolate import OnlySlow
from tilefuzz.fuzz.lab import Lab, Subject
from tilefuzz.fuzz.probe import Prober
from tilefuzz.fuzz.selection import Selected, Selection
from tilefuzz.fuzz.triage import Triage
from tilefuzz.strategies.stream import stream
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.runner import Limits, Runner

# A target that turns down this many cases in a row is not going to take one.
_MOST_REFUSALS = 5000
# The second of a pair is given up sooner, since each of its refusals costs a whole case on the first.
_MOST_ALONE = 200
# Every one of the first cases is rerun with other surroundings even if it passes, then one in three.
_ALWAYS_THOROUGH = 100


@dataclass(frozen=True)
class Plan:
    corpus: Corpus
    seed: int
    seconds: float | None
    cases: int | None
    limits: Limits = field(default_factory=Limits)
    exact: bool = False  # whether the two kernels of a pair must agree in every bit


@dataclass(frozen=True)
class Side:
    selection: Selection
    selected: Selected
    run: TargetRun
    space: Space
    forced: dict[str, Domain]


# One target, or two that get the same cases.
Job = list[Side]


def run_campaign(jobs: list[Job], plan: Plan, emit: Callable[[Event], None]) -> None:
    """Fills in each side's `run`, which holds whatever was found even if this is interrupted."""
    end = time.monotonic() + (plan.seconds or math.inf)
    # A failure found at the last moment still deserves some shrinking.
    grace = max(8.0, (plan.seconds or 0) / 10)
    for position, job in enumerate(jobs):
        began = time.monotonic()
        if not job[0].run.skipped:
            share = (end - began) / sum(not each[0].run.skipped for each in jobs[position:])
            # Shrinking may borrow from later targets, but leaves them half of what remains.
            last_probe = min(end, began + max(share, (end - began) / 2)) + grace
            try:
                _fuzz([_Fuzzer(side, plan, emit, last_probe) for side in job], plan, began + share)
            except Unavailable as reason:
                for side in job:
                    side.run.skipped = str(reason)
            except UsageError as problem:  # the other targets may be in working order
                job[0].run.problems.append(str(problem))
            finally:
                for side in job:
                    side.run.seconds = time.monotonic() - began
        for side in job:
            emit(Finished(side.run))


def _fuzz(fuzzers: list["_Fuzzer"], plan: Plan, end: float) -> None:
    first, *others = fuzzers
    for other in others:
        pair.join(first.lab, other.lab, (first.run.source, other.run.source), exact=plan.exact)
    try:
        for each in fuzzers:
            each.rerun_saved()
        refusals, compiles = 0, any(each.lab.framework.compiles for each in fuzzers)
        for case in stream(first.lab.space, f"{plan.seed} {first.run.spec.op}", compiles=compiles):
            ran = all(each.try_case(case if each is first else first.lab.turned(case)) for each in fuzzers)
            refusals, cases = 0 if ran else refusals + 1, fuzzers[-1].run.cases
            if cases == plan.cases or refusals >= _MOST_REFUSALS or (not cases and first.run.cases >= _MOST_ALONE):
                return
            # However short its share of the time, a target gets a fair chance to run one case.
            if time.monotonic() > end and (cases or refusals > 100):
                return
    finally:
        for each in fuzzers:
            each.finish()


class _Fuzzer:
    def __init__(self, side: Side, plan: Plan, emit: Callable[[Event], None], last_probe: float) -> None:
        self.side, self.run, self.plan, self.emit = side, side.run, plan, emit
        self.doing = "starting"
        supervisor = side.selection.supervisor(side.selected)
        supervisor.on_wait = self._progress
        self.lab = Lab(Runner(supervisor, side.run.spec, plan.limits), side.space)
        self.triage = Triage(
            Prober(self.lab, last_probe), plan.corpus, side.run.source, side.forced,
            lambda failure: self._progress(f"shrinking ({failure.kind})"), self.run.buckets,
        )  # fmt: skip
        self.most_work = math.inf  # falls if large cases prove too slow for the timeout

    def _progress(self, doing: str | None = None) -> None:
        self.doing = doing or self.doing
        self.emit(Progress(self.run, self.doing))

    def finish(self) -> None:
        self.run.ran_on, self.run.version = self.lab.ran_on, self.lab.version
        self.run.buckets += self.triage.pending
        for bucket in self.run.buckets:
            if bucket.new:
                bucket.entry.finding.seen, bucket.entry.finding.cases = bucket.seen, self.run.cases
                bucket.entry.update()

    def rerun_saved(self) -> None:
        name = self.run.spec.name
        folders = self.plan.corpus.folders(name) + (SHIPPED.folders(name) if self.side.selected.builtin else [])
        changed = []  # cases that fail, but no longer as they were saved
        for folder in {folder.name: folder for folder in reversed(folders)}.values():
            self._progress("replaying saved findings")
            try:
                entry = Entry.read(folder)
                case = entry.finding.case
                if self.side.space.settle(case) != case or not self.lab.accepts(case):
                    continue
                if self.lab.why_blind_to(entry.finding):
                    continue
                subject, failures = self.triage.adopt(entry)
            except Unsupported:
                continue
            except UsageError as problem:
                self.run.problems.append(str(problem))
                continue
            if self.run.buckets and self.run.buckets[-1].entry is entry:
                self.emit(Found(self.run, self.run.buckets[-1]))
            elif failures:
                changed.append((subject, failures, entry.finding.before))
            else:
                self.run.now_passing.append(entry.finding.id)
        for subject, failures, before in changed:
            with contextlib.suppress(OnlySlow):
                self._consider(subject, failures, before)

    def try_case(self, case: Case) -> bool:
        """Returns whether the case ran."""
        run, lab = self.run, self.lab
        self._progress("fuzzing")
        lab.runner.recycle_if_worn()
        if not lab.accepts(case):
            run.rejected += 1
            return False
        if lab.space.op.work(case) >= self.most_work:
            run.too_slow += 1
            return False
        suspect = self.triage.costly_suspect(case)
        # Where most such cases do hang, only the odd one is run, in case the pattern has gaps.
        if suspect and suspect.seen > 4 + suspect.suspects_passed and case["seed"] % 16 != 1:
            run.avoided += 1
            return False
        subject, history, calls = lab.subject(case), lab.runner.history, len(lab.runner.history)
        lab.timeout = lab.short_timeout if suspect else None
        try:
            failures = examine(lab, subject, thorough=run.cases < _ALWAYS_THOROUGH or run.cases % 3 == 0)
        except Unsupported as reason:
            run.declined[str(reason) if len(run.declined) < 100 else "other reasons"] += 1
            return False
        finally:
            lab.timeout = None
        run.cases += 1
        if suspect and not any(each.costly for each in failures):
            suspect.suspects_passed += 1
        if not failures:
            run.vacuous += subject.judge.vacuous
            run.closest = max(run.closest, subject.judge.closest)
            return True
        try:
            self._consider(subject, failures, history[:calls])
        except OnlySlow:
            run.cases, run.too_slow = run.cases - 1, run.too_slow + 1
            self.most_work = lab.space.op.work(case) / 4
        return True

    def _consider(self, subject: Subject, failures: list[Failure], history: list[Case]) -> None:
        known, self.triage.case_number = len(self.run.buckets), self.run.cases
        self.triage.consider(subject, failures, history)
        for bucket in self.run.buckets[known:]:
            self.emit(Found(self.run, bucket))
