"""Unmaps the pages next to a call's tensors, and says which library's code runs into one."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import signal
from collections.abc import Callable, Iterator

from tilefuzz.core.formats import Array
from tilefuzz.targets.worker.arena import PROT_NONE, TensorSlot, protect

_LIBC = ctypes.CDLL(None)
_MOST_FRAMES = 64
_SIZE_OF_SIGACTION = 256  # at least
# Where the frame that delivers a signal lies, and memcpy, which only does as it is told.
_SYSTEM = ("libc.so", "libc-", "linux-vdso")


@contextlib.contextmanager
def unmapped(memory: Array, slots: list[TensorSlot], on_fault: Callable[[str], None]) -> Iterator[None]:
    """Unmaps each slot's pages within the block.

    A segfault there ends the process, once `on_fault` has been given the file name of the code that faulted.
    """
    pages = [slot.unmapped for slot in slots if slot.unmapped]
    if not pages:
        yield
        return

    def handle(_: int) -> None:
        try:
            faulthandler.dump_traceback(all_threads=False)
            on_fault(_faulting_library())
        finally:
            os._exit(1)

    _return_addresses()  # the first call loads a library, which a signal handler must not do
    handler, usual = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle), ctypes.create_string_buffer(_SIZE_OF_SIGACTION)
    _LIBC.sigaction(signal.SIGSEGV, None, usual)
    _LIBC.signal(signal.SIGSEGV, handler)
    for start, stop in pages:
        protect(memory, start, stop, PROT_NONE)
    try:
        yield
    finally:
        for start, stop in pages:
            protect(memory, start, stop, mmap.PROT_READ | mmap.PROT_WRITE)
        _LIBC.sigaction(signal.SIGSEGV, usual, None)


def _return_addresses() -> list[int]:
    frames = (ctypes.c_void_p * _MOST_FRAMES)()
    return [address or 0 for address in frames[: _LIBC.backtrace(frames, _MOST_FRAMES)]]


def _faulting_library() -> str:
    """Returns the file of the first frame behind a signal handler's own, or "" for code that was made at run time."""
    is_past_the_handler = False
    for address in _return_addresses():
        symbol = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the file
        _LIBC.dladdr(ctypes.c_void_p(address), symbol)
        name = os.path.basename(os.fsdecode(symbol[0] or b""))
        if name.startswith(_SYSTEM):
            is_past_the_handler = True
        elif is_past_the_handler:
            return name
    return ""
