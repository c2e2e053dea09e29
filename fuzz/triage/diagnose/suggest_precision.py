"""Finds the smallest change to a target's `Precision` under which its kernel passes."""

import contextlib
import json
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, combinations, count, islice, product
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.formats import BFLOAT16, FLOAT16, FLOAT22, TFLOAT32
from tilefuzz.core.precision import Precision
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import ZEROED, CallResult
from tilefuzz.strategies.sampling.stream import stream

# New values for some attributes of a `Precision`.
Change = dict[str, Any]

_DRAWN_CASES = 160
# Gathering the first cases may take this long. Testing changes on more may take twice as long, and all four times.
_SECONDS = 5.0
# A change is tested in this many rounds, each on this many of the cases closest to refuting it, with this many seeds.
_ROUNDS, _CLOSEST, _SEEDS = 3, 4, 10
_STAGES = ("scores", "operands", "partials", "accumulator")
# Up to the crudest functions in use. Anything cruder is some narrow format, and is better declared as that.
_FINE_ULPS, _CRUDE_ULPS = [2**power for power in range(3, 13)], [2**13, 2**14, 2**15]
_WEAKEST = [dict.fromkeys(_STAGES, format.name) | {"ulps": _CRUDE_ULPS[-1]} for format in (BFLOAT16, FLOAT16)]
# In an op that has no scores, or no splits, these mean the same, and the second is the word for it.
_PLAINER = {"scores": "operands", "partials": "accumulator"}


@dataclass
class _Evidence:
    """The calls that have been made so far."""

    executor: Executor
    output: str  # the finding's
    failing: list[CallResult] = field(default_factory=list)  # that weak arithmetic could explain
    tried: int = 0
    unexplained: int = 0

    def gather(self, cases: Iterable[Case | None], deadline: float) -> None:
        executor = self.executor
        for case in filter(None, cases):
            with contextlib.suppress(Unsupported):
                if executor.accepts(case):
                    result = executor.call(executor.prepare(case), ZEROED, executor.short_timeout)
                    result = self._without_other_bugs(result)
                    self.tried += 1
                    if result.failures and any(_slack_used(result, change) <= 1 for change in _WEAKEST):
                        self.failing.append(result)
                    elif result.failures:
                        self.unexplained += 1
            if time.monotonic() > deadline:
                return

    def _without_other_bugs(self, result: CallResult) -> CallResult:
        """Returns a call without the other outputs whose errors no arithmetic explains."""

        def only(names: Iterable[str]) -> CallResult:
            outputs = {name: result.outcome.outputs[name] for name in names}
            unreadable = {name: failure for name, failure in result.outcome.unreadable.items() if name == self.output}
            return CallResult(result.prepared, replace(result.outcome, outputs=outputs, unreadable=unreadable))

        def is_kept(name: str) -> bool:
            if name == self.output or not result.failure_of(name):
                return True
            return any(_slack_used(only([name]), change) <= 1 for change in _WEAKEST)

        has_other_failures = any(failure.output not in (None, self.output) for failure in result.failures)
        return only(filter(is_kept, result.outcome.outputs)) if has_other_failures else result

    def closest_to_refuting(self, change: Change) -> list[Case] | None:
        """Returns the cases that come closest to refuting a change, or None if one does refute it."""
        shares = {}
        for position, result in enumerate(self.failing):
            shares[result.prepared.case] = _slack_used(result, change)
            if shares[result.prepared.case] > 1:
                self.failing.insert(0, self.failing.pop(position))  # it is likely to refute the next change too
                return None
        # One for each dtype comes first, since a format that suits one may not suit the next.
        ranked = sorted(shares, key=shares.__getitem__, reverse=True)
        by_dtype = {case[self.executor.space.dtype_field]: case for case in reversed(ranked)}
        return list(dict.fromkeys([*by_dtype.values(), *ranked]))[:_CLOSEST]


def suggest_precision(executor: Executor, case: Case, output: str) -> str:
    """Returns a declaration to paste, or "".

    Changes are tried from the smallest. One that explains the failures so far is then tested on more cases like those
    that came closest to refuting it.
    """
    space, evidence, seeds, began = executor.space, _Evidence(executor, output), count(1000), time.monotonic()
    contents = product(space.domains[space.dtype_field], space.recipes())
    alike = (space.with_values({**case, space.dtype_field: dtype}, recipe) for dtype, recipe in contents)
    drawn = islice(stream(space, "precision", compiles=executor.runner.compiles), _DRAWN_CASES)
    most_cost = max(space.budget.experiment, space.op.cost(case))
    cheap = (other for other in drawn if space.op.cost(other) <= most_cost)
    evidence.gather(chain([case], alike, cheap), began + _SECONDS)
    if not evidence.failing:
        return ""
    for change in _changes(executor, evidence.failing):
        for _ in range(_ROUNDS):
            if (closest := evidence.closest_to_refuting(change)) and time.monotonic() < began + 2 * _SECONDS:
                reseeded = (space.with_values(other, seed=next(seeds)) for other in closest * _SEEDS)
                evidence.gather(reseeded, began + 2 * _SECONDS)
        if evidence.closest_to_refuting(change):
            plainer = {_PLAINER.get(part, part): value for part, value in change.items()}
            sample = evidence.failing[:8]
            if all(_slack_used(result, plainer) == _slack_used(result, change) for result in sample):
                change = plainer
            return _declaration(replace(executor.spec.precision, **change), evidence)
        if time.monotonic() > began + 4 * _SECONDS:
            break
    return ""


def _declaration(precision: Precision, evidence: _Evidence) -> str:
    declared = asdict(precision).items() - asdict(Precision()).items()
    parts = ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted(declared))
    passed = f"{evidence.tried - evidence.unexplained} of" if evidence.unexplained else "all"
    return f"precision=tilefuzz.Precision({parts})  # passes {passed} {evidence.tried} cases tried"


def _changes(executor: Executor, failing: list[CallResult]) -> Iterator[Change]:
    """Yields changes to one attribute before changes to several, and each from its finest format to its coarsest."""
    space, declared_ulps = executor.space, executor.spec.precision.ulps
    formats, dtypes = [FLOAT16.name, BFLOAT16.name], space.domains[space.dtype_field]
    if all(result.prepared.case[space.dtype_field] in formats for result in failing):
        # It is right in float32, or never takes it, so it most likely rounds to its input dtype.
        formats = list(dict.fromkeys(["input" if len(dtypes) > 1 else dtypes[0], *formats]))
    by_stage = dict.fromkeys(_STAGES, formats)
    by_stage["operands"] = [formats[0], TFLOAT32.name, *formats[1:]]
    by_stage["accumulator"] = [FLOAT22.name, *formats]
    yield from ({"ulps": ulps} for ulps in _FINE_ULPS if ulps > declared_ulps)
    yield from ({stage: name} for stage, names in by_stage.items() for name in names)
    yield from ({"ulps": ulps} for ulps in _CRUDE_ULPS if ulps > declared_ulps)
    for number, name in product((2, 3, 4), formats):
        yield from (dict.fromkeys(stages, name) for stages in combinations(_STAGES, number))
    yield from (dict.fromkeys(_STAGES, name) | {"ulps": _CRUDE_ULPS[-1]} for name in formats)


def _slack_used(result: CallResult, change: Change) -> float:
    """Returns the share that the errors use of the slack that a change adds to their bounds. Above 1 they fail."""
    if any(not failure.wrong_result or failure.non_finite for failure in result.failures):
        return math.inf
    judge, shares = result.prepared.judge, [0.0]
    weaker = judge.under(replace(judge.precision, **change))
    for name, got in result.outcome.outputs.items():
        before, after = judge.ratio(name, got), weaker.ratio(name, got)
        if before is None or after is None:
            shares.append(math.inf if weaker.verdicts({name: got})[name].failure else 0.0)
        elif (after > 1).any():
            return math.inf
        else:
            with np.errstate(all="ignore"):
                shares.append(np.nan_to_num((before - 1) / (before / after - 1))[before > 1].max(initial=0.0))
    return max(shares)
