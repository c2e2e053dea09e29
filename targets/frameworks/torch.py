"""torch tensors on the CPU, CUDA or an Ascend NPU. Only the CPU has run on hardware."""

import importlib
import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefuzz.core.errors import DeviceLost, Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.precision import gpu_profile
from tilefuzz.targets.devices import Device, Unavailable, installed
from tilefuzz.targets.frameworks.base import Call, Fault, Framework, asks_for_a_gpu, first_line
from tilefuzz.targets.worker import allocator
from tilefuzz.targets.worker.arena import TensorSlot
from tilefuzz.targets.worker.large_index import end_of, grown_shape, lazy_zeros

_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED|error code is 207001", re.IGNORECASE)
# Ascend's codes for a core or a DMA that faulted, trapped or timed out. The process may answer afterwards, but cannot
# be trusted.
_CORE_FAULT = re.compile(r"error code(?: is |: ?)5070(1[3-8]|3[4-6]|4[2-5]|4[89]|50)")
_CPU_TORCH = "pip install torch=={} --force-reinstall --index-url https://download.pytorch.org/whl/cpu"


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
            if "Two accelerators" in str(error):
                command = _CPU_TORCH.format(torch.__version__.partition("+")[0])
                return f"torch_npu refuses torch {torch.__version__}, which was built for a GPU. Run `{command}`."
            return f"torch_npu cannot load ({first_line(error)}). Install CANN, and source its set_env.sh."
        return None if torch.get_device_module("npu").is_available() else "torch_npu finds no NPU."
    return None


def gpu_architecture(properties: Any) -> str:
    """Returns a name such as "sm90", or "gfx942" on ROCm."""
    import torch

    return str(properties.gcnArchName) if torch.version.hip else f"sm{properties.major}{properties.minor}"


def keep_library_sums_in_float32() -> None:
    """Turns off two of torch's defaults for a GPU, since the error that they add would be blamed on the kernel.

    With them cuBLAS may merge the parts of a split sum in 16 bits, and cuDNN convolves float32 in TF32.
    """
    import torch

    matmul = torch.backends.cuda.matmul
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    if matmul.fp32_precision != "tf32":
        torch.backends.cudnn.allow_tf32 = False


class Torch(Framework):
    modules: tuple[str, ...] = ("torch",)
    kinds: tuple[str, ...] = ("cuda", "npu", "cpu")

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        import torch

        super().__init__(device, allowed)
        self.kind = self._choose(device, allowed, _why_not)
        self._address = f"{self.kind}:{device.index}"
        self._driver = torch.get_device_module(self.kind)
        self._probes = itertools.count(1)
        self._prepare_triton()
        self._prepare_pypto()
        if self.kind == "cpu":
            return
        if device.index >= (count := self._driver.device_count()):
            raise Unavailable(f"there is no {self._address}: torch sees {count}, counted from 0.")
        self._driver.set_device(device.index)
        self.device_name = f"{self._address} {self._driver.get_device_name(device.index)}"
        self.checks["devices"] = str(count)
        if self.kind == "cuda":
            self._architecture = gpu_architecture(self._driver.get_device_properties(device.index))
            has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
            self.profile = gpu_profile(self._architecture, has_tf32=has_tf32)
            keep_library_sums_in_float32()

    def _prepare_triton(self) -> None:
        if "triton.runtime.interpreter" in sys.modules:
            from tilefuzz.targets.frameworks.triton import private

            private.refuse_launches()

    def _prepare_pypto(self) -> None:
        if "pypto" in sys.modules and self.kind == "cpu":
            from tilefuzz.targets.frameworks.pypto import private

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
        if call.is_huge:  # or this worker would keep gigabytes from the others on its device
            self._driver.empty_cache()
        if self.kind == "npu" and not self._computes():  # the kernel's own code may have caught the one error
            raise RuntimeError("the NPU's task queue has stopped after an error, and drops every op")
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
        is_lost = self.kind == "npu" and not self._computes()
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            self._driver.empty_cache()
            return (DeviceLost if is_lost else Unsupported)("out of device memory")
        if is_lost:
            return Fault(Kind.EXCEPTION, "task queue", f"{type(error).__name__}: {first_line(error)}", fatal=True)
        return error

    def _computes(self) -> bool:
        """Whether an op still has an effect.

        After one failed launch torch_npu raises once, and then drops every op while `synchronize` succeeds.
        """
        import torch

        probe = next(self._probes) % 2**20  # never the value that the last probe left in the same memory
        try:
            return bool((torch.tensor([probe], dtype=torch.int32).to(self._address) + 1).cpu()[0] == probe + 1)
        except RuntimeError:
            return False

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
