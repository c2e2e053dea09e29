"""Runs the command line as a user would. JOBS in the environment says how many at once."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilefuzz.core.ops import FAMILIES
from tilefuzz.targets.declare import DECLARED

TESTS = Path(__file__).resolve().parents[1] / "tests"
FAMILY_OF = {op.name: family for family, ops in FAMILIES.items() for op in ops}
sys.path.insert(0, str(TESTS))


def samples(*modules: str) -> dict:
    """The spec of each sample kernel in these modules, by its TARGET argument."""
    found = {}
    for module in modules:
        first = len(DECLARED)
        importlib.import_module(f"kernels.{module}")
        found |= {f"{TESTS}/kernels/{module}.py::{each.spec.name}": each.spec for each in DECLARED[first:]}
    return found


def tilefuzz(folder: str | Path, *arguments: object) -> subprocess.Popen:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tilefuzz", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def results(folder: str | Path, *arguments: object) -> list[dict]:
    """The targets in `run --json`."""
    process = tilefuzz(folder, "run", *arguments, "--json", "run.json")
    process.communicate()
    if process.returncode > 1:
        sys.exit(f"tilefuzz run {arguments} exited with status {process.returncode}")
    return json.loads(Path(folder, "run.json").read_text())["targets"]


def fuzz(target: str, cases: int, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return results(folder, target, "--cases", cases, "--seed", seed)[0]


def in_parallel(function, *arguments) -> list:
    with ThreadPoolExecutor(int(os.environ.get("JOBS", os.cpu_count() or 1))) as pool:
        return list(pool.map(function, *arguments))
