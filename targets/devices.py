"""Which device is wanted, and what a host must set before any framework is imported."""

import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.targets.machine import amd_gpus, gpus, has_gpu, has_tpu, npus, tpu_chips

KINDS = ("tpu", "cuda", "npu", "cpu")  # in order of preference
# For each generation that libtpu can compile for, the smallest topology that it knows.
TPU_TOPOLOGIES = {
    "v3": "v3:2x2", "v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1",
}  # fmt: skip
GPU_GENERATIONS = ("sm80", "sm90", "sm100")  # A100, H100 and B200
# Without these, libtpu asks the cloud's metadata server which TPU this machine has.
OFFLINE_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}  # fmt: skip
# Names a folder for a worker's files. A worker may be killed at any time, so the folder is not its to remove.
SCRATCH = "TILEFUZZ_SCRATCH"
# For each accelerator, the variable that chooses among the devices, and a function that counts them.
_VISIBLE = {
    "tpu": ("TPU_VISIBLE_CHIPS", tpu_chips),
    "cuda": ("CUDA_VISIBLE_DEVICES", gpus),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES", npus),
}
# On ROCm this one outranks CUDA's, which is read too.
_HIP_VISIBLE = "HIP_VISIBLE_DEVICES"
# Without these, libtpu on one host of a slice waits for all the others to start the same program.
_ONE_TPU_HOST = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}


class Unavailable(UsageError):
    """A target cannot run on this machine, or on the device that was asked for."""


def is_in_worker() -> bool:
    """Whether this process is a host or a worker, which imports users' files for their kernels alone."""
    return SCRATCH in os.environ


def scratch_environment(folder: str) -> dict[str, str]:
    """Returns the variables that name a host's temporary folder.

    PyPTO would leave files in the home folder for every worker. On an Ascend host its logs are CANN's, and stay there.
    """
    names = ["PYPTO_HOME", *([] if npus() else ["ASCEND_PROCESS_LOG_PATH"])] if installed("pypto") else []
    return {name: os.environ.get(name, folder) for name in names} | {SCRATCH: folder}


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def device_kind(name: object) -> str:
    kind = str(name).strip().lower()
    kind = {"gpu": "cuda", "ascend": "npu"}.get(kind, kind)
    if kind not in KINDS:
        raise unknown("device", name, KINDS)
    return kind


def _tpu_name(name: str) -> str:
    return re.sub(r"^tpu[-_ ]?", "", name.strip().lower()).replace("v7x", "7x")


def tpu_generation(name: str) -> str:
    generation = _tpu_name(name)
    if generation not in TPU_TOPOLOGIES:
        raise unknown("TPU generation", name, TPU_TOPOLOGIES)
    if not installed("libtpu"):
        raise Unavailable("compiling for a TPU needs libtpu. Install tilefuzz's [libtpu] extra.")
    return generation


def _generation(name: str) -> str:
    """Returns the GPU or the TPU that --compile-for names."""
    generation = re.sub(r"^sm[-_ ]?(\d+)a?$", r"sm\1", name.strip().lower())
    if generation in GPU_GENERATIONS:
        if not installed("triton"):
            raise Unavailable("compiling for a GPU needs Triton. Install tilefuzz's [triton] extra.")
        return generation
    if _tpu_name(name) not in TPU_TOPOLOGIES:
        raise unknown("generation for --compile-for", name, [*TPU_TOPOLOGIES, *GPU_GENERATIONS])
    return tpu_generation(name)


@dataclass(frozen=True)
class Device:
    kind: str | None = None  # None for the best that the target can use
    index: int = 0
    compile_for: str | None = None  # a generation of TPU or GPU

    @property
    def gpu_generation(self) -> str | None:
        return self.compile_for if self.compile_for in GPU_GENERATIONS else None

    @property
    def tpu_generation(self) -> str | None:
        return self.compile_for if self.compile_for in TPU_TOPOLOGIES else None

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
        return Device("cpu", 0, _generation(compile_for))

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
        if self.gpu_generation:
            settings["TILEFUZZ_GPU_GENERATION"] = self.gpu_generation
        if installed("libtpu") and (self.compile_for or not has_tpu()):
            settings = ({} if may_use_gpu else {"JAX_PLATFORMS": "cpu"}) | settings | OFFLINE_LIBTPU
        elif has_tpu():
            settings |= _ONE_TPU_HOST
        return settings


def _torch_has_gpu_support() -> bool:
    """Whether torch was built for a GPU. Looks at its files, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).parent / "lib" if spec and spec.origin else None
    return folder is not None and any((folder / f"libtorch_{name}.so").exists() for name in ("cuda", "hip"))


@dataclass(frozen=True)
class Pin:
    """One accelerator, as the only one that a worker's driver shows it."""

    kind: str
    name: str  # as the driver's variable lists it

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"

    def environment(self) -> dict[str, str]:
        one_chip = dict.fromkeys(("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"), "1,1,1")
        return {_variable(self.kind): self.name} | (one_chip | _ONE_TPU_HOST if self.kind == "tpu" else {})


def _variable(kind: str) -> str:
    return _HIP_VISIBLE if kind == "cuda" and _HIP_VISIBLE in os.environ and amd_gpus() else _VISIBLE[kind][0]


def wanted_kinds(device: Device, allowed: Iterable[Sequence[str]]) -> list[str]:
    """Returns the kinds of accelerator that would serve, best first.

    `allowed` has each target's kinds, or none if it takes any.
    """
    usable = {kind for kinds in allowed for kind in kinds or KINDS}
    return [kind for kind in _VISIBLE if kind in usable and device.kind in (None, kind)]


def accelerators(kinds: Iterable[str]) -> list[Pin]:
    """Returns this machine's devices of the first kind that it has. Loads no driver."""
    for kind in kinds:
        every = ",".join(map(str, range(_VISIBLE[kind][1]())))
        listed = os.environ.get(_variable(kind), every).replace(" ", "").split(",")
        if pins := [Pin(kind, name) for name in listed if name not in ("", "-1")]:
            return pins
    return []


def has_accelerator() -> bool:
    return has_gpu() or bool(accelerators(_VISIBLE))
