"""Runs models of public bug reports with the defaults: is each fault found in a minute, and is its twin left alone?

The arguments, if any, are files of `bad_NAME` and `ok_NAME` targets. TWIN_SECONDS=0 in the environment leaves out the
twins' own runs. Each kernel's line goes to stderr.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import TESTS, in_parallel, results, table, tilefuzz

from tilefuzz.fuzz.execute.hosts import Hosts

FILES = [Path(name).resolve() for name in sys.argv[1:]] or sorted(TESTS.glob("kernels/public_*.py"))
TWIN_SECONDS = int(os.environ.get("TWIN_SECONDS", 60))


def first_case(target: str) -> int | None:
    """Returns the case that first showed a finding which the fixed twin does not have."""
    # The same seed gives the same first cases, so a fault that shows at once need not take the whole minute.
    for options in (["--cases", 40, "--time", 20], []):
        with tempfile.TemporaryDirectory() as folder:
            (run,) = results(folder, target, "--seed", 1, *options)
            if not run["findings"]:
                continue
            tilefuzz(folder, "replay", "--target", target.replace("::bad_", "::ok_"), "--json", "ok.json").communicate()
            replayed = json.loads(Path(folder, "ok.json").read_text())["cases"]
            shared = {case["id"] for case in replayed if case["status"] in ("failing", "flaky")}
        if own := [finding for finding in run["findings"] if finding["id"] not in shared]:
            first = min(own, key=lambda finding: finding["found_at_case"])
            print(run["name"], f"{first['kind']} at case {first['found_at_case']}", file=sys.stderr, flush=True)
            return first["found_at_case"]
    print(run["name"], f"MISSED in {run['cases']} cases", run["notes"] or "", file=sys.stderr, flush=True)
    return None


def twin_run(target: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        (run,) = results(folder, target.replace("::bad_", "::ok_"), "--seed", 1, "--time", TWIN_SECONDS)
    alarms = [f"{finding['kind']} at {finding['report']['smallest']}" for finding in run["findings"]]
    print(run["name"], run["cases"], "cases", *alarms, run["notes"] or "", file=sys.stderr, flush=True)
    return run


with Hosts() as hosts:
    targets = [selected.address for file in FILES for selected in hosts.resolve(f"{file}::bad_*")]
found_at = [case for case in in_parallel(first_case, targets) if case is not None]
twins = in_parallel(twin_run, targets) if TWIN_SECONDS else []
table(
    ["Faults", "Found", "Median case", "Last case", "Cases on twins", "Twins blamed"],
    [len(targets), len(found_at), median(found_at), max(found_at), sum(run["cases"] for run in twins),
     sum(bool(run["findings"]) for run in twins)],
)  # fmt: skip
