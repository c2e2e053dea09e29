"""Rules across fields. They repair a case in place, so that nothing drawn is thrown away."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilefuzz.core.domain import Domain

Values = dict[str, Any]
Domains = Mapping[str, Domain]


@dataclass(frozen=True)
class Together:
    """Only some pairs of values go together. `dependent` gives way first."""

    dependent: str
    other: str
    allowed: Callable[[Any, Any], bool]
    text: str

    def repair(self, values: Values, domains: Domains) -> bool:
        if self.dependent not in values or self.allowed(values[self.dependent], values[self.other]):
            return True
        domain = domains[self.dependent]
        for other in (values[self.other], *domains[self.other]):
            for dependent in (*domain.named, *domain.numbers[:1]):
                if self.allowed(dependent, other):
                    values[self.dependent], values[self.other] = dependent, other
                    return True
        return False


@dataclass(frozen=True)
class AtMost:
    """Each length in `small` is at most its partner in `large`, and is 0 where that is 0."""

    small: str
    large: str
    text: str
    when: Callable[[Values], bool] = lambda values: True
    # The values that lift the rule, for domains in which it cannot hold.
    escape: tuple[str, Any] | None = None

    def repair(self, values: Values, domains: Domains) -> bool:
        if self.small not in values or not self.when(values):
            return True
        pairs = []
        for small, large in zip(values[self.small], values[self.large], strict=True):
            if small > large:
                lower = domains[self.small].floor(large) if large else 0
                small = domains[self.small][0] if lower is None else lower
                large = domains[self.large].ceil(small) if small > large else large
            if large is None:
                return self._escape(values, domains)
            pairs.append((small, large))
        values[self.small], values[self.large] = map(list, zip(*pairs, strict=True))
        return True

    def _escape(self, values: Values, domains: Domains) -> bool:
        if self.escape is None or self.escape[1] not in domains[self.escape[0]]:
            return False
        values[self.escape[0]] = self.escape[1]
        return True


Rule = Together | AtMost
