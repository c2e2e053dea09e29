"""Turns one target's failures into findings: one for each fault, saved before anything else is tried."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.field import Role
from tilefuzz.corpus.store import Corpus, Entry
from tilefuzz.fuzz import describe, isolate
from tilefuzz.fuzz.identity import Witness, at_least, explains, same_symptom
from tilefuzz.fuzz.isolate import FLAKY, OnlySlow, Shrunk
from tilefuzz.fuzz.kinship import EMPTY_LOOP_KINDS, related
from tilefuzz.fuzz.lab import RECIPES, Subject
from tilefuzz.fuzz.probe import PLAIN, Method, Prober
from tilefuzz.fuzz.replay import failures_now, is_saved_failure, method_for
from tilefuzz.fuzz.trigger import Trigger

# Past this many findings with one symptom, a kernel is too broken for more of them to help.
_MOST_ALIKE = 8


@dataclass(eq=False)
class Bucket:
    """A finding, as this run has met it."""

    entry: Entry
    witnesses: list[Witness]
    new: bool = True
    seen: int = 1
    found_at_case: int = 0  # 0 if only its saved case failed
    last_seen_at: int = 0
    shrink_calls: int = 0
    suspects_passed: int = 0  # for a costly finding, the cases that might have repeated it and did not


@dataclass
class Triage:
    prober: Prober
    corpus: Corpus
    source: str
    forced: dict[str, Domain]
    on_shrinking: Callable[[Failure], None]
    buckets: list[Bucket] = field(default_factory=list)
    # Saved, but still being worked on. If the run is cut short, they are findings as they stand.
    pending: list[Bucket] = field(default_factory=list)
    case_number: int = 0
    _recent: dict[str, Bucket] = field(default_factory=dict)

    def adopt(self, entry: Entry) -> tuple[Subject, list[Failure]]:
        """Reruns a saved finding, so that its repeats are recognised. Raises Unsupported.

        Returns its case's failures now. If the saved one is among them, it has a bucket.
        """
        finding, lab = entry.finding, self.prober.lab
        subject, method = lab.subject(finding.case, entry.inputs(RECIPES)), method_for(finding)
        found = failures_now(lab, subject, finding, method)
        if found and is_saved_failure(found[0], finding):
            trigger = Trigger.from_json(lab.space, finding.case, finding.neighbours)
            self.buckets.append(Bucket(entry, [Witness(finding.case, found[0], method, trigger)], new=False))
        return subject, found

    def consider(self, subject: Subject, failures: list[Failure], history: list[Case]) -> None:
        """Counts, or files, each failure of a case. Raises OnlySlow if a timeout was no hang."""
        case = subject.case
        unexplained = [each for each in failures if not self._count_repeat(subject, each)]
        if not unexplained:
            return
        counted = [each for each in failures if each not in unexplained]
        on_disk = set(self.corpus.folders(self.prober.lab.spec.name))
        self.pending = [self._save(Shrunk(Witness(case, each, PLAIN, Trigger()), False, 0)) for each in unexplained]
        self.on_shrinking(unexplained[0])
        try:
            self._investigate(subject, unexplained, counted, history)
        except OnlySlow:
            self._drop_pending(on_disk)
            raise
        self._drop_pending(on_disk)

    def _drop_pending(self, on_disk: set[Path]) -> None:
        kept = on_disk | {bucket.entry.folder for bucket in self.buckets}
        for bucket in self.pending:
            if bucket.entry.folder not in kept:
                bucket.entry.remove()
        self.pending = []

    def _investigate(self, subject: Subject, seen: list[Failure], counted: list[Failure], history: list[Case]) -> None:
        case = subject.case
        if seen[-1].costly:
            # Shrinking first uses short timeouts, and its result is confirmed anyway.
            shrunk = isolate.shrink(self.prober, case, seen[-1], PLAIN, self._is_known)
            if shrunk.witness.method == PLAIN:
                self._file(shrunk)
                return
        stateful = next((each for each in self.buckets if each.witnesses[0].method.before), None)
        method, failures = isolate.reproduce(self.prober, subject, None if stateful else history)
        if stateful and (method.before or not failures):
            self._count_for(stateful)
            return
        if not failures:
            self._file(Shrunk(Witness(case, seen[0], FLAKY, Trigger()), False, 0))
        for failure in failures:
            if not any(same_symptom(each, failure) for each in counted):
                self._pursue(case, failure, method)

    def _pursue(self, case: Case, failure: Failure, method: Method) -> None:
        if failure.kind is Kind.PRECISION and method == PLAIN:
            # The faint side of a gross fault comes and goes with the values, and so shrinks badly.
            case, failure = isolate.gross_on_other_values(self.prober, case) or (case, failure)
        if not method.before and self._count(case, failure):
            return
        # Shrinking may slide into a simpler fault. Once that one is known, a second go steers clear of it.
        for _ in range(2):
            shrunk = isolate.shrink(self.prober, case, failure, method, self._is_known)
            self._file(shrunk)
            if not shrunk.complete or shrunk.witness.method != PLAIN or self._is_known(case, failure):
                return

    def _explanation(self, case: Case, failure: Failure) -> Bucket | None:
        alike = [each for each in self.buckets if each.witnesses[0].failure.signature == failure.signature]
        for bucket in self.buckets:
            if not bucket.new and bucket.entry.finding.shrunk and same_symptom(bucket.witnesses[0].failure, failure):
                self._study(bucket)
        for thorough, bucket in product((False, True), self.buckets):
            if any(explains(self.prober, each, case, failure, thorough=thorough) for each in bucket.witnesses):
                return bucket
        failing = [each for each in alike if not each.entry.finding.known]
        return failing[-1] if len(failing) >= _MOST_ALIKE else None

    def _study(self, bucket: Bucket) -> None:
        saved = bucket.witnesses[0]
        if not saved.trigger.complete:
            bucket.witnesses[0] = isolate.witness_for(
                self.prober, saved.case, saved.failure, saved.method, study_it=True
            )

    def _is_known(self, case: Case, failure: Failure) -> bool:
        return self._explanation(case, failure) is not None

    def _count_repeat(self, subject: Subject, failure: Failure) -> bool:
        """An experiment on a compiled kernel costs a compilation, so one verdict serves a run of like shapes."""
        case, lab = subject.case, self.prober.lab
        shapes = [getattr(each, "shape", each) for each in subject.judge.inputs.values()]
        settings = [case[name] for name in lab.space.named(Role.SETTING)]
        key = repr((shapes, settings, failure.signature, failure.kind, failure.non_finite))
        bucket = self._recent.get(key) or self._explanation(case, failure)
        if bucket:
            self._count_for(bucket)
            if lab.framework.compiles:
                self._recent = dict([*self._recent.items(), (key, bucket)][-8:])
        return bucket is not None

    def _count(self, case: Case, failure: Failure) -> bool:
        if bucket := self._explanation(case, failure):
            self._count_for(bucket)
        return bucket is not None

    def _count_for(self, bucket: Bucket) -> None:
        bucket.seen += bucket.last_seen_at != self.case_number
        bucket.last_seen_at = self.case_number
        bucket.found_at_case = bucket.found_at_case or self.case_number

    def _file(self, shrunk: Shrunk) -> None:
        witness, space = shrunk.witness, self.prober.space
        for bucket in self.buckets:
            is_known = bool(bucket.entry.finding.known)
            if any(related(self.prober, old, witness, is_known=is_known) for old in bucket.witnesses):
                self._count_for(bucket)
                first = bucket.witnesses[0]
                if same_symptom(witness.failure, first.failure):
                    better = space.rank(witness.case) < space.rank(first.case)
                else:  # a silently wrong result is the side of a fault that matters most
                    gross = witness.failure.wrong_result and witness.failure.kind is not Kind.PRECISION
                    better = gross and first.failure.kind in EMPTY_LOOP_KINDS
                if bucket.new and shrunk.complete and better:
                    old, bucket.entry = bucket.entry, self._save(shrunk).entry
                    bucket.witnesses.insert(0, witness)
                    old.remove()
                elif witness.trigger.complete or witness.method != PLAIN:
                    bucket.witnesses.append(witness)
                return
        self.buckets.append(self._save(shrunk))

    def _save(self, shrunk: Shrunk) -> Bucket:
        witness = shrunk.witness
        finding = describe.finding(self.prober.lab, shrunk, self.source, self.forced)
        finding.cases = finding.found_at_case = self.case_number
        entry = self.corpus.add(finding, RECIPES.build(witness.case), RECIPES)
        return Bucket(
            entry, [witness], found_at_case=self.case_number, last_seen_at=self.case_number, shrink_calls=shrunk.calls
        )

    def costly_suspect(self, case: Case) -> Bucket | None:
        """A hang or a runaway that this case may well repeat."""
        for bucket in self.buckets:
            costly = [each for each in bucket.witnesses if each.failure.costly]
            if any(at_least(self.prober.space, case, each) for each in costly):
                return bucket
        return None
