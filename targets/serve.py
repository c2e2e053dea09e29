"""The worker's loop: takes calls from the fuzzer and makes them."""

import contextlib
import inspect
import mmap
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tilefuzz.core.arrays import to_numpy
from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.targets import fresh_memory, wire
from tilefuzz.targets.arena import Slot
from tilefuzz.targets.declare import Target
from tilefuzz.targets.frameworks import FRAMEWORKS

Reply = tuple[dict[str, Any], bytes]

# A result this much larger than the whole staged call has the wrong shape, whatever it holds.
_LARGEST_RESULT = 4


def serve(target: Target, channel: socket.socket, arena_fd: int) -> NoReturn:
    status = 1
    try:
        wire.send(channel, _greeting(target))
        memory = np.zeros(0, np.uint8)
        while True:
            request, _ = wire.receive(channel)
            if "case" in request:
                wire.send(channel, _accepts(target, request))
                continue
            if len(memory) != request["arena_size"]:
                memory = np.frombuffer(mmap.mmap(arena_fd, request["arena_size"]), np.uint8)
            wire.send(channel, *_call(target, request, memory))
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        print(f"SystemExit: {exit.code}", file=sys.stderr)
    except (EOFError, ConnectionError):
        status = 0
    except BaseException:
        traceback.print_exc()
    os._exit(status)


def _greeting(target: Target) -> dict[str, Any]:
    framework = FRAMEWORKS[target.spec.framework]
    try:
        device, runs_as = framework.device(), target.runs_as()
        ran_on = f"{device} ({runs_as})" if runs_as else device
        return {"pid": os.getpid(), "ran_on": ran_on, "version": framework.version()}
    except Exception as error:
        return {"error": f"cannot start {framework.module}: {type(error).__name__}: {error}"}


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


def _call(target: Target, request: dict[str, Any], memory: Any) -> Reply:
    framework = FRAMEWORKS[target.spec.framework]
    slots = [Slot.from_json(record) for record in request["slots"]]
    arguments = target.with_knob_values(request["scalars"])
    for slot in slots:
        convert = framework.buffer if slot.is_output else framework.argument
        arguments[slot.name] = convert(slot.view(memory), slot.following(memory))
    filling = fresh_memory.filled_with(request["fresh"]) if framework.shares_memory else contextlib.nullcontext()
    try:
        with filling:
            result = target.function(**arguments)
        # Devices run ahead, so an error may surface only when a result is read.
        for slot in slots:
            if slot.is_output:
                framework.read_back(arguments[slot.name], slot.view(memory))
        return ({}, b"") if "out" in arguments or target.spec.inplace else _result(result, len(memory))
    except Unsupported as reason:
        return {"declined": str(reason) or "no reason given"}, b""
    except ImportError as error:
        return {"error": f"{target.spec.name} cannot run: {type(error).__name__}: {error}. Fix that import."}, b""
    except SystemExit:
        raise
    except BaseException as error:
        return _exception(target, error), b""


def _result(result: object, arena_size: int) -> Reply:
    if not hasattr(result, "shape"):
        return {"not_an_array": "None" if result is None else f"a {type(result).__name__}"}, b""
    array = to_numpy(result)
    if array.dtype.kind in "OUSM" or array.dtype.fields or array.nbytes > _LARGEST_RESULT * arena_size:
        return {"not_an_array": f"an array of {array.dtype} with shape {array.shape}"}, b""
    native = array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.kind == "f" else array
    return {"shape": array.shape, "dtype": array.dtype.name}, native.tobytes()


def _exception(target: Target, error: BaseException) -> dict[str, Any]:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    home = getattr(getattr(inspect.unwrap(target.function), "__code__", None), "co_filename", None)
    # The kernel's own line tells apart two faults that end on the same line of a library.
    sites = [frame for frame in frames if frame.filename == home][-1:] + frames[-1:]
    lines = dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in sites)
    summary = "".join(traceback.format_exception_only(error)).strip()
    print("".join(traceback.format_list(frames[-6:])) + summary, file=sys.stderr)
    message = summary.splitlines()
    cause = message[0] if len(message) == 1 else f"{message[0][:200]} … {message[-1]}"
    return {"exception": cause[:500], "place": f"{type(error).__name__} at {', '.join(lines)}"}
