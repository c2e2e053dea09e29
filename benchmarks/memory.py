"""Follows the memory and the disk of a 30-minute campaign. The argument, if any, is other minutes."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import TESTS, descendants, resident_bytes, tilefuzz

MINUTES = int(sys.argv[1]) if len(sys.argv) > 1 else 30
TARGETS = ["paged_online", "softmax_torch", "tail_v_times_zero", "topk_padding_scores_zero"]
# In one file, so that the same frameworks are loaded whichever targets have their turn.
KERNELS = f"import sys, torch; sys.path.append({str(TESTS)!r}); from kernels import faulty, rows, sound"


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "k.py").write_text(KERNELS)
    targets = [f"k.py::{each}" for each in TARGETS]
    process = tilefuzz(folder, "run", *targets, "--time", f"{MINUTES}m", "--seed", 1, "--jobs", 2)
    began, windows, disk = time.monotonic(), [[] for _ in range(MINUTES // 5)], {}
    while (window := int(time.monotonic() - began) // 300) < len(windows):
        windows[window].append(sum(map(resident_bytes, descendants(process.pid))) / 2**20)
        with contextlib.suppress(OSError):  # a file may go while it is counted
            disk[window] = sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file()) / 2**10
        time.sleep(1)
    print("\n".join(line for line in process.communicate()[0].splitlines() if line.startswith(("ok", "FAILED"))))
print("| Minutes | Median MiB | Peak MiB | Corpus and state, KiB |\n|---|---|---|---|")
for at, memory in enumerate(windows):
    print(f"| {5 * at}–{5 * at + 5} | {statistics.median(memory):.0f} | {max(memory):.0f} | {disk[at]:.0f} |")
