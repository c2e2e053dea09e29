"""References in numpy, which are followed through numpy's dispatch protocols."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.oracles.tracing.frontends import Typed, map_results
from tilefuzz.oracles.tracing.frontends.numpy.array import TracedArray
from tilefuzz.oracles.tracing.frontends.numpy.functions import made_by
from tilefuzz.oracles.tracing.graph import Graph
from tilefuzz.oracles.tracing.traced import is_float

# numpy does not dispatch these on their arguments, yet a reference assigns to what they make.
_UNDISPATCHED = ("zeros", "ones", "full", "empty", "array", "asarray", "ascontiguousarray", "asanyarray")


def trace(
    graph: Graph, reference: Callable[..., Any], inputs: Inputs, tensors: Mapping[str, Typed]
) -> tuple[Any, Mapping[str, Typed]]:
    # Indices stay ordinary arrays, so that anything can be done with them.
    arrays = {
        name: TracedArray.of(traced, dtype) if is_float(dtype) or dtype == "int8" else inputs[name].copy()
        for name, (traced, dtype) in tensors.items()
    }
    with _making_traced_arrays(graph):
        returned = reference(**inputs | arrays)

    def typed(result: Any) -> Any:
        is_array = isinstance(result, TracedArray | np.ndarray | np.generic)
        return TracedArray.lifted(graph, result).typed if is_array else result

    def is_unchanged(name: str) -> bool:
        return isinstance(arrays[name], np.ndarray) and np.array_equal(arrays[name], inputs[name])

    return map_results(typed, returned), {
        name: tensors[name] if is_unchanged(name) else typed(arrays[name]) for name in arrays
    }


def run(reference: Callable[..., Any], inputs: Inputs) -> tuple[Any, Inputs]:
    arguments = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
    with np.errstate(all="ignore"):
        return reference(**arguments), arguments


@contextmanager
def _making_traced_arrays(graph: Graph) -> Iterator[None]:
    """Makes numpy's constructors give the reference traced arrays of floats. Libraries still get ordinary ones."""

    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(
            ("numpy.", "ml_dtypes", "tilefuzz.core", "tilefuzz.oracles.tracing", "tilefuzz.oracles.bounds")
        ):
            return original(*args, **kwargs)
        return made_by(graph, original, args, kwargs)

    originals = {name: getattr(np, name) for name in _UNDISPATCHED}
    vars(np).update({name: wraps(original)(partial(make, original)) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(np).update(originals)
