"""The fuzzer's handle on a host: the process that has imported one source of kernels, and that starts its workers."""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.devices import SCRATCH, Device
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import wire
from tilefuzz.targets.worker.log import Log
from tilefuzz.targets.worker.messages import Imported, SetUpError, WorkerEnded

# Importing a framework, bringing up a device and compiling can take minutes, but not for ever.
START_TIMEOUT = 600.0


class HostProcess:
    """Create it in a long-lived thread, since the host dies with the thread that started it."""

    def __init__(self, source: str, device: Device, environment: Mapping[str, str], regions: Sequence[int]) -> None:
        """Starts the import. `regions` are the descriptors of the arena."""
        self._source = source
        self._scratch = tempfile.TemporaryDirectory(prefix="tilefuzz-", ignore_cleanup_errors=True)
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        fcntl.fcntl(self._log_file, fcntl.F_SETFL, os.O_APPEND)
        self.log = Log(self._log_file.fileno())
        self._specs: list[Spec] | None = None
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
                env=device.environment() | dict(environment) | {SCRATCH: self._scratch.name},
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
            self.has_threads = imported.has_threads
        return self._specs

    def new_channel(self) -> socket.socket:
        """Returns a socket on which the host expects a request for a new worker."""
        channel, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.control, [b"w"], [theirs.fileno()])
        return channel

    def start_up_reply(self, channel: socket.socket, doing: str) -> Any:
        """Waits for the reply to a step of start-up. Raises UsageError if the step failed."""
        if not readable([channel], START_TIMEOUT):
            raise UsageError(f"{doing} took more than {START_TIMEOUT:g} s.")
        try:
            reply = wire.receive(channel)
        except (EOFError, ConnectionError):
            end = ending(self.exit_status(5.0))
            raise UsageError(f"{doing} failed: the process {end}.\n{self.log.tail()}".strip()) from None
        if isinstance(reply, SetUpError):
            raise reply.error
        return reply

    def exit_status(self, seconds: float) -> int | None:
        """Waits for the worker's exit status. The host reports it, or exits itself if it was the worker."""
        try:
            self.control.settimeout(seconds)
            ended: WorkerEnded = wire.receive(self.control)
            return ended.status
        except TimeoutError:
            return self._process.poll()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return self._process.poll()

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process stuck in a driver cannot be killed, and waiting for it would hang the run too.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10.0)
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
