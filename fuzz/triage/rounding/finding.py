"""The case and the words of a `precision` finding."""

import contextlib
from dataclasses import replace

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.precision import Precision, declaration_text, explicit_parts
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import ZEROED
from tilefuzz.fuzz.triage.experiments import PLAIN, Experiments, ReproSteps
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage
from tilefuzz.fuzz.triage.rounding.changes import slack_used
from tilefuzz.fuzz.triage.rounding.evidence import reference_fails_too
from tilefuzz.fuzz.triage.rounding.explain import Explanation
from tilefuzz.fuzz.triage.rounding.pattern import Sample
from tilefuzz.fuzz.triage.shrink import shrink_case

# Its cause is known already, so a smaller case is worth little time.
_SHRINK_SECONDS = 4.0
_CAUSE = "rounding: the error jumps about as the inputs change slightly, or stays near its bound"
_CAUSE_OF_ULPS = "a function such as exp is less exact than declared: the error stays slight on all values"


def smallest_case(experiments: Experiments, explanation: Explanation) -> FailingCase:
    """Returns a small case whose error the explanation covers."""
    executor, space = experiments.executor, experiments.space
    start = min(explanation.samples, key=lambda sample: space.op.cost(sample.case))
    failures, calls_before = {start.case: start.failure}, executor.times.calls

    def fails(case: Case) -> bool:
        found = experiments.failures(case, ReproSteps(only=start.failure)) or ()
        own = [failure for failure in found if (failure.kind, failure.output) == (Kind.PRECISION, start.output)]
        if own and (sample := _sample_of(experiments, case, own[0])) and slack_used(sample, explanation.change) <= 1:
            failures[case] = sample.failure
        return case in failures

    with experiments.for_at_most(_SHRINK_SECONDS):
        case, _ = shrink_case(space, start.case, fails, start.failure.index)
    cause = _CAUSE_OF_ULPS if explanation.change.keys() == {"ulps"} else _CAUSE
    if reference_fails_too(explanation.samples):
        cause += ". The reference fails too, when it is run as written in that dtype"
    calls = executor.times.calls - calls_before
    return FailingCase(case, replace(failures[case], cause=cause), stage=Stage.SHRUNK, shrink_calls=calls)


def _sample_of(experiments: Experiments, case: Case, failure: Failure) -> Sample | None:
    """Runs a case, and returns its error in the failure's output if weak arithmetic could explain that."""
    executor = experiments.executor
    with contextlib.suppress(Unsupported):
        result = executor.call(executor.prepare(case), ZEROED)
        if failure.output and (again := result.failure_of(failure.output)) and again.kind is Kind.PRECISION:
            return Sample(experiments, result, failure.output)
    return None


def to_accept(executor: Executor, weaker: Precision, others: list[FailingCase]) -> str:
    """Returns the declaration of this arithmetic, or "" if one of the target's other failures would pass under it.

    An overflow does not count, since that is what a narrow format does.
    """
    for other in others:
        failure = other.failure
        is_wrong = failure.wrong_result or failure.kind is Kind.WRONG_VALUE
        if is_wrong and failure.output and not failure.non_finite and other.steps == PLAIN:
            with contextlib.suppress(Unsupported):
                if not executor.call(executor.prepare(other.case, precision=weaker)).failure_of(failure.output):
                    return ""
    parts = explicit_parts(weaker)
    if "device" not in explicit_parts(executor.spec.precision):  # a run picks that itself
        parts.pop("device", None)
    return declaration_text(Precision(**parts))
