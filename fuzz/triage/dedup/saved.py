"""Compares a saved failure with what its case gives now, or with another saved one, without running anything."""

import math

from tilefuzz.core.failure import Kind
from tilefuzz.fuzz.triage.dedup.comparison import Answer, Decision, different, same
from tilefuzz.fuzz.triage.dedup.symptoms import difference
from tilefuzz.fuzz.triage.failing_case import FailingCase

# Another machine, or a harmless edit, changes a bug's errors a little. This many times more is another bug.
FAR_WORSE = 16


def compare(known: FailingCase, new: FailingCase, *, is_marked: bool) -> Decision:
    """The kernel may have been edited in between, so lines of source do not count."""
    then, now, is_flaky = known.failure, new.failure, known.steps.repeats > 1
    if then.output and now.output and then.output != now.output:
        return different(difference(then, now))
    if (then.kind, then.exception) != (now.kind, now.exception):
        if is_flaky and not is_marked:
            return same("a flaky failure can take any form")
        return different(f"it is {now.exception or now.kind}, not {then.exception or then.kind}")
    if known.case != new.case:
        return same("the nearest case in this domain fails in the same way")
    if (then.cause, then.where, then.worst) == (now.cause, now.where, now.worst):
        return Decision(Answer.IDENTICAL, "the same case gives the same errors")
    if now.kind in (Kind.WRONG_VALUE, Kind.PRECISION) and not is_flaky:
        if then.non_finite != now.non_finite:
            return different("only one of the two has a NaN or an infinity")
        if not now.non_finite and now.metrics.get("RMSE", 0.0) > FAR_WORSE * then.metrics.get("RMSE", math.inf):
            return different(f"its errors have grown more than {FAR_WORSE} times")
    return same("the same case fails in the same way")
