"""Serves the code of users' ops from a worker of its own.

The fuzzer imports no user's code, and a kernel that corrupts its own process cannot reach the truth.
"""

import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tilefuzz.core.declaration import Definition
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.op import Op
from tilefuzz.core.ops import is_builtin
from tilefuzz.targets.declare import Target
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.allocator import give_back_now_and_then
from tilefuzz.targets.worker.messages import CallDefinition, Declined, Handshake, SetUpError
from tilefuzz.targets.worker.supervisor import NeverStarted, Supervisor, WorkerLost

# For one case. The reference runs in float64, with a bound beside each value.
_SECONDS, _MEMORY = 300.0, 8 * 2**30


def op_with_code(spec: Spec, kernels: Supervisor) -> Op:
    """Returns a target's op, ready to make inputs and to judge. A user's op calls its code in the reference worker."""
    op = spec.space.op
    if is_builtin(op):
        return op
    kernels.references.serve_references()  # now, so that its import does not come out of a run's time
    return op.with_definition(_RemoteDefinition(kernels.references, spec.declared_as))


@dataclass(frozen=True)
class _RemoteDefinition:
    """Has the methods of a `Definition`, and runs each in the reference worker."""

    references: Supervisor
    target: str

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in vars(Definition) or method.startswith("_"):
            raise AttributeError(method)
        return lambda *arguments: self._ask(CallDefinition(self.target, method, arguments))

    def _ask(self, request: CallDefinition) -> Any:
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


def _answer(op: Op, request: CallDefinition) -> Any:
    try:
        return getattr(op.defined(), request.method)(*request.arguments)
    except Unsupported as reason:
        return Declined(str(reason) or "no reason given")
    except UsageError as error:
        return SetUpError(UsageError(f"op {op.name}: {error}"))
