"""An "npu" device in pure Python: every tensor on it wraps a CPU tensor with memory of its own.

torch's Python backends have no current device, so `t.to("npu")` means npu:0 even after set_device(1).
"""

import os
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

# With AVX-512, oneDNN's gelu turns +inf into NaN. That is the CPU's fault, and the stand-in must be sound.
torch.backends.mkldnn.enabled = False

aten = torch.ops.aten
DEVICE_COUNT = 2
# The only ops that may take tensors from two devices; torch also lets indices stay on the CPU.
_COPIES = (aten.copy_, aten._copy_from)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_state = types.SimpleNamespace(current=0, errors=[], fatal=None, writes=[], has_stopped=False)


def chip():
    return os.environ.get("STANDIN_CHIP", "Ascend910B1")


def queue_error(message, fatal=False):
    """Make the next synchronize() raise; after a fatal error so does everything else, for good."""
    _state.errors.append((message, fatal))


def fail_in_the_queue(error):
    """Raise once, as the real task queue does. From then on every op is dropped, and synchronize() succeeds."""
    _state.has_stopped = True
    raise error


def pending_write(tensor, values):
    """Write `values` into `tensor` at the next synchronize(), like a kernel that is still running."""
    values = values.memory if isinstance(values, NpuTensor) else torch.as_tensor(values)
    _state.writes.append((tensor.memory, values.clone()))


def _require_alive():
    if _state.fatal is not None:
        raise RuntimeError(_state.fatal)


def _index(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "npu":
            raise ValueError(f"expected an npu device, got {device}")
        device = device.index
    index = _state.current if device is None else device
    if not 0 <= index < DEVICE_COUNT:
        raise RuntimeError(f"there is no npu:{index}; the device count is {DEVICE_COUNT}")
    return index


def _set_device(device):
    _state.current = _index(device)


def _synchronize(device=None):
    _index(device)
    _require_alive()
    while _state.writes:
        memory, values = _state.writes.pop(0)
        memory.copy_(values)
    if _state.errors:
        message, fatal = _state.errors.pop(0)
        if fatal:
            _state.fatal = message
        raise RuntimeError(message)


def _get_device_name(device=None):
    _index(device)
    return chip()


class NpuTensor(torch.Tensor):
    """Mirrors the shape, strides and offset of `memory`, so views alias exactly as CPU views do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory, device):
        with torch.inference_mode(memory.is_inference()):  # A view is of its base's kind, whatever the mode.
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                memory.shape,
                strides=memory.stride(),
                storage_offset=memory.storage_offset(),
                dtype=memory.dtype,
                device=torch.device("npu", _index(device)),
            )
        self.memory = memory
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        _require_alive()
        kwargs = kwargs or {}
        if func.namespace == "npu":
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), *args, **kwargs)
        if func.overloadpacket is aten.to:  # Arrives whole in inference mode, and would hand out `memory` itself.
            return func.decompose(*args, **kwargs)
        return _run(func, *args, **kwargs)

    def __repr__(self):
        return f"{repr(self.memory)[:-1]}, device='{self.device}')"

    def data_ptr(self):
        return self.memory.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"a tensor on {self.device} has no numpy view; call .cpu() first")
        return self.cpu().numpy(force=True)


def _common_device(func, args, kwargs):
    """The npu that an op runs on, or None for a factory."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if func.overloadpacket in _INDEXING:
        tensors = [t for t in tensors if t.is_npu or not any(t is index for index in args[1])]
    # A CPU scalar may be read, but not written.
    written = [kwargs.get("out"), args[0] if func._schema.name.endswith("_") else None]
    devices = {t.device for t in tensors if t.is_npu or t.dim() or any(t is target for target in written)}
    if len(devices) > 1 and func.overloadpacket not in _COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {sorted(map(str, devices))}")
    return next((t.device for t in tensors if t.is_npu), None)


def _run(func, *args, **kwargs):
    _require_alive()
    device = _common_device(func, args, kwargs)
    if func is aten.gelu.default and not chip().startswith("Ascend950"):  # it ignores `approximate` there
        kwargs["approximate"] = "tanh"
    if _state.has_stopped and device and not func.is_view and func.overloadpacket not in (*_COPIES, aten._to_copy):
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        _state.has_stopped = False
        result = _run(func, *args, **kwargs)  # only for its shape
        _state.has_stopped = True
        return tree_map_only(NpuTensor, lambda t: NpuTensor(torch.zeros_like(t.memory), t.device), result)
    if func is aten.rsqrt.default:  # The CPU kernel rounds twice in its scalar tail, which is no trait of an NPU.
        return NpuTensor(args[0].memory.double().rsqrt().to(args[0].dtype), device)
    if kwargs.get("device") is not None:
        device = kwargs["device"]
        if device.type == "npu":
            kwargs["device"] = torch.device("cpu")
    given = {}

    def unwrap(tensor):
        memory = tensor.memory if isinstance(tensor, NpuTensor) else tensor
        given[id(memory)] = tensor
        return memory

    def wrap(memory):
        if not func._schema.is_mutable or id(memory) not in given:
            return NpuTensor(memory, device) if device.type == "npu" else memory
        tensor = given[id(memory)]
        if _geometry(tensor) != _geometry(memory):  # resize_, t_, an out= argument and the like
            tensor.data = NpuTensor(memory, tensor.device)
        return tensor

    args, kwargs = tree_map_only(torch.Tensor, unwrap, (args, kwargs))
    return tree_map_only(torch.Tensor, wrap, func(*args, **kwargs))


def _geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _copy_from(source, target, non_blocking=False):
    return _run(aten.copy_.default, target, source)


npu = types.ModuleType("torch.npu")
vars(npu).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: DEVICE_COUNT,
    current_device=lambda: _state.current,
    set_device=_set_device,
    synchronize=_synchronize,
    empty_cache=lambda: None,
    get_device_name=_get_device_name,
    config=types.SimpleNamespace(allow_internal_format=False),
    # torch.manual_seed looks for these two; random ops use the CPU's generator.
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
)
_setup_privateuseone_for_python_backend("npu", npu)

# These reach the backend without passing __torch_dispatch__: factories have no tensor argument, and
# torch.tensor() turns Python dispatch off while it copies.
_library = torch.library.Library("aten", "IMPL", "PrivateUse1")
_library.impl("empty.memory_format", lambda *args, **kwargs: _run(aten.empty.memory_format, *args, **kwargs))
_library.impl("empty_strided", lambda *args, **kwargs: _run(aten.empty_strided.default, *args, **kwargs))
_library.impl("_copy_from", _copy_from)
