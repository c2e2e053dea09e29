"""torch tensors on the CPU, CUDA or an Ascend NPU. Only the CPU has run on hardware."""

import importlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.targets.devices import Device, Unavailable, installed
from tilefuzz.targets.frameworks.base import Call, Fault, Framework, asks_for_a_gpu, first_line
from tilefuzz.targets.worker import allocator
from tilefuzz.targets.worker.arena import TensorSlot
from tilefuzz.targets.worker.large_index import end_of, grown_shape, lazy_zeros

_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED|error code is 207001", re.IGNORECASE)
# Ascend's codes for a core that faulted or timed out. The process may answer afterwards, but cannot be trusted.
_CORE_FAULT = re.compile(r"error code is 5070(14|15|18|34|35)")


def _why_not(kind: str) -> str | None:
    import torch

    if kind == "cuda" and not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no CUDA device."
    if kind == "npu":
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            if not installed("torch_npu"):
                return "torch_npu is not installed. Install tilefuzz's [npu] extra."
            return f"torch_npu cannot load ({first_line(error)}). Install CANN, and source its set_env.sh."
        return None if torch.get_device_module("npu").is_available() else "torch_npu finds no NPU."
    return None


class Torch(Framework):
    modules: tuple[str, ...] = ("torch",)
    kinds: tuple[str, ...] = ("cuda", "npu", "cpu")

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        import torch

        super().__init__(device, allowed)
        self.kind = self._choose(device, allowed, _why_not)
        self._address = f"{self.kind}:{device.index}"
        self._driver = torch.get_device_module(self.kind)
        self._prepare_triton()
        if self.kind == "cpu":
            return
        if device.index >= (count := self._driver.device_count()):
            raise Unavailable(f"there is no {self._address}: torch sees {count}, counted from 0.")
        self._driver.set_device(device.index)
        self.device_name = f"{self._address} {self._driver.get_device_name(device.index)}"
        self.checks["devices"] = str(count)
        if self.kind == "cuda":
            self.profile = "cuda" if torch.backends.cuda.matmul.fp32_precision != "tf32" else "cuda_tf32"

    def _prepare_triton(self) -> None:
        if "triton.runtime.interpreter" in sys.modules:
            from tilefuzz.targets.frameworks.triton import private

            private.refuse_launches()

    def call(self, call: Call) -> Any:
        import torch

        if self.kind == "cpu":
            # Each storage takes in the guard, so an overrun through as_strided lands there as on a device.
            tensors = {
                slot.name: _tensor(slot, torch.frombuffer(slot.following(call.memory), dtype=torch.uint8))
                for slot in call.slots
            }
            with allocator.filled_with(call.fresh):
                return call.kernel(**tensors)
        # One copy of all that was staged, so that guards and poison lie on the device as they do here.
        begin, end = call.slots[0].begin, call.slots[-1].end
        staged = torch.frombuffer(call.memory[begin:end], dtype=torch.uint8)
        copy = staged.to(self._address)
        tensors = {slot.name: _tensor(slot, copy[slot.first - begin : slot.end - begin]) for slot in call.slots}
        with allocator.on_device(call.fresh):
            result = call.kernel(**tensors)
        self._driver.synchronize()
        staged.copy_(copy)
        return result.cpu() if isinstance(result, torch.Tensor) else result

    def grown(self, tensor: Any, axis: int, skipped: int) -> Any:
        import torch

        shape = grown_shape(tensor.shape, axis, skipped)
        if self.kind == "cpu":
            huge = torch.from_numpy(lazy_zeros(shape, np.dtype(f"i{tensor.itemsize}"))).view(tensor.dtype)
        else:
            huge = tensor.new_zeros(shape)
        huge[end_of(axis, skipped)] = tensor
        return huge

    def explain(self, error: BaseException) -> BaseException:
        import torch

        if "InvalidCxxCompiler" in str(error):
            return Unsupported("torch.compile needs a C++ compiler, and finds none")
        if self.kind == "cpu":
            return Unsupported(f"its Python code needs a GPU ({error!r:.200})") if asks_for_a_gpu(error) else error
        if _CORE_FAULT.search(str(error)) or not self._device_works():
            return Fault(Kind.CRASH, "device fault", f"the device faulted: {first_line(error)}", fatal=True)
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            self._driver.empty_cache()
            return Unsupported("out of device memory")
        return error

    def _device_works(self) -> bool:
        """Whether the device still works. After an illegal access, every later call on it fails too."""
        try:
            self._driver.synchronize()
        except RuntimeError:
            return False
        return True


def _tensor(slot: TensorSlot, data: Any) -> Any:
    import torch

    return data.view(getattr(torch, slot.dtype.name)).as_strided(slot.shape, slot.strides)
