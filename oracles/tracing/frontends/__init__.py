"""Runs a reference in each framework, and records it in a graph.

Each front end has `trace(graph, reference, inputs, traced)` and `run(reference, inputs)`, which runs it untraced.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, cast

from tilefuzz.core.case import Inputs
from tilefuzz.oracles.tracing.graph import Graph
from tilefuzz.oracles.tracing.traced import Traced

FRONT_ENDS = ("torch", "numpy", "jax")


class Typed(NamedTuple):
    """A tensor as it leaves a front end."""

    traced: Traced
    dtype: str


class FrontEnd(Protocol):
    def trace(
        self, graph: Graph, reference: Callable[..., Any], inputs: Inputs, tensors: Mapping[str, Typed]
    ) -> tuple[Any, Mapping[str, Typed]]:
        """Returns what the reference returned, with each tensor as a `Typed`, and its tensors as it left them."""

    def run(self, reference: Callable[..., Any], inputs: Inputs) -> tuple[Any, Inputs]:
        """Calls the reference on ordinary arrays. Returns what it returned, and its arguments as it left them."""


def front_end(name: str) -> FrontEnd:
    return cast(FrontEnd, importlib.import_module(f"{__name__}.{name}"))


def map_results(function: Callable[[Any], Any], returned: Any) -> Any:
    """Applies a function to one result, or to each in a tuple or a dict. A named tuple becomes a dict."""
    if isinstance(returned, Mapping):
        return {name: function(result) for name, result in returned.items()}
    if isinstance(returned, tuple | list):
        results = tuple(map(function, returned))
        return dict(zip(returned._fields, results, strict=True)) if hasattr(returned, "_fields") else results
    return function(returned)
