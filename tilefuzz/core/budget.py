"""How much a case may cost, in the units of `Op.cost`: roughly, array elements touched."""

from dataclasses import dataclass

from tilefuzz.core.errors import UsageError


@dataclass(frozen=True)
class Budget:
    """The cost limits of one run. They never decide whether a saved finding is valid.

    Attributes:
        ceiling: the most that a drawn case may cost. At the default, its oracle takes a few tenths of a second.
        limit: the most that any case may cost. At the default, its oracle takes a few gigabytes.
    """

    ceiling: float = 8_000_000
    limit: float = 2**29

    @property
    def large(self) -> float:
        """The cost above which a case is drawn rarely. Kernels split their work on such cases."""
        return self.ceiling / 10

    @property
    def experiment(self) -> float:
        """The cost of a case that is cheap enough to be one of the hundreds that explain a finding."""
        return self.ceiling / 16

    def check(self, cost: float, what: str) -> None:
        """Raises UsageError if the cost is past the limit."""
        if cost > self.limit:
            raise UsageError(
                f"{what} would touch about {cost:.1e} elements, past the limit of {self.limit:.1e}. "
                "Choose smaller sizes."
            )


DEFAULT_BUDGET = Budget()
