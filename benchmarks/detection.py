"""Fuzzes each faulty kernel: is its fault found within 2,000 cases, how soon, and as how many findings?

The argument, if any, is the seed. Each kernel's own line goes to stderr.
"""

import importlib
import statistics
import sys
from collections import defaultdict

from common import FAMILY_OF, fuzz, in_parallel, samples

SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 1
# The same seed gives the same cases, so the long run only goes on from where the short one stopped.
SHORT, LONG = 150, 2000

kernels = samples("faulty", "matmul", "rows", "nsa")
FAULTS = importlib.import_module("kernels.labels").FAULTS


def findings_of(target: str) -> list[dict]:
    findings = fuzz(target, SHORT, SEED)["findings"] or fuzz(target, LONG, SEED)["findings"]
    found = [f"{each['kind']} at case {each['found_at_case']}" for each in findings]
    print(f"{kernels[target].name}: {', '.join(found) or 'MISSED'}", file=sys.stderr, flush=True)
    return sorted(findings, key=lambda finding: finding["found_at_case"])


families = defaultdict(list)
faulty = [target for target, spec in kernels.items() if spec.name in FAULTS]
for target, findings in zip(faulty, in_parallel(findings_of, faulty), strict=True):
    families[FAMILY_OF[kernels[target].op]].append(findings)

print("| Ops | Faults | Found | Median case | Last case | Exactly one finding | Median calls to shrink |")
print("|---" * 7 + "|")
for family, runs in families.items():
    firsts = [findings[0] for findings in runs if findings]
    found_at, calls = ([each[key] for each in firsts] for key in ("found_at_case", "shrink_calls"))
    row = [len(runs), len(firsts), statistics.median(found_at), max(found_at), sum(len(each) == 1 for each in runs)]
    print(f"| {family} | {' | '.join(f'{each:g}' for each in [*row, statistics.median(calls)])} |")

pairs = in_parallel(findings_of, [target for target in kernels if "+" in kernels[target].name])
print(f"\nExactly two findings for {sum(len(each) == 2 for each in pairs)} of {len(pairs)} kernels with two faults.")
sys.exit(not all(findings for runs in families.values() for findings in runs))
