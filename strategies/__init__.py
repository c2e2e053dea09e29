"""What to try: Hypothesis strategies that draw cases, and the tensors that a case stands for."""

import importlib
from typing import TYPE_CHECKING, Any

from tilefuzz.core.case import Case
from tilefuzz.strategies.inputs import materialise

if TYPE_CHECKING:
    from tilefuzz.strategies.parts import block_tables, dtypes, seq_lens, sizes
    from tilefuzz.strategies.sampling.cases import cases

__all__ = ["Case", "block_tables", "cases", "dtypes", "materialise", "seq_lens", "sizes"]


def __getattr__(name: str) -> Any:
    """Imports Hypothesis only once a strategy is used. The hosts of a user's op need just its inputs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'sampling.cases' if name == 'cases' else 'parts'}"), name)


def __dir__() -> list[str]:
    return __all__
