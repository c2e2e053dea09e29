"""Number formats, held as data."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

# Hardware may flush float32 and bfloat16 values below this to zero.
FLUSH = 2.0**-125
_EXPONENT_BITS, _LARGEST_POWER = 0x7FF << 52, 2.0**1023


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals."""

    name: str
    bits: int  # of the significand, with the hidden one
    min_exponent: int  # of the smallest normal number
    largest: float
    nan_code: int
    has_infinity: bool = True

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.name)

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 2.0**-self.bits

    @property
    def underflow(self) -> float:
        """The largest absolute error of rounding, or flushing, a number below the normal range."""
        return max(2.0 ** (self.min_exponent - self.bits), FLUSH)

    def step(self, values: Array) -> Array:
        """Returns the distance between neighbours, around each value."""
        # Clearing the sign and the significand leaves the power of two below, far sooner than frexp does.
        power = (np.asarray(values, np.float64).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        step: Array = np.minimum(np.maximum(power, 2.0**self.min_exponent), _LARGEST_POWER) * 2.0 ** (1 - self.bits)
        return step

    def rounding_error(self, magnitude: Array) -> Array:
        """Returns the largest error of rounding any value up to `magnitude`: half a unit in its last place."""
        error: Array = np.maximum(self.step(magnitude) / 2, FLUSH)
        return error

    def round(self, values: Array) -> Array:
        """Rounds to nearest even, in float64. Nothing overflows, and NaN, infinities and -0 stay as they are."""
        step = self.step(values)
        rounded: Array = np.rint(values / step) * step
        return rounded

    def encode(self, values: Array) -> Array:
        """Rounds through float32. Finite values saturate, as do infinities if the format has none."""
        with np.errstate(invalid="ignore"):
            if not np.abs(values).max(initial=0) <= self.largest:
                kept = np.isinf(values) & self.has_infinity
                values = np.where(kept, values, np.clip(values, -self.largest, self.largest))
            return self._store(np.array(values, np.float32))

    def _store(self, values: Array) -> Array:
        return values.astype(self.dtype, copy=False)

    def decode(self, array: Array) -> Array:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return array.astype(np.float64)


class _Flushing(Format):
    """A format whose subnormals the hardware takes as zero."""

    @property
    def underflow(self) -> float:
        return 2.0**self.min_exponent


class _Int8(Format):
    """Integers are the subnormals of a format that has nothing else. NaN is stored as 0."""

    def encode(self, values: Array) -> Array:
        stored: Array = np.rint(np.clip(np.nan_to_num(values), -128, 127)).astype(np.int8)
        return stored


class _HiFloat8(Format):
    """Ascend's tapered float: the further from 1, the fewer mantissa bits. Its codes are held as uint8."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8)

    @cached_property
    def _values(self) -> Array:
        positive = [0.0, *(2.0 ** (code - 23) for code in range(1, 8))]
        # Each range of codes starts at twice the last one's start, and has one more exponent bit.
        for first, end, exponent_bits, mantissa_bits in (
            (8, 16, 0, 3), (16, 32, 1, 3), (32, 64, 2, 3), (64, 96, 3, 2), (96, 128, 4, 1),
        ):  # fmt: skip
            half = 1 << exponent_bits >> 1
            for code in range(end - first):
                field, mantissa = divmod(code, 1 << mantissa_bits)
                exponent = half + field if field < half else -field
                positive.append(2.0**exponent * (1 + mantissa / (1 << mantissa_bits)))
        positive[0x6F] = np.inf
        return np.array([*positive, np.nan, *(-value for value in positive[1:])])

    def step(self, values: Array) -> Array:
        exponent = np.frexp(np.maximum(np.abs(values), 2.0**self.min_exponent))[1] - 1
        distance = np.abs(exponent)
        step: Array = np.ldexp(1.0, exponent - 3 + (distance > 3) + (distance > 7) + (exponent < -15))
        return step

    def _store(self, values: Array) -> Array:
        order = np.argsort(self._values)  # NaN sorts last, here and in the search
        codes: Array = order[np.searchsorted(self._values[order], self.round(values))].astype(np.uint8)
        return codes

    def decode(self, array: Array) -> Array:
        values: Array = self._values[array]
        return values


FLOAT16 = Format("float16", 11, -14, 65504.0, 0x7FFF)
BFLOAT16 = Format("bfloat16", 8, -126, (2 - 2.0**-7) * 2.0**127, 0x7FFF)
FLOAT32 = Format("float32", 24, -126, (2 - 2.0**-23) * 2.0**127, 0x7FFFFFFF)
FLOAT8_E4M3FN = Format("float8_e4m3fn", 4, -6, 448.0, 0x7F, has_infinity=False)
FLOAT8_E5M2 = Format("float8_e5m2", 3, -14, 57344.0, 0x7F)
FLOAT8_E4M3FNUZ = Format("float8_e4m3fnuz", 4, -7, 240.0, 0x80, has_infinity=False)
FLOAT8_E5M2FNUZ = Format("float8_e5m2fnuz", 3, -15, 57344.0, 0x80, has_infinity=False)
HIFLOAT8 = _HiFloat8("hifloat8", 4, -22, 32768.0, 0x80)
# Powers of two, with no sign and no zero.
E8M0 = Format("float8_e8m0fnu", 1, -127, 2.0**127, 0xFF, has_infinity=False)
INT8 = _Int8("int8", 8, 7, 127.0, 0x7F, has_infinity=False)

FORMATS = {
    format.name: format
    for format in (
        FLOAT16, BFLOAT16, FLOAT32, FLOAT8_E4M3FN, FLOAT8_E5M2, FLOAT8_E4M3FNUZ, FLOAT8_E5M2FNUZ, HIFLOAT8, E8M0, INT8,
    )
}  # fmt: skip
# Formats that tensor cores compute in and nothing is stored in. They truncate, which costs one bit against rounding.
TFLOAT32 = Format("tfloat32", 11 - 1, -126, FLOAT32.largest, 0)
FLOAT22 = Format("float22", 14 - 1, -126, FLOAT32.largest, 0)
# An operand that is in float16 already, on a matrix unit that rounds it no further but flushes it.
FLUSHED_FLOAT16 = _Flushing("flushed float16", FLOAT32.bits, FLOAT16.min_exponent, FLOAT32.largest, 0)
COMPUTE_FORMATS = FORMATS | {format.name: format for format in (TFLOAT32, FLOAT22)}
WIDE_FLOATS = (FLOAT16.name, BFLOAT16.name, FLOAT32.name)
FLOAT8S = (FLOAT8_E4M3FN.name, FLOAT8_E5M2.name)
RARE_FLOAT8S = (FLOAT8_E4M3FNUZ.name, FLOAT8_E5M2FNUZ.name, HIFLOAT8.name)

_ALIASES = {
    "fp16": "float16", "f16": "float16", "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32", "f32": "float32", "tf32": "tfloat32",
    "e4m3": "float8_e4m3fn", "e4m3fn": "float8_e4m3fn", "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2": "float8_e5m2", "e5m2fnuz": "float8_e5m2fnuz",
    "e8m0": "float8_e8m0fnu", "hif8": "hifloat8",
}  # fmt: skip


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == HIFLOAT8.name:
        return HIFLOAT8.dtype
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (it can take a second, so only those who need it wait)

    return np.dtype(name)


@cache
def stored_name(dtype: np.dtype[Any]) -> str:
    """Returns the name of what an array of this dtype holds."""
    return HIFLOAT8.name if dtype == np.uint8 else dtype.name


def format_of(dtype: np.dtype[Any]) -> Format:
    return FORMATS[stored_name(dtype)]


def decoded(array: Array) -> Array:
    """Returns the numbers in an array of any dtype, as float64."""
    return FORMATS.get(stored_name(array.dtype), FLOAT32).decode(array)


def nan_to_num(array: Array, **replacements: Any) -> Array:
    """Does what numpy's does, but returns an array that is finite already, as nearly all are, without a slow copy."""
    return array if np.isfinite(array).all() else np.nan_to_num(array, **replacements)


def raw(array: Array) -> Array:
    """Returns an array's bits, as unsigned integers."""
    return array.view(f"u{array.itemsize}")


def dtype_name(dtype: object) -> str:
    """Returns the numpy name for an alias such as "bf16", or for a numpy, torch or jax dtype."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    return _ALIASES.get(name, name)
