"""From TARGET arguments to targets, and the processes that host them."""

import os
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from tilefuzz.core.errors import UsageError, suggestion, unknown
from tilefuzz.fuzz.settings import Settings
from tilefuzz.targets import builtin
from tilefuzz.targets.declare import DECLARED, Target
from tilefuzz.targets.devices import Device, has_accelerator, installed
from tilefuzz.targets.frameworks import install_hint
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.loader import NoSuchModule
from tilefuzz.targets.worker.sources import is_file, parts_of, with_files_changed
from tilefuzz.targets.worker.supervisor import Supervisor

# An idle host keeps its framework in memory, which takes a few hundred megabytes.
_MOST_HOSTS = 3
# What `run` fuzzes when nothing is named: real kernels, and few enough for each to get a share of a minute.
DEFAULT_TARGETS: tuple[str, ...] = (
    "torch.sdpa", "torch.sdpa_masked", "torch.grouped_mm", "torch.scaled_mm", "torch.layer_norm", "torch.gelu",
    "pallas.[gt]pu_paged_attention",
)  # fmt: skip
if installed("torch_npu"):
    DEFAULT_TARGETS += ("npu.paged_*", "npu.grouped_matmul", "npu.add_quant_gmm_*_", "npu.gelu")


@dataclass(frozen=True)
class Selected:
    """A target, the file or module that declares it, and the device to run it on."""

    source: str
    spec: Spec
    device: Device = Device()  # noqa: RUF009

    @property
    def builtin(self) -> bool:
        return self.source == builtin.__name__

    @property
    def address(self) -> str:
        if len(parts_of(self.source)) > 1:
            return self.source
        return self.spec.declared_as if self.builtin else f"{self.source}::{self.spec.declared_as}"

    @property
    def unavailable(self) -> str | None:
        """Why it cannot run here, as far as can be told without starting a worker."""
        return next((install_hint(module) for module in self.spec.needs if not installed(module)), None)


BUILTINS = [Selected(builtin.__name__, spec) for spec in builtin.SPECS]


class Hosts:
    """Finds targets, and keeps the processes that have imported their sources, so that each is imported once.

    Attributes:
        environment: added to that of each host that starts from now on.
        copies: where a source lies, if not where its name says.
        problems: the errors of targets that `resolve` left out, since their ops could not be built.
    """

    def __init__(self, device: Device = Device()) -> None:  # noqa: B008
        self.device = device
        self.environment: dict[str, str] = {}
        self.copies: dict[str, str] = {}
        self.problems: list[str] = []
        self._broken: dict[str, dict[str, str]] = {}  # by source
        self._supervisors: dict[tuple[str, Device], Supervisor] = {}  # the one in use comes last
        self._declared: dict[str, list[Selected]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every process. Using a target again starts a new one."""
        while self._supervisors:
            self._supervisors.popitem()[1].close()

    def supervisor(self, selected: Selected) -> Supervisor:
        return self._supervisor_for(selected.source, selected.device)

    def _supervisor_for(self, source: str, device: Device) -> Supervisor:
        key = self._copy_of(source), device
        supervisor = self._supervisors.pop(key, None) or Supervisor(*key, self.environment)
        if len(self._supervisors) >= _MOST_HOSTS:
            self._supervisors.pop(next(iter(self._supervisors))).close()
        for idle in self._supervisors.values():
            if idle.device.kind != "cpu" and has_accelerator():
                idle.release_device()
        self._supervisors[key] = supervisor
        return supervisor

    def _copy_of(self, source: str) -> str:
        return self.copies.get(source) or with_files_changed(source, lambda file: self.copies.get(file, file))

    def specs(self, source: str) -> list[Spec]:
        supervisor = self._supervisor_for(source, self.device)
        specs = supervisor.specs()
        self._broken[source] = supervisor.broken()
        return specs

    def why_unavailable(self, selected: Selected) -> str | None:
        return selected.unavailable

    @property
    def builtins(self) -> list[Selected]:
        return [replace(selected, device=self.device) for selected in BUILTINS]

    def resolve(self, argument: str) -> list[Selected]:
        """Returns the targets that a TARGET argument stands for. Raises UsageError."""
        source, separator, name = argument.partition("::")
        if not separator and (found := _matching(self.builtins, argument)):
            return found
        declared = self._load(source)
        found = _matching(declared, name) if separator else declared
        problems = [
            f"{target} cannot run: {problem}"
            for target, problem in self._broken.get(source, {}).items()
            if not separator or fnmatchcase(target, name)
        ]
        if not found and problems:
            raise UsageError("\n".join(problems))
        if not found:
            raise unknown(f"target in {source}", name, [selected.spec.name for selected in declared])
        self.problems += problems
        return found

    def _load(self, source: str) -> list[Selected]:
        parts = parts_of(source)
        for part in parts:
            if (is_file(part) or len(parts) > 1) and not (path := Path(self.copies.get(part, part))).is_file():
                problem = "is a folder; name a Python file in it" if path.is_dir() else "does not exist"
                raise UsageError(f"{part} {problem}.")
        if source.endswith(".json") and len(parts) == 1:
            raise UsageError(f"{source} is no Python file. If it is a solution, name its definition with --reference.")
        if not is_file(source) and not all(part.isidentifier() for part in source.split(".")):
            raise _unknown_target(source)
        key = with_files_changed(self._copy_of(source), os.path.realpath)
        if key not in self._declared:
            try:
                self._declared[key] = [Selected(source, spec, self.device) for spec in self.specs(source)]
            except NoSuchModule:
                raise _unknown_target(source) from None
        return self._declared[key]


@dataclass(frozen=True)
class Setup:
    """What --device, --against and their companions ask for."""

    device: Device
    against: str | None = None
    against_device: Device | None = None

    @staticmethod
    def of(settings: Settings) -> "Setup":
        second = None if settings.against_device is None else Device.parse(settings.against_device)
        return Setup(Device.parse(settings.device or "auto", settings.compile_for), settings.against, second)

    def hosts(self) -> tuple[Hosts, Hosts]:
        """Returns hosts for the targets, and others for the kernels that they are run against."""
        return Hosts(self.device), Hosts(self.against_device or self.device)


def _matching(targets: list[Selected], pattern: str) -> list[Selected]:
    exact = [selected for selected in targets if selected.spec.name == pattern]
    return exact or [selected for selected in targets if fnmatchcase(selected.spec.name, pattern)]


def _unknown_target(name: str) -> UsageError:
    error = f"unknown target {name!r}.{suggestion(name, [selected.spec.name for selected in BUILTINS])}"
    families = ", ".join(sorted({f"{selected.spec.name.partition('.')[0]}.*" for selected in BUILTINS}))
    return UsageError(
        f"{error} `tilefuzz list` shows the built-ins ({families}). Or name your own: kernels.py, kernels.py::name, "
        "or a module."
    )


def distinct(targets: list[Selected]) -> list[Selected]:
    """Returns the targets without repeats. A name is a folder in the corpus, so two kernels may not share one."""
    by_name: dict[str, Selected] = {}
    for selected in targets:
        first = by_name.setdefault(selected.spec.name, selected)
        if first.source != selected.source:
            raise UsageError(
                f"{first.source} and {selected.source} both declare a target named {selected.spec.name}. "
                "Run them separately, or tell them apart with name=."
            )
    return list(by_name.values())


def declared_targets(kernel: object) -> list[Target]:
    """Returns the targets that were declared on a function in this process. Raises UsageError if there are none."""
    declared = list({target.spec.name: target for target in DECLARED if target.declared_on is kernel}.values())
    if not declared:
        raise UsageError(f'expected a function under @tilefuzz.target("OP"), or a TARGET in quotes, not {kernel!r}.')
    if not all(target.home and os.path.isfile(target.home) for target in declared):
        raise UsageError("a worker has to import the kernel, so declare it in a file, as that file is imported.")
    return declared
