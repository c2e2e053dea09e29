"""The process that imports a user's kernels: `python -m tilefuzz.targets.worker.host`.

It forks a worker for each request, so a crash costs milliseconds instead of another import. If the import
started threads, as initialising a device does, forking is unsafe and the host becomes the worker itself.
"""

import contextlib
import faulthandler
import json
import os
import resource
import shutil
import signal
import socket
import sys
import warnings
from functools import partial
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.devices import SCRATCH
from tilefuzz.targets.frameworks import FRAMEWORKS
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker import allocator, loader, wire
from tilefuzz.targets.worker.arena import MappedArena
from tilefuzz.targets.worker.log import Log
from tilefuzz.targets.worker.messages import Imported, ServeKernel, SetUpError, WorkerEnded
from tilefuzz.targets.worker.pdeathsig import when_parent_dies
from tilefuzz.targets.worker.reference_worker import serve_references
from tilefuzz.targets.worker.serve import serve_kernels

_workers: list[int] = []


def _end_workers() -> None:
    while _workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(_workers.pop(), signal.SIGKILL)


def _leave(*_: object) -> None:
    """Ends the workers and removes their files. Once the fuzzer has gone, nobody else will."""
    _end_workers()
    shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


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


def main(source: str, parent: int, control_fd: int, *regions: int) -> None:
    when_parent_dies(parent, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking a crash would leave a core file per step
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
    specs = [json.dumps(target.spec.to_json()) for target in targets.values()]
    wire.send(control, Imported(specs, has_threads=not _can_fork()))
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
            when_parent_dies(parent, signal.SIGKILL)
            work(is_host=True)
        # From here on the host only waits, so it can take along whatever its workers have started.
        signal.signal(signal.SIGHUP, _leave)
        when_parent_dies(parent, signal.SIGHUP)
        host, worker = os.getpid(), os.fork()
        if not worker:
            when_parent_dies(host, signal.SIGKILL)
            os.setpgid(0, 0)  # so that what it starts can be ended with it
            control.close()
            work(is_host=False)
        _workers.append(worker)
        channel.close()
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        _end_workers()
        wire.send(control, WorkerEnded(status))


if __name__ == "__main__":
    try:
        main(sys.argv[1], *map(int, sys.argv[2:]))
    except (ValueError, EOFError, ConnectionError):  # the fuzzer has gone
        _leave()
    os._exit(0)
