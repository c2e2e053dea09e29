"""jax arrays on the CPU, a GPU or a TPU. Only the CPU has run on hardware."""

import importlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.precision import gpu_profile
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.frameworks.base import Call, Fault, Framework, first_line

# The start of jax's name for each chip. A longer name comes before one that it starts with.
_TPU_PROFILES = {
    "TPU v2": "tpu_v2", "TPU v3": "tpu_v3", "TPU v4": "tpu_v4", "TPU v5 lite": "tpu_v5e", "TPU v5e": "tpu_v5e",
    "TPU v5": "tpu_v5p", "TPU v6": "tpu_v6e", "TPU7": "tpu_7x",
}  # fmt: skip
_LOWERING = re.compile(r"Mosaic|Pallas (TPU|GPU|Triton) lowering|LoweringE")
_ON_CHIP_MEMORY = re.compile(r"\b[vs]mem\b|shared memory", re.IGNORECASE)
# A halt names the DMA or the memory that was at fault, so it looks like a rejection as well.
_HALTED = re.compile(r"halted|BoundsCheck|CUDA_ERROR_(ILLEGAL|MISALIGNED|LAUNCH_FAILED)")


def tpu_profile(chip: str) -> str:
    """Returns the precision profile of a chip. One that is not listed gets the widest."""
    return next((profile for start, profile in _TPU_PROFILES.items() if chip.startswith(start)), "tpu_v4")


def _gpu_profile(device: Any) -> str:
    capability = str(device.compute_capability)  # "9.0", or "gfx942" on ROCm
    architecture = capability if capability.startswith("gfx") else f"sm{capability.replace('.', '')}"
    return gpu_profile(architecture, has_tf32=True)


def _devices(kind: str) -> list[Any]:
    import jax

    return jax.devices("gpu" if kind == "cuda" else kind)


def _why_not(kind: str) -> str | None:
    try:
        _devices(kind)
    except RuntimeError as error:
        return f"jax finds no {kind} device ({first_line(error)})."
    return None


class Jax(Framework):
    modules = ("jax",)
    guarded = False
    compiles = True
    kinds = ("tpu", "cuda", "cpu")

    @classmethod
    def preload(cls) -> None:
        importlib.import_module("tilefuzz.targets.frameworks.pallas.checks")

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        import jax

        from tilefuzz.targets.frameworks.pallas import private
        from tilefuzz.targets.frameworks.pallas.checks import Interpreter

        super().__init__(device, allowed)
        self.kind = self._choose(device, allowed, _why_not)
        devices = _devices(self.kind)
        if device.index >= len(devices):
            raise Unavailable(f"there is no {self.kind}:{device.index}: jax sees {len(devices)}, counted from 0.")
        chip = devices[device.index].device_kind
        jax.config.update("jax_default_device", devices[device.index])
        self._interpreter = None
        if self.kind != "cpu":
            self.device_name, self.checks["devices"] = f"{self.kind}:{device.index} {chip}", str(len(devices))
            self.profile = tpu_profile(chip) if self.kind == "tpu" else _gpu_profile(devices[device.index])
        if self.kind == "cpu" and "tpu" in allowed:
            self._interpreter = Interpreter(device.tpu_generation)
            self.checks["Pallas TPU interpreter"] = self._interpreter.state
        else:  # a forgotten interpret=True must not pass for a run on the hardware
            private.when_interpreting(lambda: setattr(self, "mode", "Pallas interpreter"))

    @property
    def is_interpreted(self) -> bool:
        return self._interpreter is not None and self._interpreter.is_for_tpu

    def forget_calls(self, *, expects_launch: bool) -> None:
        self.mode = ""
        if self._interpreter is not None:
            self._interpreter.mode, self._interpreter.is_for_tpu = "", False

    def call(self, call: Call) -> Any:
        if self._interpreter is None:
            result, buffers = self._run(call)
        else:
            try:
                result, buffers = self._interpreter.run(lambda: self._run(call), call.fresh)
            finally:
                self.mode, self.listing = self._interpreter.mode, self._interpreter.listing
        for slot in call.slots:
            if slot.is_output:
                slot.view(call.memory)[...] = buffers[slot.name]
        return result

    def _run(self, call: Call) -> tuple[Any, dict[str, Any]]:
        import jax

        # jax may keep a host buffer instead of copying it, and the staged one is about to be reused.
        arrays = {slot.name: jax.device_put(np.array(slot.view(call.memory))) for slot in call.slots}
        buffers = {slot.name: jax.new_ref(arrays[slot.name]) for slot in call.slots if slot.is_output}
        result = jax.block_until_ready(call.kernel(**arrays | buffers))
        jax.effects_barrier()
        return result, {name: np.asarray(buffer[...]) for name, buffer in buffers.items()}

    def grown(self, tensor: Any, axis: int, skipped: int) -> Any:
        import jax

        small = tensor[...]
        if self.kind == "cpu":  # where jax keeps an aligned buffer instead of copying it
            huge = jax.device_put(super().grown(np.asarray(small), axis, skipped))
        else:
            huge = jax.numpy.pad(small, [(skipped if at == axis else 0, 0) for at in range(small.ndim)])
        return huge if isinstance(tensor, jax.Array) and not isinstance(tensor, jax.Ref) else jax.new_ref(huge)

    def explain(self, error: BaseException) -> BaseException:
        return error if self.kind == "cpu" else device_error(error)


def device_error(error: BaseException) -> BaseException:
    """Returns what an error means on an accelerator. Reads its text, since XLA raises one type for all of its own."""
    import jax

    name, text = type(error).__name__, str(error)
    rejected = Fault(Kind.COMPILE_ERROR, name, f"{name}: {first_line(error)}")
    from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    if not from_xla:
        return rejected if _LOWERING.search(f"{name} {text}") else error
    if not _HALTED.search(text):
        if _LOWERING.search(text) or _ON_CHIP_MEMORY.search(text) or text.startswith("UNIMPLEMENTED"):
            return rejected
        if "RESOURCE_EXHAUSTED" in text:
            return Unsupported("out of device memory")
        if text.startswith("INVALID_ARGUMENT"):
            return error
    return Fault(Kind.CRASH, "device fault", f"the device faulted: {first_line(error)}", fatal=True)
