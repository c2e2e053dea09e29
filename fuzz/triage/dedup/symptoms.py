"""Whether two failures look alike. Shrinking preserves that, and two failures of one bug mostly share it."""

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


def symptom_text(failure: Failure) -> str:
    details = [failure.exception, failure.place, failure.limit and f"out of {failure.limit.value}"]
    return f"{failure.kind} ({', '.join(filter(None, details))})" if any(details) else str(failure.kind)


def difference(known: Failure, new: Failure) -> str:
    """Says how the symptoms of two failures differ."""
    if known.output and new.output and known.output != new.output:
        return f"it is {new.output} that is wrong, not {known.output}"
    if symptom_text(known) == symptom_text(new):
        return "only one of the two is still wrong with zeros in the memory around its inputs"
    return f"it is {symptom_text(new)}, not {symptom_text(known)}"


def fails_like(experiments: Experiments, case: Case | None, failure: Failure, steps: ReproSteps = PLAIN) -> bool | None:
    """Runs a case, and returns whether it has this failure's symptom, or None if it cannot run. Raises OutOfTime."""
    failures = experiments.failures(case, steps)
    return None if failures is None else any(same_symptom(found, failure) for found in failures)
