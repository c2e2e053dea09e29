"""Finds the elements of the inputs that a reference never reads."""

from collections.abc import Iterable

import numpy as np

from tilefuzz.core.formats import Array
from tilefuzz.oracles.tracing.graph import Graph


def read_elements(graph: Graph, results: Iterable[Array]) -> Array:
    """Returns a mask, by id, of the elements that are read, given the ids of the results.

    An element that is masked, or multiplied by zero, is read. One that is only cast or scaled, along with the rest of
    its tensor, and then left behind, is not. For a gradient it is, since autograd multiplies it by a cotangent of 0.
    A step that no result uses at all, such as a recurrence's last update of its state, reads all that it takes.
    """
    is_read = np.zeros(graph.size, bool)
    for ids in (*results, *graph.read_whole, *(assumption.operand.ids for assumption in graph.assumptions)):
        is_read[ids] = True
    for step in reversed(graph.steps):
        is_selective = step.primitive and step.primitive.is_pointwise and not graph.is_differentiated
        is_used = is_read[step.start : step.stop]
        for operand in step.operands:
            if is_selective and is_used.any():
                is_read[np.broadcast_to(operand.ids, step.shape)[is_used.reshape(step.shape)]] = True
            else:
                is_read[operand.ids] = True
    return is_read
