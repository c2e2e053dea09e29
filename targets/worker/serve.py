"""The worker's loop: takes calls from the fuzzer and makes them."""

import inspect
import mmap
import os
import socket
import sys
import time
import traceback
from collections.abc import Sized
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tilefuzz.core.arrays import by_name, to_numpy
from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.targets.declare import Target
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.frameworks import FRAMEWORKS
from tilefuzz.targets.frameworks.base import Call, Fault, Framework
from tilefuzz.targets.worker import allocator, large_index, wire
from tilefuzz.targets.worker.arena import TensorSlot

Reply = tuple[dict[str, Any], bytes]

# A result this much larger than the whole staged call, and than it should be, has the wrong shape, whatever it holds.
_LARGEST_RESULT = 4
_JAX_NOTE = "--------------------\nFor simplicity"  # which would take the place of the real last line
_OWN_FRAMES = (__file__, str(Path(__file__).parents[1] / "frameworks"))


def serve(target: Target, device: Device, channel: socket.socket, arena_fd: int) -> NoReturn:
    status = 1
    try:
        framework = _start(target, device, channel)
        memory = np.zeros(0, np.uint8)
        while True:
            request, _ = wire.receive(channel)
            if "case" in request:
                wire.send(channel, _accepts(target, request))
                continue
            if len(memory) != request["arena_size"]:
                memory = np.frombuffer(mmap.mmap(arena_fd, request["arena_size"]), np.uint8)
            wire.send(channel, *_call(target, framework, request, memory))
            allocator.give_back_now_and_then()
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        print(f"SystemExit: {exit.code}", file=sys.stderr)
    except (EOFError, ConnectionError):
        status = 0
    except BaseException:
        traceback.print_exc()
    os._exit(status)


def _start(target: Target, device: Device, channel: socket.socket) -> Framework:
    spec = target.spec
    try:
        framework = FRAMEWORKS[spec.framework](device, spec.devices)
        handshake = {
            "pid": os.getpid(), "ran_on": _ran_on(target, framework), "version": framework.version(),
            "profile": framework.profile, "checks": framework.checks, "compiles": framework.compiles,
        }  # fmt: skip
    except Unavailable as reason:
        handshake = {"error": str(reason), "unavailable": True}
    except Exception as error:
        handshake = {"error": f"cannot start {spec.framework}: {type(error).__name__}: {error}"}
    wire.send(channel, handshake)
    if "error" in handshake:
        raise EOFError
    return framework


def _ran_on(target: Target, framework: Framework) -> str:
    notes = "; ".join(filter(None, dict.fromkeys([target.runs_as(), framework.mode])))
    return f"{framework.device_name} ({notes})" if notes else framework.device_name


def _accepts(target: Target, request: dict[str, Any]) -> dict[str, Any]:
    assert target.requires is not None
    fields = target.with_knob_values(request["case"])
    try:
        return {"accepts": bool(target.requires(_Shown(target.spec.op, request["case"], fields)))}
    except Exception as error:
        return {"error": f"requires of {target.spec.name} raised {type(error).__name__}: {error}"}


class _Shown(Case):
    """A case whose knobs hold the user's own objects, not their labels."""

    def __init__(self, op: str, labels: dict[str, Any], fields: dict[str, Any]) -> None:
        super().__init__(op, labels)
        self._fields = fields


def _call(target: Target, framework: Framework, request: dict[str, Any], memory: Any) -> Reply:
    slots = [TensorSlot.from_json(record) for record in request["slots"]]
    function = target.function
    if request["growth"]:
        written = {slot.name for slot in slots if slot.is_output or framework.guarded}
        function = partial(large_index.call_grown, function, framework.grown, request["growth"], written)
    kernel = partial(function, **target.with_knob_values(request["scalars"]))
    began = time.monotonic()
    try:
        result = framework.call(Call(kernel, slots, memory, request["fresh"], request["result"]))
        reply, payload = _results(result, target.spec.returned, max(len(memory), request["result_bytes"]))
    except SystemExit:
        raise
    except BaseException as error:
        reply, payload = _failure(target, error if isinstance(error, Unsupported) else framework.explain(error)), b""
    reply["seconds"] = time.monotonic() - began
    if framework.mode:  # which a call may have been the first to show
        reply["ran_on"] = _ran_on(target, framework)
    return reply | ({"listing": framework.listing} if request["listing"] else {}), payload


def _failure(target: Target, error: BaseException) -> dict[str, Any]:
    if isinstance(error, Unsupported):
        return {"declined": str(error) or "no reason given"}
    if isinstance(error, Fault):
        return {"kind": error.kind, "place": error.place, "cause": str(error), "fatal": error.fatal}
    if isinstance(error, ImportError):
        return {"error": f"{target.spec.name} cannot run: {type(error).__name__}: {error}. Fix that import."}
    if isinstance(error, UsageError):
        return {"error": f"{target.spec.name} cannot run: {error}"}
    return _exception(target, error)


def _results(returned: object, names: list[str], size: int) -> Reply:
    results = by_name(returned, names) if names else {}
    if results is None:
        held = f" of {len(returned)}" if isinstance(returned, Sized) and not hasattr(returned, "shape") else ""
        return {"not_an_array": _type_text(returned) + held}, b""
    for name, result in results.items():
        if not hasattr(result, "shape"):
            return {"not_an_array": _type_text(result)}, b""
        array = np.atleast_1d(to_numpy(result))
        if array.dtype.kind in "OUSM" or array.dtype.fields or array.nbytes > _LARGEST_RESULT * size:
            return {"not_an_array": f"an array of {array.dtype} with shape {array.shape}"}, b""
        results[name] = array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.kind == "f" else array
    return wire.pack(results)


def _type_text(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _exception(target: Target, error: BaseException) -> dict[str, Any]:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_FRAMES)
    ]
    home = getattr(getattr(inspect.unwrap(target.function), "__code__", None), "co_filename", None)
    # The kernel's own line tells apart two faults that end on the same line of a library.
    sites = [frame for frame in frames if frame.filename == home][-1:] + frames[-1:]
    lines = dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in sites)
    summary = "".join(traceback.format_exception_only(error)).partition(_JAX_NOTE)[0].strip()
    print("".join(traceback.format_list(frames[-6:])) + summary, file=sys.stderr)
    message = summary.splitlines()
    cause = message[0] if len(message) == 1 else f"{message[0][:200]} … {message[-1]}"
    return {"kind": Kind.EXCEPTION, "cause": cause[:500], "place": f"{type(error).__name__} at {', '.join(lines)}"}
