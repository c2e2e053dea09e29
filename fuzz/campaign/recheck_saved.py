"""Rerunning saved findings, so that a campaign recognises their repeats."""

import contextlib
from dataclasses import replace
from pathlib import Path

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure
from tilefuzz.core.ops import find_op
from tilefuzz.core.ops.declared import is_same_op
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.execute.cache import PLAIN
from tilefuzz.fuzz.execute.executor import PreparedCase
from tilefuzz.fuzz.triage.loop import Triage
from tilefuzz.fuzz.triage.minimise import OnlySlow
from tilefuzz.fuzz.triage.replay import failures_now, is_saved_failure, method_for


def adopt_all(triage: Triage, docket: FindingStore, folders: list[Path], *, may_finish: bool) -> None:
    """Unless it `may_finish` provisional findings, another run could still be working on them."""
    saved = [each for each in map(docket.read, folders) if each and (may_finish or not each[0].finding.is_provisional)]
    changed = []  # cases that fail, but not as they did when a finding was saved
    # One that was never shrunk may turn out to repeat another, so it comes last.
    for entry, inputs in sorted(saved, key=lambda each: not each[0].finding.shrunk):
        with contextlib.suppress(Unsupported, OnlySlow):
            changed += [(*each, entry.finding.before) for each in _adopt(triage, docket, entry, inputs)]
    for subject, failures, before in changed:
        with contextlib.suppress(OnlySlow):
            triage.file(subject, failures, triage.unexplained(subject, failures), before, is_drawn=False)


def _adopt(
    triage: Triage, docket: FindingStore, entry: Entry, inputs: Inputs
) -> list[tuple[PreparedCase, list[Failure]]]:
    """Returns the case if it now fails in another way, and any neighbour of a known one that has begun to fail."""
    finding, executor = entry.finding, triage.prober.executor
    # Outside this run's domain, the nearest case inside stands in for it, lest its fault be filed again.
    case = (
        executor.space.nearest_valid(finding.case) if is_same_op(find_op(finding.case.op), executor.space.op) else None
    )
    is_exact = case == finding.case
    if (
        case is None
        or (finding.before and not is_exact)
        or not executor.accepts(case)
        or executor.why_blind_to(finding)
    ):
        return []
    subject = executor.subject(case, inputs if is_exact else None)
    failures = failures_now(executor, subject, finding, method_for(finding))
    # The size of an error says nothing about another case's.
    failure = failures and (failures[0] if is_exact else replace(failures[0], worst=finding.report.worst, metrics={}))
    if not failure or not is_saved_failure(failure, finding):
        if is_exact and not failures:
            docket.passes(entry)
        return [(subject, failures)] if is_exact and failures else []
    is_own = docket.is_own(entry)
    if is_exact and finding.is_provisional and not finding.known:
        triage.finish(entry, subject, failures[0], is_own=is_own)
        return []
    witness = triage.adopt(entry, case, failures[0], is_own=is_own)
    return [(executor.subject(each), triage.prober.remembered(each, PLAIN)) for each in witness.beyond]
