"""Faults in plain, block-scaled and four-bit products. Model-written, without sight of tilefuzz's strategies.

Those with an address model a public report. The rest are invented.
"""

import numpy as np

import tilefuzz

from .labels import twins

F32 = np.float32
HALVES = ["float16", "bfloat16"]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], F32)
AWQ_ORDER, IN_ORDER = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32), np.arange(8, dtype=np.int32)
ROUNDED_WEIGHTS = tilefuzz.Precision(operands="input")


def cdiv(a, b):
    return -(-a // b)


def product(a, b, tile_k=128):
    a, b = a.astype(F32), b.astype(F32)
    total = np.zeros((len(a), b.shape[1]), F32)
    for start in range(0, len(b), tile_k):
        total += a[:, start : start + tile_k] @ b[start : start + tile_k]
    return total


def split_products(a, b, splits, tile_k):
    step = cdiv(cdiv(len(b), tile_k), splits) * tile_k
    return [product(a[:, at : at + step], b[at : at + step], tile_k) for at in range(0, len(b), step)]


@twins("matmul", where={"dtype": HALVES})
def split_k_adds_in_half(a, b, bug):
    """The splits are rounded to the result's dtype and added there, so the error is larger than without splits.

    https://github.com/triton-lang/triton/issues/2630
    """
    kept = a.dtype if bug else F32
    total = np.zeros((len(a), b.shape[1]), kept)
    for part in split_products(a, b, 4, 32):
        total += part.astype(kept)
    return total.astype(a.dtype)


@twins("matmul")
def bias_in_every_split(a, b, bias, bug):
    """Long sums with few rows are split, and each split's epilogue adds the bias."""
    splits = min(8, cdiv(len(b), 1024)) if len(a) <= 32 else 1
    parts = split_products(a, b, splits, 64)
    return sum(part + bias.astype(F32) if bug or not i else part for i, part in enumerate(parts)).astype(a.dtype)


@twins("matmul")
def short_last_tile_group(a, b, out, bug):
    """The grouped order of tiles takes the last group to be eight rows high, so some of its tiles get no program."""
    rows, cols = cdiv(len(a), 64), cdiv(b.shape[1], 64)
    group, place = np.divmod(np.arange(rows * cols), 8 * cols)
    height = min(rows, 8) if bug else np.minimum(rows - 8 * group, 8)
    visited = np.zeros((rows + 8, cols), bool)
    visited[8 * group + place % height, place // height] = True
    stored = visited[np.arange(len(a)) // 64][:, np.arange(b.shape[1]) // 64]
    np.copyto(out, product(a, b, 64).astype(out.dtype), where=stored)


@twins("matmul", where={"dtype": ["float8_e4m3fn", "int8"]})
def swapped_operands_keep_flags(a, b, a_scale, b_scale, bias, bug):
    """With at most 16 rows the operands are swapped, but not the flags that say which scale is a single number."""
    total = (a.astype(np.float64) @ b.astype(np.float64)).astype(F32) if a.dtype == np.int8 else product(a, b)
    if bug and len(a) <= 16 and np.ndim(a_scale) != np.ndim(b_scale):
        # The single number is expanded before the launch, so only the other scale is misread.
        a_scale, b_scale = np.ravel(a_scale)[0], np.ravel(b_scale)[0]
    return a_scale * (b_scale * total) + bias.astype(F32)


def block_product(a, b, a_scale, b_scale, block_k, columns, fold=False):
    """`columns` gives each column's place in b_scale. With `fold`, the two scales are multiplied first."""
    a, b = a.astype(F32), b.astype(F32)
    total = np.zeros((len(a), b.shape[1]), F32)
    for block, at in enumerate(range(0, len(b), block_k)):
        part = a[:, at : at + block_k] @ b[at : at + block_k]
        left, right = a_scale[:, block, None], b_scale[block, columns]
        total += part * (left * right) if fold else part * left * right
    return total


@twins("block_scaled_matmul", where={"block_k": [128, 256]})
def last_scale_block_unapplied(a, b, a_scale, b_scale, block_k, block_n, bug):
    """The sum is kept in units of the current scale, and stays so if k ends on a whole tile inside a scale block.

    https://github.com/pytorch/FBGEMM/issues/6159
    """
    columns = np.arange(b.shape[1]) // block_n
    total = block_product(a, b, a_scale, b_scale, block_k, columns, fold=True)
    if bug and len(b) % 64 == 0 and len(b) % block_k:
        total /= a_scale[:, -1:] * b_scale[-1, columns]
    return total


@twins("block_scaled_matmul", where={"block_k": 128, "block_n": 128}, knobs={"splits": [1, 2, 4]})
def split_k_restarts_scales(a, b, a_scale, b_scale, block_k, block_n, splits, bug):
    """Each split counts its scale blocks from 0, and so applies the first split's scales.

    https://github.com/NVIDIA/cutlass/pull/3615
    """
    columns, blocks = np.arange(b.shape[1]) // block_n, len(b_scale)
    step, total = cdiv(blocks, splits), F32(0)
    for first in range(0, blocks, step):
        span, at = slice(first * block_k, (first + step) * block_k), 0 if bug else first
        total = total + block_product(a[:, span], b[span], a_scale[:, at:], b_scale[at:], block_k, columns)
    return total


@twins("block_scaled_matmul")
def one_weight_scale_a_tile(a, b, a_scale, b_scale, block_k, block_n, bug):
    """A tile of 64 columns loads the scale of its first column only, though blocks may be narrower."""
    columns = np.arange(b.shape[1])
    return block_product(a, b, a_scale, b_scale, block_k, (columns // 64 * 64 if bug else columns) // block_n)


def nibbles(words, order, signed_top=False):
    shifted = words[..., None] >> 4 * order
    codes = np.where(order == 7, shifted, shifted & 15) if signed_top else shifted & 15
    return codes.reshape(len(words), -1).astype(F32)


@twins("int4_matmul", precision=ROUNDED_WEIGHTS)
def tile_spans_weight_groups(x, qweight, scales, zeros, group_size, bug):
    """A tile along k uses the scales and zeros of its first group, even where groups are shorter than tiles.

    https://github.com/vllm-project/vllm/pull/39705
    """
    tile_k = 64 if len(x) <= 32 else 32
    if not bug:
        tile_k = min(tile_k, group_size)
    groups = np.arange(x.shape[1]) // tile_k * tile_k // group_size
    weights = (nibbles(qweight, AWQ_ORDER) - nibbles(zeros, AWQ_ORDER)[groups]) * scales.astype(F32)[groups]
    return product(x, weights.astype(x.dtype), tile_k).astype(x.dtype)


@twins("int4_matmul", where={"dtype": "float16"}, precision=ROUNDED_WEIGHTS)
def hoisted_zero_times_scale(x, qweight, scales, zeros, group_size, bug):
    """The product of zero and scale is formed in float16 ahead of the loop, where it is rounded and can overflow.

    https://github.com/vllm-project/vllm/pull/55532
    """
    groups = np.arange(x.shape[1]) // group_size
    codes, zero, scale = nibbles(qweight, AWQ_ORDER), nibbles(zeros, AWQ_ORDER)[groups], scales.astype(F32)[groups]
    weights = codes * scale - (zero * scale).astype(x.dtype).astype(F32) if bug else (codes - zero) * scale
    return sum(split_products(x, weights.astype(x.dtype), 8, 32)).astype(x.dtype)


@twins("int4_matmul", where={"packing": "gptq"})
def top_zero_sign_extended(x, qweight, scales, zeros, group_size, bug):
    """The top nibble of a word of zeros is shifted down without a mask, so a zero of 8 or more turns negative."""
    codes, zero = nibbles(qweight.T, IN_ORDER).T, nibbles(zeros, IN_ORDER, signed_top=bug)
    wide, total = x.astype(F32), F32(0)
    for group, at in enumerate(range(0, len(codes), group_size)):
        span = slice(at, at + group_size)
        total = total + wide[:, span] @ (codes[span] - zero[group]) * scales[group].astype(F32)
    return total.astype(x.dtype)


def fp4_product(a, b, a_scale, b_scale, block):
    def decode(packed, scale):
        values = E2M1[np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)]
        return values * scale.astype(F32)[:, np.arange(values.shape[1]) // block]

    return product(decode(a, a_scale), decode(b, b_scale).T, 256)


@twins("fp4_matmul", where={"dtype": "float8_e4m3fn"})
def small_weight_scales_vanish(a, b, a_scale, b_scale, alpha, bug):
    """Widening a weight's scale assumes that its top exponent bit is set, so one below 2⁻⁶ becomes nearly zero.

    https://github.com/vllm-project/vllm/pull/34577
    """
    b_scale = b_scale.astype(F32)
    if bug:
        b_scale = np.where(b_scale * 128 < 2, b_scale * F32(2.0**-112), b_scale)
    return fp4_product(a, b, a_scale, b_scale, 16) * F32(alpha)


@twins("fp4_matmul", where={"dtype": "float8_e4m3fn"}, result_dtype="float16")
def narrowed_before_alpha(a, b, a_scale, b_scale, alpha, bug):
    """The sum is cast to float16 before the global scale shrinks it, so it overflows where the result would not.

    https://github.com/vllm-project/vllm/pull/37135
    """
    total = fp4_product(a, b, a_scale, b_scale, 16)
    return ((total.astype(np.float16).astype(F32) if bug else total) * F32(alpha)).astype(np.float16)


@twins("fp4_matmul", layout={"a_scale": "swizzled", "b_scale": "swizzled"})
def swizzle_tiles_rounded_down(a, b, a_scale, b_scale, bug):
    """The step between bands of 128 rows of scales rounds the number of four-column tiles down, not up."""
    block = 16 if a_scale.dtype.name == "float8_e4m3fn" else 32
    blocks = cdiv(2 * a.shape[1], block)
    tiles = max(blocks // 4, 1) if bug else cdiv(blocks, 4)

    def load(scale, rows):
        row, col = np.arange(rows)[:, None], np.arange(blocks)
        return scale.reshape(-1)[(row // 128 * tiles + col // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + col % 4]

    return fp4_product(a, b, load(a_scale, len(a)), load(b_scale, len(b)), block)
