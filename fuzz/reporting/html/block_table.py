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

    def slot_state(number: int, slot: int) -> str:
        if (number, slot) in leaking:
            return _LEAKING
        return _DEAD if dead is not None and dead[number, slot] else _LIVE

    def page(number: int) -> dict[str, Any]:
        if not 0 <= number < pool:
            return {"number": number, "paths": {}}
        slots = [slot_state(number, slot) for slot in range(block_size)]
        slots_per_cell = -(-block_size // _MOST_SLOTS)  # a cell shows the worst state among its slots
        shown = "".join(max(slots[at : at + slots_per_cell]) for at in range(0, block_size, slots_per_cell))
        rows = [shown[at : at + _SLOTS_IN_A_ROW] for at in range(0, len(shown), _SLOTS_IN_A_ROW)]
        return {"number": number, "paths": cells(rows), "rows": len(rows), "cols": len(rows[0])}

    def row(label: str, numbers: list[int], end: int) -> dict[str, Any]:
        """Returns a row with only the pages that leak, and those near its start and its sequence's end.

        None stands for a gap.
        """
        leaking_pages = {number for number, *_ in leaking}
        by_priority = sorted(
            range(len(numbers)), key=lambda at: (numbers[at] not in leaking_pages, min(at, abs(at - end)))
        )
        kept, pages = sorted(by_priority[:_MOST_PAGES]), list[dict[str, Any] | None]()
        for before, at in zip([-1, *kept], [*kept, len(numbers)], strict=True):
            if at > before + 1:
                pages.append(None)
            if at < len(numbers):
                pages.append(page(numbers[at]))
        return {"label": label, "pages": pages}

    leaking_first = sorted(range(len(table)), key=lambda seq: not any(number in table[seq] for number, *_ in leaking))
    rows = [
        row(f"seq {seq}, length {lengths[seq]}", table[seq], lengths[seq] // block_size)
        for seq in sorted(leaking_first[:_MOST_SEQUENCES])
    ]
    if unlisted := sorted({number for number, *_ in leaking} - {number for entries in table for number in entries}):
        rows.append(row("in no table", unlisted, 0))
    return {"rows": rows, "block_size": block_size, "more": len(table) - _MOST_SEQUENCES}
