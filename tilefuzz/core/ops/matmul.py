"""Grouped matrix products, plain and quantised."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import AllowedPairs, SumsTo, Within
from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field, Role, choice, size
from tilefuzz.core.formats import FLOAT8S, INT8, RARE_FLOAT8S, WIDE_FLOATS, Array
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES, values
from tilefuzz.core.separable import Separable
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

# One MX scale covers this many consecutive k, and scales come in pairs.
MX_BLOCK = 32
_MX_ROW = 2 * MX_BLOCK

_QUANTISED = (*FLOAT8S, INT8.name)
VALUES = values(("ones", "integers", "normal", "spike", "flat", "cancel", "extremes", "tiny", "wild"))
_GROUPS = size("groups", "the number of groups", 1024, usual=4, popular=(2, 8, 8, 64, 128), headline=True)
_N = size("n", "the columns of the result", 16_384, usual=12, popular=(32, 128, 256, 2048), headline=True)


def _group_size(total: str) -> Field:
    return size(
        "group_size", f"each group's share of {total}", 2**21, usual=32, least=0, per="groups", within=total,
        role=Role.ARRANGEMENT, headline=True,
    )  # fmt: skip


def _second_dtype(name: str, of: str) -> Field:
    every = (*WIDE_FLOATS, *_QUANTISED, *RARE_FLOAT8S)
    return choice(name, f"the dtype of {of}", ("same",), Role.SETTING, type="dtype", opt_in=every, feature=True)


def _focus_on_group(case: Fields, group: int, total: str) -> Iterator[dict[str, Any]]:
    """Yields the changes that keep one group, alone or after one group that stands for all before it."""
    sizes, rest = case["group_size"], case.get("unused_k", 0)
    for kept in ([sizes[group]], [0, sizes[group]], [sum(sizes[:group]), sizes[group]]):
        yield {"groups": len(kept), "group_size": kept, total: sum(kept) + rest}


def _focus_on_row(case: Fields, index: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    return _focus_on_group(case, bisect_right(list(accumulate(case["group_size"])), index[0]), "m")


def _grouped_sizes(inputs: Inputs) -> dict[str, int]:
    sizes, rows = inputs["group_sizes"], len(inputs["x"])
    need((sizes >= 0).all() and sizes.sum() == rows, f"group_sizes must be counts that add up to the {rows} rows of x.")
    return {}


def _grouped_cost(case: Fields) -> float:
    m, k, n = case["m"], case["k"], case["n"]
    return float(4 * m * k + case["groups"] * (3 * k * n + 20 * LOOP_TURN) + m * n * (6 + k / 32))


GROUPED_MATMUL = Op(
    name="grouped_matmul",
    family="matmul",
    uses_matrix_unit=True,
    about="each run of rows of x times its group's matrix in w",
    arguments=(
        TensorSpec("x", "m k"),
        TensorSpec("w", "group k n"),
        TensorSpec("group_sizes", "group", "they add up to m, and may be 0", dtype="int32"),
        TensorSpec(
            "x_scale", "m", "float32; multiplies each row. Turns on float8 and int8", optional=True,
            neutral=lambda inputs: np.ones(len(inputs["x"]), np.float32),
        ),
        TensorSpec(
            "w_scale", "group n", "float32; multiplies each column. Turns on float8 and int8", optional=True,
            neutral=lambda inputs: np.ones(inputs["w"].shape[::2], np.float32),
        ),
    ),
    outputs=(TensorSpec("out", "m n"),),
    fields=(
        replace(DTYPE, opt_in=_QUANTISED + RARE_FLOAT8S), _second_dtype("w_dtype", "w"),
        size("m", "the rows of x", 70_000, usual=24, popular=(16, 128, 256, 1024), headline=True),
        size("k", "the length of each sum", 32_768, usual=40, popular=(64, 128, 256, 1024, 7168), headline=True),
        _N, _GROUPS, _group_size("m"), STRIDES, VALUES, SEED,
    ),
    widens=(("x_scale", "dtype", _QUANTISED), ("w_scale", "dtype", _QUANTISED)),
    # Kernels limit their groups, so each matrix is large enough for 4,096 empty ones to reach 2³¹ elements.
    constraints=(
        SumsTo("group_size", "m", "group_size must add up to m"),
        LargeIndex("group", "groups", ("n", "k"), 2**19, is_indexed=True, measured="w"),
    ),
    separable=Separable.along(
        {"m": "m", "n": "n"}, lambda case: case["m"] * (case["k"] + case["n"]) + case["groups"] * case["k"] * case["n"]
    ),
    sizes=_grouped_sizes,
    focus=_focus_on_row,
    cost=_grouped_cost,
)  # fmt: skip


def group_spans(inputs: Inputs) -> tuple[Array, Array]:
    """Returns where each group of `add_quant_gmm` starts and ends on k."""
    listed = inputs["group_list"].astype(np.int64)
    ends = np.cumsum(listed) if inputs["group_list_type"] else listed
    return np.concatenate([[0], ends])[:-1], ends


def mx_rows(k: int, groups: int) -> int:
    return k // _MX_ROW + groups


def mx_places(group: int, start: int, end: int) -> tuple[Array, Array]:
    """Returns, for each k of a group, the row of its MX scale and which of the pair it is."""
    offset = np.arange(end - start)
    return start // _MX_ROW + group + offset // _MX_ROW, offset // MX_BLOCK % 2


def _add_sizes(inputs: Inputs) -> dict[str, int]:
    need(inputs["group_list_type"] in (0, 1), "group_list_type must be 0 (ends) or 1 (sizes).")
    starts, ends = group_spans(inputs)
    k, is_mx = len(inputs["x2"]), inputs["x1_scale"].ndim == 3
    need(((starts <= ends) & (ends <= k)).all(), f"the groups in group_list must follow each other within k={k}.")
    need(is_mx == (inputs["x2_scale"].ndim == 3), "x1_scale and x2_scale must both be MX scales, or neither.")
    return {"r": mx_rows(k, len(ends)), "pair": 2}


def _dead(inputs: Inputs) -> dict[str, Array]:
    starts, ends = group_spans(inputs)
    unused = np.arange(len(inputs["x2"])) >= ends[-1]
    dead = {"x1": np.broadcast_to(unused, inputs["x1"].shape), "x2": unused}
    if inputs["x2_scale"].ndim == 3:
        padding = np.ones(len(inputs["x2_scale"]), bool)
        for group, span in enumerate(zip(starts, ends, strict=True)):
            padding[mx_places(group, *span)[0]] = False
        dead |= {"x1_scale": np.broadcast_to(padding, inputs["x1_scale"].shape[:2]), "x2_scale": padding}
    return {name: mask for name, mask in dead.items() if mask.any()}


def _add_cost(case: Fields) -> float:
    m, k, n = case["m"], case["k"], case["n"]
    return float(6 * k * (m + n) + case["groups"] * (8 * m * n + 20 * LOOP_TURN) + m * n * k / 32)


ADD_QUANT_GMM = Op(
    name="add_quant_gmm",
    family="matmul",
    uses_matrix_unit=True,
    about="y[g] plus the product of the scaled x1 and x2 over group g's share of k",
    arguments=(
        TensorSpec("y", "group m n", 'float32. With inplace="y" on the target, it gets the result', dtype="float32"),
        TensorSpec("x1", "m k"),
        TensorSpec("x2", "k n"),
        TensorSpec("x1_scale", "group / m r pair", "float32, or for MX float8_e8m0fnu with r = k // 64 + groups"),
        TensorSpec(
            "x2_scale", "group / group n / r n pair",
            "per tensor, per channel or MX. If group g starts at s, the MX scale of s + t is in row "
            "s // 64 + g + t // 64, at t // 32 % 2",
        ),
        TensorSpec("group_list", "group", "int64. The groups may be empty, and may end before k does", dtype="int64"),
        ScalarSpec("group_list_type", "0 if group_list holds ends, 1 if sizes", kind="integer"),
    ),
    input="x1",
    outputs=(TensorSpec("out", "group m n", "float32", dtype="float32"),),
    fields=(
        replace(DTYPE, default=Domain(_QUANTISED), opt_in=RARE_FLOAT8S + WIDE_FLOATS), _second_dtype("x2_dtype", "x2"),
        choice(
            "scaling", "what one scale covers", ("per_tensor", "per_channel", "mx"), Role.SHAPE, favour=("mx",),
            feature=True, headline=True,
        ),
        size("m", "the rows of the result", 16_384, usual=10, popular=(16, 128, 256), headline=True),
        size("k", "the axis that groups split", 131_072, usual=160, popular=(256, 1024, 4096), headline=True),
        _N, _GROUPS,
        size(
            "unused_k", "the end of k that is in no group", 131_072, usual=40, least=0, favour=(0,), within="k",
            role=Role.ARRANGEMENT, feature=True,
        ),
        _group_size("k"),
        choice("group_list_type", "0 for ends, 1 for sizes", (0, 1), Role.SETTING, feature=True),
        STRIDES, VALUES, POISON, SEED,
    ),
    constraints=(
        AllowedPairs("dtype", "scaling", lambda dtype, scaling: (dtype, scaling) != ("int8", "mx"), "MX takes no int8"),
        Within(("unused_k",), "k", "unused_k may not exceed k"),
        SumsTo("group_size", "k", "group_size and unused_k must add up to k", rest="unused_k"),
    ),
    sizes=_add_sizes,
    focus=lambda case, index: _focus_on_group(case, index[0], "k"),
    dead=_dead,
    cost=_add_cost,
)  # fmt: skip
