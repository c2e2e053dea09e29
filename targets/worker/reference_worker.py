"""The definition of a user's op, served by a worker of its own: the fuzzer imports no user's code, and a kernel
that corrupts its process cannot reach the truth."""

import os
import socket
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Bounds
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.precision import Precision
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.allocator import give_back_now_and_then
from tilefuzz.targets.worker.supervisor import Supervisor, WorkerLost

# For one case. The reference runs in float64, with a bound beside each value.
_SECONDS, _MEMORY = 300.0, 8 * 2**30


def serve_definition(spec: Spec, channel: socket.socket) -> NoReturn:
    try:
        wire.send(channel, {"pid": os.getpid(), "serves": spec.declared_as})
        while True:
            wire.send(channel, *_answer(spec, *wire.receive(channel)))
            give_back_now_and_then()
    finally:
        os._exit(0)


def _answer(spec: Spec, request: dict[str, Any], payload: bytearray) -> tuple[dict[str, Any], bytes]:
    definition = spec.space.op.defined_by(None)
    try:
        if "case" in request:
            return wire.pack(definition.inputs(Case(spec.op, request["case"])))
        bounds = definition.bounds(wire.unpack(request, payload), Precision(**request["precision"]))
        return wire.pack({f"{at} {name}": pair[at] for name, pair in bounds.items() for at in (0, 1)})
    except Unsupported as reason:
        return {"declined": str(reason) or "no reason given"}, b""
    except UsageError as error:
        return {"error": f"op {spec.op}: {error}"}, b""


@dataclass(frozen=True)
class RemoteDefinition:
    kernels: Supervisor  # of the source that declares the target
    spec: Spec

    def inputs(self, case: Case) -> Inputs:
        return self._ask({"case": dict(case)}, b"")

    def bounds(self, inputs: Inputs, precision: Precision) -> Bounds:
        record, payload = wire.pack(inputs)
        arrays = self._ask(record | {"precision": asdict(precision)}, payload)
        return {name: (arrays[f"0 {name}"], arrays[f"1 {name}"]) for name in self.spec.space.op.results}

    def started(self) -> Supervisor:
        supervisor = self.kernels.companion
        if not supervisor.running or supervisor.handshake["serves"] != self.spec.declared_as:
            supervisor.start(self.spec.declared_as, for_its_op=True)
        return supervisor

    def _ask(self, request: dict[str, Any], payload: bytes) -> dict[str, Any]:
        try:
            reply, data = self.started().ask(request, _SECONDS, _MEMORY, payload)
        except WorkerLost as lost:
            raise Unsupported(f"in the reference, {lost.failure.cause.partition(' (--')[0]}") from None
        if "declined" in reply:
            raise Unsupported(reply["declined"])
        if "error" in reply:
            raise UsageError(reply["error"])
        return wire.unpack(reply, data)
