"""What the fuzzer, a host and its worker say to each other.

No message holds an object of a user's class, since reading one would import the user's code into the fuzzer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure
from tilefuzz.core.formats import Array
from tilefuzz.core.ran_on import RanOn
from tilefuzz.targets.devices import Device
from tilefuzz.targets.worker.arena import TensorSlot

# For each tensor that grows, the position of the axis in its layout, and the entries that come before its own.
Growth = Mapping[str, Sequence[int]]
# For each autotuned Triton kernel that a call launched: its name, the configuration, and how many it has.
Configs = tuple[tuple[str, str, int], ...]


@dataclass(frozen=True)
class Imported:
    """From a host: each target that its source declares, as JSON, and whether the import started threads.

    `broken` has the error of each target whose op could not be built.
    """

    specs: list[str]
    broken: dict[str, str]
    has_threads: bool


@dataclass(frozen=True)
class WorkerEnded:
    """From a host: its worker's exit status, or minus the signal that killed it."""

    status: int


@dataclass(frozen=True)
class ServeKernel:
    """Asks a worker to serve this target from now on. The reply is a `Handshake`."""

    target: str
    device: Device


@dataclass(frozen=True)
class ServeReferences:
    """Asks a worker to serve the ops that its source declares, and no kernel. The reply is a `Handshake`."""


@dataclass(frozen=True)
class Handshake:
    """From a worker that is ready.

    Attributes:
        is_host: whether the host could not fork, and became the worker. Replacing it then costs another import.
        profile: the device, as `Precision` names it.
        checks: what the back end says of itself, for `doctor`.
        compiles: whether a new shape usually means a compilation.
    """

    pid: int
    is_host: bool
    ran_on: RanOn = RanOn()  # noqa: RUF009
    profile: str | None = None
    checks: tuple[tuple[str, str], ...] = ()
    compiles: bool = False


@dataclass(frozen=True)
class SetUpError:
    """The reply to any request that failed through no fault of the kernel's."""

    error: UsageError


@dataclass(frozen=True)
class Declined:
    """The reply of a kernel or a reference that does not take the case."""

    reason: str
    error: type[Unsupported] = Unsupported
    fatal: bool = False  # whether its worker must be replaced


@dataclass(frozen=True)
class CheckRequires:
    """Asks whether the target's `requires` holds for each case. The reply is a list of booleans."""

    cases: list[dict[str, Any]]


@dataclass(frozen=True)
class CallDefinition:
    """Asks for a call of a method of the `Definition` of this target's op."""

    target: str
    method: str
    arguments: tuple[Any, ...]


# These go back and forth for every call, and tuples are the quickest to pickle.
class CallKernel(NamedTuple):
    """Asks for one call, on tensors that are staged in a region of the arena. The reply is `Returned` or `Stopped`.

    Attributes:
        fresh: the byte that memory which the kernel allocates should start as.
        returns: the shape and dtype that a buffer would have, for each result that the kernel returns.
        return_at: where in the region the worker puts the returned arrays.
    """

    region: int
    region_size: int
    slots: list[TensorSlot]
    scalars: dict[str, Any]
    fresh: int
    returns: dict[str, tuple[tuple[int, ...], str]]
    return_at: int
    growth: Growth
    wants_listing: bool
    timeout: float


class ArrayInRegion(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    start: int


class Returned(NamedTuple):
    """The kernel returned. An array that does not fit the region is in the message itself."""

    arrays: dict[str, ArrayInRegion | Array]
    seconds: float
    ran_on: RanOn | None  # if the call has shown it to be other than the worker last said
    listing: str
    launches: int  # of Triton's or PyPTO's kernels
    configs: Configs
    is_partial: bool  # whether some programs were left out


class Stopped(NamedTuple):
    """The kernel raised, or returned something other than arrays. After a `fatal` error its worker is replaced."""

    failure: Failure
    seconds: float
    ran_on: RanOn | None
    listing: str
    fatal: bool
    configs: Configs = ()
    library: str | None = None  # whose code ran into an unmapped page, or "" if it has no file
