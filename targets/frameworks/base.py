"""What every framework does, as numpy does it."""

import importlib.metadata
import math
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import Array
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.worker import allocator
from tilefuzz.targets.worker.arena import TensorSlot
from tilefuzz.targets.worker.large_index import end_of, grown_shape, lazy_zeros

_NO_GPU = re.compile(
    r"0 active drivers|/torch/cuda/|assert .*(is_cuda|.cuda\b[\"'])"
    r"|(must be|expect(ed|s)|requires?) [\w ]*(cuda|gpu)\b",
    re.IGNORECASE,
)


class Fault(Exception):
    """A failure that the worker can name itself. After one that is `fatal`, the worker is replaced."""

    def __init__(self, kind: Kind, place: str, cause: str, *, fatal: bool = False) -> None:
        super().__init__(cause)
        self.kind, self.place, self.fatal = kind, place, fatal


@dataclass(frozen=True)
class Call:
    kernel: Callable[..., Any]  # takes the tensors by name
    slots: list[TensorSlot]
    memory: Array
    fresh: int  # the byte that memory which the kernel allocates should start as
    returns: dict[str, tuple[tuple[int, ...], str]]  # the shape and dtype that a buffer for each result would have
    is_huge: bool = False  # whether the kernel will grow its tensors
    timeout: float = math.inf  # the seconds after which the call counts as a hang


class Framework:
    modules: tuple[str, ...] = ("numpy",)  # its own comes first
    # Whether the kernel's tensors lie as they were staged, so that guards and strides reach it.
    guarded = True
    # Whether a new shape usually means a compilation.
    compiles = False
    # The devices that it can put tensors on. With none, the kernel is its own master, and --device is not applied.
    kinds: tuple[str, ...] = ()

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        """`allowed` holds the kinds of device that the target can run on. Raises Unavailable."""
        self.kind = self.device_name = "cpu"
        self.mode = ""  # what really runs, if not the kernel on its hardware
        self.profile: str | None = None  # the device, as `Precision` names it
        self.checks: dict[str, str] = {}  # for `doctor`
        self.listing = ""  # of what the last call compiled
        self.launches = 0  # of Triton's or PyPTO's kernels, in the last call
        self.is_partial = False  # whether the last call left out some of its programs

    @classmethod
    def preload(cls) -> None:
        """Imports what every worker would. It must not bring up a device."""
        for module in reversed(cls.modules):
            importlib.import_module(module)

    @property
    def is_interpreted(self) -> bool:
        """Whether an interpreter that a reproducer would have to switch on is running the kernel."""
        return False

    def forget_calls(self, *, expects_launch: bool) -> None:
        """Forgets what earlier calls have shown about the kernel, since another target comes next.

        `expects_launch` says whether that target is known to be a Triton or PyPTO kernel.
        """

    def version(self) -> str:
        return ", ".join(f"{module} {_version_of(module)}" for module in self.modules)

    def call(self, call: Call) -> Any:
        """Returns once the device has finished, with all that it wrote to the staged tensors back in `memory`."""
        with allocator.filled_with(call.fresh):
            return call.kernel(**{slot.name: slot.view(call.memory) for slot in call.slots})

    def grown(self, tensor: Any, axis: int, skipped: int) -> Any:
        """Returns one of a call's tensors, after this many zeros along the axis."""
        huge = lazy_zeros(grown_shape(tensor.shape, axis, skipped), tensor.dtype)
        huge[end_of(axis, skipped)] = tensor
        return huge

    def explain(self, error: BaseException) -> BaseException:
        """Returns what an error from `call` means: a Fault, Unsupported, or itself."""
        return error

    def _choose(self, device: Device, allowed: Sequence[str], why_not: Callable[[str], str | None]) -> str:
        """Returns the kind of device to use. Raises Unavailable."""
        if device.kind not in (None, *allowed):
            raise Unavailable(f"it runs on {' or '.join(allowed)}, not on {device.kind}. Choose another --device.")
        reasons = []
        for kind in [device.kind] if device.kind else allowed:
            if (reason := why_not(kind)) is None:
                return kind
            reasons.append(reason)
        raise Unavailable(" ".join(reasons))


class Program(Framework):
    """Another process, which gets copies of the tensors as files."""

    guarded = False

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        super().__init__(device, allowed)
        self.kind, self.device_name = "program", "a program of its own"

    def version(self) -> str:
        return "through files"

    def grown(self, tensor: Any, axis: int, skipped: int) -> Any:
        raise UsageError("its tensors are files, which would take gigabytes. Leave that value of strides out.")

    def call(self, call: Call) -> Any:
        return call.kernel(returns=call.returns, **{slot.name: slot.view(call.memory) for slot in call.slots})


def _version_of(module: str) -> str:
    return getattr(importlib.import_module(module), "__version__", None) or importlib.metadata.version(module)


def last_line(error: BaseException) -> str:
    return ["", *(line.strip() for line in str(error).splitlines() if line.strip())][-1][:400]


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:400]


def asks_for_a_gpu(error: BaseException) -> bool:
    """Whether an error comes from a wrapper that takes a GPU for granted."""
    raised = traceback.extract_tb(error.__traceback__)[-1:]
    return bool(_NO_GPU.search(" ".join([str(error), *(f"{frame.filename} {frame.line}" for frame in raised)])))
