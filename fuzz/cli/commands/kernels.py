"""Where the kernels for a saved finding come from. A corpus never names code to import."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.hosts import Hosts, Selected, Setup
from tilefuzz.fuzz.triage.replay import space_for
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.runner import Limits, Runner


@dataclass
class Kernels(ExitStack):
    given: list[str]  # by --target
    configured: list[str]  # in pyproject.toml
    limits: Limits
    setup: Setup

    def __enter__(self) -> Self:
        super().__init__()
        self._own, self._others = (self.enter_context(each) for each in self.setup.selections())
        try:
            found = [each for argument in self.given or self.configured for each in self._own.resolve(argument)]
            self._against = self._others.resolve(self.setup.against) if self.setup.against else []
        except BaseException:
            self.close()
            raise
        self._available = list({each.address: each for each in found + self._own.builtins * (not self.given)}.values())
        return self

    def for_finding(self, finding: Finding) -> list[Selected]:
        same_op = [each for each in self._available if each.spec.op == finding.case.op]
        own = [each for each in same_op if each.spec.name == finding.target]
        # The second of two namesakes was saved under a longer name.
        renamed = [each for each in same_op if finding.against and finding.target.startswith(f"{each.spec.name}@")]
        if len(renamed) == 1 and not own and (self.given or renamed[0].address == finding.source):
            return [replace(renamed[0], spec=replace(renamed[0].spec, name=finding.target))]
        return own or (same_op if self.given else [])

    def why_none(self, finding: Finding) -> str:
        if self.given:
            return f"no --target implements {finding.case.op}"
        return (
            f"{finding.target} is not a built-in or configured target. Name it with --target {finding.source or 'FILE'}"
        )

    def executor(self, selected: Selected, finding: Finding) -> Executor:
        """With its rival, if it has one. Raises Unsupported if either cannot run here."""
        try:
            if finding.kind == Kind.COMPILE_ERROR and finding.compile_for and selected.device.kind in (None, "cpu"):
                selected = replace(
                    selected, device=Device.parse("cpu", selected.device.compile_for or finding.compile_for)
                )
            space, other = space_for(selected.spec, finding), self._rival(selected, finding)
            if other is None:
                return Executor(self._runner(self._own, selected), space)
            others = space_for(other.spec, finding)
            try:
                spaces = pair.common_space(space, others), pair.common_space(others, space)
            except UsageError as error:
                raise Unsupported(str(error)) from None
            labs = (
                Executor(self._runner(self._own, selected), spaces[0]),
                Executor(self._runner(self._others, other), spaces[1]),
            )
        except Unavailable as reason:
            raise Unsupported(str(reason)) from None
        pair.join(*labs, (selected.address, other.address), exact=finding.kind == Kind.MISMATCH)
        return labs[0]

    def _rival(self, selected: Selected, finding: Finding) -> Selected | None:
        candidates = [each for each in self._against if each.spec.op == finding.case.op]
        if finding.against:
            name = finding.against.target
            known = candidates or [replace(each, device=self._others.device) for each in self._available]
            named = [each for each in known + self._others.builtins * (not candidates) if each.spec.name == name]
            usable = [
                each for each in named if not each.unavailable and (candidates or each.address != selected.address)
            ]
            candidates = usable[:1] or candidates
        return pair.match(selected, candidates, device_named=bool(self.setup.against_device)) if candidates else None

    def _runner(self, selection: Hosts, selected: Selected) -> Runner:
        if selected.unavailable:
            raise Unavailable(selected.unavailable)
        return Runner(selection.supervisor(selected), selected.spec, self.limits)
