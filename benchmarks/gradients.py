"""Fuzzes the sound backward kernels, 10,000 cases for each family, and counts the findings. Each is a false alarm.

Arguments, if any, name the families to run.
"""

import sys

from common import fuzz, in_parallel, samples, table

CASES = 10_000
KERNELS = samples("backward")
FAMILIES = sys.argv[1:] or ["attention", "norm", "matmul", "cross_entropy"]


def row(family: str) -> list:
    targets = [target for target, spec in KERNELS.items() if spec.name.startswith(family)]
    # A seed of its own for each kernel, so that they do not all see the same cases.
    runs = [fuzz(target, -(-CASES // len(targets)), seed) for seed, target in enumerate(targets, 1)]
    cases, undecided = (sum(run[key] for run in runs) for key in ("cases", "vacuous"))
    findings = [finding for run in runs for finding in run["findings"]]
    print(family, cases, *findings, sep="\n", file=sys.stderr, flush=True)
    return [family, len(runs), cases, len(findings), f"{undecided / cases:.1%}"]


table(["Backward pass of", "Kernels", "Cases", "False alarms", "Undecided"], *in_parallel(row, FAMILIES))
