"""The worker's loop: takes requests from the fuzzer, and calls the kernel."""

import inspect
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Mapping, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tilefuzz.core.arrays import by_name, to_numpy
from tilefuzz.core.case import Case
from tilefuzz.core.errors import DeviceLost, PartlyRun, Refused, TooSlow, Unsupported, UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import FORMATS, Array, stored_name
from tilefuzz.core.ran_on import RanOn
from tilefuzz.targets import adapters
from tilefuzz.targets.declare import Target
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.frameworks import FRAMEWORKS, autotuning
from tilefuzz.targets.frameworks.base import Call, Fault, Framework
from tilefuzz.targets.worker import allocator, large_index, late_imports, wire
from tilefuzz.targets.worker.arena import WIDEST_RESULT, MappedArena, aligned
from tilefuzz.targets.worker.host_process import ending
from tilefuzz.targets.worker.log import Log
from tilefuzz.targets.worker.messages import (
    ArrayInRegion,
    CallKernel,
    CheckRequires,
    Declined,
    Handshake,
    Returned,
    ServeKernel,
    SetUpError,
    Stopped,
)
from tilefuzz.targets.worker.set_up_errors import asserted_limit, set_up_problem
from tilefuzz.targets.worker.unmapped import unmapped

# A result this many times as large as the call's whole region has the wrong shape, whatever it holds.
_LARGEST_RESULT = 4
_JAX_NOTE = "--------------------\nFor simplicity"  # which would take the place of the real last line
_OWN_FRAMES = (str(Path(__file__).parent), str(Path(__file__).parents[1] / "frameworks"), adapters.__file__)


def serve_kernels(
    targets: Mapping[str, Target],
    first: ServeKernel,
    channel: socket.socket,
    arena: MappedArena,
    log: Log,
    is_host: bool,
) -> NoReturn:
    status = 1
    try:
        worker = _Worker(targets, channel, arena, log, is_host)
        wire.send(channel, worker.answer(first))
        while True:
            for request in wire.receive_all(channel):
                wire.send(channel, worker.answer(request))
            allocator.give_back_now_and_then()
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        print(f"SystemExit: {exit.code}", file=sys.stderr)
    except (EOFError, ConnectionError):
        status = 0
    except BaseException:
        traceback.print_exc()
    os._exit(status)


class _Worker:
    _target: Target
    _framework: Framework
    _ran_on: RanOn

    def __init__(
        self, targets: Mapping[str, Target], channel: socket.socket, arena: MappedArena, log: Log, is_host: bool
    ) -> None:
        self._targets, self._channel, self._arena, self._log, self._is_host = targets, channel, arena, log, is_host
        self._has_framework = False
        self._modules: set[str] = set()  # those that need not be imported in the host

    def answer(self, request: ServeKernel | CheckRequires | CallKernel) -> object:
        self._log.truncate()
        match request:
            case CallKernel():
                return self._call(request)
            case CheckRequires():
                return self._check_requires(request.cases)
            case ServeKernel():
                return self._switch_to(request)

    def _switch_to(self, request: ServeKernel) -> Handshake | SetUpError:
        """Serves a target from now on. All targets of one worker have the same framework and devices."""
        self._target = self._targets[request.target]
        spec = self._target.spec
        try:
            spec.load_dtypes()
            if not self._has_framework:
                self._framework, self._has_framework = FRAMEWORKS[spec.framework](request.device, spec.devices), True
            framework = self._framework
            framework.forget_calls(expects_launch=spec.expects_launch)
            self._ran_on = self._describe(framework.version())
        except Unavailable as reason:
            return SetUpError(Unavailable(str(reason)))
        except Exception as error:
            return SetUpError(UsageError(f"cannot start {spec.framework}: {type(error).__name__}: {error}"))
        self._modules = set(sys.modules)
        checks = tuple(framework.checks.items())
        return Handshake(os.getpid(), self._is_host, self._ran_on, framework.profile, checks, framework.compiles)

    def _describe(self, version: str) -> RanOn:
        framework = self._framework
        notes = "; ".join(filter(None, dict.fromkeys([self._target.runs_as(), framework.mode])))
        label = f"{framework.device_name} ({notes})" if notes else framework.device_name
        return RanOn(label, version, framework.kind, framework.is_interpreted)

    def _check_requires(self, cases: list[dict[str, Any]]) -> list[bool] | SetUpError:
        target = self._target
        assert target.requires is not None
        try:
            return [bool(target.requires(_CaseWithKnobValues(target, fields))) for fields in cases]
        except Exception as error:
            return SetUpError(UsageError(f"requires of {target.spec.name} raised {type(error).__name__}: {error}"))

    def _call(self, request: CallKernel) -> Returned | Stopped | Declined | SetUpError:
        target, framework = self._target, self._framework
        memory, function = self._arena.memory(request.region, request.region_size), target.function
        if request.growth:
            written = {slot.name for slot in request.slots if slot.is_output or framework.guarded}
            function = partial(
                large_index.call_grown, function, framework.grown, request.growth, written, list(request.returns)
            )
        kernel = partial(function, **target.with_knob_values(request.scalars))
        began, framework.launches = time.monotonic(), 0
        autotuning.LAUNCHED.clear()
        try:
            with unmapped(memory, request.slots, self._report_segfault):
                returned = framework.call(
                    Call(
                        kernel,
                        request.slots,
                        memory,
                        request.fresh,
                        request.returns,
                        bool(request.growth),
                        request.timeout,
                    )
                )
            arrays = _as_arrays(returned, list(request.returns), _LARGEST_RESULT * len(memory))
        except SystemExit:
            raise
        except BaseException as raised:
            error = raised if isinstance(raised, Unsupported | _NotAnArray) else framework.explain(raised)
            return self._reply_to_error(error, request, time.monotonic() - began)
        seconds = time.monotonic() - began
        if seconds > late_imports.SLOW_CALL_SECONDS and not self._is_host:
            late_imports.record(self._modules)
        placed = _placed(arrays, memory, request)
        return Returned(
            placed,
            seconds,
            self._new_ran_on(),
            self._listing(request),
            framework.launches,
            tuple(autotuning.LAUNCHED),
            framework.is_partial,
        )

    def _report_segfault(self, library: str) -> None:
        end = ending(-signal.SIGSEGV)
        failure = Failure(Kind.CRASH, place=end, cause=f"the worker {end}", log=self._log.tail())
        wire.send(self._channel, Stopped(failure, 0.0, None, "", fatal=True, library=library))

    def _reply_to_error(
        self, error: BaseException, request: CallKernel, seconds: float
    ) -> Stopped | Declined | SetUpError:
        name = self._target.spec.name
        if isinstance(error, Unsupported):
            kind = type(error) if type(error) in (PartlyRun, TooSlow) else Unsupported
            return Declined(str(error) or "no reason given", kind, fatal=isinstance(error, DeviceLost))
        declaration = self._target.spec.space.op.declaration
        # Nobody has said which sizes such a kernel takes, so its own assertions do.
        if declaration and declaration.example is not None and (limit := asserted_limit(error)):
            return Declined(limit, Refused)
        if problem := set_up_problem(error, _file_of(self._target)):
            return SetUpError(UsageError(f"{name} cannot run: {problem}"))
        if isinstance(error, _NotAnArray):
            failure = error.failure
        elif isinstance(error, Fault):
            failure = Failure(error.kind, place=error.place, cause=str(error), log=self._log.tail())
        else:
            failure = replace(_exception(self._target, error), log=self._log.tail())
        is_fatal = isinstance(error, Fault) and error.fatal
        return Stopped(
            failure, seconds, self._new_ran_on(), self._listing(request), is_fatal, tuple(autotuning.LAUNCHED)
        )

    def _new_ran_on(self) -> RanOn | None:
        """Says what runs the kernel, if that has changed. Only a call shows whether Pallas interprets it."""
        if not self._framework.mode or (now := self._describe(self._ran_on.version)) == self._ran_on:
            return None
        self._ran_on = now
        return now

    def _listing(self, request: CallKernel) -> str:
        return self._framework.listing if request.wants_listing else ""


class _CaseWithKnobValues(Case):
    """A case whose knobs hold the user's own objects, not their labels."""

    def __init__(self, target: Target, fields: dict[str, Any]) -> None:
        super().__init__(target.spec.op, fields)
        self._fields = target.with_knob_values(fields)


class _NotAnArray(Exception):
    """The kernel returned something that cannot be read as its results."""

    def __init__(self, what: str, names: list[str]) -> None:
        remedy = f"the result, or name `{names[0]}` and fill it" if len(names) == 1 else f"({', '.join(names)})"
        self.failure = Failure(Kind.WRONG_SHAPE, cause=f"returned {what}. Return {remedy}")


def _as_arrays(returned: object, names: list[str], most_bytes: int) -> dict[str, Array]:
    """Reads what a kernel returned as one numpy array for each of these results."""
    results = by_name(returned, names) if names else {}
    if results is None:
        length = f" of {len(returned)}" if isinstance(returned, Sized) and not hasattr(returned, "shape") else ""
        raise _NotAnArray(_type_text(returned) + length, names)
    for name, result in results.items():
        if not hasattr(result, "shape"):
            raise _NotAnArray(_type_text(result), names)
        array = np.atleast_1d(to_numpy(result))
        if array.dtype.kind in "OUSM" or array.dtype.fields or array.nbytes > most_bytes:
            raise _NotAnArray(f"an array of {array.dtype} with shape {array.shape}", names)
        results[name] = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return results


def _placed(arrays: dict[str, Array], memory: Array, request: CallKernel) -> dict[str, ArrayInRegion | Array]:
    """Copies returned arrays into the call's region, so that the worker need not wait for the fuzzer to read them."""
    placed: dict[str, ArrayInRegion | Array] = {}
    start = request.return_at
    for name, array in arrays.items():
        dtype = stored_name(array.dtype)
        is_plain = dtype in FORMATS or array.dtype.kind in "biuf"
        if is_plain and array.shape == request.returns[name][0] and array.itemsize <= WIDEST_RESULT:
            np.ndarray(array.shape, array.dtype, memory, start)[...] = array
            placed[name], start = ArrayInRegion(array.shape, dtype, start), start + aligned(array.nbytes)
        else:
            placed[name] = array
    return placed


def _type_text(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _file_of(target: Target) -> str | None:
    return getattr(getattr(inspect.unwrap(target.declared_on), "__code__", None), "co_filename", None)


def _exception(target: Target, error: BaseException) -> Failure:
    """Prints the end of an error's traceback to the log, and returns it as a failure."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_FRAMES)
    ]
    home = _file_of(target)
    # The kernel's own line tells apart two bugs that end on the same line of a library.
    sites = [frame for frame in frames if frame.filename == home][-1:] + frames[-1:]
    lines = dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in sites)
    summary = "".join(traceback.format_exception_only(error)).partition(_JAX_NOTE)[0].strip()
    print("".join(traceback.format_list(frames[-6:])) + summary, file=sys.stderr)
    message = summary.splitlines()
    cause = message[0] if len(message) == 1 else f"{message[0][:200]} … {message[-1]}"
    return Failure(Kind.EXCEPTION, exception=type(error).__name__, place=", ".join(lines), cause=cause[:500])
