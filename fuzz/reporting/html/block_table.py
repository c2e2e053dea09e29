"""A picture of a paged finding's block table: its pages, and which of their slots are live, dead or leaking."""

from typing import Any

from tilefuzz.core.formats import Array
from tilefuzz.core.ops import find_op
from tilefuzz.corpus.store import Entry, Recipes
from tilefuzz.fuzz.reporting.html.charts import cells

_MOST_SEQUENCES, _MOST_PAGES, _SLOTS_IN_A_ROW, _MOST_SLOTS = 8, 12, 16, 256
_LIVE, _DEAD, _LEAKING = "a", "d", "k"


def block_table(entry: Entry, recipes: Recipes) -> dict[str, Any] | None:
    """Returns the rows of pages to draw, or None if the op has no table. Raises UsageError for damaged inputs."""
    op = find_op(entry.finding.case.op)
    if op.paging is None:
        return None
    inputs = entry.inputs(recipes)
    cache = op.paging.caches[0]
    pool, block_size = inputs[cache].shape[:2]
    dead: Array | None = op.dead(inputs).get(cache)
    leaking = {tuple(slot) for slots in entry.finding.leaks.values() for slot in slots}
    table, lengths = inputs[op.paging.table].tolist(), inputs[op.paging.lengths].tolist()

    def page(number: int) -> dict[str, Any]:
        if not 0 <= number < pool:
            return {"number": number, "paths": {}}
        slots = [
            _LEAKING if (number, slot) in leaking else _DEAD if dead is not None and dead[number, slot] else _LIVE
            for slot in range(block_size)
        ]
        share = -(-block_size // _MOST_SLOTS)  # slots to a cell, of which the most telling shows
        shown = "".join(max(slots[at : at + share]) for at in range(0, block_size, share))
        rows = [shown[at : at + _SLOTS_IN_A_ROW] for at in range(0, len(shown), _SLOTS_IN_A_ROW)]
        return {"number": number, "paths": cells(rows), "rows": len(rows), "cols": len(rows[0])}

    def row(label: str, numbers: list[int], end: int) -> dict[str, Any]:
        """Keeps the pages of a row that leak, and those at its start and at its sequence's end. None is a gap."""
        leaks = {number for number, *_ in leaking}
        wanted = sorted(range(len(numbers)), key=lambda at: (numbers[at] not in leaks, min(at, abs(at - end))))
        kept, pages = sorted(wanted[:_MOST_PAGES]), list[dict[str, Any] | None]()
        for before, at in zip([-1, *kept], [*kept, len(numbers)], strict=True):
            if at > before + 1:
                pages.append(None)
            if at < len(numbers):
                pages.append(page(numbers[at]))
        return {"label": label, "pages": pages}

    telling = sorted(range(len(table)), key=lambda seq: not any(number in table[seq] for number, *_ in leaking))
    rows = [
        row(f"seq {seq}, length {lengths[seq]}", table[seq], lengths[seq] // block_size)
        for seq in sorted(telling[:_MOST_SEQUENCES])
    ]
    if unnamed := sorted({number for number, *_ in leaking} - {number for entries in table for number in entries}):
        rows.append(row("in no table", unnamed, 0))
    return {"rows": rows, "block_size": block_size, "more": len(table) - _MOST_SEQUENCES}
