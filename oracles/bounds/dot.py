"""Sums of products, and the layers built from them. docs/bounds.md derives the bound."""

import numpy as np

from tilefuzz.core.formats import FLOAT22, FLUSH, Array, decoded, nan_to_num
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.ops.elementwise import sigmoid, sigmoid_error

# Elements of a weight matrix that are widened at once.
_BLOCK = 2**22
# Enough terms to show that ordinary values are not exact, without looking at all of them.
_SAMPLE = 8
# The float8 products that one instruction of a tensor core adds to each sum.
_TENSOR_CORE_STEP = 32


def _quantum(x: Array, axis: int) -> Array:
    """Returns the largest power of two that divides every entry along an axis, or infinity if all are zero."""
    fraction, exponent = np.frexp(nan_to_num(x))
    significand = np.ldexp(fraction, 53).astype(np.int64)
    lowest_bit = np.ldexp((significand & -significand).astype(np.float64), exponent - 53)
    quantum: Array = np.where(x == 0, np.inf, lowest_bit).min(axis, keepdims=True, initial=np.inf)
    return quantum


def _is_exact(a: Array, b: Array, start: Array | None, size: Array, bits: int) -> Array:
    """Returns a mask of the sums that round in no order of summing.

    All their terms are multiples of one quantum, and the sum of their magnitudes fits in `bits`.
    """

    def fits(terms: slice) -> Array:
        quantum = _quantum(a[..., terms], -1) * _quantum(b[..., terms, :], -2)
        if start is not None:
            quantum = np.minimum(quantum, _quantum(start[..., None], -1)[..., 0])
        return np.asarray(size <= 2.0**bits * quantum)

    sample_fits = fits(slice(_SAMPLE))
    return fits(slice(None)) if sample_fits.any() and a.shape[-1] > _SAMPLE else sample_fits


def _tensor_core_error(
    a: Array, b: Array, sizes: tuple[Array, Array], start: Array | None, inexact: Array | None
) -> Array:
    """Returns what a float8 tensor core can lose of start + a·b, if it takes the terms in order along k.

    Each step aligns its products and the accumulator to the largest of them, and truncates. So the error follows the
    running sum, which for ordinary values is far below the sum of the magnitudes. The accumulator may have started
    afresh at any earlier step, as it does under split-K or promotion to float32. `sizes` are the magnitudes by which
    a and b are aligned, and `inexact` is how far the kernel's own operands may move a running sum.
    """
    total = error = np.zeros_like(a[..., :0] @ b[..., :0, :])
    first = total if start is None else total - start
    lowest, highest = np.minimum(first, 0.0), np.maximum(first, 0.0)
    for at in range(0, a.shape[-1], _TENSOR_CORE_STEP):
        step = slice(at, at + _TENSOR_CORE_STEP)
        step_size = sizes[0][..., step] @ sizes[1][..., step, :]
        largest = (
            np.maximum(total - lowest, highest - total) + step_size + error + (0.0 if inexact is None else inexact)
        )
        error = error + np.where(step_size > 0, (_TENSOR_CORE_STEP + 1) * FLOAT22.roundoff * largest, 0.0)
        total = total + a[..., step] @ b[..., step, :]
        lowest, highest = np.minimum(lowest, total), np.maximum(highest, total)
    return error


def product(
    a: Array, b: Array, arithmetic: Arithmetic, *, a_error: Array | None = None, start: Array | None = None,
    gains: tuple[float, float] = (1.0, 1.0), scales: tuple[Array | float, Array | float] = (1.0, 1.0),
) -> Expected:  # fmt: skip
    """Returns start + a·b with its bound, for a [... m k] and b [... k n].

    `gains` bound what a flushed factor of each side may still be multiplied by, such as its scale. `scales` are
    those that have been multiplied in already.
    """
    a_size = np.abs(a) if a_error is None else np.abs(a) + a_error
    b_size = np.abs(b)
    value, size = a @ b, a_size @ b_size
    if start is not None:
        value, size = value + start, size + np.abs(start)
    # Adding zero rounds nothing. The other five: two scales, their product, the product itself, and `start`.
    terms = (a_size > 0).astype(np.float32) @ (b_size > 0).astype(np.float32)
    roundings, summed_size = terms.astype(np.float64) + 5, size
    if arithmetic.narrow_sums == [FLOAT22]:
        # A tensor core aligns a product by its operands' exponents, and a subnormal has that of the least normal.
        least_normal = 2.0**arithmetic.input.min_exponent
        a_aligned, b_aligned = (
            np.where(x > 0, np.maximum(x, least_normal * np.abs(scale)), 0.0)
            for x, scale in zip((a_size, b_size), scales, strict=True)
        )
        summed_size = size + (a_aligned @ b_aligned - a_size @ b_size)
        in_steps = _tensor_core_error(
            a, b, (a_aligned, b_aligned), start, None if a_error is None else a_error @ b_size
        )
        in_steps += arithmetic.without_sums.sum_error(roundings) * size
        bound = np.minimum(arithmetic.sum_error(roundings) * summed_size, in_steps)
    else:
        bound = arithmetic.sum_error(roundings) * size
    bound += 3 * extra_roundoff(arithmetic.operands) * size
    if a_error is None:
        bits = min(format.bits for format in (arithmetic.operands, arithmetic.accumulator, arithmetic.partials))
        bound = np.where(_is_exact(a, b, start, summed_size, bits), 0.0, bound)
    else:
        bound += a_error @ b_size
    sums = gains[0] * b_size.sum(-2, keepdims=True) + gains[1] * a_size.sum(-1, keepdims=True)
    sum_underflow = max(format.underflow for format in (arithmetic.accumulator, arithmetic.partials))
    bound += arithmetic.operands.underflow * sums + (terms + 2) * max(sum_underflow, FLUSH) * gains[0] * gains[1]
    largest = np.maximum(a_size.max(-1, keepdims=True, initial=0.0), b_size.max(-2, keepdims=True, initial=0.0))
    # Non-finite operands decide nothing: whether 0 × NaN is computed is up to the kernel.
    fits = (largest <= arithmetic.operands.largest) & (size <= arithmetic.accumulator.largest)
    return Expected(value, np.where(fits & ~np.isnan(bound), bound, np.inf), size)


def scaled_product(
    a: Array, a_scale: Array, b: Array, b_scale: Array, arithmetic: Arithmetic, start: Array | None = None
) -> Expected:
    """Returns start + (a·a_scale)(b·b_scale) with its bound. A kernel may apply the scales before, between or after."""
    a_gain, b_gain = (
        1.0 if (scale == 1).all() else max(1.0, np.abs(scale).max(), np.abs(data).max(initial=0.0))
        for data, scale in ((a, a_scale), (b, b_scale))
    )
    return product(a * a_scale, b * b_scale, arithmetic, start=start, gains=(a_gain, b_gain), scales=(a_scale, b_scale))


def layer(x: Array, x_error: Array | None, weight: Array, arithmetic: Arithmetic) -> Expected:
    """Returns x·weight with its bound, for a weight [k n] that is still in its own dtype and may be very large."""
    step = max(1, _BLOCK // max(len(weight), 1))
    starts = range(0, max(weight.shape[1], 1), step)
    parts = [product(x, decoded(weight[:, at : at + step]), arithmetic, a_error=x_error).arrays for at in starts]
    value, bound, size = (np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True))
    return Expected(value, bound, size)


def sigmoid_bound(scores: Expected, arithmetic: Arithmetic) -> Expected:
    """Returns the sigmoid of a layer's result, with its bound."""
    x = scores.value
    error = scores.bound + (EPSILON + 2 * extra_roundoff(arithmetic.scores)) * np.abs(x) + arithmetic.scores.underflow
    value, least, most = sigmoid(x), sigmoid(x - error), sigmoid(x + error)
    own = np.maximum.reduce(
        [sigmoid_error(arithmetic, x + side * error, sigmoid(x + side * error)) for side in (-1, 0, 1)]
    )
    bound = np.maximum(most - value, value - least) + own
    return Expected(value, np.where(np.isfinite(error), bound, np.inf), value)


def mlp(x: Array, x_error: Array | None, w1: Array, w2: Array, arithmetic: Arithmetic) -> Expected:
    """Returns sigmoid(x·w1)·w2 with its bound. The inner layer may be rounded to the input dtype."""
    inner = sigmoid_bound(layer(x, x_error, w1, arithmetic), arithmetic).rounded_to(arithmetic.input)
    return layer(inner.value, inner.bound, w2, arithmetic)
