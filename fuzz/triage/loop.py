"""Turns one target's failures into findings: one for each bug, saved before anything else is tried.

Several jobs may do this for one target at once, each on its own device, and none waits for another. A job files a new
finding only if the store has not changed since it last looked. Otherwise it first compares with the new findings.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.rate import Rate
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import PreparedCase
from tilefuzz.fuzz.reporting.case_text import case_text
from tilefuzz.fuzz.triage import messages
from tilefuzz.fuzz.triage.build_finding import build_finding
from tilefuzz.fuzz.triage.dedup import Decision, same_bug
from tilefuzz.fuzz.triage.dedup.shrunk import EMPTY_LOOP_KINDS
from tilefuzz.fuzz.triage.dedup.symptoms import same_symptom
from tilefuzz.fuzz.triage.experiments import FLAKY, PLAIN, Experiments, OutOfTime, ReproSteps
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage
from tilefuzz.fuzz.triage.messages import Bucket, Send
from tilefuzz.fuzz.triage.minimise import OnlySlow, add_neighbours_and_rule, minimise
from tilefuzz.fuzz.triage.reproduce import Reproduced, as_wrong_value, reproduce, reproduce_rare
from tilefuzz.fuzz.triage.rounding.logic_bugs import beyond_rounding
from tilefuzz.fuzz.triage.saved_findings import SavedOutcome, recheck_for_campaign
from tilefuzz.fuzz.triage.weak_precision import WeakPrecision
from tilefuzz.targets.worker.supervisor import History

# Past this many findings with one symptom, a kernel is too broken for more of them to help.
_MOST_ALIKE = 8
_SMALL_ERRORS_CHECKED = (2, 8, 32, 128, 512)
_KINDS_OF_A_RACE = (Kind.NONDETERMINISTIC, Kind.CRASH, Kind.HANG)
_SHARED_WORKER = "Its worker had run other targets of the same file, which may be the cause"


class Triage:
    """One job's view of one target's findings, which `triage` adds to."""

    def __init__(self, executor: Executor, send: Send, source: str, forced: dict[str, Domain]) -> None:
        """`send` reaches the target's store. `source` and `forced` say how the target was named, for its findings."""
        self.experiments = Experiments(executor)
        self.send, self._source, self._forced = send, source, forced
        self.buckets: list[Bucket] = []
        self.revision = 0
        self._explained: set[tuple[str, str]] = set()
        self._weak_precision = WeakPrecision(self)
        self._small_errors = 0  # that were counted as repeats of logic bugs

    def refresh(self) -> bool:
        """Fetches what other jobs and runs have filed, and reruns saved findings. Returns whether any changed."""
        revision = self.revision
        if unchecked := self._fetch():
            self._recheck_all(unchecked)
        return self.revision != revision

    def _fetch(self) -> list[Path]:
        findings = self.send(messages.GetFindings(self.revision))
        self.revision = findings.revision
        if findings.buckets is not None:
            self.buckets = findings.buckets
            self._weak_precision.follow_findings()
        return findings.unchecked

    def triage(
        self, prepared: PreparedCase, failures: list[Failure], history: History, *, is_drawn: bool = True
    ) -> set[str]:
        """Counts or files each failure of a case, and returns the ids of their findings.

        `history` is what its worker had run before. Raises OnlySlow if a timeout proves to be mere slowness.
        """
        if prepared.judge.precision != self.experiments.executor.precision:
            failures = self._judged_anew(prepared.case, failures)
        shapes = tuple(value.shape for value in prepared.judge.inputs.values() if isinstance(value, np.ndarray))
        buckets = {failure: self._repeated(FailingCase(prepared.case, failure, shapes=shapes)) for failure in failures}
        if not all(buckets.values()) and self.refresh():
            for failure, bucket in buckets.items():
                buckets[failure] = bucket or self._repeated(FailingCase(prepared.case, failure))
        ids = {bucket.id for bucket in buckets.values() if bucket}
        new = [failure for failure, bucket in buckets.items() if bucket is None]
        if not new:
            return ids | self._rounding_behind_repeats(prepared.case, failures, is_drawn)
        seen = [self.finding_for(FailingCase(prepared.case, as_wrong_value(failure)), is_drawn) for failure in new]
        provisional = [self.send(messages.SaveProvisional(finding)) for finding in seen]
        self.send(messages.Doing(f"shrinking ({seen[0].kind})"))
        counted = [failure for failure in failures if failure not in new]
        try:
            ids |= self._investigate(prepared, new, counted, history, is_drawn)
        except OnlySlow:
            self._discard(provisional)
            raise
        self._discard(provisional)
        return ids

    def _judged_anew(self, case: Case, failures: list[Failure]) -> list[Failure]:
        """Returns a case's failures without those that the arithmetic which is now allowed explains."""
        small = [failure for failure in failures if failure.kind is Kind.PRECISION]
        with contextlib.suppress(OutOfTime):
            now = self.experiments.failures(case) if small else None
            small = [failure for failure in now or () if failure.kind is Kind.PRECISION]
            return [failure for failure in failures if failure.kind is not Kind.PRECISION] + small
        return [failure for failure in failures if failure not in small]

    def _rounding_behind_repeats(self, case: Case, failures: list[Failure], is_drawn: bool) -> set[str]:
        """Now and then checks that small errors which pass for repeats of a logic bug are not rounding errors."""
        if not any(failure.kind is Kind.PRECISION for failure in failures):
            return set()
        self._small_errors += 1
        return self._weak_precision.file(case, is_drawn) if self._small_errors in _SMALL_ERRORS_CHECKED else set()

    def _discard(self, provisional: list[Entry]) -> None:
        for entry in provisional:
            self.send(messages.DiscardProvisional(entry))

    def _investigate(
        self, prepared: PreparedCase, new: list[Failure], counted: list[Failure], history: History, is_drawn: bool
    ) -> set[str]:
        """Reproduces the new failures of a case, and files them. `counted` are its failures that were repeats."""
        case = prepared.case
        if new[-1].slow_to_repeat:
            # Shrinking comes first, since it uses short timeouts and confirms its result anyway.
            start = FailingCase(case, new[-1])
            smallest = minimise(self.experiments, start, self._is_repeat)
            if smallest.steps == PLAIN:
                return {self._file(smallest, start, is_drawn)}
        reproduced = reproduce(self.experiments, prepared, was_first_call=not history)
        missing = self._not_among(reproduced, case, new)
        if not all(map(self._is_known_to_keep_state, missing)):  # or else the search would only find that again
            ignored = [failure for failure, _ in reproduced]
            reproduced += reproduce_rare(self.experiments, prepared, history.cases, ignored)
            missing = self._not_among(reproduced, case, missing)
        if missing and history.has_other_targets:
            missing = self._after_other_targets(case, missing)
        ids: set[str] = set()
        for failure, steps in reproduced:
            if not any(same_symptom(repeat, failure) for repeat in counted):
                ids |= self._shrink_and_file(FailingCase(case, failure, steps), is_drawn)
        for failure in missing:
            once = Rate(1, self.experiments.executor.times.calls)
            unreproduced = FailingCase(case, as_wrong_value(failure), FLAKY, Stage.UNREPRODUCED, rate=once)
            ids.add(self._file(unreproduced, None, is_drawn))
        return ids

    def _not_among(self, reproduced: Reproduced, case: Case, seen: list[Failure]) -> list[Failure]:
        """Returns the failures of a case that have not shown again.

        One bug may take another form in a fresh worker, but a known bug or another output's is no such form.
        """

        def shows_again(failure: Failure, again: Failure, steps: ReproSteps) -> bool:
            if failure.output and again.output:
                return failure.output == again.output
            return same_symptom(failure, again) or not self._is_repeat(FailingCase(case, again, steps))

        return [failure for failure in seen if not any(shows_again(failure, *found) for found in reproduced)]

    def _is_known_to_keep_state(self, failure: Failure) -> bool:
        """Whether a finding shows that this failure's output depends on earlier calls."""
        op, saved = self.experiments.space.op, (bucket.cases[0] for bucket in self.buckets)
        return any(known.steps.before and op.are_related(known.failure.output, failure.output) for known in saved)

    def _after_other_targets(self, case: Case, failures: list[Failure]) -> list[Failure]:
        """Returns the failures to keep, of those that showed only in a worker which had run other targets before.

        What such a target leaves behind, such as a global setting, fails steadily. A race does not, and may be too rare
        to come again, so it is kept.
        """
        self.experiments.executor.runner.stop_sharing_workers()
        kept = []
        for failure in failures:
            if failure.kind in _KINDS_OF_A_RACE:
                kept.append(replace(failure, cause=f"{failure.cause}. {_SHARED_WORKER}"))
            else:
                dropped = self._describe(FailingCase(case, failure))
                self.send(messages.Explain(f"{dropped} is dropped: it passes in a fresh worker. {_SHARED_WORKER}"))
        return kept

    def _shrink_and_file(self, start: FailingCase, is_drawn: bool, replaces: Entry | None = None) -> set[str]:
        if start.failure.kind is Kind.PRECISION and start.steps == PLAIN:
            if ids := self._file_rounding(start.case, start, is_drawn):
                return ids
            # Inputs with a large error shrink far better.
            start = beyond_rounding(self.experiments, start) or start
        if bucket := self._repeated(start):
            return {bucket.id}
        ids = set()
        # Shrinking may slide into a simpler bug. Once that one is known, a second attempt steers clear of it.
        for _ in range(2):
            smallest = minimise(self.experiments, start, self._is_repeat)
            may_be_rounding = smallest.may_be_rounding and smallest.steps == PLAIN
            if may_be_rounding and (filed := self._file_rounding(smallest.case, start, is_drawn)):
                return ids | filed
            # This is asked before filing. A user who stops the run at "found" must not be left the provisional one too.
            is_settled = smallest.stage is not Stage.SHRUNK or smallest.steps != PLAIN
            is_settled = is_settled or bool(same_bug(smallest, start, self.experiments))
            ids.add(self._file(smallest, start, is_drawn, None if ids else replaces))
            if is_settled or self._is_repeat(start):
                break
        return ids

    def _file_rounding(self, case: Case, start: FailingCase, is_drawn: bool) -> set[str]:
        """Files weak arithmetic if there is evidence of it, and then what is left of the failure under its bounds."""
        judged_under = self.experiments.executor.precision
        ids = self._weak_precision.file(case, is_drawn)
        if self.experiments.executor.precision == judged_under:
            return set()
        for failure in self._judged_anew(start.case, [start.failure]):
            if failure.output == start.failure.output:
                ids |= self._shrink_and_file(FailingCase(start.case, failure), is_drawn)
        return ids

    def file_logic_bug(self, start: FailingCase, shows_it: Callable[[FailingCase], bool], is_drawn: bool) -> str:
        """Files a bug whose errors lie among rounding errors, from which `shows_it` tells them. Returns its id."""
        smallest = minimise(self.experiments, start, lambda failing: not shows_it(failing))
        return self._file(smallest, None, is_drawn)

    def _file(
        self, smallest: FailingCase, start: FailingCase | None, is_drawn: bool, replaces: Entry | None = None
    ) -> str:
        """Adds a shrunk failure to the finding of its bug, or files a new one. Returns the finding's id."""
        finding = None
        while True:
            if self.refresh() and start and (bucket := self._repeated(start)):
                return bucket.id  # another job was quicker
            if bucket := self._bucket_for(smallest):
                self._extend(bucket, smallest, is_drawn)
                return bucket.id
            finding = finding or self.finding_for(smallest, is_drawn)
            cases = self._with_by_products(smallest)
            if new_id := self.send(messages.AddFinding(self.revision, finding, cases, replaces)):
                self._fetch()
                return new_id

    def _extend(self, bucket: Bucket, smallest: FailingCase, is_drawn: bool) -> None:
        """Adds one more smallest case to a finding. It becomes the saved one if it shows the bug better."""
        if smallest.stage is Stage.UNREPRODUCED:
            return  # nothing is known of its case, so every failure with its symptom would pass for a repeat of it
        saved, space = bucket.cases[0], self.experiments.space
        if same_symptom(smallest.failure, saved.failure):
            is_better = space.rank(smallest.case) < space.rank(saved.case)
        else:  # a result that is silently wrong is the symptom that matters most
            is_better = smallest.failure.wrong_result and saved.failure.kind in EMPTY_LOOP_KINDS
        cases = self._with_by_products(smallest)
        if is_better and bucket.is_new and smallest.stage is Stage.SHRUNK:
            self.send(messages.ExtendFinding(bucket.id, cases, self.finding_for(smallest, is_drawn)))
        elif smallest.neighbours.is_complete or smallest.steps != PLAIN:
            self.send(messages.ExtendFinding(bucket.id, cases))
        self._fetch()

    def _with_by_products(self, smallest: FailingCase) -> list[FailingCase]:
        """Returns a shrunk case, and a copy for each other output that the same bug spoils on it.

        Failures of those outputs are then recognised as repeats too, without being shrunk all over again.
        """
        cases = [smallest]
        if len(self.experiments.space.op.outputs) > 1 and smallest.neighbours.is_complete and smallest.steps == PLAIN:
            with contextlib.suppress(OutOfTime):
                for failure in self.experiments.failures(smallest.case) or ():
                    other = replace(smallest, failure=failure, recent_repeats=[])
                    is_other_output = failure.output and failure.output != smallest.failure.output
                    if is_other_output and same_bug(smallest, other, self.experiments):
                        cases.append(other)
        return cases

    def finding_for(self, failing: FailingCase, is_drawn: bool) -> Finding:
        finding = build_finding(
            self.experiments.executor, failing, self._source, self._forced, self.experiments.deadline
        )
        return replace(finding, found_at_case=int(is_drawn))

    def _compare(self, bucket: Bucket, failing: FailingCase, *, tries_other_values: bool = True) -> Decision:
        """Compares a failure with each smallest case of a finding, until one is the same bug."""
        decisions = []
        for known in bucket.cases:
            decisions.append(
                same_bug(
                    known, failing, self.experiments, is_marked=bucket.is_marked, tries_other_values=tries_other_values
                )
            )
            if decisions[-1]:
                return decisions[-1]
        return decisions[0]

    @property
    def _logic_buckets(self) -> list[Bucket]:
        """The findings that a failure can repeat. What a `precision` finding explains no longer fails."""
        return [bucket for bucket in self.buckets if not bucket.explained_by]

    def _match(self, failing: FailingCase) -> tuple[Bucket, str] | None:
        """Returns the finding that an unshrunk failure repeats, if any, and the reason."""
        alike = [bucket for bucket in self._logic_buckets if same_symptom(bucket.cases[0].failure, failing.failure)]
        for bucket in alike:
            if bucket.entry.finding.shrunk and not bucket.cases[0].neighbours.is_complete:
                add_neighbours_and_rule(self.experiments, bucket.cases[0])
        # Quick experiments on every finding come before thorough ones on any.
        for tries_other_values in (False, True):
            for bucket in self._logic_buckets:
                if decision := self._compare(bucket, failing, tries_other_values=tries_other_values):
                    return bucket, decision.reason
        unmarked = [bucket for bucket in alike if not bucket.is_marked]
        if len(unmarked) >= _MOST_ALIKE:
            return unmarked[-1], f"{_MOST_ALIKE} findings have this symptom already, which is the limit"
        return None

    def _is_repeat(self, failing: FailingCase) -> bool:
        return self._match(failing) is not None

    def _repeated(self, failing: FailingCase) -> Bucket | None:
        """Returns the finding that an unshrunk failure repeats, if any. Explains each reason once."""
        if (match := self._match(failing)) is None:
            return None
        bucket, reason = match
        if (bucket.id, reason) not in self._explained:
            self._explained.add((bucket.id, reason))
            self.send(messages.Explain(f"{self._describe(failing)} repeats {bucket.id}: {reason}"))
        return bucket

    def _bucket_for(self, smallest: FailingCase) -> Bucket | None:
        """Returns the finding whose bug a shrunk failure shows, if any. Explains each comparison."""
        for bucket in self._logic_buckets:
            decision = self._compare(bucket, smallest)
            verb = "is the same bug as" if decision else "is a different bug from"
            self.send(messages.Explain(f"{self._describe(smallest)} {verb} {bucket.id}: {decision.reason}"))
            if decision:
                return bucket
        return None

    def _describe(self, failing: FailingCase) -> str:
        failure = failing.failure
        what = f"{failure.kind} in {failure.output}" if failure.output else failure.kind
        return f"{what} at {case_text(self.experiments.space, failing.case, failing.neighbours.relevant)}"

    def _recheck_all(self, folders: list[Path]) -> None:
        """Reruns saved findings, so that their repeats are recognised, and triages whatever else their cases show."""
        self.send(messages.Doing("replaying saved findings"))
        outcomes = []
        for folder in folders:
            if saved := self.send(messages.Load(folder)):
                outcomes.append(outcome := recheck_for_campaign(self.experiments, saved))
                if outcome.note:
                    self.send(messages.Explain(outcome.note))
                if not outcome.to_shrink:
                    self._report_recheck(outcome)
        self._fetch()
        self._weak_precision.add_missing_advice()
        # These may turn out to repeat one of the findings above, so they come last.
        for outcome in outcomes:
            if outcome.to_shrink:
                self._finish(outcome.entry, outcome.to_shrink)
        for outcome in outcomes:
            for prepared, failures in outcome.other_failures:
                with contextlib.suppress(OnlySlow):
                    self.triage(prepared, failures, History(list(outcome.entry.finding.before)), is_drawn=False)

    def _report_recheck(self, outcome: SavedOutcome) -> None:
        finding, failing, explained_by = outcome.entry.finding, outcome.still_fails, None
        if failing and finding.kind is Kind.PRECISION:
            explained_by = self._weak_precision.arithmetic_of(finding, failing)
            failing.failure = failing.failure if explained_by else as_wrong_value(failing.failure)
        cases = [] if failing is None else [failing] if explained_by else self._with_by_products(failing)
        self.send(messages.Checked(outcome.entry, cases, outcome.passes, explained_by))
        is_unexplained = failing and finding.kind is Kind.PRECISION and not (explained_by or finding.explained_by)
        if is_unexplained and not self.experiments.is_out_of_time:  # the first release called some logic bugs that
            self.send(messages.RevisePrecision(finding.id, None, ""))

    def _finish(self, provisional: Entry, start: FailingCase) -> None:
        """Shrinks a failure that an interrupted run had only saved. It keeps its id, unless it is a repeat."""
        if not self._repeated(start):
            self.send(messages.Doing(f"shrinking ({start.failure.kind})"))
            with contextlib.suppress(OnlySlow):
                self._shrink_and_file(start, is_drawn=True, replaces=provisional)
        self._discard([provisional])
