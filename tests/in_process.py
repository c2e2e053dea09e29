"""Triage on a kernel that is called in this process. It takes milliseconds, and has no guards and no timeouts."""

import tempfile
import textwrap
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import tilefuzz
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign.findings import FindingStore
from tilefuzz.fuzz.execute.cache import CachedExecutor
from tilefuzz.fuzz.execute.checks import examine
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.reporting.events import TargetRun
from tilefuzz.fuzz.triage.loop import Triage
from tilefuzz.strategies.sampling.stream import stream
from tilefuzz.targets.declare import DECLARED
from tilefuzz.targets.devices import Device
from tilefuzz.targets.runner import Limits, Outcome

SMALL = {"dtype": ["float16", "float32"], "rows": range(1, 65), "cols": range(1, 600)}


class InProcessRunner:
    def __init__(self, target):
        self.function, self.spec, self.precision = target.function, target.spec, target.spec.precision
        self.supervisor = SimpleNamespace(handshake={"compiles": False}, device=Device())
        self.limits, self.definition, self.ran_on, self.version = Limits(), None, "cpu", "numpy"

    def restart(self):
        pass

    def accepts(self, case):
        return True

    def call(self, case, inputs, fills, timeout, specs):
        began = time.monotonic()
        try:
            with np.errstate(all="ignore"):
                return Outcome({"out": self.function(**inputs)}, seconds=time.monotonic() - began)
        except Exception as error:
            return Outcome(stop=Failure(Kind.EXCEPTION, type(error).__name__, repr(error)))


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


def findings_of(kernel, op="softmax", cases=150, where=SMALL):
    tilefuzz.target(op, where=where)(kernel)
    target = DECLARED.pop()
    space = target.spec.space
    executor, run = Executor(InProcessRunner(target), space), TargetRun(target.spec, space, "")
    with tempfile.TemporaryDirectory() as folder:
        docket = FindingStore(run, Corpus(Path(folder)), lambda event: None, builtin=False)
        triage = Triage(CachedExecutor(executor), docket, "", {}, lambda doing: None)
        for case in islice(stream(space, "in process", compiles=False), cases):
            subject = executor.subject(case)
            failures = examine(executor, subject, thorough=False)
            triage.file(subject, failures, triage.unexplained(subject, failures), [], is_drawn=True)
    return [bucket.entry.finding for bucket in triage.buckets]
