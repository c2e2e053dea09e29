"""Fuzzes other people's kernels, each declared with `from_example`, and prints what became of each.

    VLLM=FOLDER python benchmarks/outside.py [SECONDS [FILE...]]

FOLDER holds an unpacked vLLM wheel. Without it, vLLM's kernels are left out, and so are tokamax's unless it is
installed.
"""

import os
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from common import in_parallel, results, table

SECONDS_EACH = int(sys.argv[1]) if sys.argv[1:] else 30
FOLDER = Path(__file__).with_name("outside_kernels")


def fuzz_file(path: Path) -> list[dict]:
    seconds = SECONDS_EACH * len(re.findall(r"^(from_example|@tilefuzz.target)\(", path.read_text(), re.MULTILINE))
    with tempfile.TemporaryDirectory() as folder:
        return [run | {"file": path.stem} for run in results(folder, path, "--time", seconds, "--seed", 1)]


files = [FOLDER / name for name in sys.argv[2:]] or sorted(FOLDER.glob("*.py"))
files = [path for path in files if "vllm" not in path.name or "VLLM" in os.environ]
files = [path for path in files if "tokamax" not in path.name or find_spec("tokamax")]
rows = [["From", "Kernel", "Outputs", "Cases", "Most undecided", "Status", "Findings"]]
for run in (run for runs in in_parallel(fuzz_file, files) for run in runs):
    undecided = f"{max(output['undecided'] for output in run['outputs']):.0%}"
    findings = "; ".join(f"{finding['kind']} in {finding['output']}" for finding in run["findings"])
    rows.append([run["file"], run["name"], len(run["outputs"]), run["cases"], undecided, run["status"], findings])
    for finding in run["findings"]:
        print(run["name"], finding["report"], file=sys.stderr)
table(*rows)
