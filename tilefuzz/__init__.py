"""tilefuzz finds the inputs on which an accelerator kernel is wrong, and hands back the smallest one."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilefuzz import oracles, pallas, strategies
    from tilefuzz.core.errors import Unsupported, UsageError
    from tilefuzz.core.precision import Precision
    from tilefuzz.core.tensor import BlockTable, Lengths, Offsets, Size, Tensor
    from tilefuzz.fuzz.api import run
    from tilefuzz.fuzz.smoke import smoke
    from tilefuzz.fuzz.user_ops import backward, custom_op, op
    from tilefuzz.fuzz.user_ops.examples import from_example
    from tilefuzz.fuzz.user_ops.programs import command
    from tilefuzz.targets import target

__version__ = "0.1.0"
__all__ = [
    "BlockTable", "Lengths", "Offsets", "Precision", "Size", "Tensor", "Unsupported", "UsageError", "backward",
    "command",
    "custom_op", "from_example", "op", "oracles", "pallas", "run", "smoke", "strategies", "target",
]  # fmt: skip

# Loaded on first use. A kernel file then does not pay for Hypothesis, nor every run of pytest for numpy.
_HOMES = {
    "Precision": "core.precision", "Unsupported": "core.errors", "UsageError": "core.errors",
    "command": "fuzz.user_ops.programs", "run": "fuzz.api", "smoke": "fuzz.smoke", "target": "targets",
    "from_example": "fuzz.user_ops.examples",
    **dict.fromkeys(("BlockTable", "Lengths", "Offsets", "Size", "Tensor"), "core.tensor"),
    **dict.fromkeys(("backward", "custom_op", "op"), "fuzz.user_ops"),
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"tilefuzz.{_HOMES[name]}"), name)
    if name in (*__all__, "targets"):
        return importlib.import_module(f"tilefuzz.{name}")
    raise AttributeError(f"module 'tilefuzz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
