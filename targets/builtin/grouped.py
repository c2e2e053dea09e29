"""Grouped and scaled matrix products from torch and from JAX's megablox.

Where a kernel does only part of an op, its adapter does the rest in float32, and says so.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from tilefuzz.core.formats import FLOAT8S
from tilefuzz.core.ops.matmul import mx_places
from tilefuzz.targets.builtin.pallas import pallas_tpu
from tilefuzz.targets.declare import target

_EIGHTS = range(8, 16_385, 8)


def _spans(listed: Any, are_sizes: int) -> Iterator[tuple[int, int]]:
    return pairwise([0, *(listed.cumsum(0) if are_sizes else listed).tolist()])


# Its rows must be whole multiples of 16 bytes. On CUDA these have other limits, so they have targets of their own.
@target("grouped_matmul", name="torch.grouped_mm", framework="torch", device="cpu", where={"k": _EIGHTS, "n": _EIGHTS})
def grouped_mm(x: Any, w: Any, group_sizes: Any) -> Any:
    """torch._grouped_mm"""
    import torch

    return torch._grouped_mm(x, w, group_sizes.cumsum(0, dtype=torch.int32))


def _scaled_mm(a: Any, b: Any, row_scales: Any, column_scales: Any) -> Any:
    import torch

    scales = row_scales.reshape(-1, 1) * torch.ones(len(a), 1), column_scales * torch.ones(1, b.shape[1])
    return torch._scaled_mm(a.contiguous(), b.mT.contiguous().mT, *scales, out_dtype=torch.float32)


@target("grouped_matmul", name="torch.scaled_mm", framework="torch", device="cpu", where={"dtype": FLOAT8S})
def scaled_mm(x: Any, w: Any, group_sizes: Any, x_scale: Any, w_scale: Any, out: Any) -> None:
    """torch._scaled_mm, called once for each group"""
    for group, (start, end) in enumerate(_spans(group_sizes, True)):
        if start < end:
            out[start:end] = _scaled_mm(x[start:end], w[group], x_scale[start:end], w_scale[group])


# On a CPU it takes no MX scales.
@target(
    "add_quant_gmm", name="torch.scaled_mm_add_", framework="torch", device="cpu", inplace="y",
    where={"dtype": FLOAT8S, "x2_dtype": ["same", *FLOAT8S], "scaling": ["per_tensor", "per_channel"]},
)  # fmt: skip
def scaled_mm_add(
    y: Any, x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, group_list: Any, group_list_type: int
) -> None:
    """torch._scaled_mm, called once for each group and added to y in place"""
    for group, (start, end) in enumerate(_spans(group_list, group_list_type)):
        if start < end:
            y[group] += _scaled_mm(x1[:, start:end], x2[start:end], x1_scale[group], x2_scale[group])


# The grouped axis must be a multiple of its tile. The other limits are ours: the interpreter pays for each tile.
_TILES = {"tile": [128, 32]}
_SMALL = {"n": range(1, 300), "groups": range(1, 17)}


@pallas_tpu(
    "grouped_matmul", "gmm", knobs=_TILES,
    where={"dtype": ["bfloat16", "float32"], "m": [128, 256, 384], "k": range(1, 400), **_SMALL},
)  # fmt: skip
def megablox_gmm(x: Any, w: Any, group_sizes: Any, tile: int) -> Any:
    """jax.experimental.pallas.ops.tpu.megablox.gmm"""
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    return gmm(x, w, group_sizes, tiling=(tile, 128, 128))


@pallas_tpu("add_quant_gmm", "tgmm", knobs=_TILES, where={"k": [128, 256, 384], "m": range(1, 300), **_SMALL})
def megablox_tgmm(
    y: Any, x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, group_list: Any, group_list_type: int, tile: int
) -> Any:
    """megablox's tgmm, on operands that are widened to float32 and scaled first"""
    import jax.numpy as jnp
    import numpy as np
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    spans = list(_spans(group_list, group_list_type))
    left, right, left_scale, right_scale = (np.asarray(x).astype(np.float32) for x in (x1, x2, x1_scale, x2_scale))
    for group, (start, end) in enumerate(spans):
        row, half = mx_places(group, start, end)
        left[:, start:end] *= left_scale[:, row, half] if left_scale.ndim == 3 else left_scale[group]
        right[start:end] *= right_scale[row, :, half] if right_scale.ndim == 3 else right_scale[group]
    sizes = jnp.array([end - start for start, end in spans], jnp.int32)
    return y + tgmm(jnp.asarray(left), jnp.asarray(right), sizes, tiling=(tile, 128, 128))
