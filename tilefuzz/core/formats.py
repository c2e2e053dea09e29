"""Number formats, held as data."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

# Hardware may flush float32 and bfloat16 values below this to zero.
FLUSH = 2.0**-125


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals."""

    name: str
    bits: int  # of the significand, with the hidden one
    min_exponent: int  # of the smallest normal number
    largest: float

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

    def rounding_error(self, magnitude: Array) -> Array:
        """The largest error of rounding any value up to `magnitude`: half a unit in its last place."""
        _, exponent = np.frexp(np.maximum(magnitude, FLUSH))
        error: Array = np.maximum(np.ldexp(self.roundoff, exponent - 1), self.underflow)
        return error


FLOAT16 = Format("float16", 11, -14, 65504.0)
BFLOAT16 = Format("bfloat16", 8, -126, (2 - 2.0**-7) * 2.0**127)
FLOAT32 = Format("float32", 24, -126, (2 - 2.0**-23) * 2.0**127)
FLOAT8_E4M3FN = Format("float8_e4m3fn", 4, -6, 448.0)
FLOAT8_E5M2 = Format("float8_e5m2", 3, -14, 57344.0)

FORMATS = {each.name: each for each in (FLOAT16, BFLOAT16, FLOAT32, FLOAT8_E4M3FN, FLOAT8_E5M2)}
WIDE_FLOATS = (FLOAT16.name, BFLOAT16.name, FLOAT32.name)
FLOAT8S = (FLOAT8_E4M3FN.name, FLOAT8_E5M2.name)

_ALIASES = {
    "fp16": "float16", "f16": "float16", "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32", "f32": "float32",
    "e4m3": "float8_e4m3fn", "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}  # fmt: skip


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (it can take a second, so only those who need it wait)

    return np.dtype(name)


@cache
def format_of(dtype: np.dtype[Any]) -> Format:
    return FORMATS[dtype.name]


def dtype_name(dtype: object) -> str:
    """The numpy name for an alias such as "bf16", or for a numpy, torch or jax dtype."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    return _ALIASES.get(name, name)
