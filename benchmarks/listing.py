"""Times `tilefuzz list` on a corpus of 10,000 paged attention findings."""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from common import TESTS, tilefuzz

FINDINGS, TARGETS, RUNS = 10_000, 50, 5

with tempfile.TemporaryDirectory() as folder:
    tilefuzz(folder, "run", f"{TESTS}/kernels/faulty.py::tail_v_times_zero", "--cases", 20, "--corpus", "first").wait()
    (first,) = Path(folder, "first").glob("*/*/case.json")
    record = json.loads(first.read_text())
    for number in range(FINDINGS):
        record |= {"id": f"{number:08x}", "target": f"kernel{number % TARGETS}"}
        record["case"]["seq_len"] = [number + 1]
        home = shutil.copytree(first.parent, Path(folder, "tilefuzz-corpus", record["target"], record["id"]))
        (home / "case.json").write_text(json.dumps(record, indent=1))
    for options in ([], ["--json", "list.json"]):
        seconds = []
        for _ in range(RUNS):
            began = time.monotonic()
            out, _ = tilefuzz(folder, "list", *options).communicate()
            seconds.append(time.monotonic() - began)
            assert out.count(" kernel") >= FINDINGS
        print(
            f"tilefuzz list {' '.join(options)}: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s"
        )
