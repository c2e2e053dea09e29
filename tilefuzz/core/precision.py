"""How a kernel declares arithmetic that is weaker than the default."""

import math
from dataclasses import dataclass

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import BFLOAT16, FLOAT8S, FLOAT22, TFLOAT32, WIDE_FLOATS, dtype_name

DEFAULT_ULPS = 4.0

# The worst float32 error of each function, in units in the last place, from JAX's "Numerical accuracy"
# tables and, for CUDA, its programming guide. None of them was measured by this project.
_FUNCTIONS = ("exp", "log", "tanh", "sigmoid", "reciprocal", "rsqrt", "sqrt", "sin", "erf")
_ULPS = {
    "cpu": (1.5, 1.5, 5, 2.5, 0.5, 2, 0.5, 0.5, 7),
    **dict.fromkeys(("cuda", "cuda_tf32"), (2, 1, 2, 4, 2, 2, 2, 2, 2)),
    **dict.fromkeys(("tpu_v2", "tpu_v3", "tpu_v4", "tpu_v5e"), (116, 4030.5, 1365.5, 243, 198, 2.5, 3, 3.5, 7.5)),
    "tpu_v5p": (109.5, 62, 92, 124, 40, 2.5, 3, 3.5, 8.5),
    "tpu_v6e": (64.5, 2.5, 1.5, 65.5, 1.5, 1.5, 2, 3.5, 1.5),
    "tpu_7x": (65, 2.5, 1.5, 64, 1.5, 1, 2, 3.5, 1.5),
}
DEVICE_ULPS = {device: dict(zip(_FUNCTIONS, ulps, strict=True)) for device, ulps in _ULPS.items()}
# What a device's matrix unit rounds operands to, and what it sums float8 products in, unless told otherwise.
MATRIX_OPERANDS = {"cuda_tf32": TFLOAT32} | {device: BFLOAT16 for device in _ULPS if device.startswith("tpu")}
FLOAT8_SUMS = {"cuda": FLOAT22, "cuda_tf32": FLOAT22}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The arithmetic that a kernel uses. The error bound is derived from it.

    Formats are dtype names, "tfloat32", "float22", or "input" for the dtype of the case at hand.

    Attributes:
        scores: what scores are rounded to on their way into an exponential or a comparison.
        operands: what both sides of each product are rounded to, and each step of an elementwise function.
        accumulator: what every sum is kept in, dot products included.
        partials: what the running output or the results of splits are kept in. `accumulator` covers this.
        ulps: the error of exp, log, tanh, reciprocal and the like, in float32 units in the last place.
        device: a profile such as "tpu_v5e" or "cuda_tf32". Each function gets that device's published error, if
            above `ulps`, and matrix products get its matrix unit's formats. A run on a device picks its own.
    """

    scores: str = "float32"
    operands: str = "float32"
    accumulator: str = "float32"
    partials: str = "float32"
    ulps: float = DEFAULT_ULPS
    device: str = "cpu"

    def __post_init__(self) -> None:
        valid = (*WIDE_FLOATS, *FLOAT8S, TFLOAT32.name, FLOAT22.name, "input")
        for stage in ("scores", "operands", "accumulator", "partials"):
            name = dtype_name(getattr(self, stage))
            if name not in valid:
                raise unknown(f"format for Precision({stage}=...)", name, valid)
            object.__setattr__(self, stage, name)
        if not isinstance(self.ulps, int | float) or not 0 < self.ulps < math.inf:
            raise UsageError(f"Precision(ulps={self.ulps!r}) must be a positive number.")
        if not isinstance(self.device, str) or self.device not in DEVICE_ULPS:
            raise unknown("device for Precision(device=...)", self.device, DEVICE_ULPS)
