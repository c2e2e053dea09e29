"""Lanes on this machine."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from threadpoolctl import threadpool_limits

from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.job import Job
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.protocol import Question
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.targets.devices import Device, Pin, accelerators, wanted_kinds
from tilefuzz.targets.worker.pdeathsig import when_parent_dies
from tilefuzz.targets.worker.supervisor import ending

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_INTERVAL = 0.1


def pins_for(plan: Plan, device: Device, jobs: int) -> Sequence[Pin | None]:
    """Each lane's device. A lone lane, or one whose device was named, is left to see them all."""
    kinds = wanted_kinds(device, [side.selected.spec.devices for task in plan.tasks for side in task.sides])
    pins = accelerators(kinds)
    if pins and pins[0].kind == "tpu" and jobs > (chips := 1 if device.index else len(pins)):
        raise UsageError(f"--jobs {jobs} is more than the {chips} to be had, and a TPU chip serves one process.")
    return [pins[lane % len(pins)] if pins and jobs > 1 and not device.index else None for lane in range(jobs)]


def run_here(coordinator: Coordinator, selections: Sequence[Hosts]) -> None:
    """One lane, in this process, which keeps the hosts that are up already."""
    Job(0, coordinator.plan, coordinator.answer, selections, _INTERVAL).work()


def run_forked(coordinator: Coordinator, pins: Sequence[Pin | None]) -> None:
    lanes: dict[Any, tuple[int, BaseProcess]] = {}
    coordinator.lanes = len(pins)
    threads = max(1, len(os.sched_getaffinity(0)) // len(pins))
    for run in coordinator.runs:
        run.spec.load_dtypes()  # once for all lanes

    def start(number: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        arguments = (number, coordinator.plan, pins[number], threads, theirs, os.getpid())
        # This process has no threads, and forking spares each lane the imports.
        process = multiprocessing.get_context("fork").Process(target=_lane, args=arguments)
        # Until the lane has set handlers of its own, a signal would run the desk's there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
        try:
            with theirs:
                process.start()
            lanes[ours] = number, process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        for number in range(len(pins)):
            start(number)
        while not coordinator.is_done:
            coordinator.tick()
            for pipe in wait(list(lanes), _INTERVAL):
                if not _answer(coordinator, pipe):
                    number, process = lanes.pop(pipe)
                    process.join()
                    coordinator.lose(number, ending(process.exitcode))
                    start(number)
    finally:
        _end([process for _, process in lanes.values()])


def _answer(coordinator: Coordinator, pipe: Any) -> bool:
    """Returns whether the lane is still there."""
    try:
        question = pipe.recv()
    except (EOFError, OSError):
        return False
    answer = coordinator.answer(question)
    with contextlib.suppress(OSError):  # which the next read shows too
        pipe.send(answer)
    return True


def _end(processes: list[BaseProcess]) -> None:
    """A lane that is asked to go waits for its worker, so that the device is free when the run ends."""
    deadline = time.monotonic() + 15
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()


def _lane(number: int, plan: Plan, pin: Pin | None, threads: int, pipe: "Connection[Any, Any]", parent: int) -> None:
    def ask(question: Question) -> Any:
        pipe.send(question)
        return pipe.recv()

    def stay_until_closed() -> None:
        for each in STOPPING:
            signal.signal(each, lambda *_: None)  # SIG_IGN would make Python complain of one that is pending

    def leave(*_: object) -> None:
        stay_until_closed()
        raise KeyboardInterrupt

    when_parent_dies(parent, signal.SIGKILL)
    os.setpgid(0, 0)  # Ctrl-C is for the desk
    for each in STOPPING:
        signal.signal(each, leave)
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError), Hosts() as own, Hosts() as others:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
        own.environment = others.environment = pin.environment() if pin else {}
        # Left alone, each lane's oracle and each CPU kernel would start a thread on every core.
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = str(threads)
            threadpool_limits(threads)
        try:
            Job(number, plan, ask, (own, others), _INTERVAL).work()
        finally:
            stay_until_closed()
