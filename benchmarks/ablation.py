"""Removes each heuristic of `same_bug` in turn, and counts what that does to the findings of the faulty kernels.

A kernel with one fault should give one finding, and one with two faults two. Only the runs on which a heuristic had an
effect are made again without it. Each argument, if any, names a heuristic, or several with commas between them.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import more_faults
from common import ENVIRONMENT, benchmark, in_parallel, samples, table
from without import HEURISTICS

SEEDS, CASES = (1, 2, 3), 100
TOGETHER = 8  # targets that share one start-up
# A heuristic that has an effect on nearly every run is tried on this many of them.
MOST_RERUNS = 32
WITHOUT = Path(__file__).resolve().with_name("without.py")
Run = tuple[str, int]  # a TARGET argument and a seed


class Outcome(NamedTuple):
    findings: int
    seconds: float
    heuristics: set[str]  # those that had an effect


def name_of(target: str) -> str:
    return target.partition("::")[2]


def fuzz(targets: list[str], seed: int, removed: str) -> dict[Run, Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--cases", str(CASES), "--seed", str(seed), "--json", "run.json"]
        command = [sys.executable, WITHOUT, removed, "run", *targets, *options]
        Path(folder, "effects").touch()
        subprocess.run(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
        records = json.loads(Path(folder, "run.json").read_text())["targets"]
        heuristics = defaultdict(set)
        for name, heuristic in map(str.split, Path(folder, "effects").read_text().splitlines()):
            heuristics[name].add(heuristic)
    return {
        (target, seed): Outcome(len(record["findings"]), record["seconds"], heuristics[record["name"]])
        for target, record in zip(targets, records, strict=True)
    }


def outcomes_of(runs: list[Run], removed: str = "") -> dict[Run, Outcome]:
    groups = []
    for seed in SEEDS:
        targets = [target for target, own_seed in runs if own_seed == seed]
        groups += [(targets[start : start + TOGETHER], seed) for start in range(0, len(targets), TOGETHER)]
    parts = in_parallel(lambda group: fuzz(*group, removed), groups)
    return {run: outcome for part in parts for run, outcome in part.items()}


def miscount(run: Run, outcome: Outcome) -> int:
    """Returns how many findings too many or too few a run has."""
    return abs(outcome.findings - len(name_of(run[0]).split("+")))


def row(removed: str, whole: dict[Run, Outcome]) -> list:
    affected = [run for run, outcome in whole.items() if outcome.heuristics & set(removed.split(","))]
    # Evenly spaced, so that every family of kernels and the pairs are among them.
    step = max(1, len(affected) / MOST_RERUNS)
    reruns = outcomes_of([affected[int(index * step)] for index in range(min(len(affected), MOST_RERUNS))], removed)
    changes = {run: miscount(run, outcome) - miscount(run, whole[run]) for run, outcome in reruns.items()}
    for run, change in changes.items():
        if change:
            counts = f"{reruns[run].findings} findings, not {whole[run].findings}"
            print(f"without {removed}: {name_of(run[0])}, seed {run[1]}: {counts}", file=sys.stderr, flush=True)
    worse, better = sum(change > 0 for change in changes.values()), sum(change < 0 for change in changes.values())
    seconds = sum(outcome.seconds - whole[run].seconds for run, outcome in reruns.items())
    cells = [f"`{removed}`", len(affected), len(reruns), worse, better, round(seconds)]
    print(*cells, file=sys.stderr, flush=True)
    return cells


faulty, _ = benchmark()
others = [target for target in samples("faulty") if "+" in name_of(target)]
others += [f"{more_faults.__file__}::{name}" for name in more_faults.NAMES]
whole = outcomes_of([(target, seed) for seed in SEEDS for target in [*faulty, *others]])
for kernels, is_pair in (("one fault", False), ("two faults", True)):
    found = [run for run in whole if ("+" in name_of(run[0])) == is_pair and whole[run].findings]
    right = sum(miscount(run, whole[run]) == 0 for run in found)
    print(f"With {kernels}, {right} of the {len(found)} runs that found any have one finding for each.", flush=True)
rows = [row(removed, whole) for removed in sys.argv[1:] or HEURISTICS]
table(["Without", "Runs that it affects", "Rerun", "Worse", "Better", "Seconds more"], *rows)
