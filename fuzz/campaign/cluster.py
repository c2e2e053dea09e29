"""Lanes on a Ray cluster. Ray places them and assigns their devices; the desk and the corpus stay here."""

import contextlib
import logging
import os
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tilefuzz
from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.campaign.bundle import SourceBundle
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.job import Job
from tilefuzz.fuzz.campaign.plan import Plan
from tilefuzz.fuzz.campaign.protocol import Question
from tilefuzz.fuzz.execute.hosts import Hosts, Selected
from tilefuzz.targets.devices import Device, wanted_kinds
from tilefuzz.targets.frameworks.base import first_line, last_line
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.allocator import keep_freed_memory

_RESOURCES = {"tpu": "TPU", "cuda": "GPU", "npu": "NPU"}
_INTERVAL = 0.5
_CONNECT_SECONDS = 10.0
# How long to wait for Ray to place a lane, while there is none.
_PLACEMENT_SECONDS = 600.0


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


def _demand(kinds: Sequence[str], device: Device) -> tuple[dict[str, Any], int]:
    """What one lane asks of Ray, and how many such the cluster has room for."""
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
        actor: Any = ray.remote(_Actor).options(**demand).remote(tilefuzz.__version__, SourceBundle.of([source]))
        try:
            found = ray.get(actor.specs.remote(source, self.device), timeout=2 * _PLACEMENT_SECONDS)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, UsageError) else error) from None
        finally:
            ray.kill(actor)
        return [Spec.from_json(record) for record in found]

    def why_unavailable(self, selected: Selected) -> None:
        """Only a lane can tell."""


def run_on_cluster(coordinator: Coordinator, device: Device, jobs: int | None) -> None:
    import ray

    sides = [side.selected for task in coordinator.plan.tasks for side in task.sides]
    demand, room = _demand(wanted_kinds(device, [each.spec.devices for each in sides]), device)
    coordinator.lanes = jobs or room
    parcel = ray.put(SourceBundle.of([each.source for each in sides if not each.builtin]))
    template: Any = ray.remote(_Actor).options(**demand, scheduling_strategy="SPREAD")
    waiting: dict[Any, tuple[int, Any]] = {}
    placed: set[int] = set()

    def start(number: int) -> None:
        """Ray places it once there is room, so a node that joins later takes over from one that was lost."""
        actor = template.remote(tilefuzz.__version__, parcel)
        waiting[actor.start.remote(number, coordinator.plan)] = number, actor

    for number in range(coordinator.lanes):
        start(number)
    last_heard = time.monotonic()
    while not coordinator.is_done:
        coordinator.tick()
        ready, _ = ray.wait(list(waiting), timeout=0.1)
        if placed:
            last_heard = time.monotonic()
        elif time.monotonic() - last_heard > _PLACEMENT_SECONDS:
            raise UsageError(f"Ray has had no room for a lane for {_PLACEMENT_SECONDS:g} s. Add a node, then --resume.")
        for future in ready:
            number, actor = waiting.pop(future)
            try:
                question = ray.get(future)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError | ImportError):
                    raise UsageError(f"a node cannot run tilefuzz: {cause}") from None
                ray.kill(actor)
                placed.discard(number)
                coordinator.lose(number, f"was lost ({first_line(cause or error).rstrip('.')})")
                start(number)
                continue
            placed.add(number)
            if question is not None:
                waiting[actor.step.remote(coordinator.answer(question))] = number, actor


class _Actor:
    """Runs a lane in a thread. Each call takes the desk's last answer, and returns the lane's next question."""

    def __init__(self, version: str, parcel: SourceBundle) -> None:
        self._version, self._parcel = version, parcel
        self._questions: queue.Queue[Question | BaseException | None] = queue.Queue()
        self._answers: queue.Queue[Any] = queue.Queue()

    def _selections(self) -> tuple[Hosts, Hosts]:
        if self._version != tilefuzz.__version__:
            raise UsageError(f"{socket.gethostname()} has tilefuzz {tilefuzz.__version__}. Install {self._version}.")
        own, others = Hosts(), Hosts()
        own.copies = others.copies = self._parcel.unpack(tempfile.gettempdir())
        return own, others

    def specs(self, source: str, device: Device) -> list[dict[str, Any]]:
        with self._selections()[0] as selection:
            selection.device = device
            return [spec.to_json() for spec in selection.specs(source)]

    def start(self, number: int, plan: Plan) -> Question | None:
        keep_freed_memory()
        lane = Job(number, plan, self._ask, self._selections(), _INTERVAL)

        def work() -> None:
            try:
                lane.work()
                self._questions.put(None)
            except BaseException as error:
                self._questions.put(error)

        threading.Thread(target=work, daemon=True).start()
        return self._next_question()

    def step(self, answer: Any) -> Question | None:
        self._answers.put(answer)
        return self._next_question()

    def _ask(self, question: Question) -> Any:
        self._questions.put(question)
        return self._answers.get()

    def _next_question(self) -> Question | None:
        if isinstance(question := self._questions.get(), BaseException):
            raise question
        return question
