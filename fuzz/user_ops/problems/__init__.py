"""Problems and solutions in the formats that people already have, for `--reference`."""

from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.devices import installed
from tilefuzz.targets.frameworks import install_hint
from tilefuzz.targets.frameworks.without_gpu import pretend_to_have_a_gpu

_LARGEST_FILE = 2**24


def declare_pair(solution: Path, problem: Path) -> None:
    """Declares the target for a KernelBench pair, or for a flashinfer-bench solution and definition."""
    if not installed("torch"):
        raise UsageError(install_hint("torch"))
    for path in (solution, problem):
        if path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{path} is larger than the limit of {_LARGEST_FILE >> 20} MiB.")
    pretend_to_have_a_gpu()
    if problem.suffix == ".json":
        from tilefuzz.fuzz.user_ops.problems import flashinfer

        flashinfer.declare(solution, problem)
    else:
        from tilefuzz.fuzz.user_ops.problems import kernelbench

        kernelbench.declare(solution, problem)
