"""Runs the command line as a user would, one process for each target."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))


def fuzz(target: str, cases: int, seed: int) -> dict:
    """The target's entry in `run --json`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tilefuzz", "run", target, "--cases", str(cases), "--seed", str(seed)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run([*command, "--json", "run.json"], cwd=folder, env=environment, capture_output=True)
        if done.returncode > 1:
            sys.exit(done.stderr.decode())
        return json.loads(Path(folder, "run.json").read_text())["targets"][0]


def fuzz_all(jobs: list[tuple[str, int, int]]):
    with ThreadPoolExecutor(int(os.environ.get("JOBS", os.cpu_count() or 1))) as pool:
        yield from pool.map(lambda job: fuzz(*job), jobs)
