"""Jobs on this machine."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeAlias

from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.job import Job
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.signals import STOPPING, deferring_interrupts, handling_stop_signals
from tilefuzz.fuzz.execute.hosts import Hosts
from tilefuzz.fuzz.reporting.events import Notice
from tilefuzz.fuzz.triage.messages import Message, Reply
from tilefuzz.targets.devices import Device, Pin, accelerators, wanted_kinds
from tilefuzz.targets.worker.host_process import ending
from tilefuzz.targets.worker.pdeathsig import when_parent_dies
from tilefuzz.targets.worker.processes import continue_if_stopped

Pipe: TypeAlias = "Connection[Any, Any]"

_INTERVAL = 0.1
_SECONDS_TO_END = 15.0
_SECONDS_BETWEEN_STOP_CHECKS = 1.0


def pins_for(plan: Plan, device: Device, jobs: int) -> Sequence[Pin | None]:
    """Returns each job's device. A lone job, or one whose device was named, is left to see them all."""
    if jobs > 1 and multiprocessing.current_process().daemon:
        raise UsageError("a daemonic process, such as a pool's worker, cannot start jobs. Leave jobs at 1 there.")
    kinds = wanted_kinds(device, [side.selected.spec.devices for task in plan.tasks for side in task.sides])
    pins = accelerators(kinds)
    if pins and pins[0].kind == "tpu" and jobs > (chips := 1 if device.index else len(pins)):
        raise UsageError(f"--jobs {jobs} is more than the {chips} to be had, and a TPU chip serves one process.")
    return [pins[job % len(pins)] if pins and jobs > 1 and not device.index else None for job in range(jobs)]


def _send(pipe: Pipe, message: Message[Reply]) -> Reply:
    pipe.send(message)
    reply: Reply = pipe.recv()
    return reply


def _answer(coordinator: Coordinator, job: int, pipe: Pipe) -> bool:
    """Replies to a job's message. Returns whether the job is still there."""
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        return False
    reply = coordinator.handle(job, message)
    with contextlib.suppress(OSError):  # which the next read shows too
        pipe.send(reply)
    return True


def run_in_this_process(coordinator: Coordinator, hosts: Sequence[Hosts]) -> None:
    """Runs one job in this thread, on hosts that may be up already, and the coordinator in another thread.

    So progress is shown and saved during a long call, and an interrupt stops the job without touching a count.
    """
    coordinator_end, job_end = multiprocessing.Pipe()

    def coordinate() -> None:
        with coordinator_end:
            while not coordinator_end.poll(_INTERVAL) or _answer(coordinator, 0, coordinator_end):
                coordinator.tick()

    with ThreadPoolExecutor(1, "tilefuzz coordinator") as thread:
        coordinating = thread.submit(coordinate)
        try:
            with job_end, handling_stop_signals(signal.default_int_handler):
                Job(coordinator.plan, partial(_send, job_end), hosts, _INTERVAL).run()
        finally:
            coordinating.result()  # raises the error, such as a full disk, for which it hung up on the job


def run_forked(coordinator: Coordinator, pins: Sequence[Pin | None]) -> None:
    """Runs a job for each pin in a process of its own, and replaces any that dies."""
    jobs: dict[Any, tuple[int, BaseProcess]] = {}  # by pipe
    coordinator.jobs = len(pins)
    threads = max(1, len(os.sched_getaffinity(0)) // len(pins))
    for run in coordinator.runs:
        run.spec.load_dtypes()  # once for all jobs

    def start(number: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        arguments = (coordinator.plan, pins[number], threads, theirs, os.getpid())
        # Forking spares each job the imports.
        process = multiprocessing.get_context("fork").Process(target=_run_job, args=arguments)
        # Until the job has set handlers of its own, a signal would run the coordinator's there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
        try:
            with theirs:
                process.start()
            jobs[ours] = number, process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with deferring_interrupts() as raise_if_interrupted:
        try:
            for number in range(len(pins)):
                start(number)
            checked_at = time.monotonic()
            while not coordinator.is_done:
                raise_if_interrupted()
                coordinator.tick()
                if time.monotonic() - checked_at > _SECONDS_BETWEEN_STOP_CHECKS:
                    checked_at = time.monotonic()
                    for number, process in jobs.values():
                        if continue_if_stopped(process.pid or 0):
                            coordinator.emit(Notice(f"job {number} was stopped from outside, and was continued."))
                for pipe in wait(list(jobs), _INTERVAL):
                    number, process = jobs[pipe]
                    if not _answer(coordinator, number, pipe):  # type: ignore[arg-type]
                        del jobs[pipe]
                        process.join()
                        coordinator.job_lost(number, ending(process.exitcode))
                        start(number)
        finally:
            _end([process for _, process in jobs.values()])


def _end(processes: list[BaseProcess]) -> None:
    """Asks jobs to go, and gives them time to end their workers, so that the devices are free when the run ends."""
    deadline = time.monotonic() + _SECONDS_TO_END
    for process in processes:
        process.terminate()
        continue_if_stopped(process.pid or 0)
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()


def _run_job(plan: Plan, pin: Pin | None, threads: int, pipe: Pipe, parent: int) -> None:
    """Runs a job in a forked process."""

    def ignore_signals() -> None:
        for number in STOPPING:
            signal.signal(number, lambda *_: None)  # SIG_IGN would make Python complain of one that is pending

    def leave(*_: object) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    when_parent_dies(parent, signal.SIGKILL)
    os.setpgid(0, 0)  # Ctrl-C is for the coordinator
    for number in STOPPING:
        signal.signal(number, leave)
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError), Hosts() as own, Hosts() as others:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
        own.environment = others.environment = dict(plan.environment) | (pin.environment() if pin else {})
        # Left alone, each job's oracle and each CPU kernel would start a thread on every core.
        if "OMP_NUM_THREADS" not in os.environ:
            from threadpoolctl import threadpool_limits  # importing it changes the environment

            os.environ["OMP_NUM_THREADS"] = str(threads)
            threadpool_limits(threads)
        try:
            Job(plan, partial(_send, pipe), (own, others), _INTERVAL).run()
        finally:
            ignore_signals()
