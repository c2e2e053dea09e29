"""Runs the command line as a user would. JOBS in the environment says how many at once."""

import contextlib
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
SOFTMAX = """
import time, numpy as np, tilefuzz

def softmax(x):
    weights = np.exp(x.astype(np.float32) - x.astype(np.float32).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
"""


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


def descendants(root: int) -> list[int]:
    """A process and all below it that are alive."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            parents |= {int(path.parent.name): int(parent)} if state != "Z" else {}
    found = [root] * (root in parents)
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return found
