"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.settings import DEFAULT_CORPUS, Settings, read_settings
from tilefuzz.targets.worker.sources import paired

if TYPE_CHECKING:
    from tilefuzz.fuzz.cli.commands.kernels import Kernels

Id = Annotated[str, typer.Argument(metavar="ID", help="A finding's id, the start of it, or its folder.")]
CorpusDir = Annotated[
    Path | None,
    typer.Option("--corpus", metavar="DIR", help="Where findings lie. [default: tilefuzz-corpus]"),
]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")]
JunitFile = Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Also write them as JUnit XML.")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Also show coverage, known findings in full, and why bugs are told apart."),
]
Timeout = Annotated[
    str | None, typer.Option(metavar="T", help="A kernel call that takes longer is a hang. [default: 30s]")
]
Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="A kernel call that takes more is a crash. [default: 4G, or a quarter of RAM if less]",
    ),
]
OneTarget = Annotated[
    str | None,
    typer.Option("--target", metavar="TARGET", help="The kernel, if its op is your own, or it has moved or changed."),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--target", metavar="TARGET",
        help="Kernels to use, named as for `run`. [default: the built-ins, and targets in pyproject.toml]",
    ),
]  # fmt: skip
Reference = Annotated[
    str | None,
    typer.Option(metavar="PROBLEM", help="The KernelBench problem or flashinfer-bench definition that TARGET solves."),
]
PrecisionOption = Annotated[
    list[str] | None,
    typer.Option("--precision", metavar="PART=VALUE", help="As in tilefuzz.Precision, such as scores=bfloat16."),
]
Convention = Annotated[
    list[str] | None,
    typer.Option("--convention", metavar="NAME=VALUE", help="Pin a convention; `tilefuzz list OP` shows them."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="D", help="cpu, cuda, npu or tpu, with :N for one of several. [default: the best]"
    ),
]
CompileFor = Annotated[
    str | None,
    typer.Option(
        metavar="CHIP",
        help="Also compile Triton kernels for sm80, sm90 or sm100, or Pallas kernels for v3, v4, v5e, v5p, v6e or 7x, "
        "which needs libtpu.",
    ),
]
Against = Annotated[
    str | None, typer.Option(metavar="TARGET", help="A second kernel that gets the same bytes, in a worker of its own.")
]
AgainstDevice = Annotated[str | None, typer.Option(metavar="D", help="The second kernel's device. [default: --device]")]


def corpus_of(option: Path | None) -> Corpus:
    return Corpus(option or Path(read_settings().corpus or DEFAULT_CORPUS))


def with_reference(targets: list[str] | None, reference: str | None) -> list[str]:
    """Returns the TARGET arguments, each paired with the problem that --reference names, if it is given."""
    if reference is None:
        return targets or []
    if not targets:
        raise UsageError(
            "--reference needs a solution's file, as in `tilefuzz run solution.py --reference problem.py`."
        )
    return [paired(target, reference) for target in targets]


def kernels_of(targets: list[str] | None, typed: Settings) -> "Kernels":
    from tilefuzz.fuzz.cli.commands.kernels import Kernels
    from tilefuzz.fuzz.execute.hosts import Setup

    settings = typed.over(read_settings())
    return Kernels(targets or [], settings.targets, settings.limits, Setup.of(settings))
