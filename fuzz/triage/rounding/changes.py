"""The changes to a `Precision` that could explain an error, and how well each does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np

from tilefuzz.core.formats import BFLOAT16, FLOAT16, FLOAT22, TFLOAT32
from tilefuzz.core.precision import DEVICE_ULPS, Precision
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.rounding.pattern import Sample

# New values for some attributes of a `Precision`.
Change = dict[str, Any]

SUMS = ("partials", "accumulator")
_STAGES = ("operands", "scores", *SUMS)
# Up to the crudest functions in use. Anything cruder is some narrow format, and is better declared as that.
_FINE_ULPS, _CRUDE_ULPS = [2**power for power in range(3, 14)], [2**14, 2**15]


def ulps_changes(precision: Precision, choices: Sequence[int] = _FINE_ULPS) -> list[Change]:
    allowed = max(precision.ulps, *DEVICE_ULPS[precision.device].values())
    return [{"ulps": ulps} for ulps in choices if ulps > allowed]


def all_changes(space: Space, precision: Precision, samples: list[Sample]) -> Iterator[Change]:
    """Yields changes to one attribute before changes to several, and each from its finest format to its coarsest."""
    formats, dtypes = [FLOAT16.name, BFLOAT16.name], space.domains[space.dtype_field]
    if all(sample.case[space.dtype_field] in formats for sample in samples):
        # It is right in float32, or never takes it, so it most likely rounds to its input dtype.
        formats = list(dict.fromkeys(["input" if len(dtypes) > 1 else dtypes[0], *formats]))
    yield from ulps_changes(precision)[:-1]
    yield {"accumulator": FLOAT22.name}
    if "input" not in formats:
        yield {"operands": TFLOAT32.name}
    yield from ({stage: name} for name in formats for stage in ("scores", "operands", *SUMS))
    yield from ulps_changes(precision, _FINE_ULPS[-1:] + _CRUDE_ULPS)
    for number, name in product((2, 3, 4), formats):
        yield from (dict.fromkeys(stages, name) for stages in combinations(_STAGES, number))
    yield from (dict.fromkeys(_STAGES, name) | {"ulps": _CRUDE_ULPS[-1]} for name in formats)


def slack_used(sample: Sample, change: Change) -> float:
    """Returns the share that an error uses of the slack that a change adds to its bound. Above 1 it still fails."""
    judge, name = sample.result.prepared.judge, sample.output
    weaker, got = judge.under(replace(judge.precision, **change)), sample.result.outcome.outputs[name]
    before, after = judge.ratio(name, got), weaker.ratio(name, got)
    if before is None or after is None:
        return math.inf if weaker.verdicts({name: got})[name].failure else 1.0
    if (after > 1).any():
        return math.inf
    with np.errstate(all="ignore"):
        return float(np.nan_to_num((before - 1) / (before / after - 1), nan=1.0)[before > 1].max(initial=0.0))
