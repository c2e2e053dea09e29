"""A map of error over bound, as case.json holds it."""

import sys
from dataclasses import dataclass
from typing import Any

# A cell's digit is the number of these that its error over bound exceeds. Only an infinite ratio exceeds the last.
LIMITS = (0.0, 0.5, 1.0, 4.0, 32.0, 1000.0, sys.float_info.max)
MOST_ROWS, MOST_COLS = 16, 64


@dataclass(frozen=True)
class Heat:
    output: str
    axes: list[str]  # down and across
    shape: list[int]  # their sizes. Neighbouring elements share a cell if there are too many
    folded: list[str]  # the other axes that have more than one element
    rows: list[str]  # a digit for each cell

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Heat":
        (down, across), (height, width), rows = record["axes"], record["shape"], list(record["rows"])
        digits = set(map(str, range(len(LIMITS) + 1)))
        fits = 0 < len(rows) <= MOST_ROWS and 0 < len(rows[0]) <= MOST_COLS
        if not fits or not all(len(row) == len(rows[0]) and set(row) <= digits for row in rows):
            raise ValueError("its heat map is not a table of digits")
        names = list(map(str, record["folded"]))
        return Heat(str(record["output"]), [str(down), str(across)], [int(height), int(width)], names, rows)
