"""From TARGET arguments to targets, and the processes that host them."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.fuzz.settings import Settings
from tilefuzz.targets import builtin
from tilefuzz.targets.devices import Device, installed
from tilefuzz.targets.frameworks import install_hint
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.loader import is_file
from tilefuzz.targets.worker.supervisor import Supervisor

# What `run` fuzzes when nothing is named: real kernels, and few enough for each to get a share of a minute.
DEFAULT_TARGETS: tuple[str, ...] = (
    "torch.sdpa*", "torch.grouped_mm", "torch.scaled_mm", "torch.layer_norm", "torch.gelu",
    "pallas.[gt]pu_paged_attention",
)  # fmt: skip
if installed("torch_npu"):
    DEFAULT_TARGETS += ("npu.paged_*", "npu.grouped_matmul", "npu.add_quant_gmm_*_", "npu.gelu")


@dataclass(frozen=True)
class Selected:
    source: str
    spec: Spec
    device: Device = Device()  # noqa: RUF009

    @property
    def builtin(self) -> bool:
        return self.source == builtin.__name__

    @property
    def address(self) -> str:
        return self.spec.declared_as if self.builtin else f"{self.source}::{self.spec.declared_as}"

    @property
    def unavailable(self) -> str | None:
        """As far as can be told without starting a worker."""
        return next((install_hint(module) for module in self.spec.needs if not installed(module)), None)


BUILTINS = [Selected(builtin.__name__, spec) for spec in builtin.SPECS]


class Hosts(ExitStack):
    """Keeps one host alive at a time, since a host may hold a device."""

    def __init__(self, device: Device = Device()) -> None:  # noqa: B008
        super().__init__()
        self.device = device
        self.environment: dict[str, str] = {}  # added to that of each host
        self.copies: dict[str, str] = {}  # where a source lies, if not where its name says
        self._host: Supervisor | None = None
        self._declared: dict[str, list[Selected]] = {}

    def supervisor(self, selected: Selected) -> Supervisor:
        return self._host_for(selected.source, selected.device)

    def _host_for(self, source: str, device: Device) -> Supervisor:
        source = self.copies.get(source, source)
        if self._host is None or (self._host.source, self._host.device) != (source, device):
            self.close()
            self._host = self.enter_context(Supervisor(source, device, self.environment))
            self.callback(setattr, self, "_host", None)
        self._host.on_wait = lambda: None  # whoever used it last is no longer listening
        return self._host

    def specs(self, source: str) -> list[Spec]:
        return self._host_for(source, self.device).specs()

    def why_unavailable(self, selected: Selected) -> str | None:
        return selected.unavailable

    @property
    def builtins(self) -> list[Selected]:
        return [replace(each, device=self.device) for each in BUILTINS]

    def resolve(self, argument: str) -> list[Selected]:
        source, separator, name = argument.partition("::")
        if not separator and (found := _matching(self.builtins, argument)):
            return found
        declared = self._load(source)
        if separator and not (found := _matching(declared, name)):
            raise unknown(f"target in {source}", name, [each.spec.name for each in declared])
        return found if separator else declared

    def _load(self, source: str) -> list[Selected]:
        path = Path(self.copies.get(source, source))
        if is_file(source) and not path.is_file():
            problem = "is a folder; name a Python file in it" if path.is_dir() else "does not exist"
            raise UsageError(f"{source} {problem}.")
        if not is_file(source) and not all(part.isidentifier() for part in source.split(".")):
            raise _unknown_target(source)
        key = str(path.resolve()) if is_file(source) else source
        if key not in self._declared:
            try:
                self._declared[key] = [Selected(source, spec, self.device) for spec in self.specs(source)]
            except UsageError as error:
                missing = re.search(r"No module named '([\w.]+)'", str(error))
                if missing and not is_file(source) and f"{source}.".startswith(f"{missing[1]}."):
                    raise _unknown_target(source) from None
                raise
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

    def selections(self) -> tuple[Hosts, Hosts]:
        """For the targets, and for those that they are run against."""
        return Hosts(self.device), Hosts(self.against_device or self.device)


def _matching(targets: list[Selected], pattern: str) -> list[Selected]:
    exact = [each for each in targets if each.spec.name == pattern]
    return exact or [each for each in targets if fnmatchcase(each.spec.name, pattern)]


def _unknown_target(name: str) -> UsageError:
    error = str(unknown("target", name, [each.spec.name for each in BUILTINS])).partition(" Valid: ")[0]
    families = ", ".join(sorted({f"{each.spec.name.partition('.')[0]}.*" for each in BUILTINS}))
    return UsageError(
        f"{error} `tilefuzz list` shows the built-ins ({families}). Or name your own: kernels.py, kernels.py::name, "
        "or a module."
    )


def distinct(targets: list[Selected]) -> list[Selected]:
    """Without repeats. A name is a folder in the corpus, so two kernels cannot share one."""
    by_name: dict[str, Selected] = {}
    for each in targets:
        first = by_name.setdefault(each.spec.name, each)
        if first.source != each.source:
            raise UsageError(
                f"{first.source} and {each.source} both declare a target named {each.spec.name}. "
                "Run them separately, or tell them apart with name=."
            )
    return list(by_name.values())
