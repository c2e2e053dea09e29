"""Declares a solution as a target."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilefuzz.core.op import Op
from tilefuzz.targets.declare import target


def declare_solution(path: Path, op: Op, kernel: Callable[..., Any], source: str) -> None:
    """Declares a target that is named after the solution's file. If its `source` has a Triton kernel, one must run."""
    has_triton = bool(re.search(r"^\s*@(\w+\.)?jit\b|^\s*(from|import) (liger_kernel|fla)\b", source, re.MULTILINE))
    kernel.__doc__ = f"the solution in {path.name}"
    target(op.name, name=path.stem, framework="triton" if has_triton and "triton" in source else "torch")(kernel)
