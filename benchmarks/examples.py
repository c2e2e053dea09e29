"""Fuzzes the model-written faults that come with examples, and their sound twins.

Arguments, if any, name the sample files to run. Each kernel's own line goes to stderr.
"""

import sys
import tempfile

from common import TESTS, in_parallel, results, table

FILES = sys.argv[1:] or ["gradient_faults", "gradient_faults_jax", "example_faults"]
SHORT, LONG, SOUND_CASES = 60, 2000, 300
# A case of 30,000 programs would keep the interpreter busy for the whole default, and is then left out anyway.
TIMEOUT = 5


def fuzz(pattern: str, cases: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        runs = results(folder, f"{TESTS}/kernels/{pattern}", "--cases", cases, "--seed", 1, "--timeout", TIMEOUT)
    for run in runs:
        found = [
            f"{each['kind']} in {each['output']} at case {each['found_at_case']}: {each['report']['smallest']}"
            for each in run["findings"]
        ]
        print(
            f"{run['name']} {run['status']} after {run['cases']} cases in {run['seconds']:.0f} s: {'; '.join(found)}",
            file=sys.stderr,
            flush=True,
        )
    return runs


def row(file: str) -> list:
    faulty = fuzz(f"{file}.py::bad_*", SHORT)
    faulty = [run if run["findings"] else fuzz(f"{file}.py::{run['name']}", LONG)[0] for run in faulty]
    sound = fuzz(f"{file}.py::good_*", SOUND_CASES)
    first = [min(each["found_at_case"] for each in run["findings"]) for run in faulty if run["findings"]]
    alarms = sum(bool(run["findings"]) for run in sound)
    return [file, len(faulty), len(first), max(first, default=0), sum(run["cases"] for run in sound), alarms]


table(["File", "Faults", "Found", "Latest case", "Cases on twins", "Twins with a finding"], *in_parallel(row, FILES))
