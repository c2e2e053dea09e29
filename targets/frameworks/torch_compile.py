"""Runs a kernel under torch.compile on request. Reproducers contain this file, so it imports nothing of tilefuzz's."""

import functools
from collections.abc import Callable
from typing import Any

# Past its own limit, which is 8, torch would fall back to eager mode without a word.
_MOST_COMPILATIONS = 2**20


def with_torch_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that also takes "torch.compile", which says whether to run it compiled."""

    @functools.cache
    def compiled() -> Callable[..., Any]:
        import torch._dynamo

        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _MOST_COMPILATIONS
        return torch.compile(function, dynamic=True)

    def call(**arguments: Any) -> Any:
        return (compiled() if arguments.pop("torch.compile", False) else function)(**arguments)

    return call
