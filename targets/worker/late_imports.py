"""Modules that a kernel imports only when it is called. The host imports them too, so that later workers need not."""

import contextlib
import importlib
import os
import sys
from pathlib import Path

from tilefuzz.targets.devices import SCRATCH

# A call that is quicker than this has imported nothing that is worth keeping.
SLOW_CALL_SECONDS = 1.0


def _list_file() -> Path:
    return Path(os.environ[SCRATCH], "late-imports.txt")


def record(known: set[str]) -> None:
    """In a worker, writes down the modules that are not among the `known` ones, and adds them to those."""
    if new := [name for name in list(sys.modules) if name not in known]:
        known.update(new)
        with contextlib.suppress(OSError), _list_file().open("a", encoding="utf-8") as file:
            file.write("\n".join(new) + "\n")


def import_recorded() -> None:
    """In a host, imports what its workers have written down."""
    with contextlib.suppress(OSError):
        names = _list_file().read_text(encoding="utf-8").split()
        _list_file().unlink()
        for name in names:
            with contextlib.suppress(Exception):  # such as a module that the kernel made, and did not import
                importlib.import_module(name)
