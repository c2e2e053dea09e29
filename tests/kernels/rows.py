"""Elementwise and row kernels, sound and with one fault each. Model-written."""

import ml_dtypes
import numpy as np
from scipy.special import erf

import tilefuzz

from .labels import ROUNDING, UNWRITTEN, VALUE, variants
from .softmaxes import F32, LOG2E, flushed, rounded

HALF = F32(0.5)


def wide(x):
    return flushed(x.astype(F32)) if x.dtype != np.float16 else x.astype(F32)


def keeping_sign(x):
    return np.copysign(wide(x), x.astype(F32))


def declare(op, function):
    def unary(x, out):
        with np.errstate(all="ignore"):
            out[...] = flushed(function(keeping_sign(x)))

    def binary(x, y, out):
        with np.errstate(all="ignore"):
            out[...] = flushed(function(keeping_sign(x), keeping_sign(y)))

    is_binary = op in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    tilefuzz.target(op, name=f"sound_flushing_{op}")(binary if is_binary else unary)


def logistic(x):
    return 1 / (1 + np.exp2(-x * LOG2E))


# As a GPU would: subnormals flushed, base 2, reciprocals, and a maximum that ignores NaN.
for op, function in {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda x, y: x * np.copysign(flushed(1 / y), y),
    "maximum": np.fmax,
    "minimum": np.fmin,
    "exp": lambda x: np.exp2(x * LOG2E),
    "log": lambda x: np.log2(x) * F32(np.log(2)),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "tanh": np.tanh,
    "sigmoid": logistic,
    "silu": lambda x: x * logistic(x),
    "gelu": lambda x: x * (1 + erf(x * F32(0.5**0.5))) * HALF,
}.items():
    declare(op, function)


@variants(
    "add", [("truncates", "cast rounding", {"precision"}), ("tile_corner_unwritten", "shape against tile", UNWRITTEN)]
)
def add(x, y, out, bug):
    total = x.astype(F32) + y.astype(F32)
    if bug == "truncates" and x.dtype == ml_dtypes.bfloat16:
        total = np.where(np.isnan(total), total, (total.view(np.uint32) & 0xFFFF0000).view(F32))
    rows, cols = x.shape
    stored = np.ones(x.shape, bool)
    if bug == "tile_corner_unwritten" and rows > 8 and cols > 128:
        stored[rows // 8 * 8 :, cols // 128 * 128 :] = False
    out[stored] = total[stored]


@variants("tanh", [("overflows", "extreme values", VALUE), ("cancels_near_zero", "extreme values", ROUNDING)])
def tanh(x, bug):
    wide = x.astype(F32)
    if bug == "overflows":
        return np.where(wide > 1, (np.exp(2 * wide) - 1) / (np.exp(2 * wide) + 1), np.tanh(wide))
    return 2 * logistic(2 * wide) - 1 if bug else np.tanh(wide)


@variants("gelu", [("tanh_form", "option mishandled", ROUNDING)])
def gelu(x, bug):
    x = x.astype(F32)
    return HALF * x * (1 + (np.tanh(F32(0.7978846) * (x + F32(0.044715) * x**3)) if bug else erf(x / np.sqrt(F32(2)))))


@variants("sqrt", [("nan_at_zero", "extreme values", VALUE), ("one_bad_pattern", "cast rounding", VALUE)])
def sqrt(x, bug):
    root = np.sqrt(x.astype(F32))
    if bug == "one_bad_pattern" and x.itemsize == 2:
        root[x.view(np.uint16) == 0x5A3C] *= 2
    return np.where(np.isinf(root), root, x.astype(F32) * (1 / root)) if bug == "nan_at_zero" else root


@variants("sin", [("crude_range_reduction", "extreme values", ROUNDING)])
def sin(x, bug):
    x = x.astype(F32)
    return np.sin(np.where(np.abs(x) > 1e4, np.fmod(x, F32(2 * np.pi)), x) if bug else x)


@variants(
    "cast",
    [
        ("ties_away", "cast rounding", ROUNDING),
        ("rounds_twice", "cast rounding", ROUNDING),
        ("nan_becomes_a_number", "cast rounding", VALUE),
        ("flushes_float8_subnormals", "cast rounding", ROUNDING),
    ],
)
def cast(x, to, bug):
    wide = x.astype(F32)
    bits = wide.view(np.uint32)
    if bug == "ties_away" and to == "bfloat16":
        wide = np.where(np.isnan(wide), wide, ((bits + 0x8000) & 0xFFFF0000).view(F32))
    if bug == "nan_becomes_a_number" and to == "bfloat16":
        wide = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(F32)
    if bug == "rounds_twice" and to.startswith("float8"):
        wide = rounded(wide, np.float16)
    if bug == "flushes_float8_subnormals" and to == "float8_e4m3fn":
        wide = np.where(np.abs(wide) < 2.0**-6, F32(0), wide)
    return wide.astype(to)


@tilefuzz.target("cast", conventions={"float8_overflow": "saturate"})
def sound_saturating_cast(x, to):
    largest = float(ml_dtypes.finfo(to).max)
    with np.errstate(all="ignore"):
        return (wide(x).clip(-largest, largest) if to.startswith("float8") else wide(x)).astype(to)


@variants("log_softmax", [("log_of_softmax", "extreme values", VALUE), ("first_131072_columns", "index width", VALUE)])
def log_softmax(x, bug):
    x = x.astype(F32)
    peak = x.max(-1, keepdims=True)
    weights = np.exp(x - peak)
    total = np.cumsum(weights[:, : 2**17 if bug == "first_131072_columns" else None], -1)[:, -1:]
    return np.log(weights / total) if bug == "log_of_softmax" else x - (peak + np.log(total))


@variants(
    "rms_norm",
    [
        ("eps_outside_the_root", "option mishandled", VALUE),
        ("squares_in_float16", "extreme values", ROUNDING),
        ("mean_over_padded_width", "shape against tile", VALUE),
    ],
)
def rms_norm(x, weight, eps, bug):
    squares = (x * x if bug == "squares_in_float16" and x.dtype == np.float16 else wide(x) ** 2).astype(F32)
    cols = -(-x.shape[1] // 64) * 64 if bug == "mean_over_padded_width" and x.shape[1] > 64 else x.shape[1]
    mean = np.cumsum(squares, -1)[:, -1:] / F32(cols)
    root = np.sqrt(mean) + F32(eps) if bug == "eps_outside_the_root" else np.sqrt(mean + F32(eps))
    return (wide(x) / root).astype(x.dtype) * weight


@variants(
    "layer_norm",
    [
        ("variance_from_raw_moments", "extreme values", ROUNDING),
        ("padding_in_the_variance", "shape against tile", VALUE),
        ("unbiased_variance", "option mishandled", VALUE),
    ],
)
def layer_norm(x, weight, bias, eps, bug):
    values, cols = x.astype(F32), x.shape[1]
    mean = np.cumsum(values, -1)[:, -1:] * F32(1 / cols)
    total = np.square(values - mean).sum(-1, keepdims=True)
    if bug == "padding_in_the_variance":
        total += -cols % 8 * mean**2
    variance = total / F32(max(cols - 1, 1) if bug == "unbiased_variance" else cols)
    if bug == "variance_from_raw_moments":
        variance = np.square(values).mean(-1, keepdims=True) - mean**2
    root = 1 / np.sqrt(variance + F32(eps))
    return (rounded(values * root - mean * root, x.dtype) * weight.astype(F32) + bias.astype(F32)).astype(x.dtype)


@variants(
    "topk",
    [
        ("ties_share_an_index", "ties", VALUE),
        ("tie_buffer_of_1024", "ties", VALUE),
        ("padding_scores_zero", "extreme values", VALUE),
        ("compares_in_bfloat16", "cast rounding", {"precision"}),
    ],
)
def topk(x, k, bug):
    scores = rounded(x, "bfloat16") if bug == "compares_in_bfloat16" else wide(x)
    if bug == "padding_scores_zero":
        scores = np.pad(scores, ((0, 0), (0, -x.shape[1] % 32)))
    indices = np.argsort(scores, kind="stable")[:, ::-1][:, :k].copy()
    best = np.take_along_axis(scores, indices, -1)
    if bug == "ties_share_an_index" and k > 1:
        indices[:, 1] = np.where(best[:, 0] == best[:, 1], indices[:, 0], indices[:, 1])
    if bug == "tie_buffer_of_1024":
        indices[(scores == best[:, -1:]).sum(-1) > 1024, -1] = -1
    return indices


@variants("slice_copy", [("start_rounded_down", "layout", VALUE), ("adds_zero", "cast rounding", VALUE)])
def slice_copy(x, start, stop, bug):
    first = start // 8 * 8 if bug == "start_rounded_down" else start
    part = x[:, first : first + stop - start]
    return wide(part).astype(x.dtype) + x.dtype.type(0) if bug == "adds_zero" else part.copy()
