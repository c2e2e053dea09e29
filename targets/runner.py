"""Calls one target: lays the inputs out as it wants them, and brings its outputs back in the op's order."""

import math
import os
import time
from dataclasses import dataclass, field, replace

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import Array, stored_name
from tilefuzz.core.layout import Layout
from tilefuzz.core.op import Specs
from tilefuzz.core.ops import find_op
from tilefuzz.core.strides import style_for
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.allocator import give_back_now_and_then
from tilefuzz.targets.worker.arena import Tensor
from tilefuzz.targets.worker.large_index import OUT_OF_MEMORY, growth_for, out_of_memory
from tilefuzz.targets.worker.reference_worker import RemoteDefinition
from tilefuzz.targets.worker.supervisor import Supervisor, WorkerLost

# A worker is replaced after this many calls, which bounds the history that a finding can depend on.
_CALLS_PER_WORKER = 10_000
# And after this long, which bounds what a slow kernel's leaks and compiled shapes can add up to.
_SECONDS_PER_WORKER = 240

_BETWEEN_WEIGHINGS = 0.1  # seconds
_AS_IT_IS = Layout()


def default_memory_limit() -> int:
    return min(4 * 2**30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


@dataclass(frozen=True)
class Limits:
    """For one kernel call."""

    timeout: float = 30.0
    memory: int = field(default_factory=default_memory_limit)


@dataclass(frozen=True)
class Fills:
    """The bytes in memory that a kernel should not depend on."""

    float_guard: int
    integer_guard: int
    fresh: int  # output buffers, and what the kernel allocates


@dataclass
class Outcome:
    outputs: dict[str, Array] = field(default_factory=dict)
    stop: Failure | None = None  # why there are no outputs
    damage: list[Failure] = field(default_factory=list)
    seconds: float = 0.0
    listing: str = ""


class Runner:
    def __init__(self, supervisor: Supervisor, spec: Spec, limits: Limits) -> None:
        self.supervisor, self.spec, self.limits = supervisor, spec, limits
        self.history: list[Case] = []  # one entry for each call that this worker has served
        self.definition = RemoteDefinition(supervisor, spec) if spec.space.op.declaration else None
        self.restart()
        if self.definition:
            self.definition.started()  # now, so that its import does not come out of a run's time
        self.ran_on: str = supervisor.handshake["ran_on"]
        self.version: str = supervisor.handshake["version"]
        profile, precision = supervisor.handshake["profile"], spec.precision
        self.precision = replace(precision, device=profile) if profile and precision.device == "cpu" else precision
        self.wants_listing = False
        self._simplest = dict(spec.space.simplest())

    def restart(self) -> None:
        self.supervisor.start(self.spec.declared_as)
        self.history = []
        self._memory_at_start, self._started = self.supervisor.memory(), time.monotonic()
        self._weighed = self._started

    def recycle_if_worn(self) -> None:
        """Between cases, replaces a worker that is old or whose caches have grown large."""
        if give_back_now_and_then():
            self.supervisor.arena.give_back()
        if is_due := time.monotonic() - self._weighed > _BETWEEN_WEIGHINGS:
            self._weighed = time.monotonic()
        if (
            len(self.history) > _CALLS_PER_WORKER
            or time.monotonic() - self._started > _SECONDS_PER_WORKER
            or not self.supervisor.running
            or (is_due and self.supervisor.memory() - self._memory_at_start > self.limits.memory)
        ):
            self.restart()

    def accepts(self, case: Case) -> bool:
        """Whether the target's `requires` holds. It is the user's code, so it runs in the worker."""
        if not self.spec.filters:
            return True
        if not self.supervisor.running:
            self.restart()
        try:
            reply, _ = self.supervisor.ask({"case": self._simplest | dict(case)}, Limits.timeout, self.limits.memory)
        except WorkerLost as lost:
            raise UsageError(f"in requires of {self.spec.name}, {lost.failure.cause}.") from None
        if "error" in reply:
            raise UsageError(reply["error"])
        return bool(reply["accepts"])

    def call(self, case: Case, inputs: Inputs, fills: Fills, timeout: float | None, specs: Specs) -> Outcome:
        """`specs` are those of the case's outputs. Raises Unsupported if the target declines the case."""
        if not self.supervisor.running:
            self.restart()
        # Against another kernel, a case has only the optional arguments that both take.
        op, optional = find_op(case.op), self.spec.space.optional
        lacking = [each for each in op.arguments if each.name in optional and each.name not in inputs]
        inputs = inputs | {each.name: each.neutral(inputs) for each in lacking}
        if optional != case.optional:
            specs = op.output_specs(inputs, optional)
        growth, inputs = growth_for(self.spec, case, inputs)
        staged = self.supervisor.arena.stage(self._tensors(case, inputs, specs, fills), fills.fresh)
        scalars = {name: case[name] for name in self.spec.knobs}
        scalars |= {name: value for name, value in inputs.items() if not isinstance(value, np.ndarray)}
        shape, dtype = specs[first := op.results[0]]
        request = {
            "slots": [slot.to_json() for slot in staged.slots],
            "scalars": {name: value for name, value in scalars.items() if name in self.spec.parameters},
            "arena_size": len(staged.memory),
            "fresh": fills.fresh,
            "result": (self._layout(first).shape(shape, dtype.itemsize), stored_name(dtype)),
            "result_bytes": max(math.prod(each) * kind.itemsize for each, kind in specs.values()),
            "listing": self.wants_listing,
            "growth": growth,
        }
        self.history.append(case)
        # The kernel does write all of a huge result.
        huge_result = growth[first][1] * math.prod(shape[1:]) * dtype.itemsize if first in growth else 0
        try:
            reply, payload = self.supervisor.ask(
                request, timeout or self.limits.timeout, self.limits.memory + huge_result
            )
        except WorkerLost as lost:
            if growth and lost.failure.place == "memory":
                raise out_of_memory(self.spec, case) from None
            damage = staged.damage()
            # A write that runs off a tensor ends in a segfault once it has crossed the whole arena.
            overran = lost.failure.kind is Kind.CRASH and damage and damage[0].kind is Kind.OUT_OF_BOUNDS
            return Outcome(stop=damage[0] if overran else lost.failure)
        if "error" in reply:
            raise UsageError(reply["error"])
        if growth and OUT_OF_MEMORY.search(reply.get("cause", "")):
            raise out_of_memory(self.spec, case)
        self.ran_on = reply.get("ran_on", self.ran_on)
        if "declined" in reply:
            raise Unsupported(reply["declined"])
        outcome = Outcome(damage=staged.damage(), seconds=reply["seconds"], listing=reply.get("listing", ""))
        if "kind" in reply:
            outcome.stop = Failure(Kind(reply["kind"]), reply["place"], reply["cause"], log=self.supervisor.log())
            if reply.get("fatal"):
                self.supervisor.stop()
        elif "not_an_array" in reply:
            names = self.spec.returned
            remedy = f"the result, or name `{names[0]}` and fill it" if len(names) == 1 else f"({', '.join(names)})"
            outcome.stop = Failure(Kind.WRONG_SHAPE, first, f"returned {reply['not_an_array']}. Return {remedy}")
        else:
            outputs = wire.unpack(reply, payload) | staged.outputs()
            self._collect(
                outcome, outputs, {name: specs[name] for name in specs if name in (*op.results, *case.optional)}
            )
        return outcome

    def _layout(self, name: str) -> Layout:
        return self.spec.layout.get(name, _AS_IT_IS)

    def _tensors(self, case: Case, inputs: Inputs, specs: Specs, fills: Fills) -> dict[str, Tensor]:
        tensors = {}
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                data = self._layout(name).apply(value)
                guard = fills.integer_guard if value.dtype.kind == "i" else fills.float_guard
                style, is_output = style_for(case, name), name == self.spec.inplace
                tensors[name] = Tensor(data.shape, data.dtype, style, guard, data, is_output)
        for name, (shape, dtype) in specs.items():
            if name in self.spec.parameters:
                tensors[name] = Tensor(self._layout(name).shape(shape, dtype.itemsize), dtype, style_for(case, name), 0)
        return tensors

    def _collect(self, outcome: Outcome, outputs: dict[str, Array], specs: Specs) -> None:
        """In the op's own layout, and its order."""
        for name, (shape, _) in specs.items():
            holder = self.spec.inplace or name if name == self.spec.space.op.results[0] else name
            array, layout = outputs[holder], self._layout(holder)
            laid_out = layout.shape(shape, array.itemsize)
            if layout.order and array.shape != laid_out:
                cause = f"{name} has shape {array.shape}, expected {laid_out} for its layout"
                outcome.outputs, outcome.stop = {}, Failure(Kind.WRONG_SHAPE, name, cause)
                return
            outcome.outputs[name] = layout.undo(array, shape)
