"""Finds the dead slots on which an output depends, by poisoning fewer and fewer of them."""

import time
from dataclasses import dataclass

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array, raw
from tilefuzz.fuzz.execute.checks import DEAD
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import ZEROED, Fill, PreparedCase

_MOST_CALLS, _SECONDS = 96, 10.0


@dataclass(frozen=True)
class Leaks:
    slots: dict[str, list[list[int]]]  # for each argument, indices over its leading axes
    is_complete: bool


def find_leaks(executor: Executor, prepared: PreparedCase, output: str) -> Leaks | None:
    """Bisects the dead slots of all arguments, numbered end to end. Raises Unsupported if the target declines."""
    zeroed, clean = executor.call(prepared, ZEROED), prepared.inputs(Fill.ZERO)
    dead_slots = {name: np.argwhere(mask) for name, mask in prepared.dead.items()}
    starts = np.cumsum([0, *map(len, dead_slots.values())])

    def slots_in(span: range) -> dict[str, Array]:
        return {
            name: slots[max(span.start - start, 0) : max(span.stop - start, 0)]
            for (name, slots), start in zip(dead_slots.items(), starts, strict=False)
        }

    def leaks(span: range, filled: Inputs) -> bool:
        inputs = dict(clean)
        for name, slots in slots_in(span).items():
            inputs[name] = clean[name].copy()
            raw(inputs[name])[tuple(slots.T)] = raw(filled[name])[tuple(slots.T)]
        result = executor.call(executor.prepare(prepared.case, inputs), DEAD.fill(Fill.POISON))
        return not executor.agree(result, zeroed, output)

    everything = range(starts[-1])
    deadline, last_call = time.monotonic() + _SECONDS, executor.times.calls + _MOST_CALLS
    fillings = map(prepared.inputs, (Fill.POISON, Fill.FINITE))
    filled = next((inputs for inputs in fillings if leaks(everything, inputs)), None)
    if filled is None:
        return None
    suspects, found = [everything], list[range]()
    while suspects and executor.times.calls < last_call and time.monotonic() < deadline:
        span = suspects.pop()
        if len(span) == 1:
            found.append(span)
        else:
            suspects += [half for half in (span[len(span) // 2 :], span[: len(span) // 2]) if leaks(half, filled)]
    leaking = {name: [slot.tolist() for span in found for slot in slots_in(span)[name]] for name in dead_slots}
    return Leaks({name: slots for name, slots in leaking.items() if slots}, not suspects) if found else None


def leak_text(prepared: PreparedCase, leaks: Leaks) -> str:
    """Returns a line for each argument that leaks, with its first slot."""
    op, inputs, lines = prepared.op, prepared.judge.inputs, []
    for name, (first, *others) in leaks.slots.items():
        axes = op.axes(name, prepared.case.optional, inputs[name].ndim)
        line = f"{name}[{', '.join(f'{axis}={index}' for axis, index in zip(axes, first, strict=False))}]"
        if op.paging and name in op.paging.caches:
            table, lengths = inputs[op.paging.table], inputs[op.paging.lengths]
            line += f", {_position_text(table, lengths.tolist(), inputs[name].shape[1], *first)}"
        if others:
            line += f"; and {'' if leaks.is_complete else 'at least '}{len(others)} more"
        lines.append(line)
    return "\n".join(lines)


def _position_text(table: Array, lengths: list[int], page_size: int, page: int, slot: int) -> str:
    """Says where a slot lies in the sequence that comes closest to using it."""
    entries = np.argwhere(table == page).tolist()
    if not entries:
        return "in a page that no table entry names"
    positions = [(sequence, column * page_size + slot) for sequence, column in entries]
    sequence, position = min(positions, key=lambda place: abs(place[1] - lengths[place[0]]))
    side = "past its length" if position >= lengths[sequence] else "which no query may see, though its length is"
    return f"position {position} of sequence {sequence}, {side} {lengths[sequence]}"
