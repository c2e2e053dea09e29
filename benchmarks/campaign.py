"""Fuzzes every third-party target that runs here. The argument, if any, is another time than an hour."""

import sys
import tempfile
from pathlib import Path

from common import results, table

TARGETS = "torch.*", "jax.*", "pallas.*", "triton.liger_*", "triton.fla_*"

with tempfile.TemporaryDirectory() as folder:
    runs = results(folder, *TARGETS, "--time", sys.argv[1] if sys.argv[1:] else "1h", "--seed", 8)
    runs += results(folder, f"{Path(__file__).resolve().with_name('undeclared.py')}::own_*", "--cases", 30, "--seed", 1)
print(f"{sum(run['cases'] for run in runs):,} cases on {len(runs)} targets.\n")
table(
    ["Target", "Finding", "Kind", "Known", "Met again at case", "Smallest"],
    *(
        [
            run["name"],
            each["id"],
            each["kind"],
            str(bool(each["known"])),
            each["found_at_case"],
            each["report"]["smallest"],
        ]
        for run in runs
        for each in run["findings"]
    ),
)
