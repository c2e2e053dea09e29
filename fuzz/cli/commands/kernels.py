"""Where the kernels for a saved finding come from. A corpus never names code to import."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.executor import Executor, open_executors
from tilefuzz.fuzz.execute.hosts import Selected, Setup
from tilefuzz.fuzz.triage.recheck import space_for
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.runner import Limits


@dataclass
class Kernels(ExitStack):
    """The targets that a command may use. Entering it imports their sources."""

    given: list[str]  # by --target
    configured: list[str]  # in pyproject.toml
    limits: Limits
    setup: Setup

    def __enter__(self) -> Self:
        super().__init__()
        self._own, self._others = (self.enter_context(hosts) for hosts in self.setup.hosts())
        try:
            found = [selected for argument in self.given or self.configured for selected in self._own.resolve(argument)]
            self._against = self._others.resolve(self.setup.against) if self.setup.against else []
        except BaseException:
            self.close()
            raise
        if not self.given:
            found += self._own.builtins
        self._available = list({selected.address: selected for selected in found}.values())
        return self

    def for_finding(self, finding: Finding) -> list[Selected]:
        """Returns a finding's own target if that is at hand, and otherwise each --target of its op."""
        same_op = [selected for selected in self._available if selected.spec.op == finding.case.op]
        if own := [selected for selected in same_op if selected.spec.name == finding.target]:
            return own
        # The second of two namesakes in a pair was saved under a longer name.
        renamed = [selected for selected in same_op if finding.target.startswith(f"{selected.spec.name}@")]
        if finding.against and len(renamed) == 1 and (self.given or renamed[0].address == finding.source):
            return [replace(renamed[0], spec=replace(renamed[0].spec, name=finding.target))]
        return same_op if self.given else []

    def why_none(self, finding: Finding) -> str:
        if self.given:
            return f"no --target implements {finding.case.op}"
        return (
            f"{finding.target} is not a built-in or configured target. Name it with --target {finding.source or 'FILE'}"
        )

    def executor(self, selected: Selected, finding: Finding) -> Executor:
        """Starts a target as the finding needs it, with the other kernel of its pair. Raises Unsupported."""
        try:
            if finding.kind is Kind.COMPILE_ERROR and finding.compile_for and selected.device.kind in (None, "cpu"):
                generation = selected.device.compile_for or finding.compile_for
                selected = replace(selected, device=Device.parse("cpu", generation))
            sides, spaces = [selected], [space_for(selected.spec, finding)]
            if other := self._other_kernel(selected, finding):
                sides.append(other)
                spaces.append(space_for(other.spec, finding))
                try:
                    spaces = pair.common_spaces(*spaces)
                except UsageError as error:
                    raise Unsupported(str(error)) from None
            targets, hosts = list(zip(sides, spaces, strict=True)), (self._own, self._others)
            return open_executors(targets, hosts, self.limits, must_match=finding.kind is Kind.MISMATCH)[0]
        except Unavailable as reason:
            raise Unsupported(str(reason)) from None

    def _other_kernel(self, selected: Selected, finding: Finding) -> Selected | None:
        """Returns the kernel to run against: from --against, or else the finding's own, if that is at hand."""
        given = [other for other in self._against if other.spec.op == finding.case.op]
        candidates = given
        if finding.against:
            at_hand = [replace(other, device=self._others.device) for other in self._available] + self._others.builtins
            others = given or [other for other in at_hand if other.address != selected.address]
            named = [other for other in others if other.spec.name == finding.against.target and not other.unavailable]
            candidates = named[:1] or given
        return pair.match(selected, candidates, device_named=bool(self.setup.against_device)) if candidates else None
