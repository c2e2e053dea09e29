"""Whether two failures look alike. That is what shrinking preserves, and the least that two sides of one bug share."""

from tilefuzz.core.case import Case
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.fuzz.triage.experiments import PLAIN, Experiments, ReproSteps


def same_symptom(known: Failure, new: Failure) -> bool:
    if known.slow_to_repeat and new.slow_to_repeat:
        return True  # which limit a runaway reaches first depends on the limits
    if known.output and new.output and known.output != new.output:
        return False
    if known.wrong_result:
        # Reading the wrong page is wrong among zeros on some cases, and follows dead memory alone on others.
        return new.wrong_result or known.kind is new.kind is Kind.READS_DEAD_MEMORY
    if new.wrong_result or known.limit != new.limit:
        return False
    return (known.kind, known.place, known.exception) == (new.kind, new.place, new.exception)


def fails_like(experiments: Experiments, case: Case | None, failure: Failure, steps: ReproSteps = PLAIN) -> bool | None:
    """Runs a case, and returns whether it has this failure's symptom, or None if it cannot run. Raises OutOfTime."""
    failures = experiments.failures(case, steps)
    return None if failures is None else any(same_symptom(found, failure) for found in failures)
