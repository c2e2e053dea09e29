"""Kills a worker whose call runs away with memory.

It is a thread, because a worker keeps running while the fuzzer computes a reference or waits for another worker.
"""

import contextlib
import fcntl
import mmap
import os
import signal
import socket
import termios
import threading

from tilefuzz.targets.worker.log import Log

_INTERVAL = 0.02
# Finding a worker's children takes a scan of /proc, so it is done on only one look in this many.
_LOOKS_FOR_A_SCAN = 8
_LARGEST_LOG = 2**26


class Watchdog:
    """Watches one worker until `stop`.

    Attributes:
        limit: the bytes that one call may take, or None while the worker is idle.
        replies: how many replies the fuzzer has read.
        has_killed: whether it has killed the worker.
    """

    def __init__(self, pid: int, channel: socket.socket, log: Log) -> None:
        self._pid, self._channel, self._log = pid, channel, log
        self.limit: int | None = None
        self.replies = 0
        self.has_killed = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tilefuzz watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _progress(self) -> tuple[int, bytes]:
        """Returns a value that changes whenever the worker finishes a call, even if the reply is still unread."""
        return self.replies, fcntl.ioctl(self._channel, termios.FIONREAD, bytes(4))

    def _watch(self) -> None:
        last_progress, looks = self._progress(), 0
        at_start_of_call = last_seen = private_memory(self._pid)
        while not self._stopping.wait(_INTERVAL):
            limit, progress, memory = self.limit, self._progress(), private_memory(self._pid)
            if limit is None or progress != last_progress:
                at_start_of_call, looks = min(memory, last_seen), 0
            last_progress, last_seen, looks = progress, memory, looks + 1
            if looks % _LOOKS_FOR_A_SCAN == 0:
                memory = max(memory, _largest_child(self._pid))
            if limit is not None and memory > at_start_of_call + limit:
                self.has_killed = True
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
                return
            if self._log.size > _LARGEST_LOG:
                self._log.truncate()


def private_memory(pid: int) -> int:
    """Returns the resident bytes that a process shares with no other, or 0 if it has gone."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
            _, resident, shared, *_ = statm.read(256).split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _largest_child(worker: int) -> int:
    """Returns the memory of the largest process that a worker has started."""
    largest = 0
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if pid != worker and os.getpgid(pid) == worker:
                largest = max(largest, private_memory(pid))
    return largest
