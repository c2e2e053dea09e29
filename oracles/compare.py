"""Comparing one output with what the oracle expects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilefuzz.core.formats import Array, Format
from tilefuzz.oracles.expected import Expected


@dataclass(frozen=True)
class Mismatch:
    where: str
    worst: str
    ratio: float  # of the worst error to its bound
    non_finite: bool  # some result is not finite where the truth is, or the other way round
    index: tuple[int, ...]  # of the worst element


def error_ratio(got: Array, expected: Expected, format: Format) -> Array:
    """Each element's error over its bound. Above 1 is wrong; never NaN."""
    value, bound = expected.value, expected.bound
    with np.errstate(all="ignore"):
        got = got.astype(np.float64)
        ratio: Array = np.abs(got - value) / bound
        if np.isfinite(ratio).all():
            return ratio
        overflowed = np.isinf(got) & (np.sign(got) * value + bound > format.largest)
        sign_is_free = expected.either_sign & np.isinf(value) & np.isinf(got)
        both_lost = np.isnan(value) & ~np.isfinite(got)
        accepted = (got == value) | (bound == np.inf) | overflowed | sign_is_free | both_lost
        return np.where(accepted, 0.0, np.nan_to_num(ratio, nan=np.inf, posinf=np.inf))


def compare(name: str, axes: Sequence[str], got: Array, expected: Expected, ratio: Array) -> Mismatch | None:
    wrong = ratio > 1
    if not wrong.any():
        return None
    index = tuple(int(each) for each in np.unravel_index(ratio.argmax(), ratio.shape))
    found, wanted = float(got[index]), float(expected.value[index])
    # Enough digits to show the difference, and no more.
    digits = next((n for n in range(4, 17) if f"{found:.{n - 1}g}" != f"{wanted:.{n - 1}g}"), 17)
    worst = f"got {float(f'{found:.{digits}g}')}, expected {float(f'{wanted:.{digits}g}')}"
    if np.isfinite(wanted):
        worst += f", allowed ±{expected.bound[index]:.2g}"
    if np.isfinite(ratio[index]):
        worst += f" ({float(f'{ratio[index]:.3g}'):,g}×)"
    non_finite = bool(np.isinf(ratio).any())
    return Mismatch(describe_elements(name, axes, wrong), worst, float(ratio[index]), non_finite, index)


def describe_elements(name: str, axes: Sequence[str], marked: Array) -> str:
    """Such as "out[seq=0, head=all, dim=3..7]: 10 of 32 elements"."""
    parts = []
    for position, axis in enumerate(axes):
        others = tuple(other for other in range(marked.ndim) if other != position)
        hit = np.flatnonzero(marked.any(axis=others))
        if len(hit) == marked.shape[position] > 1:
            shown = "all"
        elif len(hit) > 2 and hit[-1] - hit[0] == len(hit) - 1:
            shown = f"{hit[0]}..{hit[-1]}"
        else:
            shown = ",".join(map(str, hit[:4])) + ",…" * (len(hit) > 4)
        parts.append(f"{axis}={shown}")
    return f"{name}[{', '.join(parts)}]: {int(marked.sum())} of {marked.size} elements"
