"""How a kernel declares arithmetic that is weaker than the default."""

import math
from dataclasses import dataclass

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import FORMATS, dtype_name


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The arithmetic that a kernel uses. The error bound is derived from it.

    Formats are dtype names, or "input" for the dtype of the case at hand.

    Attributes:
        scores: what scores are rounded to on their way into the exponential.
        operands: what both sides of each matrix product are rounded to.
        accumulator: what every sum is kept in, dot products included.
        partials: what the running output or the results of splits are kept in. `accumulator` covers this.
        ulps: the error of exp, log, tanh and reciprocal, in float32 units in the last place.
    """

    scores: str = "float32"
    operands: str = "float32"
    accumulator: str = "float32"
    partials: str = "float32"
    ulps: float = 4.0

    def __post_init__(self) -> None:
        for stage in ("scores", "operands", "accumulator", "partials"):
            name = dtype_name(getattr(self, stage))
            if name != "input" and name not in FORMATS:
                raise unknown(f"format for Precision({stage}=...)", name, [*FORMATS, "input"])
            object.__setattr__(self, stage, name)
        if not isinstance(self.ulps, int | float) or not 0 < self.ulps < math.inf:
            raise UsageError(f"Precision(ulps={self.ulps!r}) must be a positive number.")
