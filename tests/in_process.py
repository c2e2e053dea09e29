"""Triage on a kernel that is called in this process. It takes milliseconds, and has no guards and no timeouts."""

import tempfile
import textwrap
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tilefuzz
from tilefuzz.core.arrays import by_name
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.ran_on import RanOn
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.execute.case_calls import CaseCalls
from tilefuzz.fuzz.execute.checks import run_all_checks
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.reporting.results import TargetRun
from tilefuzz.fuzz.triage.loop import Triage
from tilefuzz.strategies.sampling.stream import stream
from tilefuzz.targets.declare import DECLARED
from tilefuzz.targets.devices import Device
from tilefuzz.targets.runner import Limits, Outcome
from tilefuzz.targets.worker.supervisor import History

SMALL = {"dtype": ["float16", "float32"], "rows": range(1, 65), "cols": range(1, 600)}


class InProcessRunner:
    """Stands in for `Runner`. A call is made when it is submitted, and its ticket is its outcome."""

    def __init__(self, target):
        self.function, self.spec = target.function, target.spec
        self.op, self.precision = target.spec.space.op, target.spec.precision
        self.limits, self.device, self.ran_on, self.compiles = Limits(), Device(), RanOn("cpu", "numpy"), False

    def restart(self):
        pass

    def submit_requires(self, cases):
        return cases

    def collect_requires(self, cases):
        return [True] * len(cases)

    def submit(self, case, inputs, buffers, fill, timeout, wants_listing, flush):
        to_fill = {
            name: np.full((*shape, dtype.itemsize), fill.fresh, np.uint8).view(dtype)[..., 0]
            for name, (shape, dtype) in buffers.items()
            if name in self.spec.parameters
        }
        began = time.monotonic()
        try:
            with np.errstate(all="ignore"):
                returned = self.function(**inputs, **to_fill)
        except Exception as error:
            return Outcome(stop=Failure(Kind.EXCEPTION, exception=type(error).__name__, cause=repr(error)))
        results = by_name(returned, self.spec.returned) if self.spec.returned else {}
        return Outcome(results | to_fill, seconds=time.monotonic() - began)

    def collect(self, outcome):
        return outcome


def softmax(x):
    weights = np.exp(x.astype(np.float32) - x.astype(np.float32).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def faulty_softmax(body):
    """A softmax whose `body` may change the result `y`, and sees `x`, `rows` and `cols`."""
    code = compile(textwrap.dedent(body), "body", "exec")

    def kernel(x):
        names = {"np": np, "softmax": softmax, "x": x, "y": softmax(x), "rows": len(x), "cols": x.shape[1]}
        exec(code, names)
        return names["y"]

    return kernel


def executor_for(kernel, op="softmax", where=SMALL):
    tilefuzz.target(op, where=where)(kernel)
    target = DECLARED.pop()
    return Executor(InProcessRunner(target), target.spec.space)


def findings_of(kernel, op="softmax", cases=150, where=SMALL, events=None):
    """Fuzzes a kernel, and returns its findings. The store's events are added to `events`."""
    executor = executor_for(kernel, op, where)
    run, events = TargetRun(executor.spec, executor.space, ""), [] if events is None else events
    with tempfile.TemporaryDirectory() as folder:
        store = FindingStore(run, Corpus(Path(folder)), events.append, pytest.fail, builtin=False)
        triage = Triage(executor, partial(store.handle, 0), "", {})
        for case in islice(stream(executor.space, "in process", compiles=False), cases):
            prepared = executor.prepare(case)
            triage.triage(prepared, run_all_checks(CaseCalls(executor, prepared), rerun_if_passing=False), History())
    return [bucket.entry.finding for bucket in triage.buckets]
