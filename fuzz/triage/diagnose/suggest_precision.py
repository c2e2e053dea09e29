"""The smallest change to a target's `Precision` under which its kernel passes."""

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
from tilefuzz.fuzz.execute.executor import CALM, CallResult, Executor
from tilefuzz.strategies.sampling.cases import CEILING
from tilefuzz.strategies.sampling.stream import stream

Change = dict[str, Any]

_DRAWN, _SECONDS = 160, 5.0
_ROUNDS, _CLOSEST, _SEEDS = 3, 4, 10
_STAGES = ("scores", "operands", "partials", "accumulator")
# Up to the crudest functions in use. Anything cruder is some narrow format, and is better declared as that.
_FINE_ULPS, _CRUDE_ULPS = [2**power for power in range(3, 13)], [2**13, 2**14, 2**15]
# In an op that has no scores, or no splits, these mean the same, and the second is the word for it.
_PLAINER = {"scores": "operands", "partials": "accumulator"}


@dataclass
class _Evidence:
    executor: Executor
    failing: list[CallResult] = field(default_factory=list)  # that weak arithmetic could explain
    tried: int = 0
    unexplained: int = 0

    def gather(self, cases: Iterable[Case | None], deadline: float) -> None:
        executor = self.executor
        weakest = [dict.fromkeys(_STAGES, each.name) | {"ulps": _CRUDE_ULPS[-1]} for each in (BFLOAT16, FLOAT16)]
        for case in filter(None, cases):
            with contextlib.suppress(Unsupported):
                if executor.accepts(case):
                    seen = executor.observe(executor.subject(case), CALM)
                    self.tried += 1
                    if seen.failure and any(_share(seen, each) <= 1 for each in weakest):
                        self.failing.append(seen)
                    elif seen.failure:
                        self.unexplained += 1
            if time.monotonic() > deadline:
                return

    def closest(self, change: Change) -> list[Case] | None:
        """The cases that come closest to refuting a change, or None if one does."""
        shares = {}
        for at, seen in enumerate(self.failing):
            shares[seen.subject.case] = _share(seen, change)
            if shares[seen.subject.case] > 1:
                self.failing.insert(0, self.failing.pop(at))  # it is likely to refute the next one too
                return None
        # One for each dtype first, since a format that suits one may not suit the next.
        ranked = sorted(shares, key=shares.__getitem__, reverse=True)
        return list(dict.fromkeys([*{each["dtype"]: each for each in reversed(ranked)}.values(), *ranked]))[:_CLOSEST]


def allowance(executor: Executor, case: Case) -> str:
    """Text to paste, or none. A change that explains the cases so far is then tried on others like the closest."""
    space, evidence, seeds = executor.space, _Evidence(executor), count(1000)
    began, executor.timeout = time.monotonic(), executor.short_timeout
    try:
        contents = product(space.domains["dtype"], space.domains["values"])
        alike = (space.nearest_valid({**case, "dtype": dtype, "values": recipe}) for dtype, recipe in contents)
        drawn = islice(stream(space, "allowance", compiles=executor.compiles), _DRAWN)
        small = (each for each in drawn if space.op.cost(each) <= max(CEILING / 16, space.op.cost(case)))
        evidence.gather(chain([case], alike, small), began + _SECONDS)
        for change in _changes(executor, evidence.failing) if evidence.failing else ():
            for _ in range(_ROUNDS):
                if (closest := evidence.closest(change)) and time.monotonic() < began + 2 * _SECONDS:
                    others = (space.nearest_valid({**each, "seed": next(seeds)}) for each in closest * _SEEDS)
                    evidence.gather(others, began + 2 * _SECONDS)
            if evidence.closest(change):
                plainer = {_PLAINER.get(part, part): value for part, value in change.items()}
                if all(_share(each, plainer) == _share(each, change) for each in evidence.failing[:8]):
                    change = plainer
                return _text(replace(executor.spec.precision, **change), evidence)
            if time.monotonic() > began + 4 * _SECONDS:
                break
    finally:
        executor.timeout = None
    return ""


def _text(precision: Precision, evidence: _Evidence) -> str:
    declared = asdict(precision).items() - asdict(Precision()).items()
    parts = ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted(declared))
    passed = f"{evidence.tried - evidence.unexplained} of" if evidence.unexplained else "all"
    return f"precision=tilefuzz.Precision({parts})  # passes {passed} {evidence.tried} cases tried"


def _changes(executor: Executor, failing: list[CallResult]) -> Iterator[Change]:
    """One part before several, and each from its finest format to its coarsest."""
    formats, dtypes = [FLOAT16.name, BFLOAT16.name], executor.space.domains["dtype"]
    if all(each.subject.case["dtype"] in formats for each in failing):
        # It is right in float32, or never takes it, so it most likely rounds to its input dtype.
        formats = list(dict.fromkeys(["input" if len(dtypes) > 1 else dtypes[0], *formats]))
    by_stage = dict.fromkeys(_STAGES, formats)
    by_stage["operands"] = [formats[0], TFLOAT32.name, *formats[1:]]
    by_stage["accumulator"] = [FLOAT22.name, *formats]
    yield from ({"ulps": each} for each in _FINE_ULPS if each > executor.spec.precision.ulps)
    yield from ({stage: name} for stage, names in by_stage.items() for name in names)
    yield from ({"ulps": each} for each in _CRUDE_ULPS if each > executor.spec.precision.ulps)
    for number, name in product((2, 3, 4), formats):
        yield from (dict.fromkeys(stages, name) for stages in combinations(_STAGES, number))
    yield from (dict.fromkeys(_STAGES, name) | {"ulps": _CRUDE_ULPS[-1]} for name in formats)


def _share(seen: CallResult, change: Change) -> float:
    """How much the errors take of the room that a change adds to their bounds. Above 1 they are still wrong."""
    if not (seen.failure and seen.failure.wrong_result) or seen.failure.non_finite:
        return math.inf
    judge, shares = seen.subject.judge, [0.0]
    weaker = replace(judge, precision=replace(judge.precision, **change))
    with np.errstate(all="ignore"):
        for name, got in seen.outcome.outputs.items():
            before, after = judge.ratio(name, got), weaker.ratio(name, got)
            if before is None or after is None or (after > 1).any():
                shares.append(math.inf if weaker.mismatch(name, got) else 0.0)
            else:
                shares.append(np.nan_to_num((before - 1) / (before / after - 1))[before > 1].max(initial=0.0))
    return max(shares)
