"""The parent of a host, which clears up after it however the host or the fuzzer ends.

A host cannot do that itself: it runs users' code, and may be stuck in a kernel when the fuzzer is killed.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Sequence

from tilefuzz.targets.devices import SCRATCH
from tilefuzz.targets.worker.pdeathsig import when_parent_dies
from tilefuzz.targets.worker.processes import kill_others_in_session

_STOPPING = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)


def fork_host(fuzzer: int, descriptors: Sequence[int]) -> None:
    """Returns in a new process, the host. This one closes the descriptors, waits, and exits as the host did."""
    guardian = os.getpid()
    for number in (signal.SIGCHLD, *_STOPPING):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)
    host = os.fork()
    if not host:
        when_parent_dies(guardian, signal.SIGKILL)
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)
        return
    for descriptor in descriptors:
        os.close(descriptor)
    for number in _STOPPING:
        signal.signal(number, lambda *_: kill_others_in_session(guardian))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)
    # This signal also wakes a guardian that someone has stopped.
    signal.signal(signal.SIGCONT, lambda *_: None if os.getppid() == fuzzer else kill_others_in_session(guardian))
    when_parent_dies(fuzzer, signal.SIGCONT)
    status = os.waitstatus_to_exitcode(os.waitpid(host, 0)[1])
    kill_others_in_session(guardian)
    shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(guardian, -status)
    os._exit(status)
