"""Turns one target's failures into findings: one for each fault, saved before anything else is tried."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Protocol

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.field import Role
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.execute.cache import PLAIN, CachedExecutor, OutOfBudget, ReproSteps
from tilefuzz.fuzz.execute.executor import PreparedCase
from tilefuzz.fuzz.triage import build_finding, minimise
from tilefuzz.fuzz.triage.dedup import FailingCase, at_least, explains, same_symptom, shows
from tilefuzz.fuzz.triage.merging import EMPTY_LOOP_KINDS, related
from tilefuzz.fuzz.triage.minimise import FLAKY, OnlySlow, Shrunk
from tilefuzz.fuzz.triage.neighbours import Trigger
from tilefuzz.fuzz.triage.replay import method_for

# Past this many findings with one symptom, a kernel is too broken for more of them to help.
_MOST_ALIKE = 8
_MOST_WITNESSES = 32


class Files(Protocol):
    """Where findings are kept."""

    def add(self, finding: Finding) -> Entry: ...

    def improve(self, entry: Entry, better: Finding) -> Entry: ...

    def discard(self, entry: Entry) -> None: ...


@dataclass(eq=False)
class Bucket:
    """A finding, and what it takes to recognise its repeats."""

    entry: Entry
    witnesses: list[FailingCase]
    new: bool = True
    # For a costly finding: how often this lane has met it, and the cases that might have repeated it and did not.
    seen: int = 1
    suspects_passed: int = 0

    @property
    def id(self) -> str:
        return self.entry.finding.id


@dataclass
class Triage:
    prober: CachedExecutor
    files: Files
    source: str
    forced: dict[str, Domain]
    tell: Callable[[str], None]
    buckets: list[Bucket] = field(default_factory=list)
    counted: set[str] = field(default_factory=set)  # the ids of the findings met since this was last cleared
    _is_drawn: bool = True  # whether the case at hand is, as opposed to a saved one
    _recent: dict[str, Bucket] = field(default_factory=dict)

    def learn(self, buckets: list[Bucket]) -> None:
        """Takes in what other lanes have found."""
        own = {each.id: each for each in self.buckets}
        for other in buckets:
            bucket = own.setdefault(other.id, other)
            bucket.entry, bucket.witnesses = other.entry, other.witnesses
        self.buckets = list(own.values())

    def adopt(self, entry: Entry, case: Case, failure: Failure, *, is_own: bool) -> FailingCase:
        """Takes in a saved finding, whose fault `case` shows."""
        finding, method = entry.finding, method_for(entry.finding)
        trigger = Trigger.from_json(self.prober.space, case, finding.neighbours) if case == finding.case else Trigger()
        witness = FailingCase(case, failure, method, trigger)
        if finding.known and method == PLAIN and (not finding.shrunk or case != finding.case):
            # As it stands it would pass for the cause of every failure with its symptom.
            witness = minimise.shrink(self.prober, case, failure, method, lambda *_: False).witness
        elif finding.known and method == PLAIN and not failure.slow_to_repeat:
            with contextlib.suppress(OutOfBudget):
                neighbours = (*trigger.essential.values(), *trigger.passes_above.values())
                witness.beyond = [each for each in neighbours if shows(self.prober, each, failure)]
        self.buckets.append(Bucket(entry, [witness], is_own))
        return witness

    def finish(self, entry: Entry, subject: PreparedCase, failure: Failure, *, is_own: bool) -> None:
        """Goes on with a finding that an interrupted run had only saved."""
        if self._is_known(subject.case, failure):
            self.files.discard(entry)
            return
        self.tell(f"shrinking ({failure.kind})")
        shrunk = minimise.shrink(self.prober, subject.case, failure, PLAIN, self._is_known)
        self.buckets.append(Bucket(self.files.improve(entry, self._finding(shrunk)), [shrunk.witness], is_own))

    def unexplained(self, subject: PreparedCase, failures: list[Failure]) -> list[Failure]:
        """Counts the others as repeats."""
        return [each for each in failures if not self._count_repeat(subject, each)]

    def file(
        self, subject: PreparedCase, failures: list[Failure], new: list[Failure], history: list[Case], *, is_drawn: bool
    ) -> None:
        """Makes findings of the `new` among a case's failures. Raises OnlySlow if a timeout was no hang."""
        if not new:
            return
        self._is_drawn = is_drawn
        # If the run is cut short, these are findings as they stand.
        saved = [self._save(Shrunk(FailingCase(subject.case, each, PLAIN, Trigger()), False, 0)) for each in new]
        self.tell(f"shrinking ({new[0].kind})")
        try:
            self._investigate(subject, new, [each for each in failures if each not in new], history)
        except OnlySlow:
            self._discard(saved)
            raise
        self._discard(saved)

    def _discard(self, provisional: list[Bucket]) -> None:
        for bucket in provisional:
            if all(bucket.id != each.id for each in self.buckets):
                self.files.discard(bucket.entry)

    def _investigate(
        self, subject: PreparedCase, seen: list[Failure], counted: list[Failure], history: list[Case]
    ) -> None:
        case = subject.case
        if seen[-1].slow_to_repeat:
            # Shrinking first uses short timeouts, and its result is confirmed anyway.
            shrunk = minimise.shrink(self.prober, case, seen[-1], PLAIN, self._is_known)
            if shrunk.witness.method == PLAIN:
                self._file(shrunk)
                return
        stateful = next((each for each in self.buckets if each.witnesses[0].method.before), None)
        method, failures = minimise.reproduce(self.prober, subject, None if stateful else history)
        if stateful and (method.before or not failures):
            self._count_for(stateful)
            return
        if not failures:
            self._file(Shrunk(FailingCase(case, seen[0], FLAKY, Trigger()), False, 0))
        for failure in failures:
            if not any(same_symptom(each, failure) for each in counted):
                self._pursue(case, failure, method)

    def _pursue(self, case: Case, failure: Failure, method: ReproSteps) -> None:
        if failure.kind is Kind.PRECISION and method == PLAIN:
            # The faint side of a gross fault comes and goes with the values, and so shrinks badly.
            case, failure = minimise.gross_on_other_values(self.prober, case) or (case, failure)
        if not method.before and self._count(case, failure):
            return
        # Shrinking may slide into a simpler fault. Once that one is known, a second go steers clear of it.
        for _ in range(2):
            shrunk = minimise.shrink(self.prober, case, failure, method, self._is_known)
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
            bucket.witnesses[0] = minimise.witness_for(
                self.prober, saved.case, saved.failure, saved.method, study_it=True
            )

    def _is_known(self, case: Case, failure: Failure) -> bool:
        return self._explanation(case, failure) is not None

    def _count_repeat(self, subject: PreparedCase, failure: Failure) -> bool:
        """An experiment on a compiled kernel costs a compilation, so one verdict serves a run of like shapes."""
        case, executor = subject.case, self.prober.executor
        shapes = [getattr(each, "shape", each) for each in subject.judge.inputs.values()]
        settings = [case[name] for name in executor.space.named(Role.SETTING)]
        key = repr((shapes, settings, failure.signature, failure.kind, failure.non_finite))
        bucket = self._recent.get(key) or self._explanation(case, failure)
        if bucket:
            self._count_for(bucket)
            if executor.compiles:
                self._recent = dict([*self._recent.items(), (key, bucket)][-8:])
        return bucket is not None

    def _count(self, case: Case, failure: Failure) -> bool:
        if bucket := self._explanation(case, failure):
            self._count_for(bucket)
        return bucket is not None

    def _count_for(self, bucket: Bucket) -> None:
        bucket.seen += bucket.id not in self.counted
        self.counted.add(bucket.id)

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
                    bucket.entry = self.files.improve(bucket.entry, self._finding(shrunk))
                    bucket.witnesses.insert(0, witness)
                elif witness.trigger.complete or witness.method != PLAIN:
                    bucket.witnesses.append(witness)
                del bucket.witnesses[1:-_MOST_WITNESSES]
                return
        self.buckets.append(self._save(shrunk))
        self.counted.add(self.buckets[-1].id)

    def _finding(self, shrunk: Shrunk) -> Finding:
        finding = build_finding.finding(self.prober.executor, shrunk, self.source, self.forced)
        return replace(finding, found_at_case=int(self._is_drawn))

    def _save(self, shrunk: Shrunk) -> Bucket:
        return Bucket(self.files.add(self._finding(shrunk)), [shrunk.witness])

    def costly_suspect(self, case: Case) -> Bucket | None:
        """A hang or a runaway that this case may well repeat."""
        for bucket in self.buckets:
            slow_to_repeat = [each for each in bucket.witnesses if each.failure.slow_to_repeat]
            if any(at_least(self.prober.space, case, each) for each in slow_to_repeat):
                return bucket
        return None
