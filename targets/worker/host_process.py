"""The fuzzer's handle on a host: the process that has imported one source of kernels, and that starts its workers."""

import contextlib
import fcntl
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.devices import Device, scratch_environment
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.log import Log
from tilefuzz.targets.worker.memory_file import memory_file
from tilefuzz.targets.worker.messages import Imported, SetUpError, WorkerEnded
from tilefuzz.targets.worker.processes import (
    continue_if_stopped,
    is_outside_kill,
    kill_others_in_session,
    others_in_session,
)

# Importing a framework, bringing up a device and compiling can take minutes, but not for ever.
START_TIMEOUT = 600.0
_STEP = 0.25


class KilledAtStart(UsageError):
    """A host or a worker was killed from outside as it started, so another try may succeed."""


class HostProcess:
    """The process that it starts is the host's guardian, which leads the session of all the others."""

    def __init__(self, source: str, device: Device, environment: Mapping[str, str], regions: Sequence[int]) -> None:
        """Starts the import. `regions` are the descriptors of the arena."""
        self._source = source
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="tilefuzz-", ignore_cleanup_errors=True)
        except OSError as error:
            raise UsageError(f"cannot make a temporary folder: {error.strerror}. Make room, or set TMPDIR.") from None
        # It is in memory, so that a full disk cannot make a kernel's `print` fail.
        self._log_file = os.fdopen(memory_file("tilefuzz-log"), "r+b")
        fcntl.fcntl(self._log_file, fcntl.F_SETFL, os.O_APPEND)
        self.log = Log(self._log_file.fileno())
        self._specs: list[Spec] | None = None
        self.broken: dict[str, str] = {}  # the error of each target whose op could not be built
        self.has_threads = False  # whether the import started any, as initialising a device does
        self.control, theirs = socket.socketpair()
        descriptors = [theirs.fileno(), *regions]
        command = [sys.executable, "-P", "-u", "-m", "tilefuzz.targets.worker.host", source, str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._log_file,
                stderr=self._log_file,
                pass_fds=descriptors,
                env=device.environment() | dict(environment) | scratch_environment(self._scratch.name),
                start_new_session=True,  # Ctrl-C is for the fuzzer, which then ends the whole group
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def has_imported(self) -> bool:
        return self._specs is not None

    def specs(self) -> list[Spec]:
        """Waits for the import, and returns the targets that it declared. Raises UsageError."""
        if self._specs is None:
            imported: Imported = self.start_up_reply(self.control, f"importing {self._source}")
            self._specs = [Spec.from_json(json.loads(text)) for text in imported.specs]
            self.has_threads, self.broken = imported.has_threads, imported.broken
        return self._specs

    def new_channel(self) -> socket.socket:
        """Returns a socket on which the host expects a request for a new worker."""
        channel, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # waiting for the reply shows how the host ended
            socket.send_fds(self.control, [b"w"], [theirs.fileno()])
        return channel

    def start_up_reply(self, channel: socket.socket, doing: str) -> Any:
        """Waits for the reply to a step of start-up. Raises UsageError if the step failed."""
        watched = 0.0  # not read from a clock, which would count a pause of the whole run
        while not readable([channel], 1.0):
            self.continue_stopped()
            if (watched := watched + 1.0) > START_TIMEOUT:
                raise UsageError(f"{doing} took more than {START_TIMEOUT:g} s.")
        try:
            reply = wire.receive(channel)
        except (EOFError, ConnectionError):
            status = self.exit_status(5.0)
            error_type = KilledAtStart if is_outside_kill(status) else UsageError
            raise error_type(f"{doing} failed: the process {ending(status)}.\n{self.log.tail()}".strip()) from None
        if isinstance(reply, SetUpError):
            raise reply.error
        return reply

    def exit_status(self, seconds: float) -> int | None:
        """Waits for the worker's exit status. The host reports it, or exits itself if it was the worker."""
        if not self._wait_until(lambda: bool(readable([self.control], _STEP)), seconds):
            return self._process.poll()
        try:
            ended: WorkerEnded = wire.receive(self.control)
            return ended.status
        except (EOFError, ConnectionError):
            self._wait_until(self._has_ended, seconds)
            return self._process.poll()

    def _has_ended(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STEP)
        return not self.is_alive

    def _wait_until(self, wait_a_step: Callable[[], bool], seconds: float) -> bool:
        """Waits in steps, so that neither a pause of the run nor a stopped process uses the time up."""
        for _ in range(math.ceil(seconds / _STEP)):
            if wait_a_step():
                return True
            self.continue_stopped()
        return False

    def continue_stopped(self) -> bool:
        """Continues the host and all that it has started, and returns whether a signal had stopped any."""
        pids = [self._process.pid, *others_in_session(self._process.pid)]
        return sum(map(continue_if_stopped, pids)) > 0

    def close(self) -> None:
        kill_others_in_session(self._process.pid)
        self._process.terminate()  # in case the guardian has yet to start the host
        # A process stuck in a driver cannot be killed, and waiting for it would hang the run too.
        self._wait_until(self._has_ended, 10.0)
        self.control.close()
        self._log_file.close()
        self._scratch.cleanup()


def readable(sockets: Sequence[socket.socket], seconds: float) -> list[int]:
    """Waits up to this long, and returns the descriptors of the sockets that have data or are closed."""
    poller = select.poll()
    for waited_for in sockets:
        poller.register(waited_for, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(1000 * seconds)]


def ending(status: int | None) -> str:
    """Says how a process ended, as in "was killed by SIGSEGV"."""
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
