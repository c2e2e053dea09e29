"""The calls that the checks make on one case."""

from dataclasses import replace

from tilefuzz.core.flush import Flush
from tilefuzz.fuzz.execute.executor import Executor, PendingCall
from tilefuzz.fuzz.execute.prepared import CallResult, MemoryFill, PreparedCase

# For a flaky kernel, how often a dependence must show again before it is believed.
MOST_CONFIRMATIONS = 4


class CaseCalls:
    """The calls on one case. Each is made once, however many outputs and checks ask for it."""

    def __init__(
        self, executor: Executor, prepared: PreparedCase, timeout: float | None = None, flush: Flush | None = None
    ) -> None:
        """With `flush`, the tensors of all its calls lie next to unmapped pages."""
        self.executor, self.prepared, self._timeout, self.flush = executor, prepared, timeout, flush
        self.pending: dict[MemoryFill, PendingCall] = {}
        self._results: dict[tuple[MemoryFill, int], CallResult] = {}

    def submit(self, fill: MemoryFill) -> None:
        """Starts a call whose result will be asked for later."""
        self.pending[fill] = self._submit(fill)

    def _submit(self, fill: MemoryFill) -> PendingCall:
        return self.executor.submit(
            self.prepared, replace(fill, flush=self.flush) if self.flush else fill, self._timeout
        )

    def result(self, fill: MemoryFill, repeat: int = 0) -> CallResult:
        """Returns the first call with this fill, or a repeat of it. Raises Unsupported if the target declines."""
        if (result := self._results.get((fill, repeat))) is None:
            pending = self.pending.pop(fill, None) or self._submit(fill)
            result = self.executor.collect(pending)
            if repeat <= MOST_CONFIRMATIONS:  # a rare failure takes thousands, and none is asked for twice
                self._results[fill, repeat] = result
        return result

    @property
    def seconds(self) -> list[float]:
        """What each call that has returned took."""
        return [result.outcome.seconds for result in self._results.values() if result.outcome.seconds]

    def discard_pending(self) -> None:
        while self.pending:
            self.executor.runner.discard(self.pending.popitem()[1].ticket)
