"""Grouped matrix products, sound and with one fault each. Model-written."""

from itertools import pairwise

import numpy as np

import tilefuzz

from .labels import DEAD, ROUNDING, UNWRITTEN, VALUE, variants
from .softmaxes import F32, flushed, rounded

TILES = {"tile": [16, 32, 128]}


def k_tiles(start, end, tile):
    step = max(tile, (end - start) // 64 // tile * tile)
    return [slice(at, min(at + step, end)) for at in range(start, end, step)]


@variants(
    "grouped_matmul",
    [
        ("empty_group_keeps_its_weights", "empty work", VALUE),
        ("row_tile_crosses_groups", "shape against tile", VALUE),
        ("last_rows_unwritten", "shape against tile", UNWRITTEN),
        ("k_tail_dropped", "shape against tile", VALUE),
        ("first_groups_scales", "option mishandled", VALUE),
        ("int16_pairs", "extreme values", VALUE),
        ("narrow_accumulator", "cast rounding", ROUNDING),
        ("group_ids_in_8_bits", "index width", VALUE),
    ],
    knobs=TILES,
)
def gmm(x, w, group_sizes, x_scale, w_scale, out, tile, bug):
    spans = list(pairwise([0, *np.cumsum(group_sizes)]))
    if bug == "empty_group_keeps_its_weights":
        spans = [(start, end) for start, end in spans if start < end]
    k = x.shape[1] // 32 * 32 or x.shape[1] if bug == "k_tail_dropped" else x.shape[1]
    for group, (start, end) in reversed(list(enumerate(spans))):
        if start == end:
            continue
        if bug == "row_tile_crosses_groups" and end - start > 8:
            end = min(len(x), start + -(-(end - start) // 8) * 8)
        if bug == "last_rows_unwritten" and end - start > 16:
            end -= (end - start) % 16
        weights = w[group % 256 if bug == "group_ids_in_8_bits" else group].astype(F32)
        total = np.zeros((end - start, w.shape[2]), F32)
        for part in k_tiles(0, k, tile):
            total += x[start:end, part].astype(F32) @ weights[part]
            if bug == "narrow_accumulator":
                total = rounded(total, "bfloat16")
        if bug == "int16_pairs" and x.dtype == np.int8 and k > 1:
            pair = x[start:end, :2].astype(F32) @ weights[:2]
            total += pair.clip(-32768, 32767) - pair
        out[start:end] = total * x_scale[start:end, None] * w_scale[0 if bug == "first_groups_scales" else group]


@tilefuzz.target("grouped_matmul", layout={"w": "group n k"})
def sound_gmm_scaled_first(x, w, group_sizes, x_scale, w_scale):
    left, right = flushed(x.astype(F32) * x_scale[:, None]), flushed(w.astype(F32) * w_scale[..., None])
    parts = np.split(left[:, ::-1], np.cumsum(group_sizes)[:-1])
    out = flushed(np.concatenate([part @ each[:, ::-1].T for part, each in zip(parts, right, strict=True)]))
    return out.astype(x.dtype if x.itemsize > 1 else "bfloat16")


def add_products(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type, tile, bug=None):
    ends = np.cumsum(group_list) if group_list_type and bug != "sizes_read_as_ends" else group_list.copy()
    if bug == "last_group_runs_to_k":
        ends[-1] = len(x2)
    is_mx, scale_row = x1_scale.ndim == 3, 0
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        if bug == "overwrites_y" and start < end:
            y[group] = 0
        if not is_mx:
            for part in k_tiles(start, end, tile):
                left, right = x1[:, part].astype(F32), x2[part].astype(F32)
                if bug == "tail_times_zero":
                    whole = slice(part.start, part.start + max(tile, part.stop - part.start))
                    right = x2[whole].astype(F32)
                    left = np.pad(left, ((0, 0), (0, len(right) - left.shape[1])))
                y[group] += left @ right * (x1_scale[group] * x2_scale[group])
            continue
        first_row = scale_row if bug == "mx_rows_packed" else start // 64 + group
        scale_row += -(-(end - start) // 64)
        offset = np.arange(end - start) + (start % 32 if bug == "mx_blocks_from_k_zero" else 0)
        offset = np.minimum(offset, max(end - start - 1, 0))
        row, half = first_row + offset // 64, offset // 32 % 2 * (bug != "mx_second_scale_unused")
        left = x1[:, start:end].astype(F32) * x1_scale[:, row, half].astype(F32)
        y[group] += left @ (x2[start:end].astype(F32) * x2_scale[row, :, half].astype(F32))


@variants(
    "add_quant_gmm",
    [
        ("sizes_read_as_ends", "option mishandled", VALUE),
        ("last_group_runs_to_k", "unused memory", DEAD),
        ("tail_times_zero", "unused memory", DEAD),
        ("mx_rows_packed", "layout", DEAD | VALUE),
        ("mx_blocks_from_k_zero", "shape against tile", VALUE),
        ("mx_second_scale_unused", "shape against tile", VALUE),
        ("overwrites_y", "option mishandled", VALUE),
        ("y_left_as_it_was", "option mishandled", VALUE),
    ],
    inplace="y",
    knobs=TILES,
)
def add_gmm_in_place(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type, tile, bug):
    y = y.copy() if bug == "y_left_as_it_was" else y
    add_products(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type, tile, bug)


@variants("add_quant_gmm", [("changes_y", "layout", {"input-modified"})], layout={"x1": "k m"})
def add_gmm(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type, bug):
    y = y if bug else y.copy()
    add_products(y, x1.T, x2, x1_scale, x2_scale, group_list, group_list_type, 2**20)
    return y
