"""What one job's cases have reached on one target, so that it reports only the news."""

from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.protocol import CaseResult
from tilefuzz.fuzz.execute.prepared import CallResult
from tilefuzz.oracles.sampled import SampledJudge
from tilefuzz.strategies.sampling.coverage import Coverage


class Reached:
    def __init__(self, space: Space) -> None:
        self._space, self._coverage = space, Coverage(space)
        self._unreached = (1 << len(self._coverage.cells)) - 1
        self._largest = {name: -1 for name in space.fields if space.is_limited(name) and not space.domains[name].named}
        self._configs: set[tuple[str, str, int]] = set()

    def added_to(self, result: CaseResult, call: CallResult) -> CaseResult:
        """Returns the result of a case that ran, with its new cells, sizes and configurations."""
        space, prepared, note = self._space, call.prepared, ""
        cells = self._coverage.of(prepared.case) & self._unreached if self._unreached else 0
        self._unreached &= ~cells
        sizes = {
            name: size for name, largest in self._largest.items() if (size := space.size(prepared.case, name)) > largest
        }
        self._largest |= sizes
        configs = tuple(config for config in call.outcome.configs if config not in self._configs)
        self._configs.update(configs)
        if prepared.grown and (growth := space.op.large_index(prepared.case)):
            note = f"a case ran with huge tensors along {growth.axis}"
        elif isinstance(prepared.judge, SampledJudge):
            note = "a case of production size was judged on a sample"
        return result._replace(cells=cells, sizes=tuple(sizes.items()), configs=configs, note=note)
