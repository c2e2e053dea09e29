"""Measures how often a case fails, and so how many calls it takes to say that another does not."""

import time
from dataclasses import replace

from tilefuzz.core.rate import Rate
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import CallResult, PreparedCase
from tilefuzz.fuzz.triage.experiments import FLAKY, ReproSteps

MOST_CALLS = 20_000
# This many failures give the rate to within about a third.
_ENOUGH_FAILURES, _FEWEST_CALLS = 10, 40


def measure_rate(
    executor: Executor, prepared: PreparedCase, output: str | None, seconds: float, most_calls: int = MOST_CALLS
) -> Rate:
    """Calls a kernel until it has failed often enough, or calls or time run out. Raises Unsupported.

    A result that differs from the usual one counts as a failure, even within its bound.
    """
    deadline, wrong, differing, calls = time.monotonic() + seconds, 0, 0, 0
    first_right: CallResult | None = None
    while True:
        call, calls = executor.call(prepared), calls + 1
        if first_right and executor.agree(first_right, call, output) and not call.outcome.damage:
            pass
        elif call.outcome.damage or (call.failure_of(output) if output else call.failures):
            wrong += 1
        elif first_right:
            differing += 1
        else:
            first_right = call
        failures = wrong or min(differing, calls - differing)
        is_known = failures >= _ENOUGH_FAILURES and calls >= _FEWEST_CALLS
        if is_known or calls >= most_calls or (time.monotonic() > deadline and calls > 1):
            return Rate(failures, calls)


def steps_for(rate: Rate) -> ReproSteps:
    """Returns steps with enough calls for a failure at this rate, as far as `MOST_CALLS` allows."""
    return replace(FLAKY, repeats=min(max(FLAKY.repeats, rate.calls_to_rule_out or rate.calls), MOST_CALLS))
