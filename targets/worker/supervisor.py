"""Starts, watches and replaces the worker in which kernels run, and keeps the queue of requests to it."""

import contextlib
import math
import os
import re
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from tilefuzz.core.case import Case
from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Failure, Kind, Limit
from tilefuzz.targets.devices import Device
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.arena import REGIONS, Arena
from tilefuzz.targets.worker.host_process import START_TIMEOUT, HostProcess, KilledAtStart, ending, readable
from tilefuzz.targets.worker.messages import Declined, Handshake, ServeKernel, ServeReferences, Stopped
from tilefuzz.targets.worker.processes import OutsideEvent, is_outside_kill
from tilefuzz.targets.worker.watchdog import Watchdog, private_memory

T = TypeVar("T")

_POLL = 0.02
# What is killed or stopped from outside gets this many more tries. After that it is the kernel's own doing.
_MOST_RETRIES = 3
_SECONDS_BETWEEN_STOP_CHECKS = 1.0
_LONGEST_STACK = 2**20
_COMPILER = re.compile(
    r"/(triton/(compiler/\w+|runtime/build)|jax/_src/compiler|torch/utils/cpp_extension"
    r"|torch/_dynamo/(symbolic_convert|output_graph)|torch/_inductor/(compile_fx|graph|scheduler)"
    r"|frameworks/triton/compiler)\.py"
)


@dataclass(frozen=True)
class WorkerLost:
    """Stands for the reply of a worker that died, hung or ran away with memory on this request."""

    failure: Failure


class NeverStarted:
    """Stands for the reply to a request that was still waiting when its worker ended, or was killed from outside."""


@dataclass(frozen=True)
class History:
    """What a worker has been given to run, and so may have left state in it.

    Attributes:
        cases: one for each call of its current target.
        has_other_targets: whether it called other targets of the same file before that.
    """

    cases: list[Case] = field(default_factory=list)
    has_other_targets: bool = False

    def __bool__(self) -> bool:
        return bool(self.cases) or self.has_other_targets


@dataclass(eq=False)
class Request:
    timeout: float
    memory_limit: int
    reply: Any = None
    # The seconds for which the fuzzer has watched the worker on this request. Time in which the fuzzer did something
    # else, or was itself suspended, does not count towards the timeout.
    watched: float = 0.0
    compiling: float = 0.0  # the part of that in which it was compiling
    checked: float = 0.0  # the part of it after which the worker was last seen not to be stopped
    stops: int = 0


class Supervisor:
    """One source file or module, and at most one worker for it. The worker answers requests in order."""

    def __init__(self, source: str, device: Device, environment: Mapping[str, str], regions: int = REGIONS) -> None:
        if sys.platform != "linux":
            raise UsageError("running kernels needs Linux. The strategies and assert_correct work anywhere.")
        self.source, self.device, self._environment = source, device, dict(environment)
        self.arena = Arena(regions)
        self.handshake = Handshake(pid=0, is_host=False)
        self.history = History()
        self.shares_workers = True  # among targets, where a new worker would cost another import
        self.started_at, self.memory_at_start = 0.0, 0
        self._host: HostProcess | None = None
        self._worker: tuple[socket.socket, Watchdog] | None = None
        self._serving: Spec | None = None
        self._queue: deque[Request] = deque()
        self._unsent: list[object] = []  # the messages of the newest requests in the queue
        self._references: Supervisor | None = None
        self._notes: list[str] = []
        self._kills = 0  # of workers, from outside, since the last reply

    def take_notes(self) -> list[str]:
        """Returns the outside events, such as a worker that was killed, since this was last called."""
        notes, self._notes = self._notes, []
        return notes + (self._references.take_notes() if self._references else [])

    def close(self) -> None:
        if self._references:
            self._references.close()
        self._stop_host()
        self.arena.close()

    @property
    def is_running(self) -> bool:
        return self._worker is not None

    @property
    def references(self) -> "Supervisor":
        """The same source in a process that runs no kernel and takes no device, for the references of users' ops."""
        if self._references is None:
            self._references = Supervisor(self.source, Device("cpu"), self._environment, regions=0)
        return self._references

    def start_host(self) -> HostProcess:
        """Starts to import the source, unless a host is up. It does not wait for the import."""
        if self._host and not self._host.is_alive and self._host.has_imported:
            self._stop_host()
        if self._host is None:
            self._host = HostProcess(self.source, self.device, self._environment, self.arena.descriptors)
        return self._host

    def specs(self) -> list[Spec]:
        """Returns the targets that the source declares. Raises UsageError if it cannot be imported."""
        return self._retrying(lambda: self.start_host().specs())

    def broken(self) -> dict[str, str]:
        """Returns the error of each target that the source could not declare. Call `specs` first."""
        return self._host.broken if self._host else {}

    def _retrying(self, step: Callable[[], T]) -> T:
        """Takes a step of start-up, and takes it again if a process was killed from outside."""
        for retries in count():
            try:
                return step()
            except BaseException as error:
                self._stop_host()
                if not isinstance(error, KilledAtStart) or retries == _MOST_RETRIES:
                    raise
                self._notes.append(OutsideEvent.KILLED_AT_START)
        raise AssertionError

    def serve(self, spec: Spec, *, fresh: bool) -> None:
        """Makes a worker serve a target. Raises UsageError.

        Where a new worker costs another import, the one that is running goes on, unless a `fresh` one is needed.
        """
        serving = self._serving if self.is_running else None
        is_same_target = serving is not None and serving.declared_as == spec.declared_as
        if is_same_target and not self.history:
            return
        is_same_back_end = serving and (serving.framework, serving.devices) == (spec.framework, spec.devices)
        if fresh or not (self.shares_workers and is_same_back_end and self.handshake.is_host):
            self._start_worker(ServeKernel(spec.declared_as, self.device), spec)
        elif not is_same_target:
            self._switch_target(spec)
        self._serving = spec

    def serve_references(self) -> None:
        """Makes a worker serve the references of the source's ops. Raises UsageError."""
        if not self.is_running:
            self._start_worker(ServeReferences(), None)

    def _start_worker(self, request: ServeKernel | ServeReferences, spec: Spec | None) -> None:
        self.stop()
        self._retrying(lambda: self._connect(request, spec))

    def _connect(self, request: ServeKernel | ServeReferences, spec: Spec | None) -> None:
        host = self.start_host()
        declared = [declared.name for declared in host.specs()]
        if spec and spec.declared_as not in declared:
            raise UsageError(f"{self.source} no longer declares the target {spec.declared_as}.")
        channel = host.new_channel()
        try:
            with contextlib.suppress(ConnectionError):  # waiting for the reply shows how the host ended
                wire.send(channel, request)
            if spec:
                spec.load_dtypes()  # while the host does the same
            self.handshake = host.start_up_reply(channel, f"starting {spec.declared_as if spec else 'the references'}")
        except BaseException:
            channel.close()
            raise
        channel.settimeout(START_TIMEOUT)
        self._worker = channel, Watchdog(self.handshake.pid, channel, host.log)
        self.history = History()
        self.started_at, self.memory_at_start = time.monotonic(), self.memory()

    def _switch_target(self, spec: Spec) -> None:
        request = ServeKernel(spec.declared_as, self.device)
        reply = self.ask(request, START_TIMEOUT, sys.maxsize)
        if isinstance(reply, Handshake):
            self.handshake, self.history = reply, History(has_other_targets=bool(self.history))
        else:  # a new worker either does better, or says why not
            self._start_worker(request, spec)

    def stop(self) -> None:
        """Ends the worker. Requests that it has not answered get `NeverStarted`."""
        if self.is_running:
            self._end_worker(grace=0.0)

    def discard_requests(self) -> None:
        """Forgets the requests in flight, which an error may have left behind."""
        if self._queue:
            self.stop()
        self.arena.release_all()

    def release_device(self) -> None:
        """Ends every process that may hold a device. A host that can fork holds none, and is kept."""
        if self.handshake.pid and not self.handshake.is_host:
            self.stop()
        elif self.is_running or (self._host and self._host.has_threads):
            self._stop_host()

    def memory(self) -> int:
        """Returns the worker's private resident memory, in bytes."""
        return private_memory(self.handshake.pid)

    def submit(self, message: object, timeout: float, memory_limit: int) -> Request:
        """Queues a request to the running worker. `flush` or any wait sends it. The limits are for it alone."""
        assert self._worker is not None
        _, watchdog = self._worker
        request = Request(timeout, memory_limit)
        self._queue.append(request)
        watchdog.limit = max(memory_limit, watchdog.limit or 0)
        self._unsent.append(message)
        return request

    def flush(self) -> None:
        """Sends the queued requests in one write, so that the worker wakes up once for them all."""
        if self._worker and self._unsent:
            messages, self._unsent = self._unsent, []
            with contextlib.suppress(ConnectionError):  # `wait` finds out on which request the worker died
                wire.send(self._worker[0], *messages)

    def wait(self, request: Request, seconds: float = math.inf) -> bool:
        """Waits up to this long, and returns whether the request has its reply."""
        self.flush()
        deadline = time.monotonic() + seconds
        while request.reply is None:
            left = deadline - time.monotonic()
            if not self._await_reply(min(max(left, 0.0), _POLL)) and left <= _POLL:
                break
        return request.reply is not None

    def wait_for_all(self) -> None:
        if self._queue:
            self.wait(self._queue[-1])

    def ask(self, message: object, timeout: float, memory_limit: int) -> Any:
        """Sends a request to the running worker, and waits for the reply."""
        request = self.submit(message, timeout, memory_limit)
        self.wait(request)
        return request.reply

    def _await_reply(self, seconds: float) -> bool:
        """Watches the worker on its oldest request for up to this long. Returns whether that now has a reply."""
        assert self._worker is not None and self._host is not None
        (channel, _), request = self._worker, self._queue[0]
        ready = readable([channel, self._host.control], seconds)
        if channel.fileno() in ready:
            self._read_replies()
            return True
        if ready or not self._host.is_alive:  # it is dead, but a child of its own holds the channel open
            self._lose_worker()
            return True
        request.watched += seconds
        is_late = request.watched - request.compiling > request.timeout
        if is_late or request.watched - request.checked > _SECONDS_BETWEEN_STOP_CHECKS:
            request.checked = request.watched
            if request.stops < _MOST_RETRIES and self._host.continue_stopped():
                self._notes.append(OutsideEvent.STOPPED)
                request.watched = request.compiling = request.checked = 0.0
                request.stops += 1
                return False
        if not is_late:
            return False
        if request.watched < START_TIMEOUT and self._is_compiling():
            request.compiling = request.watched
            return False
        self._lose_worker(is_hung=True)
        return True

    def _read_replies(self) -> None:
        """Gives each reply that has come to its request."""
        assert self._worker is not None
        channel, watchdog = self._worker
        try:
            for reply in wire.receive_all(channel):
                self._queue.popleft().reply = reply
                watchdog.replies += 1
                if self._kills:
                    self._notes += [OutsideEvent.KILLED] * self._kills
                    self._kills = 0
                if isinstance(reply, Stopped | Declined) and reply.fatal:
                    self.stop()
                    break
        except (EOFError, ConnectionError, TimeoutError):
            self._lose_worker()
        if not self._queue:
            watchdog.limit = None

    def _lose_worker(self, *, is_hung: bool = False) -> None:
        """Ends the worker, and answers its oldest request with what became of it, unless that deserves another try."""
        assert self._worker is not None and self._host is not None
        request, (_, watchdog), log = self._queue[0], self._worker, self._host.log.tail()
        status = self._end_worker(grace=0.0 if is_hung else 5.0)
        end = ending(status)
        if is_outside_kill(status) and not (is_hung or watchdog.has_killed) and self._kills < _MOST_RETRIES:
            self._kills += 1
            return
        self._kills = 0
        if is_hung:
            cause = f"no result after {request.timeout:g} s"
            failure = Failure(Kind.HANG, limit=Limit.TIME, timeout=request.timeout, cause=cause, log=log)
        elif watchdog.has_killed:
            cause = f"runaway memory: one call took more than {request.memory_limit / 2**30:.3g} GiB"
            failure = Failure(Kind.CRASH, limit=Limit.MEMORY, cause=cause, log=log)
        else:
            failure = Failure(Kind.CRASH, place=end, cause=f"the worker {end}", log=log)
        request.reply = WorkerLost(failure)

    def _is_compiling(self) -> bool:
        """Has the worker print its stack. If it is not compiling, that stays in the log to say where it is stuck."""
        assert self._host is not None
        log = self._host.log
        size = log.size
        for _ in range(20):
            log.truncate(size)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.handshake.pid, signal.SIGUSR1)
            time.sleep(_POLL)
            stack = log.read(size, _LONGEST_STACK)
            if _COMPILER.search(stack):
                log.truncate(size)
                return True
            if " in _bench" not in stack:  # Triton's autotuner times one configuration, then compiles the next
                break
        return False

    def _end_worker(self, grace: float) -> int | None:
        """Gives the worker some seconds to exit, and then kills it. Returns its exit status, if there is one."""
        assert self._host is not None
        status = self._host.exit_status(grace) if grace else None
        self._disconnect()
        if status is None:
            status = self._host.exit_status(10.0)
        if status is None or not self._host.is_alive:
            self._stop_host()
        return status

    def _disconnect(self) -> None:
        if self._worker is None:
            return
        (channel, watchdog), self._worker = self._worker, None
        watchdog.stop()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.handshake.pid, signal.SIGKILL)
        channel.close()
        self._unsent.clear()
        while self._queue:
            self._queue.popleft().reply = NeverStarted()

    def _stop_host(self) -> None:
        self._disconnect()
        if self._host is not None:
            host, self._host = self._host, None
            host.close()
