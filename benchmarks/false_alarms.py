"""Fuzzes the sound kernels, 25,000 cases for each group, and counts the findings. A new one is a false alarm.

Arguments, if any, name the groups to run.
"""

import sys
from collections import defaultdict

from common import FAMILY_OF, benchmark, fuzz, in_parallel

from tilefuzz import Precision
from tilefuzz.targets.builtin import SPECS

CASES = 25_000
OWN_GROUP = ("paged_attention", "paged_mla", "attention", "softmax")

_, kernels = benchmark()
# The built-ins that claim the default precision, except those that need a device or a slow interpreter.
kernels |= {
    spec.name: spec
    for spec in SPECS
    if spec.op in FAMILY_OF.keys() - OWN_GROUP
    and spec.precision == Precision()
    and spec.name.startswith(("torch.", "jax.", "model."))
}
groups = defaultdict(list)
for target, spec in kernels.items():
    groups[spec.op if spec.op in OWN_GROUP else FAMILY_OF[spec.op]].append(target)

alarms = 0
print("| Ops | Kernels | Cases | False alarms | Undecided |\n|---|---|---|---|---|")
for group in sys.argv[1:] or groups:
    targets = groups[group]
    # A seed of its own for each kernel, so that they do not all see the same cases.
    runs = in_parallel(fuzz, targets, [-(-CASES // len(targets))] * len(targets), range(1, len(targets) + 1))
    cases, undecided = (sum(run[key] for run in runs) for key in ("cases", "vacuous"))
    findings = [finding for run in runs for finding in run["findings"] if not finding["known"]]
    print(f"| {group} | {len(runs)} | {cases:,} | {len(findings)} | {undecided / cases:.1%} |", flush=True)
    for finding in findings:
        print(finding, file=sys.stderr)
    alarms += len(findings)
sys.exit(bool(alarms))
