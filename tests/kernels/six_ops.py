"""Kernels for six common ops, sound and with one fault each. Model-written, without sight of the fuzzer."""

import ml_dtypes
import numpy as np

F32 = np.float32


def _tiles(size, tile):
    """Slices that cover an axis. The tile doubles until 64 of them are enough."""
    while size > 64 * tile:
        tile *= 2
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _round(x, dtype):
    """The float32 values that a trip through dtype leaves."""
    return x.astype(dtype).astype(F32)


def _truncate(x, dtype):
    """Round toward zero into dtype."""
    near = x.astype(dtype)
    bits = near.view(f"u{near.itemsize}")
    return (bits - (np.abs(near.astype(F32)) > np.abs(x)).astype(bits.dtype)).view(dtype)


def _as_contiguous(x):
    """What a kernel reads when it takes the elements in memory order to be row-major."""
    return x.ravel(order="K").reshape(x.shape)


@np.errstate(all="ignore")
def softmax(x, bug=None):
    dtype, (rows, cols) = x.dtype, x.shape
    x = (_as_contiguous(x) if bug == "strides_ignored" else x).astype(F32)
    if bug == "offset_wraps_at_16_bits":
        x = x.ravel()[np.arange(x.size).astype(np.uint16)].reshape(rows, cols)
    if bug == "zero_padding":
        x = np.pad(x, ((0, 0), (0, -cols % 32)))
    top = np.full((rows, 1), 0 if bug == "max_starts_at_zero" else -np.inf, F32)
    total = np.zeros((rows, 1), F32)
    for tile in _tiles(x.shape[1], 128):
        if bug == "last_tile_of_one_skipped" and tile.start and tile.stop - tile.start == 1:
            break
        new = np.maximum(top, x[:, tile].max(1, keepdims=True))
        if bug == "max_shared_by_row_pairs":
            new = np.maximum(new, new[np.minimum(np.arange(rows) ^ 1, rows - 1)])
        if bug != "sum_not_rescaled":
            total = total * np.exp(top - new)
        total = total + np.exp(x[:, tile] - new).sum(1, keepdims=True)
        if bug == "sum_in_input_dtype":
            total = _round(total, dtype)
        top = new
    return (np.exp(x[:, :cols] - top) / total).astype(dtype)


@np.errstate(all="ignore")
def rms_norm(x, weight, eps, bug=None):
    dtype, (rows, cols) = x.dtype, x.shape
    x, weight, eps = x.astype(F32), weight.astype(F32), F32(1e-6 if bug == "eps_fixed" else eps)
    squares = x * x
    if bug == "squares_in_input_dtype":
        squares = _round(squares, dtype)
    if bug == "vector_tail_not_summed":
        squares[:, cols - cols % 4 :] = 0
    total = np.zeros((rows, 1), F32)
    for tile in _tiles(cols, 256):
        total += squares[:, tile].sum(1, keepdims=True)
    if bug == "sum_kept_from_earlier_row":  # 1024 programs loop over the rows.
        total[1024:] += total[:-1024].copy()
    mean = total / F32(cols + -cols % 8 if bug == "mean_over_padded_width" else cols)
    root = np.sqrt(mean) + eps if bug == "eps_outside_root" else np.sqrt(mean + eps)
    if bug == "weight_index_wraps":
        weight = weight[np.arange(cols) % 8192]
    out = x / root * weight
    return _truncate(out, dtype) if bug == "result_truncated" else out.astype(dtype)


@np.errstate(all="ignore")
def matmul(a, b, bug=None):
    dtype, (m, k), n = a.dtype, a.shape, b.shape[1]
    a, b = a.astype(F32), (_as_contiguous(b) if bug == "b_strides_ignored" else b).astype(F32)
    if bug == "inputs_cut_to_tf32":
        a, b = ((t.view(np.uint32) & np.uint32(0xFFFFE000)).view(F32) for t in (a, b))
    if bug == "row_offset_wraps_at_16_bits":
        a = a.ravel()[(np.arange(m) * k % 65536)[:, None] + np.arange(k)]
    if bug == "k_tail_clamped":
        index = np.minimum(np.arange(k + -k % 8), k - 1)
        a, b = a[:, index], b[index]
    tiles = _tiles(a.shape[1], 32)
    if bug == "split_k_drops_remainder" and k > 1024:
        tiles = _tiles(k - k % 4, 32)
    acc = np.zeros((m, n), F32)
    for tile in tiles:
        acc += a[:, tile] @ b[tile]
        if bug == "accumulator_in_input_dtype":
            acc = _round(acc, dtype)
    if bug == "last_column_tile_unwritten" and n > 64:
        acc[:, n - n % 64 :] = 0
    if bug == "result_clamped_to_float16_range":
        acc = np.clip(acc, -65504, 65504)
    return acc.astype(dtype)


@np.errstate(all="ignore")
def rope(x, cos, sin, bug=None):
    dtype, (batch, seq, heads, dim) = x.dtype, x.shape
    x = (_as_contiguous(x) if bug == "strides_ignored" else x).astype(F32)
    half, position = dim // 2, np.tile(np.arange(seq), (batch, 1))
    if bug == "position_held_in_float16":
        position = np.minimum(position.astype(np.float16).astype(F32), seq - 1).astype(int)
    if bug == "position_runs_on_within_block":  # A block of 16 tokens can span two sequences.
        token = np.arange(batch * seq).reshape(batch, seq)
        position = np.minimum((token - token % 16) % seq + token % 16, seq - 1)
    cos, sin = (t.astype(F32)[position][:, :, None] for t in (cos, sin))
    if bug == "cos_rebuilt_from_sin":
        cos = np.copysign(np.sqrt(1 - sin * sin), cos)
    out = x.copy()
    for tile in _tiles(half, 16):
        if bug == "pairs_past_128_not_rotated" and tile.start >= 128:
            break
        upper = slice(half + tile.start, half + tile.stop)
        x1, x2, c, s = x[..., tile], x[..., upper], cos[..., tile], sin[..., tile]
        terms = [x1 * c, x2 * s, x2 * c, x1 * s]
        if bug == "products_in_input_dtype":
            terms = [_round(t, dtype) for t in terms]
        out[..., tile] = terms[0] - terms[1]
        out[..., upper] = terms[2] + (out[..., tile] * s if bug == "first_half_overwritten" else terms[3])
    if bug == "head_tail_not_rotated" and heads > 4:
        out[:, :, heads - heads % 4 :] = x[:, :, heads - heads % 4 :]
    return out.astype(dtype)


@np.errstate(all="ignore")
def swiglu(gate, up, bug=None):
    dtype, shape = gate.dtype, gate.shape
    gate, up = gate.astype(F32).ravel(), (_as_contiguous(up) if bug == "up_strides_ignored" else up).astype(F32).ravel()
    if bug == "up_staged_in_float16":
        up = _round(up, np.float16)
    out = np.zeros(gate.size, F32)
    for tile in _tiles(gate.size, 1024):
        g = np.maximum(gate[tile], -10) if bug == "gate_clamped_below" else gate[tile]
        small = np.exp(-np.abs(g))
        sigmoid = np.where(g >= 0, F32(1), small) / (1 + small)
        if bug == "exp_overflows":
            sigmoid = np.exp(g) / (1 + np.exp(g))
        if bug == "sigmoid_in_bfloat16":
            sigmoid = _round(sigmoid, ml_dtypes.bfloat16)
        out[tile] = g * sigmoid * up[tile]
    if bug == "odd_last_element_unwritten" and out.size % 2:
        out[-1] = 0
    out = out.reshape(shape)
    if bug == "grid_capped_at_65535_rows":
        out[65535:] = 0
    if bug == "subnormal_results_flushed":
        out[np.abs(out) < F32(ml_dtypes.finfo(dtype).smallest_normal)] = 0
    return out.astype(dtype)


@np.errstate(all="ignore")
def attention(q, k, v, scale, causal, bug=None):
    dtype, (batch, heads, queries, dim), (kv_heads, keys) = q.dtype, q.shape, k.shape[1:3]
    head = np.arange(heads)
    source = head % kv_heads if bug == "kv_head_by_modulo" else head // (heads // kv_heads)
    q, k, v = q.astype(F32), k.astype(F32)[:, source], v.astype(F32)[:, source]
    scale = F32(dim**-0.5 if bug == "scale_ignored" else scale)
    last = np.arange(queries)[:, None] + (0 if bug == "causal_aligned_to_start" else keys - queries)
    if bug == "padded_keys_score_zero":
        k, v = (np.pad(t, ((0, 0), (0, 0), (0, -keys % 16), (0, 0))) for t in (k, v))
    top = np.full((batch, heads, queries, 1), -np.inf, F32)
    total, acc = np.zeros_like(top), np.zeros((batch, heads, queries, v.shape[3]), F32)
    width = dim - dim % 8 if bug == "dim_tail_dropped" and dim > 8 else dim
    for tile in _tiles(k.shape[2], 64):
        scores = q[..., :width] @ k[:, :, tile, :width].swapaxes(2, 3) * scale
        if bug == "scores_in_input_dtype":
            scores = _round(scores, dtype)
        if causal:
            index = np.arange(tile.start, tile.stop)
            if bug == "mask_index_wraps_at_16_bits":
                index = index.astype(np.int16)
            scores = np.where(index > last, F32(-1e4 if bug == "finite_mask_value" else -np.inf), scores)
        new = np.maximum(top, scores.max(3, keepdims=True))  # Every query sees key 0, so this is finite.
        weights, shrink = np.exp(scores - new), np.exp(top - new)
        total = total * shrink + weights.sum(3, keepdims=True)
        acc = acc * shrink + _round(weights, dtype) @ v[:, :, tile]
        top = new
    return (acc / total).astype(dtype)


FAULTS = {
    softmax: {
        "strides_ignored": "layout",
        "offset_wraps_at_16_bits": "index width",
        "zero_padding": "padding takes part",
        "max_starts_at_zero": "extreme values",
        "last_tile_of_one_skipped": "tail against tile",
        "max_shared_by_row_pairs": "rows share state",
        "sum_not_rescaled": "state across tiles",
        "sum_in_input_dtype": "weak precision",
    },
    rms_norm: {
        "eps_fixed": "option mishandled",
        "eps_outside_root": "option mishandled",
        "squares_in_input_dtype": "extreme values",
        "vector_tail_not_summed": "tail against tile",
        "sum_kept_from_earlier_row": "rows share state",
        "mean_over_padded_width": "padding takes part",
        "weight_index_wraps": "index width",
        "result_truncated": "weak precision",
    },
    matmul: {
        "b_strides_ignored": "layout",
        "inputs_cut_to_tf32": "weak precision",
        "row_offset_wraps_at_16_bits": "index width",
        "k_tail_clamped": "padding takes part",
        "split_k_drops_remainder": "tail against tile",
        "accumulator_in_input_dtype": "weak precision",
        "last_column_tile_unwritten": "tail against tile",
        "result_clamped_to_float16_range": "extreme values",
    },
    rope: {
        "strides_ignored": "layout",
        "position_held_in_float16": "index width",
        "position_runs_on_within_block": "rows share state",
        "cos_rebuilt_from_sin": "option mishandled",
        "pairs_past_128_not_rotated": "tail against tile",
        "products_in_input_dtype": "weak precision",
        "first_half_overwritten": "aliasing",
        "head_tail_not_rotated": "tail against tile",
    },
    swiglu: {
        "up_strides_ignored": "layout",
        "up_staged_in_float16": "extreme values",
        "gate_clamped_below": "extreme values",
        "exp_overflows": "extreme values",
        "sigmoid_in_bfloat16": "weak precision",
        "odd_last_element_unwritten": "tail against tile",
        "grid_capped_at_65535_rows": "index width",
        "subnormal_results_flushed": "extreme values",
    },
    attention: {
        "kv_head_by_modulo": "layout",
        "scale_ignored": "option mishandled",
        "causal_aligned_to_start": "option mishandled",
        "padded_keys_score_zero": "padding takes part",
        "dim_tail_dropped": "tail against tile",
        "scores_in_input_dtype": "weak precision",
        "mask_index_wraps_at_16_bits": "index width",
        "finite_mask_value": "extreme values",
    },
}
