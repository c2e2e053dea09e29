"""Comparing one output with what the oracle expects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import INT8, Array, Format, decoded, nan_to_num, raw
from tilefuzz.oracles.expected import Expected


def error_ratio(got: Array, expected: Expected, format: Format, float8_overflow: str) -> Array:
    """Returns each element's error over its bound, which is never NaN. Above 1 is wrong. `format` may overflow."""
    if expected.bits is not None:
        return np.where(_same_bits(got, expected.bits), 0.0, np.inf)
    numbers = decoded(got)
    with np.errstate(all="ignore"):
        ratio = _ratio(numbers, expected, format, float8_overflow)
        for other in expected.others:
            if ratio.max(initial=0.0) <= 1:
                break
            ratio = np.minimum(ratio, _ratio(numbers, other, format, float8_overflow))
    return ratio


def _same_bits(got: Array, wanted: Array) -> Array:
    if got.dtype == wanted.dtype:
        return np.asarray(raw(got) == raw(wanted))
    # Widening keeps every number and the sign of zero, but need not keep a NaN's payload.
    got, wanted = decoded(got), decoded(wanted)
    return np.asarray((raw(got) == raw(wanted)) | (np.isnan(got) & np.isnan(wanted)))


def _allowed(got: Array, expected: Expected) -> Array:
    return expected.bound if expected.under is None else np.where(got < expected.value, expected.under, expected.bound)


def _ratio(got: Array, expected: Expected, format: Format, float8_overflow: str) -> Array:
    value, bound = expected.value, expected.bound
    ratio: Array = np.abs(got - value) / _allowed(got, expected)
    is_float8 = format.dtype.itemsize == 1 and format is not INT8
    if np.isfinite(ratio).all() and not is_float8:
        return ratio
    overflows = np.sign(got) * value + bound > format.largest
    overflowed = np.isinf(got) & overflows
    # An infinity on the way to a result that cannot be held soon meets another, or a zero. A cast has no such steps.
    if not (format.has_infinity and expected.final):
        overflowed |= np.isnan(got) & np.isfinite(value) & (np.abs(value) + bound > format.largest)
    if not format.has_infinity:
        overflowed |= np.isnan(got) & np.isinf(value)
    if is_float8:
        saturated = (np.abs(got) == format.largest) & overflows
        overflowed = {"nan": overflowed, "saturate": saturated}.get(float8_overflow, overflowed | saturated)
    sign_is_free = expected.either_sign & np.isinf(value) & np.isinf(got)
    both_lost = np.isnan(value) & (np.isnan(got) if expected.only_nan else ~np.isfinite(got))
    accepted = (got == value) | (bound == np.inf) | overflowed | sign_is_free | both_lost
    return np.where(accepted, 0.0, nan_to_num(ratio, nan=np.inf, posinf=np.inf))


def describe_mismatch(name: str, axes: Sequence[str], got: Array, expected: Expected, ratio: Array) -> Failure:
    """Describes a result of which some `ratio` is above 1."""
    wrong = ratio > 1
    index = tuple(int(position) for position in np.unravel_index(ratio.argmax(), ratio.shape))
    numbers = decoded(got)
    # Of several right answers, the one that it came closest to.
    answers = [expected, *expected.others]
    misses = [abs(numbers[index] - answer.value[index]) / (answer.bound[index] or 1e-300) for answer in answers]
    closest = int(np.argmin(nan_to_num(np.array(misses), nan=np.inf, posinf=np.inf)))
    expected = replace(answers[closest], operands=expected.operands)
    found, wanted = float(numbers[index]), float(expected.value[index])
    # Enough digits to show the difference, and no more.
    digits = next((n for n in range(4, 17) if f"{found:.{n - 1}g}" != f"{wanted:.{n - 1}g}"), 17)
    digits = max(digits, *(len(str(int(abs(number)))) for number in (found, wanted, 0) if abs(number) < 1e9))
    worst = f"got {float(f'{found:.{digits}g}')}, expected {float(f'{wanted:.{digits}g}')}"
    if expected.bits is not None:
        worst += f" (bits {int(raw(got)[index]):#x} for {int(raw(expected.bits)[index]):#x})"
    elif np.isfinite(wanted) and (allowed := _allowed(numbers, expected)[index]):
        worst += f", allowed ±{allowed:.2g}"
        if expected.is_statistical is not None and expected.is_statistical[index]:
            worst += " by the statistical bound"
    if np.isfinite(ratio[index]):
        worst += f" ({float(f'{ratio[index]:.3g}'):,g}×)"
    worst += "".join(f", {key}={operand[index]:.9g}" for key, operand in expected.operands.items())
    if wrong.sum() > 1:
        worst += f", at [{', '.join(f'{axis}={at}' for axis, at in zip(axes, index, strict=True))}]"
    non_finite = bool((wrong & ~(np.isfinite(numbers) & np.isfinite(expected.value))).any())
    sizes = nan_to_num(np.abs(expected.value), posinf=0.0)
    is_gross = bool((wrong & (np.abs(numbers - expected.value) > np.maximum(sizes, sizes.mean()) / 2)).any())
    where = describe_elements(name, axes, wrong)
    return Failure(
        Kind.WRONG_VALUE,
        output=name,
        wrong_result=True,
        non_finite=non_finite,
        is_gross=is_gross,
        index=index,
        ratio=float(ratio[index]),
        metrics=ascend_metrics(numbers, expected),
        where=where,
        worst=worst,
    )


def ascend_metrics(got: Array, expected: Expected) -> dict[str, float]:
    """Returns the mean and largest relative error and the RMS error, over the elements that are finite and judged."""
    counted = np.isfinite(got) & np.isfinite(expected.value) & (expected.bound < np.inf)
    if not counted.any():
        return {}
    error = np.abs(got[counted] - expected.value[counted])
    relative = error / (np.abs(expected.value[counted]) + 1e-7)
    # Scaled, since the truth can be too large to square.
    rms = error.max() * np.sqrt(np.mean(np.square(error / (error.max() or 1.0))))
    return {"MERE": float(relative.mean()), "MARE": float(relative.max()), "RMSE": float(rms)}


def describe_elements(name: str, axes: Sequence[str], marked: Array) -> str:
    """Says which elements are marked, as in "out[seq=0, head=all, dim=3..7]: 10 of 32 elements"."""
    parts = []
    for position, axis in enumerate(axes):
        others = tuple(other for other in range(marked.ndim) if other != position)
        hit = np.flatnonzero(marked.any(axis=others))
        if len(hit) == marked.shape[position] > 1:
            shown = "all"
        elif len(hit) > 2 and hit[-1] - hit[0] == len(hit) - 1:
            shown = f"{hit[0]}..{hit[-1]}"
        else:
            shown = ",".join(map(str, hit[:4])) + (",…" if len(hit) > 4 else "")
        parts.append(f"{axis}={shown}")
    return f"{name}[{', '.join(parts)}]: {int(marked.sum())} of {marked.size} elements"
