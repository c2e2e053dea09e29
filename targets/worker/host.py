"""The process that imports a user's kernels: `python -m tilefuzz.targets.worker.host`.

It forks a worker for each request, so a crash costs milliseconds instead of another import. If the import
started threads, as initialising a device does, forking is unsafe and the host becomes the worker itself.
"""

import contextlib
import faulthandler
import json
import os
import resource
import signal
import socket
import sys
import warnings
from functools import partial
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.declare import BROKEN
from tilefuzz.targets.frameworks import FRAMEWORKS
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import allocator, late_imports, loader, wire
from tilefuzz.targets.worker.arena import MappedArena
from tilefuzz.targets.worker.guardian import fork_host
from tilefuzz.targets.worker.log import Log
from tilefuzz.targets.worker.messages import Imported, ServeKernel, SetUpError, WorkerEnded
from tilefuzz.targets.worker.pdeathsig import when_parent_dies
from tilefuzz.targets.worker.reference_worker import serve_references
from tilefuzz.targets.worker.serve import serve_kernels


def _has_one_thread() -> bool:
    return len(list(Path("/proc/self/task").iterdir())) == 1


def _can_fork() -> bool:
    if _has_one_thread():
        return True
    # Thread pools that survive forking, such as OpenBLAS's, shut down at a fork. So count again after one.
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    return _has_one_thread()


def _preload(spec: Spec) -> None:
    """Does once, for all workers, the slow steps of their start-up that bring up no device."""
    spec.load_dtypes()
    with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
        FRAMEWORKS[spec.framework].preload()
    late_imports.import_recorded()


def main(source: str, control_fd: int, regions: list[int]) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for descriptor in (control_fd, *regions):
        os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=control_fd)
    log = Log(os.dup(sys.stderr.fileno()))  # before the user's code can redirect that
    sys.argv = [source]
    allocator.keep_freed_memory()
    allocator.cover_numpy()
    try:
        targets = {target.spec.name: target for target in loader.load(source)}
    except UsageError as error:
        wire.send(control, SetUpError(error))
        return
    # A file that ignores or handles SIGCHLD would keep the host from learning how a worker ended.
    on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_DFL) or signal.SIG_DFL
    specs = [json.dumps(target.spec.to_json()) for target in targets.values()]
    wire.send(control, Imported(specs, dict(BROKEN), has_threads=not _can_fork()))
    while True:
        _, (channel_fd,), _, _ = socket.recv_fds(control, 1, 1)
        channel = socket.socket(fileno=channel_fd)
        channel.set_inheritable(False)
        request = wire.receive(channel)
        if isinstance(request, ServeKernel):
            _preload(targets[request.target].spec)
            work = partial(serve_kernels, targets, request, channel, MappedArena(regions), log)
        else:
            work = partial(serve_references, targets, channel)
        if not _can_fork():
            signal.signal(signal.SIGCHLD, on_child_exit)
            work(is_host=True)
        host, worker = os.getpid(), os.fork()
        if not worker:
            when_parent_dies(host, signal.SIGKILL)
            os.setpgid(0, 0)  # so that what it starts can be ended with it
            signal.signal(signal.SIGCHLD, on_child_exit)
            control.close()
            work(is_host=False)
        channel.close()
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)
        wire.send(control, WorkerEnded(status))


if __name__ == "__main__":
    fuzzer, *descriptors = map(int, sys.argv[2:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking a crash would leave a core file per step
    fork_host(fuzzer, descriptors)
    with contextlib.suppress(ValueError, EOFError, ConnectionError):  # the fuzzer has gone
        main(sys.argv[1], descriptors[0], descriptors[1:])
    os._exit(0)
