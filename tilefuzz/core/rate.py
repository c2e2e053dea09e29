"""How often a flaky failure shows."""

import math
from dataclasses import dataclass

# A failure that is expected this many times is absent by luck once in 20,000 tries.
_EXPECTED_FAILURES = 10


@dataclass(frozen=True)
class Rate:
    failures: int
    calls: int

    @property
    def share(self) -> float:
        return self.failures / self.calls

    @property
    def calls_to_rule_out(self) -> int | None:
        """How many calls must pass to show that the failure is gone. None if it was seen too rarely to say."""
        return math.ceil(_EXPECTED_FAILURES / self.share) if self.failures > 1 else None

    def __str__(self) -> str:
        if self.failures == 1:
            return f"seen once in {self.calls:,} calls"
        return f"failed {self.failures:,} of {self.calls:,} calls ({self.share:.{0 if self.share >= 0.095 else 1}%})"
