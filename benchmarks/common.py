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

JOBS = int(os.environ.get("JOBS", os.cpu_count() or 1))
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
TESTS = Path(__file__).resolve().parents[1] / "tests"
FAMILY_OF = {op.name: family for family, ops in FAMILIES.items() for op in ops}
sys.path.insert(0, str(TESTS))
FAULTS = importlib.import_module("kernels.labels").FAULTS
SOFTMAX = """
import time, numpy as np, tilefuzz

def softmax(x):
    weights = np.exp(x.astype(np.float32) - x.astype(np.float32).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
"""


def samples(*modules: str) -> dict:
    """The spec of each sample kernel in these modules, by its TARGET argument."""
    homes = [importlib.import_module(f"kernels.{module}").__file__ for module in modules]
    return {f"{home}::{each.spec.name}": each.spec for home in homes for each in DECLARED if each.home == home}


def benchmark() -> tuple[dict, dict]:
    """The specs of the faulty kernels and of the sound ones, by their TARGET arguments."""
    kernels = samples("sound", "faulty", "matmul", "rows", "nsa", "reported_attention", "reported_others")
    faulty = {target: spec for target, spec in kernels.items() if spec.name in FAULTS}
    return faulty, {target: spec for target, spec in kernels.items() if target not in faulty and "+" not in spec.name}


def tilefuzz(folder: str | Path, *arguments: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "tilefuzz", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)


def results(folder: str | Path, *arguments: object) -> list[dict]:
    """The targets in `run --json`."""
    process = tilefuzz(folder, "run", *arguments, "--json", "run.json")
    process.communicate()
    if process.returncode > 1:
        sys.exit(f"tilefuzz run {arguments} exited with status {process.returncode}")
    return json.loads(Path(folder, "run.json").read_text())["targets"]


def fuzz_all(targets: list[str], cases: int, seed: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        return results(folder, *targets, "--cases", cases, "--seed", seed) if targets else []


def fuzz(target: str, cases: int, seed: int) -> dict:
    return fuzz_all([target], cases, seed)[0]


def table(*rows: list) -> None:
    """Prints Markdown. The first row is the header."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(f"{each:,g}" if isinstance(each, int | float) else each for each in row), "|", flush=True)


def in_parallel(function, *arguments) -> list:
    with ThreadPoolExecutor(JOBS) as pool:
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


def resident_bytes(pid: int) -> int:
    """Without the pages of libraries, which other programs may share."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:")))
