"""Shrinks the value that sets a wrong result off, in an argument that has the shape of the result."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.failure import Failure
from tilefuzz.core.formats import WIDE_FLOATS, Array, decoded, raw, stored_name
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import ZEROED, PreparedCase

_PROBES = 12  # on each side of the threshold
_DIGITS = 3


@dataclass(frozen=True)
class Threshold:
    """The magnitude past which the elements of an argument give a wrong result.

    Attributes:
        signs: of the values that do.
        is_upper: whether larger magnitudes fail. If not, smaller ones do, short of zero.
        inputs: with the argument just past the threshold. They give `failure`.
    """

    argument: str
    limit: float
    signs: tuple[int, ...]
    is_upper: bool
    inputs: Inputs
    failure: Failure

    def to_json(self) -> dict[str, Any]:
        return {"argument": self.argument, "limit": self.limit, "signs": list(self.signs), "is_upper": self.is_upper}

    def __str__(self) -> str:
        name = self.argument if len(self.signs) == 1 else f"|{self.argument}|"
        if self.signs == (-1,):
            return f"{name} < {-self.limit:g}" if self.is_upper else f"{-self.limit:g} < {name} < 0"
        return f"{name} > {self.limit:g}" if self.is_upper else f"0 < {name} < {self.limit:g}"


def is_past(threshold: dict[str, Any], inputs: Inputs) -> bool:
    """Whether any element lies past a threshold, given as `Threshold.to_json` returns it."""
    values, limit = decoded(inputs[threshold["argument"]]), threshold["limit"]
    with np.errstate(invalid="ignore"):
        is_beyond = np.abs(values) > limit if threshold["is_upper"] else np.abs(values) < limit
        return bool((is_beyond & np.isin(np.sign(values), threshold["signs"])).any())


def find_threshold(executor: Executor, prepared: PreparedCase, failure: Failure) -> Threshold | None:
    """Fills the arguments with the worst element's operands, and moves each towards 1 until the result is right.

    Raises Unsupported if the target declines.
    """
    assert failure.output is not None
    judge, shape = prepared.judge, prepared.judge.buffers[failure.output][0]
    operands = {
        name: np.full_like(value, value[failure.index])
        for name, value in judge.inputs.items()
        if isinstance(value, np.ndarray) and value.shape == shape and stored_name(value.dtype) in WIDE_FLOATS
    }
    searches = (_Search(executor, prepared, judge.inputs | operands, name, failure) for name in operands)
    return next(filter(None, (search.threshold() for search in searches)), None)


class _Search:
    """Works on the bits of a magnitude, which are in the same order as the numbers."""

    def __init__(self, executor: Executor, prepared: PreparedCase, inputs: Inputs, name: str, failure: Failure) -> None:
        self._executor, self._prepared, self._inputs, self._name, self._sought = (
            executor,
            prepared,
            inputs,
            name,
            failure,
        )
        self._array: Array = inputs[name]

    def _bits(self, value: float) -> int:
        return int(raw(np.array([abs(value)], np.float32).astype(self._array.dtype))[0])

    def _value(self, bits: int) -> float:
        return float(decoded(np.array([bits], raw(self._array).dtype).view(self._array.dtype))[0])

    def _with(self, bits: int, sign: int) -> Inputs:
        return self._inputs | {self._name: np.full_like(self._array, sign * self._value(bits))}

    def _failure(self, bits: int, sign: int) -> Failure | None:
        prepared = self._executor.prepare(self._prepared.case, self._with(bits, sign))
        failure = self._executor.call(prepared, ZEROED).failure_of(str(self._sought.output))
        return failure if failure and failure.wrong_result else None

    def _fails_between(self, first: int, last: int, sign: int) -> list[bool]:
        return [self._failure(int(bits), sign) is not None for bits in np.linspace(first, last, _PROBES).round()]

    def threshold(self) -> Threshold | None:
        own = float(decoded(self._array).flat[0])
        if not own or math.isnan(own):
            return None
        sign, one = int(math.copysign(1, own)), self._bits(1.0)
        start = min(self._bits(own), self._bits(math.inf) - 1)
        if self._failure(one, sign) or not self._failure(start, sign):
            return None
        passing, failing, is_upper = one, start, start > one
        while abs(failing - passing) > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if self._failure(middle, sign) else (middle, failing)
        # Rounded away from 1, so that all which lies past the printed limit fails.
        middle_value = (self._value(passing) + self._value(failing)) / 2
        unit = 10.0 ** (math.floor(math.log10(middle_value)) + 1 - _DIGITS)
        limit = float(f"{(math.ceil if is_upper else math.floor)(middle_value / unit) * unit:.{_DIGITS}g}")
        with np.errstate(over="ignore"):
            shown = sorted([failing, self._bits(limit) + (1 if is_upper else -1), start])[1]
        failure = self._failure(shown, sign)
        # An error that grows smoothly has no threshold. Where it just passes its bound, it would look like noise.
        if failure and not (failure.non_finite or failure.is_gross):
            return None
        if (
            not failure
            or any(self._fails_between(one, passing, sign))
            or not all(self._fails_between(shown, start, sign))
        ):
            return None
        is_symmetric = all(self._fails_between(shown, start, -sign)) and not self._failure(passing, -sign)
        return Threshold(
            self._name, limit, (1, -1) if is_symmetric else (sign,), is_upper, self._with(shown, sign), failure
        )
