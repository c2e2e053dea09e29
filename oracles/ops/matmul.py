"""Oracles for the grouped matrix products: each scales its operands, and hands one group at a time on."""

from collections.abc import Mapping

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import E8M0, Array, decoded
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops.matmul import group_spans, mx_places
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.dot import scaled_product
from tilefuzz.oracles.expected import Expected


def _store(into: Expected, at: int | slice, part: Expected) -> None:
    for destination, array in zip(into.arrays, part.arrays, strict=True):
        destination[at] = array


def grouped(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    x, w, sizes = inputs["x"], inputs["w"], inputs["group_sizes"].astype(np.int64)
    x_scale = decoded(inputs.get("x_scale", np.ones(len(x))))[:, None]
    w_scale = decoded(inputs.get("w_scale", np.ones((len(w), 1))))
    out, ends = Expected.zeros((len(x), w.shape[2])), np.cumsum(sizes)
    for group in np.flatnonzero(sizes):
        rows = slice(ends[group] - sizes[group], ends[group])
        _store(
            out, rows, scaled_product(decoded(x[rows]), x_scale[rows], decoded(w[group]), w_scale[group], arithmetic)
        )
    return {"out": out}


def add_quant(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    y = decoded(inputs["y"])
    is_mx = inputs["x1_scale"].ndim == 3
    # Frameworks without an e8m0 dtype hold its codes as uint8.
    x1_scale, x2_scale = (
        decoded(scale.view(E8M0.dtype) if is_mx and scale.dtype == np.uint8 else scale)
        for scale in (inputs["x1_scale"], inputs["x2_scale"])
    )
    out = Expected(y.copy(), np.zeros_like(y), np.abs(y))
    for group, (start, end) in enumerate(zip(*group_spans(inputs), strict=True)):
        if start == end:
            continue
        row, half = mx_places(group, start, end)
        left, right = (x1_scale[:, row, half], x2_scale[row, :, half]) if is_mx else (x1_scale[group], x2_scale[group])
        x1, x2 = inputs["x1"][:, start:end], inputs["x2"][start:end]
        _store(out, group, scaled_product(decoded(x1), left, decoded(x2), right, arithmetic, y[group]))
    return {"out": out}


def sampled(inputs: Inputs, part: Inputs, sample: Mapping[str, Array]) -> Inputs:
    """Counts the rows of a sample in each group."""
    ends = sample["m"].searchsorted(np.cumsum(inputs["group_sizes"]))
    return {"group_sizes": np.diff(ends, prepend=0)}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    return {"grouped_matmul": grouped, "add_quant_gmm": add_quant}[op.name](inputs, arithmetic, conventions)
