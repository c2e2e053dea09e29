"""The smallest change to a target's `Precision` under which its kernel passes."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain, combinations, islice, product
from typing import Any

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.formats import BFLOAT16, FLOAT16, FLOAT22, TFLOAT32
from tilefuzz.core.precision import Precision
from tilefuzz.fuzz.lab import CALM, Lab, Observation
from tilefuzz.strategies.stream import stream
from tilefuzz.strategies.structure import CEILING

_DRAWN, _SECONDS = 160, 6.0
_STAGES = ("scores", "operands", "partials", "accumulator")
# Up to the crudest functions in use. Anything cruder is some narrow format, and is better declared as that.
_FINE_ULPS, _CRUDE_ULPS = [2**power for power in range(3, 13)], [2**13, 2**14, 2**15]


def allowance(lab: Lab, case: Case) -> str:
    """Text to paste. It is tried on many cases, since what explains only one would fail on the next run."""
    deadline, changes = time.monotonic() + 2 * _SECONDS, list(_changes(lab))
    seen = _observations(lab, case)
    failing = [each for each in seen if each.failure]
    # What even the weakest arithmetic does not explain is another fault.
    weakest = [dict.fromkeys(_STAGES, name) | {"ulps": _CRUDE_ULPS[-1]} for name in (BFLOAT16.name, FLOAT16.name)]
    others = [each for each in failing[1:] if not any(_passes(each, change) for change in weakest)]
    failing = [each for each in failing if all(each is not other for other in others)]
    for change in changes if failing else ():
        if time.monotonic() > deadline:
            break
        refuting = next((each for each in failing if not _passes(each, change)), None)
        if refuting is None:
            declared = asdict(replace(lab.spec.precision, **change)).items() - asdict(Precision()).items()
            parts = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in sorted(declared))
            left = f", but not {len(others)} that no precision explains" * bool(others)
            return f"precision=tilefuzz.Precision({parts})  # passes {len(seen) - len(others)} cases tried{left}"
        failing.sort(key=lambda each: each is not refuting)  # it is likely to refute the next one too
    return ""


def _changes(lab: Lab) -> Iterator[dict[str, Any]]:
    """One part before two, and each from its finest format to its coarsest."""
    declared = lab.spec.precision
    formats = [FLOAT16.name, *["input"] * (len(lab.space.domains["dtype"]) > 1), BFLOAT16.name]
    hardware = {"operands": [TFLOAT32.name], "accumulator": [FLOAT22.name]}
    stages = [[{stage: name} for name in [*hardware.get(stage, []), *formats]] for stage in _STAGES]
    stages[1][:2] = reversed(stages[1][:2])  # tfloat32 truncates, so it is the coarser
    fine, crude = ([{"ulps": each} for each in some if each > declared.ulps] for some in (_FINE_ULPS, _CRUDE_ULPS))
    yield from chain(fine, *stages, crude)
    for count, name in product((2, 3, 4), formats):
        yield from (dict.fromkeys(chosen, name) for chosen in combinations(_STAGES, count))
    yield from (dict.fromkeys(_STAGES, name) | {"ulps": _CRUDE_ULPS[-1]} for name in formats)


def _observations(lab: Lab, case: Case) -> list[Observation]:
    """The case, its shape with other values, and then drawn cases."""
    space, deadline, seen = lab.space, time.monotonic() + _SECONDS, []
    alike = (space.settle({**case, "values": each}) for each in space.domains["values"])
    drawn = islice(stream(space, "allowance", compiles=lab.framework.compiles), _DRAWN)
    small = (each for each in drawn if space.op.work(each) <= max(CEILING / 16, space.op.work(case)))
    lab.timeout = lab.short_timeout
    try:
        for other in filter(None, chain([case], alike, small)):
            with contextlib.suppress(Unsupported):
                if lab.accepts(other):
                    seen.append(lab.observe(lab.subject(other), CALM))
            if time.monotonic() > deadline:
                break
    finally:
        lab.timeout = None
    return seen


def _passes(seen: Observation, change: dict[str, Any]) -> bool:
    judge = seen.subject.judge
    if not (seen.failure and seen.failure.wrong_result):
        return False
    with contextlib.suppress(Unsupported):
        weaker = replace(judge, precision=replace(judge.precision, **change))
        return not any(weaker.mismatch(name, got) for name, got in seen.outcome.outputs.items())
    return False
