"""Decides whether two failures are the same bug. `same_bug` is the only function that does.

Messages and the sizes of errors say little about that, so wherever a kernel is at hand it is settled by experiment.
"""

from tilefuzz.fuzz.triage.dedup import saved, shrunk, unshrunk
from tilefuzz.fuzz.triage.dedup.comparison import Answer, Comparison, Decision, different
from tilefuzz.fuzz.triage.experiments import Experiments, OutOfTime
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage

__all__ = ["Answer", "Decision", "same_bug"]


def same_bug(
    known: FailingCase,
    new: FailingCase,
    experiments: Experiments | None = None,
    *,
    is_marked: bool = False,
    tries_other_values: bool = True,
) -> Decision:
    """Returns whether a new failure is the bug that a known one shows, and why.

    Rules are asked in order, and the first that has an answer decides. `benchmarks/ablation.py` shows what each adds.

    Args:
        known: a smallest case of a finding.
        new: the failure in question. There is more to go on once it has been shrunk.
        experiments: runs more cases. Without it, the two are compared as they stand, which suits only one case that
            has been run twice.
        is_marked: whether the finding is marked known. Weak evidence is then not enough.
        tries_other_values: whether experiments may use other recipes and seeds. Without them the answer is quick, but
            may be "different" where it would otherwise be "same".
    """
    if experiments is None:
        return saved.compare(known, new, is_marked=is_marked)
    comparison = Comparison(experiments, known, new, is_marked, tries_other_values)
    try:
        for rule in unshrunk.RULES if new.stage is Stage.SEEN else shrunk.RULES:
            if (decision := rule(comparison)) is not None:
                return decision
    except OutOfTime:
        return Decision(Answer.ASSUMED, "it has the same symptom, and time ran out before experiments could tell")
    return different("nothing links their smallest cases")
