"""Fuzzes kernels with 32-bit offsets on huge tensors, and watches the resident memory of all processes together."""

import json
import tempfile
import time
from pathlib import Path

from common import descendants, resident_bytes, samples, table, tilefuzz

rows = []
for target, spec in samples("far").items():
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.monotonic(), 0
        process = tilefuzz(folder, "run", target, "--cases", 12, "--seed", 1, "--json", "run.json")
        while process.poll() is None:
            peak = max(peak, sum(map(resident_bytes, descendants(process.pid))))
            time.sleep(0.05)
        found = [each["kind"] for each in json.loads(Path(folder, "run.json").read_text())["targets"][0]["findings"]]
    rows.append([spec.name, ", ".join(found) or "none", round(time.monotonic() - began), peak >> 20])
table(["Kernel", "Findings", "Seconds", "Peak MiB"], *rows)
