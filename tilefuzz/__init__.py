"""tilefuzz finds the inputs on which an accelerator kernel is wrong, and hands back the smallest one."""

import importlib
from typing import TYPE_CHECKING, Any

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.precision import Precision
from tilefuzz.targets import target

if TYPE_CHECKING:
    from tilefuzz import oracles, pallas, strategies
    from tilefuzz.fuzz.programs import command

__version__ = "0.1.0"
__all__ = ["Precision", "Unsupported", "UsageError", "command", "oracles", "pallas", "strategies", "target"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a kernel file does not pay for importing Hypothesis.
    if name == "command":
        return importlib.import_module("tilefuzz.fuzz.programs").command
    if name in ("oracles", "pallas", "strategies"):
        return importlib.import_module(f"tilefuzz.{name}")
    raise AttributeError(f"module 'tilefuzz' has no attribute {name!r}")
