"""What happens to processes from outside, and ending them all."""

import contextlib
import os
import signal
from enum import StrEnum
from pathlib import Path

# No fault in a kernel raises these. An operator, a scheduler or the system's out-of-memory killer sends them.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class OutsideEvent(StrEnum):
    KILLED = "a worker was killed from outside, and its case was run again"
    KILLED_AT_START = "a process was killed from outside as it started, and was started again"
    STOPPED = "a worker was stopped from outside, and was continued"


def is_outside_kill(status: int | None) -> bool:
    """Whether an exit status, which is minus the signal for a killed process, says that someone else ended it."""
    return status is not None and -status in _OUTSIDE_SIGNALS


def continue_if_stopped(pid: int) -> bool:
    """Continues a process that a signal has stopped, and returns whether it was. A debugger's stop is left alone."""
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"T"]:
            os.kill(pid, signal.SIGCONT)
            return True
    return False


def others_in_session(leader: int) -> list[int]:
    """Returns the processes in a session, without its leader."""
    members = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if pid != leader and os.getsid(pid) == leader:
                members.append(pid)
    return members


def kill_others_in_session(leader: int) -> None:
    """Kills the processes in a session but its leader, and any that they start meanwhile."""
    killed: set[int] = set()
    while members := set(others_in_session(leader)) - killed:
        for pid in members:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= members
