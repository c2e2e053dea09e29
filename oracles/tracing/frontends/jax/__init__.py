"""References in JAX, which are followed through their jaxpr."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.oracles.tracing.frontends import Typed, map_results
from tilefuzz.oracles.tracing.frontends.jax.interpreter import evaluate
from tilefuzz.oracles.tracing.graph import CannotBound, Graph
from tilefuzz.oracles.tracing.places import place_of
from tilefuzz.oracles.tracing.traced import is_float

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError, jax.errors.TracerArrayConversionError,
    jax.errors.NonConcreteBooleanIndexError, IndexError, TypeError,
)  # fmt: skip


def trace(
    graph: Graph, reference: Callable[..., Any], inputs: Inputs, tensors: Mapping[str, Typed]
) -> tuple[Any, Mapping[str, Typed]]:
    floats = [name for name, tensor in tensors.items() if is_float(tensor.dtype)]
    try:
        return _traced(graph, reference, inputs, tensors), tensors
    except _NEEDS_VALUES:
        pass
    # It loops or slices by its lengths in Python, so it gets those as values.
    try:
        with jax.ensure_compile_time_eval():
            values = {name: jax.numpy.asarray(inputs[name]) for name in tensors if name not in floats}
            return _traced(graph, reference, inputs | values, {name: tensors[name] for name in floats}), tensors
    except _NEEDS_VALUES[:4] as error:
        raise CannotBound("a float that Python or numpy reads", "it has no value in a jaxpr", place_of(error)) from None


def _traced(graph: Graph, reference: Callable[..., Any], inputs: Inputs, tensors: Mapping[str, Typed]) -> Any:
    structures = []

    def flat_reference(*arrays: Any) -> list[Any]:
        leaves: list[Any] = []

        def numbered(result: Any) -> Any:
            leaves.extend([result] if hasattr(result, "dtype") else [])
            return len(leaves) - 1 if hasattr(result, "dtype") else None

        structures.append(map_results(numbered, reference(**inputs | dict(zip(tensors, arrays, strict=True)))))
        return leaves

    closed = jax.make_jaxpr(flat_reference)(*(inputs[name] for name in tensors))
    results = evaluate(graph, closed, [tensor.traced for tensor in tensors.values()])
    typed = [Typed(result, aval.dtype.name) for result, aval in zip(results, closed.out_avals, strict=True)]
    return map_results(lambda number: None if number is None else typed[number], structures[0])


def run(reference: Callable[..., Any], inputs: Inputs) -> tuple[Any, Inputs]:
    arguments = {
        name: jax.device_put(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()
    }
    return reference(**arguments), arguments
