"""Predicts how long a call will take, from the calls that were most like it."""

import math

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.field import Role
from tilefuzz.core.formats import Array
from tilefuzz.core.space import Space

_KEPT, _NEAREST = 256, 3
# Of the quickest call, at least this share is taken to grow with the sizes.
_GROWING_SHARE = 0.05


class Speed:
    """An interpreter pays for each program and a CPU for each element, so time may grow with any size, or with none.

    A prediction takes it to grow in proportion to every size that is larger than in a call that was measured.

    Attributes:
        fastest: the seconds of the quickest call.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        # A size that starts at 0 is padding, which only the op's cost counts.
        self._sizes = [
            name
            for name, field in space.fields.items()
            if field.role is Role.SHAPE and field.usual and (field.default.numbers or [0])[0]
        ]
        self._logarithms = np.zeros((_KEPT, 1 + len(self._sizes)))
        self._seconds = np.zeros(_KEPT)
        self._recorded = 0
        self.fastest = math.inf

    def _logarithms_of(self, case: Case, cost: float) -> Array:
        return np.log([max(cost, 1), *(max(self._space.size(case, name), 1) for name in self._sizes)])

    def record(self, case: Case, cost: float, seconds: list[float], *, compiles: bool) -> None:
        """Counts the calls of one case. A first call may have gone on imports, or on compiling."""
        if len(seconds) > int(compiles or not self._recorded):
            at = self._recorded % _KEPT
            self._logarithms[at], self._seconds[at] = self._logarithms_of(case, cost), min(seconds)
            self._recorded, self.fastest = self._recorded + 1, min(self.fastest, *seconds)

    def seconds(self, case: Case, cost: float) -> float:
        """Returns what a call is expected to take, or 0 if none has been measured."""
        if not (count := min(self._recorded, _KEPT)):
            return 0.0
        differences = self._logarithms_of(case, cost) - self._logarithms[:count]
        growth = np.maximum(differences[:, 1:].clip(0).sum(1), differences[:, 0])
        nearest = (growth + np.abs(differences[:, 1:]).sum(1)).argsort()[:_NEAREST]
        growing = np.maximum(self._seconds[nearest] - self.fastest, _GROWING_SHARE * self.fastest)
        return self.fastest + float(np.sort(growing * np.exp(growth[nearest]))[(len(nearest) - 1) // 2])

    def seconds_for_more(self, case: Case, cost: float, name: str, more: int) -> float:
        """Returns what a call is expected to take if one size, in proportion to which its cost grows, is larger."""
        size = max(case[name], 1)
        return self.seconds(Case(case.op, {**case, name: size + more}), cost * (size + more) / size)
