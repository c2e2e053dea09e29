"""Calls one target: lays the inputs out as it wants them, and brings its outputs back in the op's order."""

import math
import os
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Failure, Kind, Limit
from tilefuzz.core.flush import Flush
from tilefuzz.core.formats import Array, numpy_dtype, stored_name
from tilefuzz.core.layout import Layout
from tilefuzz.core.op import Buffers
from tilefuzz.core.precision import explicit_parts
from tilefuzz.core.strides import style_for
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import large_index
from tilefuzz.targets.worker.allocator import give_back_now_and_then
from tilefuzz.targets.worker.arena import WIDEST_RESULT, Staged, TensorToStage, aligned
from tilefuzz.targets.worker.messages import (
    ArrayInRegion,
    CallKernel,
    CheckRequires,
    Configs,
    Declined,
    Growth,
    Returned,
    SetUpError,
    Stopped,
)
from tilefuzz.targets.worker.reference_worker import op_with_code
from tilefuzz.targets.worker.supervisor import History, NeverStarted, Request, Supervisor, WorkerLost

# A worker is replaced after this many calls, which bounds the history that a finding can depend on.
_CALLS_PER_WORKER = 10_000
# And after this long, which bounds what a slow kernel's leaks and compiled shapes can add up to.
_SECONDS_PER_WORKER = 240
_SECONDS_BETWEEN_MEMORY_CHECKS = 0.1
# A kernel that takes more to read a few entries of a huge tensor is copying it, and need not be waited for.
_MEMORY_FOR_A_LOOKUP = 2**29
_OPTION_FOR = {Limit.TIME: "--timeout", Limit.MEMORY: "--memory"}
_AS_IT_IS = Layout()


def default_memory_limit() -> int:
    return min(4 * 2**30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


@dataclass(frozen=True)
class Limits:
    """The seconds and the bytes that one kernel call may take."""

    timeout: float = 30.0
    memory: int = field(default_factory=default_memory_limit)


class FillBytes(NamedTuple):
    """The bytes in memory that a kernel should not depend on."""

    float_guard: int
    integer_guard: int
    fresh: int  # output buffers, and what the kernel allocates


@dataclass
class Outcome:
    """What a call did, before any oracle has seen it.

    Attributes:
        outputs: in the op's own layout.
        unreadable: a failure for each output whose shape does not fit its layout.
        stop: why there are no outputs, if the call as a whole failed.
        damage: writes to guards and to inputs.
        launches: the Triton or PyPTO kernels that it launched.
        configs: the configurations in which it launched those that are autotuned.
        library: whose code ran into an unmapped page, if any did.
        is_partial: whether some of its programs were left out, so that a wrong result means nothing.
    """

    outputs: dict[str, Array] = field(default_factory=dict)
    unreadable: dict[str, Failure] = field(default_factory=dict)
    stop: Failure | None = None
    damage: list[Failure] = field(default_factory=list)
    seconds: float = 0.0
    listing: str = ""
    launches: int = 0
    configs: Configs = ()
    library: str | None = None
    is_partial: bool = False


@dataclass(eq=False)
class Ticket:
    """A call that has been submitted. It must be collected or discarded, to free its memory."""

    case: Case
    buffers: Buffers
    staged: Staged
    message: CallKernel
    request: Request
    history: History  # of its worker, which goes on growing
    calls_before: int

    @property
    def earlier_calls(self) -> History:
        """What its worker was given before it."""
        return replace(self.history, cases=self.history.cases[: self.calls_before])

    @property
    def never_started(self) -> bool:
        """Whether its worker ended on an earlier call, or was killed from outside. Collecting it sends it again."""
        return isinstance(self.request.reply, NeverStarted)


class RequiresTicket(NamedTuple):
    """A question to the target's `requires` that has been submitted."""

    cases: list[Case]
    request: Request | None  # None if the target has no `requires`


class Runner:
    """Runs calls in the order in which they were submitted. Several may be in flight."""

    def __init__(self, supervisor: Supervisor, spec: Spec, limits: Limits) -> None:
        """Starts the target's worker. Raises UsageError."""
        self.supervisor, self.spec, self.limits = supervisor, spec, limits
        supervisor.discard_requests()
        supervisor.serve(spec, fresh=False)
        self.op = op_with_code(spec, supervisor).with_result_dtype(spec.result_dtype)
        handshake, precision = supervisor.handshake, spec.precision
        self.device, self.ran_on = supervisor.device, handshake.ran_on
        self.compiles = handshake.compiles if spec.compiles is None else spec.compiles
        use_profile = handshake.profile and "device" not in explicit_parts(precision)
        self.precision = replace(precision, device=handshake.profile or "") if use_profile else precision
        self._simplest = dict(spec.space.simplest())
        self._memory_checked_at = time.monotonic()

    def restart(self) -> None:
        """Replaces the worker with a fresh one, once it has answered the calls in flight."""
        self.supervisor.wait_for_all()
        self.supervisor.serve(self.spec, fresh=True)

    def stop_sharing_workers(self) -> None:
        """Gives each target of this source a worker of its own from now on, even where that costs another import."""
        self.supervisor.shares_workers = False

    def restart_if_old(self) -> None:
        """Replaces a worker that is old, or whose caches have grown large. Call it between cases."""
        supervisor, now = self.supervisor, time.monotonic()
        if now - self._memory_checked_at < _SECONDS_BETWEEN_MEMORY_CHECKS or not supervisor.is_running:
            return
        self._memory_checked_at = now
        give_back_now_and_then()
        if (
            len(supervisor.history.cases) > _CALLS_PER_WORKER
            or now - supervisor.started_at > _SECONDS_PER_WORKER
            or supervisor.memory() - supervisor.memory_at_start > self.limits.memory
        ):
            self.restart()

    def _send(self, message: object, timeout: float, memory_limit: int) -> Request:
        if not self.supervisor.is_running:
            self.restart()
        return self.supervisor.submit(message, timeout, memory_limit)

    def submit_requires(self, cases: list[Case]) -> RequiresTicket:
        """Asks whether the target's `requires` holds for each case. It is the user's code, so the worker runs it."""
        if not self.spec.filters:
            return RequiresTicket(cases, None)
        message = CheckRequires([self._simplest | dict(case) for case in cases])
        return RequiresTicket(cases, self._send(message, Limits.timeout, self.limits.memory))

    def collect_requires(self, ticket: RequiresTicket) -> list[bool]:
        if ticket.request is None:
            return [True] * len(ticket.cases)
        self.supervisor.wait(ticket.request)
        match reply := ticket.request.reply:
            case NeverStarted():
                return self.collect_requires(self.submit_requires(ticket.cases))
            case WorkerLost():
                raise UsageError(f"in requires of {self.spec.name}, {reply.failure.cause}.")
            case SetUpError():
                raise reply.error
        return list(reply)

    def submit(
        self,
        case: Case,
        inputs: Inputs,
        buffers: Buffers,
        fill: FillBytes,
        timeout: float | None = None,
        wants_listing: bool = False,
        flush: Flush | None = None,
    ) -> Ticket:
        """Stages a call, which `flush` or any wait then sends to the worker. Raises Unsupported if it cannot be staged.

        `buffers` has the shape and dtype of each output to bring back.
        """
        spec, all_buffers = self.spec, buffers
        if spec.space.optional != case.optional:
            # Against another kernel, a case has only the optional arguments that both take.
            inputs = self.op.with_neutral_arguments(inputs, spec.space.optional)
            shapes = {name: shape for name, (shape, _) in buffers.items()}
            all_buffers = self.op.buffers(inputs, spec.space.optional, shapes)
        growth: Growth = {}
        memory_limit = self.limits.memory
        if grown := large_index.grown(self.op, case, inputs, all_buffers):
            shapes = {name: shape for name, (shape, _) in all_buffers.items()}
            growth = large_index.laid_out(spec, grown, shapes | {name: np.shape(x) for name, x in inputs.items()})
            inputs = large_index.with_moved_integers(self.op, case, inputs, grown.skipped)
            memory_limit = self._memory_limit(case, grown)
        scalars = {name: case[name] for name in spec.knobs}
        scalars |= {name: value for name, value in inputs.items() if not isinstance(value, np.ndarray)}
        returns = {}
        for name in spec.returned:
            shape, dtype = buffers[name]
            returns[name] = self._layout(name).shape(shape, dtype.itemsize), stored_name(dtype)
        returned_bytes = sum(aligned(math.prod(shape) * WIDEST_RESULT) for shape, _ in returns.values())
        tensors = self._tensors(case, inputs, all_buffers, fill)
        staged = self.supervisor.arena.stage(tensors, fill.fresh, returned_bytes, spec.readable_padding, flush)
        message = CallKernel(
            region=staged.region.number,
            region_size=len(staged.region.memory),
            slots=staged.slots,
            scalars={name: value for name, value in scalars.items() if name in spec.parameters},
            fresh=fill.fresh,
            returns=returns,
            return_at=staged.return_at,
            growth=growth,
            wants_listing=wants_listing,
            timeout=timeout or self.limits.timeout,
        )
        request = self._send(message, message.timeout, memory_limit)
        history = self.supervisor.history
        history.cases.append(case)
        return Ticket(case, buffers, staged, message, request, history, len(history.cases) - 1)

    def _memory_limit(self, case: Case, grown: large_index.Grown) -> int:
        """Returns the bytes that a call on huge tensors may take."""
        growth = self.op.large_index(case)
        if growth and growth.is_indexed and not grown.axes.keys() & self.spec.returned:
            is_unasked = case["strides"] in self.spec.space.domains["strides"].unlisted
            return min(self.limits.memory, _MEMORY_FOR_A_LOOKUP) if is_unasked else self.limits.memory
        return self.limits.memory + grown.written  # it does write all of a huge output

    def flush(self) -> None:
        """Starts the calls that have been submitted."""
        self.supervisor.flush()

    def wait(self, ticket: Ticket, seconds: float) -> bool:
        """Waits up to this long, and returns whether the worker is done with the call."""
        return self.supervisor.wait(ticket.request, seconds)

    def discard(self, ticket: Ticket) -> None:
        """Frees the memory of a call whose outcome is not needed."""
        self.supervisor.wait(ticket.request)
        self.supervisor.arena.release(ticket.staged)

    def collect(self, ticket: Ticket) -> Outcome:
        """Waits for a call, and returns its outcome. Raises Unsupported if the target declined the case."""
        self.supervisor.wait(ticket.request)
        while ticket.never_started:
            ticket.staged.restore()
            ticket.request = self._send(ticket.message, ticket.request.timeout, ticket.request.memory_limit)
            ticket.history, ticket.calls_before = self.supervisor.history, len(self.supervisor.history.cases)
            ticket.history.cases.append(ticket.case)
            self.supervisor.wait(ticket.request)
        try:
            return self._outcome(ticket)
        finally:
            self.supervisor.arena.release(ticket.staged)

    def _outcome(self, ticket: Ticket) -> Outcome:
        reply: Returned | Stopped | Declined | SetUpError | WorkerLost = ticket.request.reply
        if isinstance(reply, SetUpError):
            raise reply.error
        if isinstance(reply, Declined):
            raise reply.error(reply.reason)
        damage = ticket.staged.damage()
        if isinstance(reply, WorkerLost):
            failure = reply.failure
            if failure.limit:
                return Outcome(stop=replace(failure, cause=f"{failure.cause} ({_OPTION_FOR[failure.limit]})"))
            # A write that runs off a tensor ends in a segfault once it has crossed the whole region.
            return Outcome(stop=damage[0] if damage and damage[0].kind is Kind.OUT_OF_BOUNDS else failure)
        self.ran_on = reply.ran_on or self.ran_on
        outcome = Outcome(damage=damage, seconds=reply.seconds, listing=reply.listing, configs=reply.configs)
        if isinstance(reply, Stopped):
            outcome.stop, outcome.library = reply.failure, reply.library
        else:
            outcome.launches, outcome.is_partial = reply.launches, reply.is_partial
            self._read_outputs(ticket, reply, outcome)
        return outcome

    def _layout(self, name: str) -> Layout:
        return self.spec.layout.get(name, _AS_IT_IS)

    def _tensors(self, case: Case, inputs: Inputs, buffers: Buffers, fill: FillBytes) -> dict[str, TensorToStage]:
        tensors = {}
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                data, is_output = self._layout(name).apply(value), name in self.spec.updated_arguments.values()
                guard = fill.integer_guard if value.dtype.kind == "i" else fill.float_guard
                style = style_for(self.op, case, name, None if is_output else value, self._layout(name))
                tensors[name] = TensorToStage(data.shape, data.dtype, style, guard, data, is_output)
        for name, (shape, dtype) in buffers.items():
            if name in self.spec.parameters and name not in inputs:
                laid_out = self._layout(name).shape(shape, dtype.itemsize)
                tensors[name] = TensorToStage(laid_out, dtype, style_for(self.op, case, name), 0)
        return tensors

    def _read_outputs(self, ticket: Ticket, reply: Returned, outcome: Outcome) -> None:
        """Copies each output out of the call's region, in the op's own layout."""
        arrays = ticket.staged.outputs()
        for name, array in reply.arrays.items():
            if isinstance(array, ArrayInRegion):
                memory = ticket.staged.region.memory
                array = np.ndarray(array.shape, numpy_dtype(array.dtype), memory, array.start).copy()
            arrays[name] = array
        for name, (shape, _) in ticket.buffers.items():
            holder = self.spec.updated_arguments.get(name, name)
            array, layout = np.atleast_1d(arrays[holder]), self._layout(holder)
            laid_out = layout.shape(shape, array.itemsize)
            if layout.order and array.shape != laid_out:
                cause = f"{name} has shape {array.shape}, expected {laid_out} for its layout"
                outcome.unreadable[name] = Failure(Kind.WRONG_SHAPE, output=name, cause=cause)
            else:
                outcome.outputs[name] = layout.undo(array, shape)
