"""Lets code that takes a GPU for granted run on the CPU, so that its Triton kernels reach the interpreter.

Tensors stay on the CPU. All code but the frameworks' own is told that they are on a GPU, and that there is one.

Reproducers hold a copy of this file, so it imports nothing from tilefuzz.
"""

import builtins
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib.util import find_spec
from types import FrameType, SimpleNamespace
from typing import Any

# The bytes of shared memory that one block can have, from the CUDA programming guide.
SHARED_MEMORY = {"sm80": 163 * 1024, "sm90": 227 * 1024, "sm100": 227 * 1024}
# The GPU that --compile-for asks for. Wrappers choose their tiles by it, often as they are imported.
_GENERATION = os.environ.get("TILEFUZZ_GPU_GENERATION", "sm80")  # on an A100 every kernel has a plain path
_SHARED = SHARED_MEMORY[_GENERATION]
# It has few multiprocessors, since each costs a program.
_PROPERTIES = SimpleNamespace(
    name="Triton interpreter", major=int(_GENERATION[2:-1]), minor=0, multi_processor_count=4, total_memory=2**36,
    warp_size=32, max_threads_per_multi_processor=2048, regs_per_multiprocessor=65536, shared_memory_per_block=49152,
    shared_memory_per_block_optin=_SHARED, shared_memory_per_multiprocessor=_SHARED + 1024, L2_cache_size=40 * 2**20,
)  # fmt: skip
_TRITON_PROPERTIES = {"multiprocessor_count": 4, "max_shared_mem": _SHARED, "max_num_regs": 65536, "warpSize": 32}


def _is_framework(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "triton", "tilefuzz", "importlib")


def _is_user(frame: FrameType) -> bool:
    return not _is_framework(frame) and "-packages/" not in frame.f_code.co_filename


@contextlib.contextmanager
def pretending_for_triton() -> Iterator[None]:
    """Begins the pretence if code inside the block imports Triton. What else it imports is left undisturbed."""
    real_import = builtins.__import__

    def watching(name: str, *args: Any, **kwargs: Any) -> Any:
        module = real_import(name, *args, **kwargs)
        if name.partition(".")[0] == "triton" and not _is_framework(sys._getframe(1)) and find_spec("torch"):
            builtins.__import__ = real_import
            pretend_to_have_a_gpu()
        return module

    builtins.__import__ = watching
    try:
        yield
    finally:
        builtins.__import__ = real_import


@cache
def pretend_to_have_a_gpu() -> None:
    """Begins the pretence, for the rest of the process, unless there is a real GPU."""
    import torch

    if torch.cuda.is_available():
        return
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    _replace(
        torch.cuda, is_available=lambda: True, device_count=lambda: 1, is_bf16_supported=lambda *_, **__: True,
        get_device_capability=lambda *_, **__: (_PROPERTIES.major, _PROPERTIES.minor),
        get_device_properties=lambda *_, **__: _PROPERTIES, get_device_name=lambda *_, **__: _PROPERTIES.name,
        current_device=lambda: 0, current_stream=lambda *_, **__: stream, synchronize=lambda *_, **__: None,
        set_device=lambda *_: None,
    )  # fmt: skip
    for context in (torch.cuda.device, torch.accelerator.device_index):
        for method in ("__init__", "__enter__", "__exit__"):
            setattr(context, method, lambda *_, **__: None)
    mode = _tensor_mode()
    mode.__enter__()
    _keep_in_backward_passes(mode)
    if find_spec("triton"):
        _stand_in_for_the_driver()


def _replace(owner: Any, **stand_ins: Callable[..., Any]) -> None:
    """Replaces functions of a module with stand-ins, for every caller but the frameworks."""

    def choosing(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(real)(
            lambda *args, **kwargs: (real if _is_framework(sys._getframe(1)) else stand_in)(*args, **kwargs)
        )

    for name, stand_in in stand_ins.items():
        setattr(owner, name, choosing(getattr(owner, name), stand_in))


def _tensor_mode() -> Any:
    import torch

    gpu = torch.device("cuda", 0)

    def on_cpu(value: Any) -> Any:
        is_gpu = (
            value.type == "cuda"
            if isinstance(value, torch.device)
            else isinstance(value, str) and value.startswith("cuda")
        )
        return "cpu" if is_gpu else value

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = func.__name__
            if name == "__get__":
                attribute, caller = getattr(func.__self__, "__name__", ""), sys._getframe(1)
                if attribute in ("is_cuda", "is_cpu", "device") and not _is_framework(caller) and not args[0].is_meta:
                    return gpu if attribute == "device" else attribute == "is_cuda"
            elif name in ("cuda", "pin_memory"):
                return args[0]
            elif name in ("to", "_parse_to"):
                args = tuple(map(on_cpu, args))
            if kwargs and "device" in kwargs:
                kwargs = kwargs | {"device": "cpu" if isinstance(kwargs["device"], int) else on_cpu(kwargs["device"])}
            return func(*args, **kwargs or {})

    return OnCpu()


def _keep_in_backward_passes(mode: Any) -> None:
    """Enters the mode for each custom backward function. torch leaves it for the length of `autograd.grad`."""
    import torch

    node: Any = torch.autograd.function.BackwardCFunction
    real_apply = node.apply

    def apply(*args: Any) -> Any:
        with mode:
            return real_apply(*args)

    node.apply = apply


def _stand_in_for_the_driver() -> None:
    """Answers the questions that Triton's tutorials, and the kernels that follow them, ask of its driver.

    Installed libraries get the real one, whose error tells them not to tune for a GPU.
    """
    import torch
    from triton.runtime import driver

    stand_in = SimpleNamespace(
        get_active_torch_device=lambda: torch.device("cuda", 0),
        get_current_device=lambda: 0,
        get_current_target=lambda: SimpleNamespace(backend="cuda", arch=10 * _PROPERTIES.major, warp_size=32),
        utils=SimpleNamespace(get_device_properties=lambda _: _TRITON_PROPERTIES),
    )
    if isinstance(real := getattr(type(driver), "active", None), property):
        type(driver).active = property(lambda self: stand_in if _is_user(sys._getframe(1)) else real.__get__(self))
