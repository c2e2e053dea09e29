"""How much a case may cost, in the units of `Op.cost`: roughly, array elements touched."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilefuzz.core.errors import UsageError

if TYPE_CHECKING:
    from tilefuzz.core.op import Fields, Op

# Part of the corpus format: no host could run or judge a case that costs more.
LARGEST_COST = 2**38


@dataclass(frozen=True)
class Budget:
    """The limits of one run. They never decide whether a saved finding is valid.

    Attributes:
        ceiling: the most that a drawn case may cost. At the default, its oracle takes a few tenths of a second.
        limit: the most that a case may cost to be judged whole. At the default, its oracle takes a few gigabytes.
        elements: the most that the tensors of a case may hold, if it costs more and so is judged on a sample.
    """

    ceiling: float = 8_000_000
    limit: float = 2**29
    elements: float = 2**28

    @property
    def large(self) -> float:
        """The cost above which a case is drawn rarely. Kernels split their work on such cases."""
        return self.ceiling / 10

    @property
    def experiment(self) -> float:
        """The cost of a case that is cheap enough to be one of the hundreds that explain a finding."""
        return self.ceiling / 16

    @property
    def sample(self) -> float:
        """What the sample of a case may cost."""
        return 3 * self.ceiling

    @property
    def production(self) -> float:
        """The cost above which a case is judged on a sample, if its op allows that."""
        return 8 * self.ceiling

    def problem(self, op: "Op", case: "Fields") -> str | None:
        """Says why a case is too large to run, if it is."""
        if (cost := op.cost(case)) <= self.limit:
            return None
        if op.separable is None or cost > LARGEST_COST:
            limit = self.limit if op.separable is None else LARGEST_COST
            return f"would touch about {cost:.1e} elements, past the limit of {limit:.1e}"
        if (elements := op.separable.elements(case)) > self.elements:
            return f"would hold about {elements:.1e} elements, past the limit of {self.elements:.1e}"
        return None

    def check(self, op: "Op", case: "Fields", what: str) -> None:
        """Raises UsageError if a case is too large to run."""
        if problem := self.problem(op, case):
            raise UsageError(f"{what} {problem}. Choose smaller sizes.")


DEFAULT_BUDGET = Budget()
