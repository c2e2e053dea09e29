"""Starts, watches and replaces the processes in which kernels run."""

import contextlib
import fcntl
import mmap
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.targets.devices import SCRATCH, Device, Unavailable
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.arena import Arena

# Importing a framework, bringing up a device and compiling can take minutes, but not for ever.
_START_TIMEOUT = 600.0
_POLL = 0.02
# Turning to other work during a shorter call costs more than it saves.
QUICK_CALL = 0.001
_LOG_TAIL = 4000
_LOG_LIMIT = 2**26
# A printed stack goes on to our own frames and a list of every extension module. A program's worker only waits.
_NOT_THE_KERNELS = re.compile(
    r'Current thread [^\n]*\n(  File [^\n]*\n)*?  File "[^"\n]*fuzz/user_ops/programs\.py".*'
    r'|  File "[^"\n]*targets/(worker/serve|frameworks/(base|torch|jax))\.py".*|\nExtension modules:.*',
    re.DOTALL,
)
_COMPILER = re.compile(
    r"/(triton/(compiler/\w+|runtime/build)|jax/_src/compiler|torch/utils/cpp_extension"
    r"|torch/_dynamo/(symbolic_convert|output_graph)|torch/_inductor/(compile_fx|graph|scheduler))\.py"
)


class WorkerLost(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Supervisor:
    """One source file or module, and at most one worker for one of its targets.

    Use it from one long-lived thread: the host is tied to the life of the thread that starts it.
    """

    def __init__(self, source: str, device: Device, environment: Mapping[str, str]) -> None:
        if sys.platform != "linux":
            raise UsageError("running kernels needs Linux. The strategies and assert_correct work anywhere.")
        self.source, self.device, self._environment = source, device, dict(environment)
        self._scratch = tempfile.TemporaryDirectory(prefix="tilefuzz-", ignore_cleanup_errors=True)
        self.arena = Arena()
        self.handshake: dict[str, Any] = {}
        self.on_wait: Callable[[], None] = lambda: None
        # Called while the worker is busy. It does a short piece of other work, or says that there is none.
        self.meanwhile: Callable[[], bool] = lambda: False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
        self._host: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._channel: socket.socket | None = None
        self._specs: list[Spec] = []
        self._companion: Supervisor | None = None

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        if self._companion:
            self._companion.__exit__()
        self._stop_host()
        self._log.close()
        self._scratch.cleanup()
        self.arena.close()

    @property
    def running(self) -> bool:
        return self._channel is not None

    @property
    def companion(self) -> "Supervisor":
        """The same source in a process that runs no kernel and takes no device, for the references of users' ops."""
        self._companion = self._companion or Supervisor(self.source, Device("cpu"), self._environment)
        self._companion.on_wait = self.on_wait
        return self._companion

    def specs(self) -> list[Spec]:
        """Imports the source, if the host is not up, and says what it declares."""
        if self._host is None:
            control, theirs = socket.socketpair()
            descriptors = (theirs.fileno(), self.arena.fd)
            arguments = [self.source, str(os.getpid()), *map(str, descriptors)]
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", "tilefuzz.targets.worker.host", *arguments],
                    stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, pass_fds=descriptors,
                    env=self.device.environment() | self._environment | {SCRATCH: self._scratch.name},
                    start_new_session=True,  # Ctrl-C is for the fuzzer, which then ends the whole group
                )  # fmt: skip
            self._host = process, control
            reply = self._start_up_reply(control, f"importing {self.source}")
            self._specs = [Spec.from_json(record) for record in reply["specs"]]
        return self._specs

    def start(self, target: str, *, for_its_op: bool = False) -> None:
        """Replaces the worker with a fresh one, which serves the target's kernel or else the definition of its op."""
        self.stop()
        if self._host and self._host[0].poll() is not None:
            self._stop_host()
        spec = next((each for each in self.specs() if each.name == target), None)
        if spec is None:
            raise UsageError(f"{self.source} no longer declares the target {target}.")
        assert self._host is not None
        channel, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._host[1], [b"w"], [theirs.fileno()])
        wire.send(channel, {"target": target, "device": asdict(self.device), "for_its_op": for_its_op})
        spec.load_dtypes()  # while the host does the same
        self.handshake = self._start_up_reply(channel, f"starting {target}")
        self._channel = channel

    def stop(self) -> None:
        if self.running:
            self._end_worker(grace=0.0)

    def memory(self) -> int:
        """The worker's private resident memory, in bytes."""
        return _private_memory(self.handshake["pid"])

    def _largest_child(self) -> int:
        """The memory of the largest process that the worker has started."""
        worker, sizes = self.handshake["pid"], [0]
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                sizes += [_private_memory(pid)] if pid != worker and os.getpgid(pid) == worker else []
        return max(sizes)

    def log(self) -> str:
        """The end of what the worker printed during the last request."""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), _LOG_TAIL, max(0, size - _LOG_TAIL)).decode(errors="replace")
        return _NOT_THE_KERNELS.sub("", text).strip()

    def ask(
        self, request: dict[str, Any], timeout: float, memory_limit: int, payload: bytes = b""
    ) -> tuple[dict[str, Any], bytearray]:
        """Raises WorkerLost if the worker dies, hangs or runs away with memory; it is then gone."""
        assert self._channel is not None and self._host is not None
        channel, (host, control) = self._channel, self._host
        if os.fstat(self._log.fileno()).st_size:
            self._log.truncate(0)
        began, polls, patience = time.monotonic(), 0, QUICK_CALL
        deadline, ceiling = began + timeout, 0
        try:
            channel.settimeout(max(timeout, 10.0))
            wire.send(channel, request, payload)
            self.on_wait()
            while channel not in (ready := select.select([channel, control], [], [], patience)[0]):
                if ready or host.poll() is not None:  # dead, but a child of its own holds the channel open
                    raise EOFError
                polls, ceiling = polls + 1, ceiling or self.memory() + memory_limit
                if self.memory() > ceiling or (patience and polls % 8 == 0 and self._largest_child() > ceiling):
                    self._end_worker(grace=0.0)
                    cause = f"runaway memory: one call took more than {memory_limit / 2**30:.3g} GiB (--memory)"
                    raise WorkerLost(Failure(Kind.CRASH, "memory", cause, log=self.log(), slow_to_repeat=True))
                if (now := time.monotonic()) > deadline:
                    if not self._is_compiling() or now > began + _START_TIMEOUT:
                        raise TimeoutError
                    deadline = now + timeout
                if os.fstat(self._log.fileno()).st_size > _LOG_LIMIT:
                    self._log.truncate(0)
                self.on_wait()
                patience = 0 if self.meanwhile() else _POLL
            return wire.receive(channel)
        except TimeoutError:
            self._end_worker(grace=0.0)
            cause = f"no result after {timeout:g} s (--timeout)"
            raise WorkerLost(Failure(Kind.HANG, cause=cause, log=self.log(), slow_to_repeat=True)) from None
        except (EOFError, ConnectionError):
            end = ending(self._end_worker(grace=5.0))
            raise WorkerLost(Failure(Kind.CRASH, end, f"the worker {end}", log=self.log())) from None

    def _is_compiling(self) -> bool:
        """Has the worker print its stack. If it is not compiling, that stays in the log to say where it is stuck."""
        log = self._log.fileno()
        size = os.fstat(log).st_size
        for _ in range(20):
            self._log.truncate(size)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.handshake["pid"], signal.SIGUSR1)
            time.sleep(_POLL)
            stack = os.pread(log, _LOG_LIMIT // 64, size).decode(errors="replace")
            if _COMPILER.search(stack):
                self._log.truncate(size)
                return True
            if " in _bench" not in stack:  # Triton's autotuner times one configuration, then compiles the next
                break
        return False

    def _start_up_reply(self, channel: socket.socket, doing: str) -> dict[str, Any]:
        deadline = time.monotonic() + _START_TIMEOUT
        try:
            while not select.select([channel], [], [], 0.1)[0]:
                if time.monotonic() > deadline:
                    raise UsageError(f"{doing} took more than {_START_TIMEOUT:g} s.")
                self.on_wait()
            reply, _ = wire.receive(channel)
        except (EOFError, ConnectionError):
            assert self._host is not None
            end = ending(self._exit_status(5.0))
            reply = {"error": f"{doing} failed: the process {end}.\n{self.log()}".strip()}
        if "error" in reply:
            self._stop_host()
            raise (Unavailable if "unavailable" in reply else UsageError)(reply["error"])
        return reply

    def _exit_status(self, patience: float) -> int | None:
        """The host reports its worker's end, or ends itself if it was the worker."""
        assert self._host is not None
        process, control = self._host
        try:
            control.settimeout(patience)
            return int(wire.receive(control)[0]["exit"])
        except TimeoutError:
            return process.poll()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            return process.poll()

    def _end_worker(self, grace: float) -> int | None:
        assert self._channel is not None and self._host is not None
        status = self._exit_status(grace) if grace else None
        if status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.handshake["pid"], signal.SIGKILL)
            status = self._exit_status(10.0)
        self._channel.close()
        self._channel = None
        if status is None or self._host[0].poll() is not None:
            self._stop_host()
        return status

    def _stop_host(self) -> None:
        if self._channel is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.handshake["pid"], signal.SIGKILL)
            self._channel.close()
            self._channel = None
        if self._host is not None:
            (process, control), self._host = self._host, None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process stuck in a driver cannot be killed; waiting for it would hang the run too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10.0)
            control.close()


def _private_memory(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
            _, resident, shared, *_ = statm.read(256).split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def ending(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
