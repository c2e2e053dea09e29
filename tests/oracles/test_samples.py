"""A campaign's cases and the oracles, on the sample kernels. In this process, since nothing has to shrink."""

import importlib
from itertools import islice

import numpy as np
import pytest

from kernels.labels import DEAD, FAULTS, ROUNDING, UNWRITTEN
from tilefuzz.oracles import assert_correct
from tilefuzz.strategies import materialise
from tilefuzz.strategies.sampling.stream import stream
from tilefuzz.targets.declare import DECLARED

for module in ("sound", "faulty", "matmul", "rows", "nsa", "reported_attention", "reported_others"):
    importlib.import_module(f"kernels.{module}")
SAMPLES = {
    each.spec.name: each
    for each in DECLARED
    if getattr(each.function, "func", each.function).__module__.startswith("kernels.")
    and each.spec.framework == "numpy"
    and not each.spec.layout
    and "past_int32" not in each.spec.space.domains["strides"].named
}
SOUND = [name for name in SAMPLES if name not in FAULTS and "+" not in name and "declared" not in name]
# The other kinds take guards or reruns to see.
VISIBLE = [name for name in SAMPLES if name in FAULTS and FAULTS[name][1] <= ROUNDING | DEAD | UNWRITTEN]
# x − (max + log Σ) is float32 arithmetic in another order, which the default precision allows.
VISIBLE.remove("reported_log_softmax_log_sum_absorbed")


def check(target, cases):
    spec = target.spec
    for case in islice(stream(spec.space, "samples", compiles=False), cases):
        inputs = materialise(case)
        arguments = {name: each.copy() if name == spec.inplace else each for name, each in inputs.items()}
        arguments |= {name: case[name] for name in spec.knobs}
        if "out" in spec.parameters:
            shape, dtype = spec.space.op.buffers(inputs, case.optional)["out"]
            arguments["out"] = np.full(shape, -2 if dtype.kind == "i" else np.nan, dtype)
        result = target.function(**arguments)
        result = arguments.get(spec.inplace or "out", result)
        assert_correct(spec.op, inputs, result, precision=spec.precision, conventions=spec.conventions)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes(name):
    check(SAMPLES[name], 100)


@pytest.mark.parametrize("name", VISIBLE)
def test_a_fault_is_seen_within_2000_cases(name):
    with pytest.raises(AssertionError, match=r"wrong-value|precision"):
        check(SAMPLES[name], 2000)
