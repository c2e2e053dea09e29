"""Files that lie in memory and have no name, so that a killed run leaves nothing behind."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memory_file(label: str) -> int:
    """Returns the descriptor of a new one. It asks libc, since conda's and uv's Pythons lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
