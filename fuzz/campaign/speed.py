"""Predicts how long a call will take, so that a timed run can leave out cases that would use its time up."""

import math
from dataclasses import dataclass


@dataclass
class Speed:
    """How the time of a call grows with the cost of its case, beyond what even the smallest takes."""

    cases: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    fastest: float = math.inf

    def record(self, cost: float, seconds: list[float], *, compiles: bool) -> None:
        """Counts the calls of one case. A first call may have gone on imports, or on compiling."""
        if len(seconds) > int(compiles or not self.cases):
            self.cases, self.cost, self.seconds = self.cases + 1, self.cost + cost, self.seconds + min(seconds)
            self.fastest = min(self.fastest, *seconds)

    def is_too_slow(self, cost: float, most_seconds: float) -> bool:
        """Whether a case is expected to take longer than this."""
        return self.cost > 0 and cost * (self.seconds - self.cases * self.fastest) / self.cost > most_seconds
