"""Fuzzes the kernels in tests/kernels/llm_*.py: is each fault found in 2,000 cases, and are the sound ones left alone?

The arguments, if any, are "faults" and the families whose sound kernels get CASES cases in all, by default 10,000.
"""

import importlib
import os
import sys
from collections import defaultdict
from statistics import mean, median

from common import FAMILY_OF, TESTS, fuzz, fuzz_all, in_parallel, samples, table

from tilefuzz.targets.builtin import SPECS

CASES = int(os.environ.get("CASES", 10_000))
FILES = sorted(TESTS.glob("kernels/llm_*.py"))
kernels = samples(*(file.stem for file in FILES))
sound = defaultdict(list)
for target, spec in kernels.items():
    sound[FAMILY_OF[spec.op]] += [target] * spec.name.startswith("ok_")
for spec in SPECS:
    if spec.name.startswith("model.torch_") and FAMILY_OF[spec.op] in sound:
        sound[FAMILY_OF[spec.op]].append(spec.name)


def first_cases(file) -> dict[str, int | None]:
    """Returns the case that first showed each fault. Only a whole run tries huge tensors, so a miss gets one."""
    found = importlib.import_module("first_failure").first_failures(f"{file}::bad_*", 300)
    for run in fuzz_all([f"{file}::{name}" for name in found if found[name] is None], 2000, 1):
        found[run["name"]] = min((finding["found_at_case"] for finding in run["findings"]), default=None)
    print(found, file=sys.stderr, flush=True)
    return found


def report_faults() -> None:
    cases = {name: case for found in in_parallel(first_cases, FILES) for name, case in found.items()}
    found_at = [case for case in cases.values() if case is not None]
    table(["Faults", "Found", "Median case", "Last case"], [len(cases), len(found_at), median(found_at), max(found_at)])
    print("Missed:", *(name for name, case in cases.items() if case is None))


def report_sound(family: str) -> None:
    targets = sound[family]
    # A seed of its own for each kernel, so that they do not all see the same cases.
    runs = in_parallel(fuzz, targets, [-(-CASES // len(targets))] * len(targets), range(1, len(targets) + 1))
    findings = [(run["name"], finding) for run in runs for finding in run["findings"]]
    undecided = mean(output["undecided"] for run in runs for output in run["outputs"])
    cases = sum(run["cases"] for run in runs)
    print(f"| {family} | {len(runs)} | {cases:,} | {len(findings)} | {undecided:.1%} |", flush=True)
    for name, finding in findings:
        print(name, finding["kind"], finding["report"], file=sys.stderr, flush=True)


wanted = sys.argv[1:] or ["faults", *sound]
if "faults" in wanted:
    report_faults()
print("| Family | Kernels | Cases | False alarms | Elements undecided |\n|---|---|---|---|---|")
for family in wanted:
    if family != "faults":
        report_sound(family)
