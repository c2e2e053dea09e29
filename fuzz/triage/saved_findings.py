"""What a campaign makes of a finding that was saved before it, or by another run."""

import contextlib
from dataclasses import dataclass, field

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.corpus.store import SHIPPED, Entry
from tilefuzz.fuzz.execute.prepared import PreparedCase
from tilefuzz.fuzz.triage.dedup.symptoms import fails_like
from tilefuzz.fuzz.triage.experiments import PLAIN, Experiments, OutOfTime
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage
from tilefuzz.fuzz.triage.messages import Saved
from tilefuzz.fuzz.triage.minimise import OnlySlow, minimise
from tilefuzz.fuzz.triage.neighbours import Neighbours
from tilefuzz.fuzz.triage.recheck import Rechecked, recheck


@dataclass
class SavedOutcome:
    """What rerunning a saved finding showed. All is empty if it could not run.

    Attributes:
        still_fails: the case by which repeats of its bug are recognised, if the bug is still there.
        to_shrink: its failure instead, if the finding is only provisional.
        other_failures: cases that fail in a way that this finding does not cover.
        note: why its case shows another bug now, if it does.
    """

    entry: Entry
    passes: bool = False
    still_fails: FailingCase | None = None
    to_shrink: FailingCase | None = None
    other_failures: list[tuple[PreparedCase, list[Failure]]] = field(default_factory=list)
    note: str = ""


def recheck_for_campaign(experiments: Experiments, saved: Saved) -> SavedOutcome:
    finding, outcome = saved.entry.finding, SavedOutcome(saved.entry)
    with contextlib.suppress(Unsupported, OnlySlow):
        # Outside this run's domain the nearest case stands in, or the same bug would be filed again.
        rechecked = recheck(experiments.executor, finding, saved.inputs, or_nearest=True)
        prepared, decision = rechecked.prepared, rechecked.decision
        is_own_case = prepared.case == finding.case
        if decision is None:
            outcome.passes = is_own_case and not rechecked.too_few_calls
        elif not decision:
            if is_own_case:
                outcome.note = f"the case of {finding.id} shows another bug now: {decision.reason}"
                outcome.other_failures.append((prepared, rechecked.failures))
        elif is_own_case and finding.is_provisional and not finding.known:
            outcome.to_shrink = FailingCase(finding.case, rechecked.failures[0])
        else:
            outcome.still_fails = failing = _failing_case(experiments, saved.entry, rechecked)
            if is_own_case and rechecked.steps == PLAIN and len(rechecked.failures) > 1:
                outcome.other_failures.append((prepared, rechecked.failures[1:]))
            for neighbour in failing.newly_failing:
                outcome.other_failures.append((experiments.executor.prepare(neighbour), experiments.cached(neighbour)))
    return outcome


def _failing_case(experiments: Experiments, entry: Entry, rechecked: Rechecked) -> FailingCase:
    """Returns the case by which to recognise repeats of a finding whose bug is still there."""
    finding = entry.finding
    failing = FailingCase(rechecked.prepared.case, rechecked.failures[0], rechecked.steps, Stage.PARTLY_SHRUNK)
    failing.rate = finding.rate
    if finding.shrunk and failing.case == finding.case:
        failing.stage = Stage.SHRUNK
        failing.neighbours = Neighbours.from_json(experiments.space, failing.case, finding.neighbours)
    if not finding.known or failing.steps != PLAIN or finding.kind is Kind.PRECISION:
        return failing
    if failing.stage is not Stage.SHRUNK:
        # As it stands, it would pass for the cause of every failure with its symptom, and its mark would hide them.
        return minimise(experiments, failing)
    if finding.also_wrong is not None:
        wrong_now = {failure.output for failure in rechecked.failures[1:] if failure.output}
        failing.newly_wrong_outputs = wrong_now - {failing.failure.output, *finding.also_wrong}
    # A built-in kernel cannot have changed since its fault was marked, unless its framework has.
    is_unchanged = entry.folder.is_relative_to(SHIPPED.root) and finding.ran_on == experiments.executor.runner.ran_on
    if not (failing.failure.slow_to_repeat or is_unchanged):
        with contextlib.suppress(OutOfTime):
            neighbours = failing.neighbours.structural
            failing.newly_failing = [case for case in neighbours if fails_like(experiments, case, failing.failure)]
    return failing
