"""Compares the cases that `--jobs 1` and `--jobs 4` run in a minute, on a kernel that waits 20 ms as a device would."""

import tempfile
from pathlib import Path

from common import SOFTMAX, results

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "k.py").write_text(f"{SOFTMAX}\ntilefuzz.target('softmax')(lambda x: time.sleep(0.02) or softmax(x))")
    one, four = (results(folder, "k.py", "--time", 60, "--seed", 1, "--jobs", jobs)[0]["cases"] for jobs in (1, 4))
print(f"{one:,} cases with one job and {four:,} with four: {four / one:.2f} times as many.")
