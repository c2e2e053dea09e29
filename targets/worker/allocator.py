"""Tuning the allocator. Memory that a kernel allocates gets a known content, so using it unwritten shows."""

import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_M_PERTURB = -6  # glibc's mallopt: fill every allocation with the complement of the value's low byte
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: 0)
_KEPT_SECONDS = 2.0
_fill: int | None = None
_given_back = time.monotonic()


def keep_freed_memory() -> None:
    """Stops malloc from handing each large array back to the system, only to fault its pages in again."""
    _mallopt(_M_MMAP_THRESHOLD, 2**25)
    _mallopt(_M_TRIM_THRESHOLD, 2**28)


def give_back_now_and_then() -> None:
    """Hands freed memory back every few seconds, or a long run would keep as much as its largest case took."""
    global _given_back
    if time.monotonic() - _given_back >= _KEPT_SECONDS:
        _malloc_trim(0)
        _given_back = time.monotonic()


def cover_numpy() -> None:
    """Makes `np.empty` fill its arrays, since numpy recycles small buffers. Call it before importing a kernel."""
    for name in ("empty", "empty_like"):
        setattr(np, name, _filling(getattr(np, name)))


def _filling(allocate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(allocate)
    def allocate_and_fill(*args: Any, **kwargs: Any) -> Any:
        array = allocate(*args, **kwargs)
        if _fill is not None and type(array) is np.ndarray and not array.dtype.hasobject:
            ctypes.memset(array.ctypes.data, _fill, array.nbytes)
        return array

    return allocate_and_fill


@contextmanager
def filled_with(byte: int | None) -> Iterator[None]:
    """Makes memory that is allocated on the CPU start as this byte. With None it stays untouched until it is used."""
    global _fill
    _fill = byte
    _mallopt(_M_PERTURB, 0 if byte is None else 0x100 | byte ^ 0xFF)  # a value of 0 would mean "off"
    try:
        yield
    finally:
        _fill = None
        _mallopt(_M_PERTURB, 0)


def on_device(byte: int) -> Any:
    """Returns a context in which torch's uninitialised tensors start as this byte, on any device."""
    import torch

    allocators = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}

    class Filling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tensor = function(*args, **(kwargs or {}))
            if torch.compiler.is_compiling():  # it traces this method too, and cannot trace the rest
                return tensor
            if function in allocators and tensor.dtype != torch.bool and tensor.numel():
                span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                tensor.detach().as_strided((span,), (1,)).view(torch.uint8).fill_(byte)
            return tensor

    return Filling()
