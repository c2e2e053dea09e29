"""Finds the decays of recurrences, which chunked kernels compute in another way than their references.

A reference multiplies its state by exp(g) at each step. A chunked kernel sums g over a chunk, and takes exponentials of
the differences of those sums. So each decay has the rounding error of a sum over its chunk.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tilefuzz.core.formats import Array
from tilefuzz.oracles.bounds.interval import magnitude
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.tracing.graph import Graph

_LONGEST_CHUNK = 256
# Two sums, each scaled to base 2, and scans that add in a tree.
_ROUNDINGS = 8


class Decay(NamedTuple):
    """One step of a recurrence.

    Attributes:
        product: the step that multiplies the state.
        exponential: the step that its factor comes from.
        places: the flat positions of the factor in that step's result.
    """

    product: int
    exponential: int
    places: Array

    def exponents(self, graph: Graph) -> Array:
        """Returns the ids of g."""
        return np.asarray(graph.steps[self.exponential].operands[0].ids.take(self.places))


def find_recurrences(graph: Graph) -> list[list[Decay]]:
    """Returns each chain of products of a state with an exponential of the inputs that the state already depends on."""
    if not any(step.primitive and step.primitive.name == "exp" for step in graph.steps):
        return []
    inputs: list[frozenset[str]] = []
    chains: defaultdict[tuple[frozenset[str], tuple[int, ...]], list[Decay]] = defaultdict(list)
    is_recurrent = set()
    for number, step in enumerate(graph.steps):
        of_operands = [frozenset().union(*(inputs[source] for source in operand.sources)) for operand in step.operands]
        inputs.append(frozenset([step.name]) if step.name else frozenset().union(*of_operands))
        if not (step.primitive and step.primitive.name == "multiply"):
            continue
        for factor, own, of_state in zip(step.operands, of_operands, reversed(of_operands), strict=True):
            source = graph.steps[factor.sources[0]] if len(factor.sources) == 1 and factor.ids.all() else None
            if source and source.primitive and source.primitive.name == "exp":
                chains[own, factor.ids.shape].append(Decay(number, factor.sources[0], factor.ids - source.start))
                if own < of_state:
                    is_recurrent.add((own, factor.ids.shape))
    return [chain for key, chain in chains.items() if key in is_recurrent or _starts_from_zero(graph, chain[0])]


def _starts_from_zero(graph: Graph, first: Decay) -> bool:
    """Whether a product is the first step of a recurrence without an initial state. It may be the only step."""
    factors = graph.steps[first.product].operands
    return any(
        not any(graph.steps[source].primitive or graph.steps[source].name for source in factor.sources)
        and not graph.values.take(factor.ids).any()
        for factor in factors
    )


def allow_for_chunks(graph: Graph, recurrences: list[list[Decay]]) -> None:
    """Gives each decay the error that it has in a chunked kernel."""
    for chain in recurrences:
        sums = np.cumsum([magnitude(graph.values.take(decay.exponents(graph))) for decay in chain], 0)
        sums[_LONGEST_CHUNK:] -= sums[:-_LONGEST_CHUNK].copy()
        for decay, total in zip(chain, sums, strict=True):
            step = graph.steps[decay.exponential]
            if not isinstance(step.error, np.ndarray):
                step.error = np.zeros(step.shape)
            exponent = graph.values.take(decay.exponents(graph))
            step.error.put(decay.places, np.exp(exponent + _ROUNDINGS * EPSILON * np.abs(total)) - np.exp(exponent))
