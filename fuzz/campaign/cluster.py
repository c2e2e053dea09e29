"""Jobs on a Ray cluster. Ray places them and assigns their devices; the coordinator and the corpus stay here."""

import contextlib
import importlib.metadata
import logging
import os
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tilefuzz
from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.campaign.bundle import SourceBundle
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.job import Job
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.signals import deferring_interrupts
from tilefuzz.fuzz.execute.hosts import Hosts, Selected
from tilefuzz.fuzz.triage.messages import Message, Reply
from tilefuzz.targets.devices import Device, wanted_kinds
from tilefuzz.targets.frameworks.base import first_line, last_line
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.allocator import keep_freed_memory

_RESOURCES = {"tpu": "TPU", "cuda": "GPU", "npu": "NPU"}
_INTERVAL = 0.5
_CONNECT_SECONDS = 10.0
# How long to wait for Ray to place a job, while there is none.
_PLACEMENT_SECONDS = 600.0
# Ray hands on a killed job's TPU at once, but the chip stays busy for a few seconds, and libtpu tries it only once.
_TPU_RELEASE_SECONDS = 10.0


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise UsageError("--cluster needs Ray. Install tilefuzz's [ray] extra, here and on every node.") from None
    remedy = "Give the address that `ray start --head` printed, and run this on a node of that cluster"
    try:
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if port.isdigit():  # Ray would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        elif address != "auto":
            raise ValueError("it is neither HOST:PORT nor auto")
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, OverflowError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"cannot join the Ray cluster at {address}: {first_line(error).rstrip('.')}. {remedy}."
        ) from None
    try:
        yield
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise UsageError(f"the Ray cluster at {address} failed: {last_line(error)}") from None
    finally:
        ray.shutdown()


def _versions() -> dict[str, str]:
    """Returns the versions that every node must share, since a seed gives other cases under others."""
    return {"tilefuzz": tilefuzz.__version__, "hypothesis": importlib.metadata.version("hypothesis")}


def _demand(kinds: Sequence[str], device: Device) -> tuple[dict[str, Any], int]:
    """Returns what one job asks of Ray, and how many such the cluster has room for."""
    import ray

    total = ray.cluster_resources()
    if resource := next((_RESOURCES[kind] for kind in kinds if total.get(_RESOURCES[kind])), None):
        demand = {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}}
        return {"num_cpus": 0, **demand}, int(total[resource])
    if device.kind in _RESOURCES:
        raise UsageError(f"the cluster has no {_RESOURCES[device.kind]} resource. Choose another --device.")
    return {"num_cpus": 1}, max(1, int(total.get("CPU", 0)))


class ClusterHosts(Hosts):
    """Imports kernels on a node, since this machine may lack their framework."""

    def specs(self, source: str) -> list[Spec]:
        import ray

        demand, _ = _demand(wanted_kinds(self.device, [()]), self.device)
        actor: Any = ray.remote(_Actor).options(**demand).remote(_versions(), SourceBundle.of([source]))
        try:
            found, problems = ray.get(actor.specs.remote(source, self.device), timeout=2 * _PLACEMENT_SECONDS)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, UsageError) else error) from None
        finally:
            ray.kill(actor)
        self.problems += problems
        return [Spec.from_json(record) for record in found]

    def why_unavailable(self, selected: Selected) -> None:
        """Returns None, since only a job can tell."""


def run_on_cluster(coordinator: Coordinator, device: Device, jobs: int | None) -> None:
    """Runs jobs as Ray actors, by default as many as there is room for, and replaces any that is lost."""
    with deferring_interrupts() as raise_if_interrupted:
        _run_actors(coordinator, device, jobs, raise_if_interrupted)


def _run_actors(
    coordinator: Coordinator, device: Device, jobs: int | None, raise_if_interrupted: Callable[[], None]
) -> None:
    import ray

    sides = [side.selected for task in coordinator.plan.tasks for side in task.sides]
    demand, room = _demand(wanted_kinds(device, [selected.spec.devices for selected in sides]), device)
    coordinator.jobs = jobs or room
    bundle = ray.put(SourceBundle.of([selected.source for selected in sides if not selected.builtin]))
    template: Any = ray.remote(_Actor).options(**demand, scheduling_strategy="SPREAD")
    waiting: dict[Any, tuple[int, Any]] = {}
    placed: set[int] = set()

    def start(number: int, delay: float = 0.0) -> None:
        """Asks for a job. Ray places it once there is room, so a new node takes over from a lost one."""
        actor = template.remote(_versions(), bundle)
        waiting[actor.start.remote(coordinator.plan, delay)] = number, actor

    for number in range(coordinator.jobs):
        start(number)
    last_heard = time.monotonic()
    while not coordinator.is_done:
        raise_if_interrupted()
        coordinator.tick()
        ready, _ = ray.wait(list(waiting), timeout=0.1)
        if placed:
            last_heard = time.monotonic()
        elif time.monotonic() - last_heard > _PLACEMENT_SECONDS:
            raise UsageError(f"Ray has had no room for a job for {_PLACEMENT_SECONDS:g} s. Add a node, then --resume.")
        for future in ready:
            number, actor = waiting.pop(future)
            try:
                message = ray.get(future)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError | ImportError):
                    raise UsageError(f"a node cannot run tilefuzz: {cause}") from None
                ray.kill(actor)
                placed.discard(number)
                coordinator.job_lost(number, f"was lost ({first_line(cause or error).rstrip('.')})")
                start(number, _TPU_RELEASE_SECONDS if "TPU" in demand.get("resources", ()) else 0.0)
                continue
            placed.add(number)
            if message is not None:
                waiting[actor.step.remote(coordinator.handle(number, message))] = number, actor


class _Actor:
    """Runs a job in a thread. Each call takes the coordinator's last reply, and returns the job's next message."""

    def __init__(self, versions: dict[str, str], bundle: SourceBundle) -> None:
        self._versions, self._bundle = versions, bundle
        self._messages: queue.Queue[Message[Any] | BaseException | None] = queue.Queue()
        self._replies: queue.Queue[Any] = queue.Queue()

    def _hosts(self) -> tuple[Hosts, Hosts]:
        for package, own_version in _versions().items():
            if own_version != (wanted := self._versions[package]):
                raise UsageError(f"{socket.gethostname()} has {package} {own_version}. Install {wanted}.")
        own, others = Hosts(), Hosts()
        own.copies = others.copies = self._bundle.unpack(tempfile.gettempdir())
        return own, others

    def specs(self, source: str, device: Device) -> tuple[list[dict[str, Any]], list[str]]:
        with self._hosts()[0] as hosts:
            hosts.device = device
            return [selected.spec.to_json() for selected in hosts.resolve(source)], hosts.problems

    def start(self, plan: Plan, delay: float) -> Message[Any] | None:
        time.sleep(delay)
        keep_freed_memory()
        job = Job(plan, self._send, self._hosts(), _INTERVAL)

        def work() -> None:
            try:
                job.run()
                self._messages.put(None)
            except BaseException as error:
                self._messages.put(error)

        threading.Thread(target=work, daemon=True).start()
        return self._next_message()

    def step(self, reply: Any) -> Message[Any] | None:
        self._replies.put(reply)
        return self._next_message()

    def _send(self, message: Message[Reply]) -> Reply:
        self._messages.put(message)
        reply: Reply = self._replies.get()
        return reply

    def _next_message(self) -> Message[Any] | None:
        if isinstance(message := self._messages.get(), BaseException):
            raise message
        return message
