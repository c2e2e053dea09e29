"""Faulty matmul, row and elementwise kernels: model-written models of public bug reports.

They were written without sight of the strategies. Each fault keeps the cause and the trigger that its report gives.
With `bug=None`, each kernel is sound.
"""

import numpy as np

from .labels import ROUNDING, UNWRITTEN, VALUE, variants

F32 = np.float32
UNSTABLE = VALUE | {"nondeterministic"}


@variants(
    "grouped_matmul",
    [
        # https://github.com/tile-ai/TileOPs/pull/1952
        # Row tiles ignore group boundaries, and a tile that straddles one computes only the first group it covers.
        ("tile_straddles_groups", "shape against tile", UNWRITTEN),
        # https://github.com/tile-ai/tilelang/issues/2381
        # For 16-bit inputs a K tile runs block_k // 16 matrix instructions, which drops 8 terms if block_k is 8 mod 16.
        ("k_tile_tail_dropped", "shape against tile", VALUE),
        # https://github.com/FlashML-org/FreeToken/issues/186
        # Routed rows go on the grid's z axis, so the launch fails above 65,535 of them.
        ("rows_on_grid_z", "index width", {"exception"}),
    ],
    knobs={"block_m": [64, 128], "block_k": [16, 24, 32, 40, 64, 128]},
)
def reported_gmm(x, w, group_sizes, block_m, block_k, out, bug=None):
    if bug == "rows_on_grid_z" and len(x) > 65535:
        raise RuntimeError("CUDA error: invalid argument")
    terms = slice(None)
    if bug == "k_tile_tail_dropped" and x.itemsize == 2:
        terms = np.arange(x.shape[1]) % block_k < block_k // 16 * 16

    stop = 0
    for group, size in enumerate(group_sizes.tolist()):
        start, stop = stop, stop + size
        if bug == "tile_straddles_groups":
            start += -start % block_m
        if start < stop:
            out[start:stop] = x[start:stop, terms].astype(F32) @ w[group][terms].astype(F32)


@variants(
    "add_quant_gmm",
    [
        # https://github.com/NVIDIA/cutlass/issues/2674
        # Only the first K tile clears the accumulator, so a group with K = 0 stores what was left in it.
        ("stale_accumulator", "empty work", VALUE),
        # https://github.com/sgl-project/sglang/pull/20819
        # The scale pointer moves by block_k // scale block, which is 0 when a K tile is smaller than a scale block.
        ("scale_step_zero", "option mishandled", VALUE),
    ],
    knobs={"block_k": [16, 32, 64, 128]},
)
def reported_quant_gmm(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type, block_k, bug=None):
    ends = np.cumsum(group_list) if group_list_type == 1 else group_list
    result = y.copy()
    accumulator, start = 0.0, 0
    for group, stop in enumerate(ends.tolist()):
        if start == stop:
            if bug == "stale_accumulator":
                result[group] += accumulator
            continue
        # In float64, no order of applying the scales underflows.
        a, b = x1[:, start:stop].astype(np.float64), x2[start:stop].astype(np.float64)
        if x1_scale.ndim == 3:
            t = np.arange(stop - start)
            block = t // block_k * (block_k // 32) + t % block_k // 32 if bug == "scale_step_zero" else t // 32
            row, half = start // 64 + group + block // 2, block % 2
            a *= x1_scale[:, row, half].astype(np.float64)
            b *= x2_scale[row, :, half].astype(np.float64)
        else:
            a *= x1_scale[group]
            b *= x2_scale[group]
        accumulator = a @ b
        result[group] += accumulator
        start = stop
    return result


@variants(
    "softmax",
    [
        # https://github.com/ggml-org/llama.cpp/pull/5853
        # With no barrier between the two reductions, a late warp reads the maximum from a buffer already reused.
        ("shared_buffer_race", "race", UNSTABLE | {"race"}),
    ],
)
def reported_softmax(x, out, bug=None):
    rows, cols = x.shape
    x = x.astype(F32)
    top = x.max(-1, keepdims=True)
    if bug == "shared_buffer_race" and cols > 32:
        # The report gives no rate. Here the second warp is late in one row of 100, and finds the buffer zeroed.
        late_row = np.random.default_rng().random((rows, 1)) < 0.01
        late_lane = np.arange(cols) % 1024 // 32 == 1
        top = np.where(late_row & late_lane, F32(0), top)
    weights = np.exp(x - top)
    out[...] = weights / weights.sum(-1, keepdims=True)


@variants(
    "log_softmax",
    [
        # https://github.com/pytorch/pytorch/issues/38839, fixed by https://github.com/pytorch/pytorch/pull/38945
        # It subtracts max + log(sum), and a large maximum rounds the logarithm away.
        ("log_sum_absorbed", "extreme values", ROUNDING),
    ],
)
def reported_log_softmax(x, out, bug=None):
    x = x.astype(F32)
    top = x.max(-1, keepdims=True)
    log_sum = np.log(np.exp(x - top).sum(-1, keepdims=True))
    out[...] = x - (top + log_sum) if bug == "log_sum_absorbed" else x - top - log_sum


@variants(
    "layer_norm",
    [
        # https://github.com/tracel-ai/burn/issues/5607
        # The fused float32 kernel takes the variance as E[x²] - E[x]², which cancels when the mean dwarfs the spread.
        ("one_pass_variance", "extreme values", ROUNDING),
    ],
    where={"dtype": "float32"},
)
def reported_layer_norm(x, weight, bias, eps, out, bug=None):
    mean = x.mean(-1, keepdims=True)
    if bug == "one_pass_variance":
        variance = np.square(x).mean(-1, keepdims=True) - np.square(mean)
    else:
        variance = np.square(x - mean).mean(-1, keepdims=True)
    out[...] = (x - mean) / np.sqrt(variance + F32(eps)) * weight + bias


def root_mean_square(x, eps, width):
    squares = np.square(x.astype(F32, order="C"))
    return np.sqrt(squares.sum(-1, keepdims=True) / F32(width) + F32(eps))


@variants(
    "rms_norm",
    [
        # https://github.com/ModelTC/LightLLM/issues/1467
        # The pass that sums squares honours the column stride, but the pass that normalises takes it to be 1.
        ("column_stride_dropped", "layout", VALUE | {"reads-dead-memory", "out-of-bounds"}),
    ],
    where={"strides": ["contiguous", "misaligned", "padded_rows", "every_other", "transposed"]},
)
def reported_strided_rms_norm(x, weight, eps, out, bug=None):
    rms = root_mean_square(x, eps, x.shape[1])
    if bug == "column_stride_dropped":
        x = np.lib.stride_tricks.as_strided(x, strides=(x.strides[0], x.itemsize), writeable=False)
    out[...] = x.astype(F32) / rms * weight.astype(F32)


# The width that each exported symbol was compiled for. It lasts as long as the process.
LOADED_WIDTHS = {}


@variants(
    "rms_norm",
    [
        # https://github.com/Dao-AILab/quack/issues/162
        # Each width's cached library exports the same symbol, so a later width runs the kernel that was loaded first.
        ("first_width_sticks", "earlier calls", UNSTABLE | UNWRITTEN),
    ],
)
def reported_cached_rms_norm(x, weight, eps, out, bug=None):
    symbol = "func" if bug == "first_width_sticks" else f"func_{x.shape[1]}"
    width = LOADED_WIDTHS.setdefault(symbol, x.shape[1])
    x = x[:, :width]
    out[:, :width] = x.astype(F32) / root_mean_square(x, eps, width) * weight[:width].astype(F32)


@variants(
    "topk",
    [
        # https://github.com/sgl-project/sglang/issues/36807
        # The radix bin that holds the k-th value goes into a buffer of 4,096 candidates, and any more are dropped.
        ("candidate_buffer_overflow", "ties", VALUE),
    ],
    where={"k": range(1, 2049)},
)
def reported_topk(x, k, out, bug=None):
    x = x.astype(F32)
    if bug == "candidate_buffer_overflow":
        # A bin is the top byte of the value in float16, made to sort as an integer.
        bits = x.astype(np.float16).view(np.uint16)
        bins = np.where(bits & 0x8000, ~bits, bits | 0x8000) >> 8
        candidates = bins == np.partition(bins, -k, axis=-1)[:, [-k]]
        x[candidates & (candidates.cumsum(-1) > 4096)] = -np.inf
    out[...] = np.argpartition(x, -k, axis=-1)[:, -k:]


@variants(
    "nsa_select",
    [
        # https://github.com/huggingface/transformers/issues/46762 (the block selection of MiniMax sparse attention)
        # Block scores are also max-pooled over the heads, so all heads share one selection.
        ("heads_share_selection", "option mishandled", VALUE),
    ],
)
def reported_select(scores, seq_lens, select_block, first_blocks, last_blocks, top_k, out, bug=None):
    out[...] = -1
    for seq, length in enumerate(seq_lens.tolist()):
        blocks = -(-length // select_block)
        priority = scores[seq, :, :blocks].astype(F32)
        if bug == "heads_share_selection":
            priority = priority.max(0, keepdims=True)
        priority[:, :first_blocks] = np.inf
        priority[:, max(blocks - last_blocks, 0) :] = np.inf
        picks = min(top_k, blocks)
        out[seq, :, :picks] = np.argsort(-priority, axis=-1)[:, :picks]


@variants(
    "tanh",
    [
        # https://github.com/ROCm/triton/pull/900
        # It is (e²ˣ - 1) / (e²ˣ + 1), which is inf / inf for large positive x.
        ("exp_overflow", "extreme values", VALUE),
    ],
)
def reported_tanh(x, out, bug=None):
    x = x.astype(F32)
    if bug == "exp_overflow":
        # expm1 leaves out the formula's cancellation near 0, which is not what was reported.
        numerator = np.expm1(2 * x)
        out[...] = numerator / (numerator + 2)
    else:
        out[...] = np.tanh(x)


@variants(
    "cast",
    [
        # https://github.com/triton-lang/triton/pull/10846
        # float32 goes to float8 through float16, which rounds a value just off a midpoint onto it.
        ("double_rounding", "cast rounding", ROUNDING),
        # https://github.com/triton-lang/triton/issues/5925
        # The software conversion from float16 to float8_e5m2 rounds ties away from zero, so 9 gives 10 and not 8.
        ("ties_away", "cast rounding", ROUNDING),
    ],
)
def reported_cast(x, to, out, bug=None):
    if bug == "double_rounding" and x.dtype == F32 and out.itemsize == 1:
        x = x.astype(np.float16)
    if bug == "ties_away" and x.dtype == np.float16 and to == "float8_e5m2":
        rounded = ((x.view(np.uint16) + 0x80) & 0xFF00).view(np.float16)
        x = np.where(np.isfinite(x), rounded, x)
    out[...] = x.astype(F32)
