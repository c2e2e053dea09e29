"""Keeps a child process from outliving its parent, however that ends."""

import ctypes
import os

_PR_SET_PDEATHSIG = 1


def when_parent_dies(parent: int, signal_number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)
    if os.getppid() != parent:  # it died before the line above took effect
        os.kill(os.getpid(), signal_number)
