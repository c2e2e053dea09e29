"""The geometry of the page's charts. Only numbers go into a path."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from tilefuzz.corpus.heat import LIMITS, Heat
from tilefuzz.fuzz.reporting.terminal import duration

LEVELS = ["exact", *(f"≤{limit:g}" for limit in LIMITS[1:-1]), f">{LIMITS[-2]:g}", "NaN or ∞"]
WIDTH, HEIGHT = 300, 90


def cells(rows: Iterable[str]) -> dict[str, str]:
    """Returns, for each character in a grid, one SVG path that covers its cells."""
    paths = defaultdict[str, str](str)
    for y, row in enumerate(rows):
        x = 0
        for character, run in groupby(row):
            length = len(list(run))
            paths[character] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    return dict(paths)


def heat_map(heat: Heat) -> dict[str, Any]:
    rows, cols = len(heat.rows), len(heat.rows[0])
    return {
        "of": heat, "rows": rows, "cols": cols, "paths": cells(heat.rows),
        "width": min(24 * cols, 384), "height": min(24 * rows, 128), "is_pooled": [rows, cols] != heat.shape,
    }  # fmt: skip


def timeline(points: Sequence[Sequence[float]]) -> dict[str, Any] | None:
    if not points or not (points[-1][0] > 0 and points[-1][1] > 0):
        return None
    seconds, cases = points[-1]
    line = " ".join(f"{WIDTH * at / seconds:.1f},{HEIGHT * (1 - done / cases):.1f}" for at, done in [(0, 0), *points])
    return {"line": line, "end": duration(seconds), "cases": f"{cases:,}"}


def margins(counts: Sequence[int]) -> list[dict[str, Any]]:
    step = WIDTH / max(len(counts), 1)
    return [
        {"x": at * step, "width": step - 2, "height": max(HEIGHT * cases / max(counts), 1), "cases": cases}
        for at, cases in enumerate(counts)
        if cases
    ]
