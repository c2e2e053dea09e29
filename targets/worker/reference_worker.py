"""Serves the code of users' ops from a worker of its own.

The fuzzer imports no user's code, and a kernel that corrupts its own process cannot reach the truth.
"""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Bounds
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Op
from tilefuzz.core.ops import is_builtin
from tilefuzz.core.precision import Precision
from tilefuzz.targets.declare import Target
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.allocator import give_back_now_and_then
from tilefuzz.targets.worker.messages import ComputeBounds, Declined, Handshake, MakeInputs, RunAsWritten, SetUpError
from tilefuzz.targets.worker.supervisor import NeverStarted, Supervisor, WorkerLost

_Request = MakeInputs | ComputeBounds | RunAsWritten

# For one case. The reference runs in float64, with a bound beside each value.
_SECONDS, _MEMORY = 300.0, 8 * 2**30


def op_with_code(spec: Spec, kernels: Supervisor) -> Op:
    """Returns a target's op, ready to make inputs and to judge. A user's op calls its code in the reference worker."""
    op = spec.space.op
    if is_builtin(op):
        return op
    kernels.references.serve_references()  # now, so that its import does not come out of a run's time
    return replace(op, definition=_RemoteDefinition(kernels.references, spec.declared_as))


@dataclass(frozen=True)
class _RemoteDefinition:
    references: Supervisor
    target: str

    def inputs(self, case: Case) -> Inputs:
        inputs: Inputs = self._ask(MakeInputs(self.target, dict(case)))
        return inputs

    def bounds(self, inputs: Inputs, precision: Precision) -> Bounds:
        bounds: Bounds = self._ask(ComputeBounds(self.target, inputs, precision))
        return bounds

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        results: dict[str, Array] = self._ask(RunAsWritten(self.target, inputs))
        return results

    def _ask(self, request: _Request) -> Any:
        self.references.serve_references()
        match reply := self.references.ask(request, _SECONDS, _MEMORY):
            case NeverStarted():
                return self._ask(request)
            case WorkerLost():
                raise Unsupported(f"in the reference, {reply.failure.cause}")
            case Declined():
                raise Unsupported(reply.reason)
            case SetUpError():
                raise reply.error
        return reply


def serve_references(targets: Mapping[str, Target], channel: socket.socket, is_host: bool) -> NoReturn:
    """Runs the reference worker's loop."""
    try:
        wire.send(channel, Handshake(os.getpid(), is_host))
        while True:
            request = wire.receive(channel)
            wire.send(channel, _answer(targets[request.target].spec.space.op, request))
            give_back_now_and_then()
    finally:
        os._exit(0)


def _answer(op: Op, request: _Request) -> Inputs | Bounds | Declined | SetUpError:
    try:
        if isinstance(request, MakeInputs):
            return op.defined().inputs(Case(op.name, request.case))
        if isinstance(request, RunAsWritten):
            return op.defined().run_as_written(request.inputs)
        return op.defined().bounds(request.inputs, request.precision)
    except Unsupported as reason:
        return Declined(str(reason) or "no reason given")
    except UsageError as error:
        return SetUpError(UsageError(f"op {op.name}: {error}"))
