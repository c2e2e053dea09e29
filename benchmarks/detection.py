"""Fuzzes each faulty kernel for 2,000 cases: is its fault found, how soon, and as how many findings?"""

import importlib
import statistics
import sys

from common import TESTS, fuzz_all

CASES = 2000
SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 1

faulty = importlib.import_module("kernels.faulty")
pairs = ["+".join(pair) for pair in faulty.PAIRS]
jobs = [(f"{TESTS}/kernels/faulty.py::{name}", CASES, SEED) for name in [*faulty.FAULTS, *pairs]]

firsts, single, separated = [], 0, 0
print("| kernel | class | found at case | calls to shrink | findings |\n|---|---|---|---|---|")
for run in fuzz_all(jobs):
    name, findings = run["name"], run["findings"]
    first = min(findings, key=lambda finding: finding["found_at_case"], default={})
    if name in pairs:
        separated += len(findings) == 2
    elif findings:
        firsts.append(first)
        single += len(findings) == 1
    bug_class = "two faults" if name in pairs else faulty.FAULTS[name][0]
    kinds = ", ".join(finding["kind"] for finding in findings) or "MISSED"
    print(f"| {name} | {bug_class} | {first.get('found_at_case')} | {first.get('shrink_calls')} | {kinds} |")

found_at = [each["found_at_case"] for each in firsts]
print(f"\nfound {len(firsts)} of {len(faulty.FAULTS)}; median case {statistics.median(found_at)}, last {max(found_at)}")
print(f"median calls to shrink {statistics.median(each['shrink_calls'] for each in firsts)}")
print(f"exactly one finding for {single}; exactly two for {separated} of {len(pairs)} kernels with two faults")
sys.exit(len(firsts) < len(faulty.FAULTS))
