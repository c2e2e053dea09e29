"""Fuzzes each faulty kernel: is its fault found within 2,000 cases, how soon, and as how many findings?

The arguments, if any, are the seeds. Each kernel's own line goes to stderr.
"""

import sys
from collections import defaultdict
from statistics import median

from common import FAMILY_OF, FAULTS, benchmark, fuzz_all, in_parallel, samples, table

SEEDS = [int(each) for each in sys.argv[1:]] or [1, 2, 3]
# The same seed gives the same cases, so a longer run only goes on from where a shorter one stopped.
LENGTHS = 100, 500, 2000
TOGETHER = 8  # targets that share one start-up


def findings_of(targets: list[str], seed: int) -> dict[str, list[dict]]:
    found = {target: [] for target in targets}
    for cases in LENGTHS:
        left = [target for target in targets if not found[target]]
        for target, run in zip(left, fuzz_all(left, cases, seed), strict=True):
            found[target] = sorted(run["findings"], key=lambda finding: finding["found_at_case"])
    for target, findings in found.items():
        lines = [f"{each['kind']} at case {each['found_at_case']} ({each['shrink_calls']} calls)" for each in findings]
        print(f"seed {seed} {target.partition('::')[2]}: {', '.join(lines) or 'MISSED'}", file=sys.stderr, flush=True)
    return found


def runs_of(targets: list[str]) -> list[tuple[str, list[dict]]]:
    jobs = [(targets[at : at + TOGETHER], seed) for seed in SEEDS for at in range(0, len(targets), TOGETHER)]
    return [run for found in in_parallel(findings_of, *zip(*jobs, strict=True)) for run in found.items()]


def row(name: str, runs: list[tuple[str, list[dict]]]) -> list:
    faults, missed = ({target for target, found in runs if keep(found)} for keep in (lambda _: True, lambda f: not f))
    firsts = [findings[0] for _, findings in runs if findings]
    found_at, calls = ([each[key] for each in firsts] for key in ("found_at_case", "shrink_calls"))
    once = sum(len(findings) == 1 for _, findings in runs) / len(firsts)
    named = sum(found[0]["kind"] in FAULTS[faulty[target].name][1] for target, found in runs if found) / len(firsts)
    shares = f"{named:.0%}", f"{once:.0%}"
    return [name, len(faults), len(faults - missed), median(found_at), max(found_at), *shares, median(calls)]


faulty, _ = benchmark()
runs, families = runs_of(list(faulty)), defaultdict(list)
for target, findings in runs:
    families["From bug reports" if "/reported_" in target else FAMILY_OF[faulty[target].op]].append((target, findings))
table(
    ["Faults", "Count", "Always found", "Median case", "Last case", "Right kind", "One finding", "Calls to shrink"],
    *(row(*family) for family in families.items()),
    row("All", runs),
)
pairs = runs_of([target for target in samples("faulty") if "+" in target.partition("::")[2]])
print(f"\nExactly two findings in {sum(len(each) == 2 for _, each in pairs)} of {len(pairs)} runs with two faults.")
