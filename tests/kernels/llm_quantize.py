"""Faults in quantising to eight and four bits. Model-written, without sight of tilefuzz's strategies.

Those with an address model a public report. The rest are invented.
"""

import ml_dtypes
import numpy as np

from .labels import twins

F32 = np.float32
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
LARGEST = {"float8_e4m3fn": F32(448), "float8_e5m2": F32(57344), "int8": F32(127)}
MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], F32)


def block_maxima(x, size):
    return np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], size), axis=1)


def spread(scales, size, x):
    return scales[:, np.arange(x.shape[1]) // size]


def narrow(x, to):
    if to == "int8":
        return np.clip(np.rint(x), -128, 127).astype(np.int8)
    return np.clip(x, -LARGEST[to], LARGEST[to]).astype(getattr(ml_dtypes, to))


def exponents(x, carry):
    """The biased exponent of each float32, after `carry` is added to its bits."""
    return (np.ascontiguousarray(x).view(np.int32) + carry) >> 23


def e8m0(biased):
    """The scales with these biased exponents, and their reciprocals."""
    biased = np.clip(biased, 0, 254)
    return biased.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu), np.ldexp(F32(1), 127 - biased)


@twins("quantize", where={"scheme": "per_group", "to": "float8_e4m3fn"})
def zero_block_has_zero_scale(x, scheme, to, group_size, bug):
    """The scale has no floor, so a block of zeros is divided by zero.

    https://github.com/huggingface/kernels-community/issues/681
    """
    x = x.astype(F32)
    scales = np.maximum(block_maxima(x, group_size) / LARGEST[to], F32(0 if bug else 1e-12))
    return narrow(x / spread(scales, group_size, x), to), scales


@twins("quantize", where={"scheme": "per_group", "to": "float8_e4m3fn"})
def float8_through_truncated_half(x, scheme, to, group_size, bug):
    """The cast truncates to float16 first, so a value just above a midpoint becomes a tie and may go down.

    https://github.com/FlashML-org/FreeToken/pull/85
    """
    x = x.astype(F32)
    scales = np.maximum(block_maxima(x, group_size), F32(1e-10)) / LARGEST[to]
    scaled = np.ascontiguousarray(x / spread(scales, group_size, x))
    if bug:
        scaled = (scaled.view(np.int32) & ~0x1FFF).view(F32)
    return narrow(scaled, to), scales


@twins("quantize", where={"scheme": "per_token", "to": FLOAT8})
def scalar_tail_without_abs(x, scheme, to, bug):
    """The scalar loop for the columns after the last vector of eight takes a maximum without the absolute value."""
    x = x.astype(F32)
    sizes, whole = np.abs(x), x.shape[1] // 8 * 8
    if bug:
        sizes[:, whole:] = x[:, whole:]
    scales = np.maximum(sizes.max(1, keepdims=True) / LARGEST[to], 1 / (512 * LARGEST[to]))
    return narrow(x / scales, to), scales


@twins("quantize", where={"scheme": "per_token", "to": "int8"})
def int8_adds_half_and_truncates(x, scheme, to, bug):
    """Rounding adds a half and truncates towards zero, which is wrong for negative values."""
    x = x.astype(F32)
    largest = np.maximum(np.abs(x).max(1, keepdims=True), F32(1e-10))
    scaled = x * (127 / largest)
    return narrow(np.trunc(scaled + F32(0.5)) if bug else scaled, to), largest / 127


@twins("quantize", where={"scheme": "per_tensor"})
def maximum_grid_is_capped(x, scheme, to, bug):
    """The pass that finds the maximum has at most 1024 programs, one for each row, and no loop over later rows."""
    x = x.astype(F32)
    scale = np.maximum(np.abs(x[:1024] if bug else x).max(keepdims=True), F32(1e-10)) / LARGEST[to]
    return narrow(x * (1 / scale), to), scale


@twins("quantize", where={"scheme": "mx", "to": FLOAT8})
def mx_exponent_to_nearest(x, scheme, to, bug):
    """The scale's exponent is rounded to the nearest and not up, so a block's largest values are clipped."""
    x = x.astype(F32)
    scales, inverse = e8m0(exponents(block_maxima(x, 32) / LARGEST[to], 0x400000 if bug else 0x7FFFFF))
    return narrow(x * spread(inverse, 32, x), to), scales


def pack_e2m1(x, ties_away=False):
    size, codes = np.abs(x), np.zeros(x.shape, np.uint8)
    for below, midpoint in enumerate(MIDPOINTS):
        codes += size >= midpoint if ties_away or below % 2 else size > midpoint
    codes |= np.signbit(x).astype(np.uint8) << 3
    return codes[:, ::2] | codes[:, 1::2] << 4


@twins("quantize_fp4", where={"scheme": "mxfp4", "dtype": ["float16", "bfloat16"]})
def e2m1_ties_away(x, scheme, bug):
    """Every boundary between codes is tested with ≥, so ties go away from zero and not to the even code.

    https://github.com/ROCm/aiter/pull/3992
    """
    x = x.astype(F32)
    scales, inverse = e8m0(exponents(block_maxima(x, 32), 0x200000) - 2)
    return pack_e2m1(x * spread(inverse, 32, x), ties_away=bug), scales


@twins("quantize_fp4", where={"scheme": "mxfp4"})
def e8m0_exponent_wraps(x, scheme, bug):
    """The scale's biased exponent is stored in a byte without a floor, so that of a block of zeros wraps around."""
    x = x.astype(F32)
    biased = exponents(block_maxima(x, 32), 0x3FFFFF) - 2
    scales, inverse = e8m0(biased)
    if bug:
        scales = biased.astype(np.uint8).view(scales.dtype)
    return pack_e2m1(x * spread(inverse, 32, x)), scales


def nvfp4(x, global_scale, fault):
    x, global_scale = x.astype(F32), F32(global_scale)
    exact = global_scale * (block_maxima(x, 16) * F32(1 / 6))
    scales = (exact if fault == "overflow" else np.minimum(exact, 448)).astype(ml_dtypes.float8_e4m3fn)
    used = np.minimum(exact, 448) if fault == "unrounded" else scales.astype(F32)
    inverse = np.where(used != 0, 1 / (used * (1 / global_scale)), F32(0))
    return pack_e2m1(x * spread(inverse, 16, x)), scales


@twins("quantize_fp4", where={"scheme": "nvfp4"})
def codes_from_unrounded_scale(x, scheme, global_scale, bug):
    """The codes come from the scale as it was before it was rounded to float8."""
    return nvfp4(x, global_scale, bug and "unrounded")


@twins("quantize_fp4", where={"scheme": "nvfp4"})
def block_scale_not_saturated(x, scheme, global_scale, bug):
    """A block's scale is cast to float8 without a clamp, so it is NaN where the global scale is too large."""
    return nvfp4(x, global_scale, bug and "overflow")
