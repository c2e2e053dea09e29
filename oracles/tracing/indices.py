"""Results that are the indices of the largest elements, which are judged by whether they are valid."""

import numpy as np

from tilefuzz.oracles.selection import Ranking
from tilefuzz.oracles.tracing.graph import Operand
from tilefuzz.oracles.tracing.worst_case import WorstCase


def ranking_of(worst_case: WorstCase, result: Operand, *, is_ordered: bool) -> Ranking | None:
    """Returns the valid answers, if a result holds the first or the last places of a ranking and nothing else.

    With `is_ordered` even a top-k must keep its order, as when its values are returned beside it.
    """
    if len(result.sources) != 1 or not result.ids.all():
        return None
    step = worst_case.graph.steps[result.sources[0]]
    if step.primitive is None or not step.primitive.name.endswith("ranking"):
        return None
    scores = worst_case.calculator.as_score(worst_case.read(step.operands[0]))
    value, error = (array.reshape(-1, array.shape[-1]) for array in (scores.value, scores.error))
    rows, places = np.divmod(np.atleast_1d(result.ids) - step.start, step.shape[-1])
    if places.min() and step.shape[-1] == value.shape[-1]:  # the end of an ascending sort
        value, places = -value, step.shape[-1] - 1 - places
    k = int(places.max()) + 1
    positions = rows * k + places
    if not np.array_equal(np.sort(positions, None), np.arange(len(value) * k)):
        return None
    is_ordered = is_ordered or step.primitive.name == "ordered_ranking"
    return Ranking(value, error, np.ones(value.shape, bool), np.zeros(value.shape, bool), k, positions, is_ordered)
