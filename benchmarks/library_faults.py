"""Runs the standalone reproducers in library_faults/, which use the stock interpreters and nothing of tilefuzz.

Each fails an assertion while its library has the fault. VLLM names the folder that vLLM's wheel was unpacked in.
"""

import os
import subprocess
import sys
from pathlib import Path

from common import ENVIRONMENT, in_parallel, table

PATH = os.pathsep.join([str(Path(__file__).parents[1] / "examples/vllm_triton"), *sys.path[1:]])


def row(script: Path) -> list[str]:
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "1", "PYTHONPATH": PATH}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    if not run.returncode:
        return [script.stem, "passes", ""]
    _, is_reproduced, message = run.stderr.rpartition("\nAssertionError: ")
    lines = message.strip().splitlines() or [f"exit status {run.returncode}"]
    return [script.stem, "reproduced", lines[0]] if is_reproduced else [script.stem, "did not run", lines[-1]]


table(["Fault", "Result", "Message"], *in_parallel(row, sorted(Path(__file__).with_suffix("").glob("*.py"))))
