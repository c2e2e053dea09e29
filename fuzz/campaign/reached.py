"""What one job's cases have reached on one target, so that it reports only the news."""

import math

from tilefuzz.core.case import OptionalCase
from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.protocol import CaseResult
from tilefuzz.fuzz.execute.prepared import CallResult
from tilefuzz.oracles.sampled import SampledJudge
from tilefuzz.strategies.sampling.coverage import Coverage

# Or else one optional case would outweigh all others in the share of elements that is undecided.
_MOST_COUNTED = 2**14


class Reached:
    def __init__(self, space: Space) -> None:
        self._space, self._coverage = space, Coverage(space)
        self._unreached = (1 << len(self._coverage.cells)) - 1
        self._largest = {
            name: -1 for name, field in space.fields.items() if field.most and not space.domains[name].named
        }
        self._configs: set[tuple[str, str, int]] = set()

    def added_to(self, result: CaseResult, call: CallResult) -> CaseResult:
        """Returns the result of a case that ran, with its new cells, sizes and configurations."""
        space, prepared = self._space, call.prepared
        cells = self._coverage.of(prepared.case) & self._unreached if self._unreached else 0
        self._unreached &= ~cells
        sizes = {
            name: size for name, largest in self._largest.items() if (size := space.size(prepared.case, name)) > largest
        }
        self._largest |= sizes
        configs = tuple(config for config in call.outcome.configs if config not in self._configs)
        self._configs.update(configs)
        most = _MOST_COUNTED if isinstance(prepared.case, OptionalCase) else math.inf
        growth = space.op.large_index(prepared.case)
        return result._replace(
            elements=tuple((name, counts.scaled_to(most)) for name, counts in result.elements),
            cells=cells,
            sizes=tuple(sizes.items()),
            configs=configs,
            is_sampled=isinstance(prepared.judge, SampledJudge),
            huge=(growth.axis, "") if growth else None,
        )
