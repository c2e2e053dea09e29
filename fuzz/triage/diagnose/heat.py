"""A small map of a result's errors, which is saved with its finding."""

import numpy as np

from tilefuzz.corpus.heat import LIMITS, MOST_COLS, MOST_ROWS, Heat
from tilefuzz.fuzz.execute.executor import CallResult


def heat_of(seen: CallResult) -> Heat | None:
    """Of the first wrong output, over its two longest axes. Each cell has the worst of the elements behind it."""
    judge, outputs = seen.subject.judge, seen.outcome.outputs
    name = seen.failure.place if seen.failure and seen.failure.place in outputs else next(iter(outputs), None)
    if name is None or not outputs[name].size or judge.misshapen(name, outputs[name]):
        return None
    if (ratio := judge.ratio(name, outputs[name])) is None:
        return None
    axes = ["", *judge.op.axes(name, judge.optional)]
    levels = np.searchsorted(LIMITS, ratio)[None]
    down, across = sorted(sorted(range(levels.ndim), key=lambda at: (levels.shape[at], at))[-2:])
    others = tuple(at for at in range(levels.ndim) if at not in (down, across))
    cells = levels.max(others)
    size = cells.shape
    for axis, most in enumerate((MOST_ROWS, MOST_COLS)):
        cells = np.maximum.reduceat(cells, np.arange(0, size[axis], -(-size[axis] // most)), axis)
    folded = [axes[at] for at in others if levels.shape[at] > 1]
    return Heat(name, [axes[down], axes[across]], list(size), folded, ["".join(map(str, row)) for row in cells])
