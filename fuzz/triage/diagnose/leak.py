"""Which dead slots a result depends on, found by poisoning fewer and fewer of them."""

import time
from dataclasses import dataclass, replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array, raw
from tilefuzz.fuzz.execute.executor import CALM, Executor, Level, PreparedCase

_MOST_CALLS, _SECONDS = 96, 10.0


@dataclass(frozen=True)
class Leaks:
    slots: dict[str, list[list[int]]]  # for each argument, indices over its leading axes
    is_complete: bool


def find_leaks(executor: Executor, subject: PreparedCase) -> Leaks | None:
    """Raises Unsupported if the target declines the case."""
    calm, clean = executor.observe(subject, CALM), subject.inputs(Level.CALM)
    names = list(subject.dead)
    places = [np.argwhere(subject.dead[name]) for name in names]
    starts = np.cumsum([0, *map(len, places)])

    def among(span: range) -> dict[str, Array]:
        parts = zip(names, places, starts, strict=False)
        return {name: each[max(span.start - start, 0) : max(span.stop - start, 0)] for name, each, start in parts}

    def leaks(span: range, poisoned: Inputs) -> bool:
        inputs = dict(clean)
        for name, indices in among(span).items():
            inputs[name] = clean[name].copy()
            raw(inputs[name])[tuple(indices.T)] = raw(poisoned[name])[tuple(indices.T)]
        return not executor.agree(
            executor.observe(executor.subject(subject.case, inputs), replace(CALM, dead=Level.LOUD)), calm
        )

    everything, deadline, last_call = range(starts[-1]), time.monotonic() + _SECONDS, executor.calls + _MOST_CALLS
    poisoned = next((each for each in map(subject.inputs, (Level.LOUD, Level.MILD)) if leaks(everything, each)), None)
    suspects, found = [everything] if poisoned else [], list[range]()
    while poisoned and suspects and executor.calls < last_call and time.monotonic() < deadline:
        span = suspects.pop()
        if len(span) == 1:
            found.append(span)
            continue
        suspects += [half for half in (span[len(span) // 2 :], span[: len(span) // 2]) if leaks(half, poisoned)]
    slots = {name: [index.tolist() for span in found for index in among(span)[name]] for name in names}
    return Leaks({name: each for name, each in slots.items() if each}, not suspects) if found else None


def leak_text(subject: PreparedCase, leaks: Leaks) -> str:
    op, inputs, rows = subject.judge.op, subject.judge.inputs, []
    for name, (first, *others) in leaks.slots.items():
        axes = op.axes(name, subject.case.optional, inputs[name].ndim)
        row = f"{name}[{', '.join(f'{axis}={at}' for axis, at in zip(axes, first, strict=False))}]"
        if axes[:2] == ["page", "slot"] and len(first) == 2 and "block_table" in inputs:
            row += f", {_place(inputs, inputs[name].shape[1], *first)}"
        rows.append(row + f"; and {'' if leaks.is_complete else 'at least '}{len(others)} more" * bool(others))
    return "\n".join(rows)


def _place(inputs: Inputs, block_size: int, page: int, slot: int) -> str:
    """Where a slot lies in the sequence that comes closest to using it."""
    entries = np.argwhere(inputs["block_table"] == page).tolist()
    if not entries:
        return "in a page that no table entry names"
    lengths = inputs["seq_lens"].tolist()
    seq, entry = min(entries, key=lambda each: abs(each[1] * block_size + slot - lengths[each[0]]))
    position = entry * block_size + slot
    side = "past its length" if position >= lengths[seq] else "which no query may see, though its length is"
    return f"position {position} of sequence {seq}, {side} {lengths[seq]}"
