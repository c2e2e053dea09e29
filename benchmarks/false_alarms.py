"""Fuzzes the sound kernels, 20,000 cases for each op, and counts the findings. Any finding is a false alarm."""

import importlib
import sys
from collections import defaultdict

from common import TESTS, fuzz_all

from tilefuzz.targets.declare import DECLARED

CASES_PER_OP = 20_000

importlib.import_module("kernels.sound")
names = defaultdict(list)
for target in DECLARED:
    names[target.spec.op].append(target.spec.name)

alarms = 0
print("| op | kernels | cases | false alarms | undecided | largest error / bound |\n|---|---|---|---|---|---|")
for op, kernels in names.items():
    share = -(-CASES_PER_OP // len(kernels))
    # A seed of its own for each kernel, so that they do not all see the same cases.
    jobs = [(f"{TESTS}/kernels/sound.py::{name}", share, seed) for seed, name in enumerate(kernels, 1)]
    runs = list(fuzz_all(jobs))
    cases, undecided = (sum(run[key] for run in runs) for key in ("cases", "vacuous"))
    findings = [finding for run in runs for finding in run["findings"]]
    closest = max(run["closest_to_bound"] for run in runs)
    print(f"| `{op}` | {len(runs)} | {cases:,} | {len(findings)} | {undecided / cases:.1%} | {closest:.3f} |")
    for finding in findings:
        print(finding, file=sys.stderr)
    alarms += len(findings)
sys.exit(bool(alarms))
