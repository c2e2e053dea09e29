"""How a kernel declares arithmetic that is weaker than the default."""

import json
import math
from dataclasses import dataclass, fields
from typing import Any

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import BFLOAT16, FLOAT8S, FLOAT22, FLUSHED_FLOAT16, TFLOAT32, WIDE_FLOATS, dtype_name

DEFAULT_ULPS = 4.0

# "cuda" and "cuda_tf32" are Ada and Hopper, whose tensor cores alone sum float8 products in fewer bits than float32.
NVIDIA_PROFILES = ("cuda", "cuda_tf32", "cuda_wide_sums", "cuda_wide_sums_tf32")
# The worst float32 error of each function, in units in the last place, from JAX's "Numerical accuracy" tables. A GPU
# has the worse of that and of CUDA's programming guide. None of them was measured by this project.
_FUNCTIONS = ("exp", "log", "tanh", "sigmoid", "reciprocal", "rsqrt", "sqrt", "sin", "erf")
_ULPS = {
    "cpu": (1.5, 1.5, 5, 2.5, 0.5, 2, 0.5, 0.5, 7),
    **dict.fromkeys((*NVIDIA_PROFILES, "rocm", "rocm_mi200"), (2, 1, 5.5, 4, 2, 2, 2, 2, 6.5)),
    **dict.fromkeys(("tpu_v2", "tpu_v3", "tpu_v4", "tpu_v5e"), (116, 4030.5, 1365.5, 243, 198, 2.5, 3, 3.5, 7.5)),
    "tpu_v5p": (109.5, 62, 92, 124, 40, 2.5, 3, 3.5, 8.5),
    "tpu_v6e": (64.5, 2.5, 1.5, 65.5, 1.5, 1.5, 2, 3.5, 1.5),
    "tpu_7x": (65, 2.5, 1.5, 64, 1.5, 1, 2, 3.5, 1.5),
}
DEVICE_ULPS = {device: dict(zip(_FUNCTIONS, ulps, strict=True)) for device, ulps in _ULPS.items()}
# What a device's matrix unit rounds operands to, and what it sums float8 products in, unless told otherwise.
MATRIX_OPERANDS = {device: TFLOAT32 for device in _ULPS if device.endswith("tf32")}
MATRIX_OPERANDS |= {device: BFLOAT16 for device in _ULPS if device.startswith("tpu")}
FLOAT8_SUMS = {"cuda": FLOAT22, "cuda_tf32": FLOAT22}
# What a device's matrix unit takes float16 operands as.
FLOAT16_OPERANDS = {"rocm_mi200": FLUSHED_FLOAT16}


def gpu_profile(architecture: str, *, has_tf32: bool) -> str:
    """Returns the profile of a GPU such as "sm90" or "gfx942". `has_tf32` says whether products may use TF32."""
    if architecture.startswith("gfx"):
        return "rocm_mi200" if architecture.startswith("gfx90a") else "rocm"
    return ("cuda" if architecture in ("sm89", "sm90") else "cuda_wide_sums") + ("_tf32" if has_tf32 else "")


class _DefaultName(str):
    """The default of an attribute, which a device's profile may replace. The same name written out is kept."""


class _DefaultNumber(float):
    """The same for a number."""


_FLOAT32, _ULPS_BY_DEFAULT, _CPU = _DefaultName("float32"), _DefaultNumber(DEFAULT_ULPS), _DefaultName("cpu")


@dataclass(frozen=True, kw_only=True, eq=False)
class Precision:
    """The arithmetic that a kernel uses. The error bound is derived from it.

    Formats are dtype names, "tfloat32", "float22", or "input" for the dtype of the case at hand. Each attribute
    widens only the steps that it names, and one that is given outranks the device's profile.

    Attributes:
        scores: what scores are rounded to on their way into an exponential or a comparison.
        operands: what both sides of each product are rounded to, and each step of an elementwise function.
        accumulator: what every sum is kept in, dot products included.
        partials: what the running output or the results of splits are kept in. `accumulator` covers this.
        ulps: the error of exp, log, tanh, reciprocal and the like, in float32 units in the last place.
        device: a profile such as "tpu_v5e" or "cuda_tf32". It stands in for the attributes that are not given,
            with each function's published error and the matrix unit's formats. A run on a device picks its own.
    """

    scores: str = _FLOAT32
    operands: str = _FLOAT32
    accumulator: str = _FLOAT32
    partials: str = _FLOAT32
    ulps: float = _ULPS_BY_DEFAULT
    device: str = _CPU

    def __post_init__(self) -> None:
        valid = (*WIDE_FLOATS, *FLOAT8S, TFLOAT32.name, FLOAT22.name, "input")
        for stage in explicit_parts(self).keys() & {"scores", "operands", "accumulator", "partials"}:
            name = dtype_name(getattr(self, stage))
            if name not in valid:
                raise unknown(f"format for Precision({stage}=...)", name, valid)
            object.__setattr__(self, stage, name)
        if not isinstance(self.ulps, int | float) or not 0 < self.ulps < math.inf:
            raise UsageError(f"Precision(ulps={self.ulps!r}) must be a positive number.")
        if not isinstance(self.device, str) or self.device not in DEVICE_ULPS:
            raise unknown("device for Precision(device=...)", self.device, DEVICE_ULPS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Precision) and explicit_parts(self) == explicit_parts(other)

    def __hash__(self) -> int:
        return hash(tuple(explicit_parts(self).items()))


PARTS = [part.name for part in fields(Precision)]


def explicit_parts(precision: Precision) -> dict[str, Any]:
    """Returns the attributes that were given."""
    return {name: value for name, value in vars(precision).items() if type(value) not in (_DefaultName, _DefaultNumber)}


def declaration_text(precision: Precision) -> str:
    """Returns the argument of `target` that declares this arithmetic."""
    parts = ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted(explicit_parts(precision).items()))
    return f"precision=tilefuzz.Precision({parts})"


def precision_record(precision: Precision) -> dict[str, Any]:
    """Returns every attribute, and under "explicit" the names of any that were given their default value."""
    defaults = Precision()
    explicit = [name for name, value in explicit_parts(precision).items() if value == getattr(defaults, name)]
    record: dict[str, Any] = json.loads(json.dumps(vars(precision)))
    return record | ({"explicit": explicit} if explicit else {})


def precision_in_record(record: dict[str, Any]) -> Precision:
    defaults, explicit = vars(Precision()), record.get("explicit", [])
    parts = {name: value for name, value in record.items() if name != "explicit"}
    return Precision(**{name: value for name, value in parts.items() if name in explicit or value != defaults[name]})
