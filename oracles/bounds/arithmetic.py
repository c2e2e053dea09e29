"""A declared `Precision`, turned into the error terms that bounds are built from."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from tilefuzz.core.formats import COMPUTE_FORMATS, FLOAT8S, FLOAT16, FLOAT32, Array, Format
from tilefuzz.core.precision import (
    DEVICE_ULPS,
    FLOAT8_SUMS,
    FLOAT16_OPERANDS,
    MATRIX_OPERANDS,
    NVIDIA_PROFILES,
    Precision,
    explicit_parts,
)
from tilefuzz.oracles.expected import EPSILON

# The weakest arithmetic that an error is ever put down to: everything in one 16-bit format, with crude functions.
WEAK = tuple(Precision(scores=name, operands=name, partials=name, ulps=2.0**15) for name in ("bfloat16", "float16"))


def extra_roundoff(format: Format) -> float:
    """Returns the relative error of rounding a float32 to this format."""
    return 0.0 if format is FLOAT32 else format.roundoff


@dataclass(frozen=True)
class Arithmetic:
    input: Format
    scores: Format
    operands: Format
    accumulator: Format
    partials: Format
    precision: Precision

    @staticmethod
    @lru_cache(maxsize=256)
    def of(precision: Precision, input: Format, *, matrix_unit: bool = False) -> "Arithmetic":
        names = (precision.scores, precision.operands, precision.accumulator, precision.partials)
        scores, operands, accumulator, partials = (COMPUTE_FORMATS.get(name, input) for name in names)
        explicit = explicit_parts(precision)
        if matrix_unit and "operands" not in explicit:
            operands = MATRIX_OPERANDS.get(precision.device, FLOAT32)
            operands = FLOAT16_OPERANDS.get(precision.device, operands) if input is FLOAT16 else operands
        if matrix_unit and "accumulator" not in explicit and input.name in FLOAT8S:
            accumulator = FLOAT8_SUMS.get(precision.device, FLOAT32)
        return Arithmetic(input, scores, operands, accumulator, partials, precision)

    def error_of(self, *functions: str) -> float:
        """Returns the relative error of the worst of these float32 functions."""
        return 2 * EPSILON * max(self._ulps[name] for name in functions)

    @cached_property
    def _ulps(self) -> dict[str, float]:
        ulps, published = self.precision.ulps, DEVICE_ULPS[self.precision.device]
        if "ulps" in explicit_parts(self.precision):
            return dict.fromkeys(published, ulps)
        return {name: max(ulps, own) for name, own in published.items()}

    @property
    def fast_tanh_error(self) -> float:
        """The relative error of NVIDIA's `tanh.approx.f32`, with which 16-bit attention kernels cap their scores."""
        is_allowed = self.precision.device in NVIDIA_PROFILES and "ulps" not in explicit_parts(self.precision)
        return 2.0**-11 if is_allowed and self.input.bits < FLOAT32.bits else 0.0

    @cached_property
    def without_sums(self) -> "Arithmetic":
        """The arithmetic of steps that sum nothing."""
        return replace(self, accumulator=FLOAT32, partials=FLOAT32)

    @cached_property
    def without_scores(self) -> "Arithmetic":
        """The arithmetic of steps that have no exponential and no comparison."""
        return replace(self, scores=FLOAT32)

    @cached_property
    def function_error(self) -> float:
        """The relative error of the functions in a softmax."""
        return self.error_of("exp", "reciprocal")

    @cached_property
    def _declared(self) -> tuple[Format, ...]:
        return self.scores, self.operands, self.accumulator, self.partials

    @cached_property
    def narrow_sums(self) -> list[Format]:
        return [format for format in dict.fromkeys([self.accumulator, self.partials]) if format is not FLOAT32]

    @cached_property
    def roundoff(self) -> float:
        """What the coarsest of the declared formats adds to a float32 rounding."""
        return max(map(extra_roundoff, self._declared))

    @cached_property
    def underflow(self) -> float:
        """The absolute error of a weight that passes through any of the declared formats."""
        return max(format.underflow for format in self._declared)

    @cached_property
    def largest(self) -> float:
        return min(format.largest for format in self._declared)

    def sum_error(self, terms: Array | int) -> Array:
        """Returns the error of a sum in any order, relative to the sum of its terms' magnitudes."""
        roundoff = EPSILON + sum(format.roundoff for format in self.narrow_sums)
        error: Array = np.expm1(np.minimum(terms * roundoff, 30.0))
        return error


def narrow_sum_error(format: Format, terms: Array, total: Array, rest: Array) -> Array:
    """Returns the error of a sum that is kept in a narrow format, in any order.

    Each addition is off by a roundoff of the total at most, but also by no more than its smaller side, and
    a term is on the smaller side at most log₂(terms) times. So one dominant term keeps a long sum sharp.
    `rest` is the sum without that term, over the term's share of the weight.
    """
    growth = np.expm1(np.minimum(terms * format.roundoff, 30.0))
    sharp = 2 * format.roundoff * total + (2 + np.minimum(growth, np.log2(terms + 1))) * rest
    error: Array = np.minimum(growth * total, sharp)
    return error
