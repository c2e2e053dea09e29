"""Which device is wanted, and what a host must set before any framework is imported."""

import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilefuzz.core.errors import UsageError, unknown

KINDS = ("tpu", "cuda", "npu", "cpu")  # in order of preference
# For each generation that libtpu can compile for, the smallest topology that it knows.
TPU_TOPOLOGIES = {
    "v3": "v3:2x2", "v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1",
}  # fmt: skip
# Without these, libtpu asks the cloud's metadata server which TPU this machine has.
OFFLINE_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}  # fmt: skip
# Names a folder for a worker's files. A worker may be killed at any time, so the folder is not its to remove.
SCRATCH = "TILEFUZZ_SCRATCH"
# For each accelerator, the variable that chooses among the devices, and their nodes in /dev.
_VISIBLE = {
    "tpu": ("TPU_VISIBLE_CHIPS", ("accel[0-9]*", "vfio/[0-9]*")),
    "cuda": ("CUDA_VISIBLE_DEVICES", ("nvidia[0-9]*",)),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES", ("davinci[0-9]*",)),
}
_GOOGLE_PCI_VENDOR = "0x1ae0"


class Unavailable(UsageError):
    """A target cannot run on this machine, or on the device that was asked for."""


def is_in_worker() -> bool:
    """Whether this process is a host or a worker, which imports users' files for their kernels alone."""
    return SCRATCH in os.environ


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def device_kind(name: object) -> str:
    kind = str(name).strip().lower()
    kind = {"gpu": "cuda", "ascend": "npu"}.get(kind, kind)
    if kind not in KINDS:
        raise unknown("device", name, KINDS)
    return kind


def tpu_generation(name: str) -> str:
    generation = re.sub(r"^tpu[-_ ]?", "", name.strip().lower()).replace("v7x", "7x")
    if generation not in TPU_TOPOLOGIES:
        raise unknown("TPU generation", name, TPU_TOPOLOGIES)
    if not installed("libtpu"):
        raise Unavailable("compiling for a TPU needs libtpu. Install tilefuzz's [libtpu] extra.")
    return generation


@dataclass(frozen=True)
class Device:
    kind: str | None = None  # None for the best that the target can use
    index: int = 0
    compile_for: str | None = None  # a TPU generation

    @staticmethod
    def parse(text: str, compile_for: str | None = None) -> "Device":
        name, colon, index = text.strip().partition(":")
        if colon and not re.fullmatch(r"[0-9]{1,4}", index):
            raise UsageError(f"the device {text!r} must look like cpu, cuda, cuda:1, npu:0 or tpu.")
        kind = None if name.lower() == "auto" else device_kind(name)
        if compile_for is None:
            return Device(kind, int(index or 0))
        if kind not in (None, "cpu"):
            raise UsageError(f"--compile-for goes with the interpreter on the CPU, so leave out --device {text}.")
        return Device("cpu", 0, tpu_generation(compile_for))

    def __str__(self) -> str:
        return (self.kind or "auto") + (f":{self.index}" if self.index else "")

    def environment(self) -> dict[str, str]:
        """Returns a host's environment variables.

        jax and Triton read them when they are imported, which the user's file may do first.
        """
        # Two workers may share a GPU.
        settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "TILEFUZZ_DEVICE": str(self)}
        # With one thread, jax deadlocks once a callback reads a large array, as those of its interpreters do.
        settings.setdefault("PJRT_NPROC", str(max(2, len(os.sched_getaffinity(0)))))
        if installed("torch_npu"):  # without CANN, loading it would break `import torch`
            settings["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        may_use_gpu = self.kind in (None, "cuda") and has_gpu()
        if self.kind == "cpu" or (self.kind is None and not (may_use_gpu and _torch_has_gpu_support())):
            settings["TRITON_INTERPRET"] = "1"
        elif self.kind == "cuda":
            settings.pop("TRITON_INTERPRET", None)
        if self.kind == "cpu":
            settings["JAX_PLATFORMS"] = "cpu"
        if installed("libtpu") and (self.compile_for or not has_tpu()):
            settings = ({} if may_use_gpu else {"JAX_PLATFORMS": "cpu"}) | settings | OFFLINE_LIBTPU
        return settings


def has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))


def _torch_has_gpu_support() -> bool:
    """Whether torch was built for a GPU. Looks at its files, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).parent / "lib" if spec and spec.origin else None
    return folder is not None and any((folder / f"libtorch_{name}.so").exists() for name in ("cuda", "hip"))


def has_tpu() -> bool:
    nodes = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    return bool(nodes) and any(vendor.read_text().strip() == _GOOGLE_PCI_VENDOR for vendor in vendors)


@dataclass(frozen=True)
class Pin:
    """One accelerator, as the only one that a worker's driver shows it."""

    kind: str
    name: str  # as the driver's variable lists it

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"

    def environment(self) -> dict[str, str]:
        one_chip = {"TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}
        return {_VISIBLE[self.kind][0]: self.name} | (one_chip if self.kind == "tpu" else {})


def wanted_kinds(device: Device, allowed: Iterable[Sequence[str]]) -> list[str]:
    """Returns the kinds of accelerator that would serve, best first.

    `allowed` has each target's kinds, or none if it takes any.
    """
    usable = {kind for kinds in allowed for kind in kinds or KINDS}
    return [kind for kind in _VISIBLE if kind in usable and device.kind in (None, kind)]


def accelerators(kinds: Iterable[str]) -> list[Pin]:
    """Returns this machine's devices of the first kind that it has. Loads no driver."""
    for kind in kinds:
        variable, patterns = _VISIBLE[kind]
        nodes = 0
        if kind != "tpu" or has_tpu():
            nodes = sum(len(list(Path("/dev").glob(pattern))) for pattern in patterns)
        listed = os.environ.get(variable, ",".join(map(str, range(nodes)))).replace(" ", "").split(",")
        if pins := [Pin(kind, name) for name in listed if name not in ("", "-1")]:
            return pins
    return []


def has_accelerator() -> bool:
    return has_gpu() or bool(accelerators(_VISIBLE))
