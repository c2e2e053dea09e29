"""A small map of an output's errors, which is saved with its finding."""

import numpy as np

from tilefuzz.corpus.heat import LIMITS, MOST_COLS, MOST_ROWS, Heat
from tilefuzz.fuzz.execute.prepared import CallResult


def heat_of(result: CallResult, output: str) -> Heat | None:
    """Returns a map over the output's two longest axes. Each cell has the worst of the elements behind it."""
    judge, got = result.prepared.judge, result.outcome.outputs.get(output)
    if got is None or not got.size or judge.shape_problem(output, got):
        return None
    if (ratio := judge.ratio(output, got)) is None or ratio.shape != got.shape:  # as for a sample
        return None
    # A leading axis of one gives a vector two axes too.
    axes, levels = ["", *judge.axes(output)], np.searchsorted(LIMITS, ratio)[None]
    by_length = sorted(range(levels.ndim), key=lambda axis: (levels.shape[axis], axis))
    down, across = sorted(by_length[-2:])
    others = tuple(sorted(by_length[:-2]))
    cells = levels.max(others)
    size = cells.shape
    for axis, most in enumerate((MOST_ROWS, MOST_COLS)):
        cells = np.maximum.reduceat(cells, np.arange(0, size[axis], -(-size[axis] // most)), axis)
    folded = [axes[axis] for axis in others if levels.shape[axis] > 1]
    return Heat(output, [axes[down], axes[across]], list(size), folded, ["".join(map(str, row)) for row in cells])
