"""Files a target's `precision` finding. Later cases are judged by the arithmetic that it names."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.precision import Precision
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.triage import messages
from tilefuzz.fuzz.triage.dedup.saved import FAR_WORSE
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.messages import Bucket, Send
from tilefuzz.fuzz.triage.rounding.evidence import Group
from tilefuzz.fuzz.triage.rounding.explain import Explainer, Explanation
from tilefuzz.fuzz.triage.rounding.finding import smallest_case, to_accept
from tilefuzz.fuzz.triage.rounding.logic_bugs import steady_error, with_short_sums
from tilefuzz.fuzz.triage.rounding.pattern import Sample


class Findings(Protocol):
    """What this needs of triage."""

    experiments: Experiments
    send: Send
    buckets: list[Bucket]
    revision: int

    def refresh(self) -> bool: ...
    def finding_for(self, failing: FailingCase, is_drawn: bool) -> Finding: ...
    def file_logic_bug(self, start: FailingCase, shows_it: Callable[[FailingCase], bool], is_drawn: bool) -> str: ...


class WeakPrecision:
    def __init__(self, findings: Findings) -> None:
        self._findings, self._experiments = findings, findings.experiments
        self._explainer = Explainer(self._experiments)

    @property
    def _bucket(self) -> Bucket | None:
        """The `precision` finding whose bounds apply. One that is not marked came after any that is."""
        explained = (bucket for bucket in self._findings.buckets if bucket.explained_by)
        return min(explained, key=lambda bucket: (bucket.is_marked, not bucket.entry.finding.weaker), default=None)

    def follow_findings(self) -> None:
        """Judges by the arithmetic that the target's `precision` finding names, if it has one."""
        if (bucket := self._bucket) and bucket.explained_by:
            self._experiments.judge_under(bucket.explained_by)

    def _explain(self, case: Case) -> Explanation | None:
        with self._experiments.judging_as_declared():
            return self._explainer.explain(case)

    def _shows_logic_bug(self, case: Case) -> bool:
        """A quick test that spares most failures the search for a wider explanation."""
        with self._experiments.judging_as_declared():
            return steady_error(self._experiments, with_short_sums(self._experiments.space, case)) is not None

    def _passes(self, case: Case, precision: Precision) -> bool:
        """Whether this arithmetic leaves a case no small error."""
        executor = self._experiments.executor
        with contextlib.suppress(Unsupported):
            failures = executor.call(executor.prepare(case, precision=precision)).failures
            return all(failure.kind is not Kind.PRECISION for failure in failures)
        return False

    def arithmetic_of(self, saved: Finding, failing: FailingCase) -> Precision | None:
        """Returns what explains a saved `precision` finding that still fails, or None if rounding does not."""
        executor = self._experiments.executor
        if saved.explained_by and saved.report.to_accept and saved.precision == executor.runner.precision:
            return saved.explained_by
        if self._bucket:
            return executor.precision
        explanation = self._explain(failing.case)
        return explanation.precision if explanation else None

    def _far_past_bounds(self, case: Case) -> list[Sample]:
        """Returns the small errors of a case that are too large for a mark on the present bounds to cover."""
        samples = Group.of(self._experiments, [case]).samples
        return [sample for sample in samples if sample.failure.ratio > FAR_WORSE]

    def _to_accept(self, weaker: Precision) -> str:
        others = [bucket.cases[0] for bucket in self._findings.buckets if not bucket.explained_by]
        return to_accept(self._experiments.executor, weaker, others)

    def add_missing_advice(self) -> None:
        """Gives a saved finding its `to accept` line, once no other finding stands in the way."""
        bucket = self._bucket
        if not bucket or not bucket.explained_by:
            return
        saved = bucket.entry.finding
        if not (saved.report.to_accept and saved.explained_by) and (line := self._to_accept(bucket.explained_by)):
            self._findings.send(messages.RevisePrecision(bucket.id, bucket.explained_by, line))

    def file(self, case: Case, is_drawn: bool) -> set[str]:
        """Looks for evidence of weak arithmetic, from a case with a small error. Returns the ids of what it filed.

        If there are any, cases are judged by other bounds now, and this one may or may not pass.
        """
        findings, executor = self._findings, self._experiments.executor
        judged_under = executor.precision
        if self._bucket and self._shows_logic_bug(case):
            return set()
        if (explanation := self._explain(case)) is None:
            return set()
        if self._bucket and (explanation.precision == judged_under or not self._passes(case, explanation.precision)):
            return set()
        ids = set()
        if (hidden := explanation.hidden) and self._bucket:
            return set()  # wider bounds would cover a logic bug, and this case may be it
        if hidden:
            start = FailingCase(hidden.case, hidden.failure)
            ids.add(
                findings.file_logic_bug(
                    start, lambda failing: bool(steady_error(self._experiments, failing.case)), is_drawn
                )
            )
        smallest = None if self._bucket else smallest_case(self._experiments, explanation)
        if self._bucket and self._bucket.is_marked and (worse := self._far_past_bounds(case)):
            smallest = smallest_case(self._experiments, replace(explanation, samples=worse))
        # Another job may file its own explanation meanwhile, which then stands.
        is_filed = False
        while not is_filed and executor.precision == judged_under:
            line = self._to_accept(explanation.precision)
            if (bucket := self._bucket) and not (bucket.is_marked and smallest):
                # What a mark has accepted stays as it was saved, so that it cannot creep wider from run to run.
                saved_line = None if bucket.is_marked else line
                findings.send(messages.RevisePrecision(bucket.id, explanation.precision, saved_line))
                is_filed = True
            else:
                assert smallest is not None
                finding = replace(findings.finding_for(smallest, is_drawn), explained_by=explanation.precision)
                finding.report.to_accept = line
                is_filed = findings.send(messages.AddFinding(findings.revision, finding, [smallest])) is not None
            findings.refresh()
        return ids | {bucket.id for bucket in findings.buckets if bucket.entry.finding.kind is Kind.PRECISION}
