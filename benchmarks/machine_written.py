"""Fuzzes machine-written Triton kernels that passed their own tests, and judges them by KernelBench's checks too.

    python benchmarks/machine_written.py FOLDER [PATTERN...]

machine_written/solutions.py says how to name the checkouts. Each solution gets a folder in FOLDER, and is not run again
if that has its record. SECONDS_EACH in the environment is the time for each, by default 10.
"""

import json
import os
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

from common import ENVIRONMENT, in_parallel, table

HELPERS = Path(__file__).with_name("machine_written")
sys.path.insert(0, str(HELPERS))
from solutions import Solution, every_solution  # noqa: E402

SECONDS_EACH, LONGEST = os.environ.get("SECONDS_EACH", "10"), 150
PATH = [str(HELPERS), f"{os.environ.get('KERNELBENCHX')}/utils", *sys.path]
OPTIONS = {"env": ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(PATH), "TRITON_INTERPRET": "1"}, "text": True}
TARGET = """\
import triton, tilefuzz
from solutions import example_of, named

kernel, reference, arguments, keywords = example_of(named({key!r}))
tilefuzz.from_example(kernel, reference, arguments, kwargs=keywords, name={name!r})
"""


def fuzz(solution: Solution, folder: Path) -> dict:
    """Returns the target's record from `run --json`, with the seconds from the command's start to its first finding."""
    (folder / "target.py").write_text(TARGET.format(key=solution.key, name=solution.name))
    target = ["solution.py", "--reference", solution.beside] if solution.source == "KernelBench" else ["target.py"]
    command = ["timeout", "-s", "INT", str(LONGEST), sys.executable, "-m", "tilefuzz", "run", *target]
    command += ["--time", SECONDS_EACH, "--seed", "1", "--json", "run.json"]
    began, first_finding = time.monotonic(), None
    with (folder / "run.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **OPTIONS)
        while process.poll() is None:
            if first_finding is None and any(folder.glob("tilefuzz-corpus/*/*/case.json")):
                first_finding = time.monotonic() - began
            time.sleep(0.1)
    if not (folder / "run.json").exists():
        return {"status": "not-loaded", "findings": []}
    return json.loads((folder / "run.json").read_text())["targets"][0] | {"first_finding": first_finding}


def record_of(solution: Solution) -> dict:
    folder = Path(sys.argv[1], solution.key).resolve()
    if not (saved := folder / "record.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "solution.py").write_text(solution.code)
        saved.write_text(json.dumps({"source": solution.source, "run": fuzz(solution, folder)}))
    record = json.loads(saved.read_text())
    if "confirmed" not in record:
        command = ["timeout", str(LONGEST), sys.executable, HELPERS / "other_checks.py", solution.key]
        checked = subprocess.run(command, cwd=folder, capture_output=True, **OPTIONS)
        (folder / "checks.log").write_text(checked.stdout + checked.stderr)
        record |= {} if checked.returncode else json.loads(checked.stdout.splitlines()[-1])
        saved.write_text(json.dumps(record))
    print(solution.key, record["run"]["status"], record.get("confirmed"), file=sys.stderr, flush=True)
    return record


def row(label: str, records: list[dict]) -> list:
    """Compares the three checks on the kernels that all of them judged."""
    judged = [record for record in records if record["run"]["status"] in ("ok", "failed") and "KernelBench" in record]
    rejected = [record for record in judged if record["run"]["findings"]]
    needs_other_shape = [
        {one.get("needs_other_shape") for one in record["run"]["findings"]} - {None} for record in rejected
    ]
    return [
        label, len(records), len(judged),
        *(sum(not record[check] for record in judged) for check in ("KernelBench", "KernelBench-Verified")),
        len(rejected), sum(any(record["confirmed"].values()) for record in rejected),
        f"{sum(False in answers for answers in needs_other_shape)} of {sum(map(bool, needs_other_shape))} tried",
        round(median(record["run"]["first_finding"] or LONGEST for record in rejected), 1) if rejected else "",
    ]  # fmt: skip


chosen = [one for one in every_solution() if any(fnmatch(one.key, pattern) for pattern in sys.argv[2:] or "*")]
if not chosen:
    sys.exit(print("SKIPPED machine_written.py: no checkout is named. See machine_written/solutions.py."))
records = in_parallel(record_of, chosen)
sources = dict.fromkeys(record["source"] for record in records)
table(
    ["From", "Kernels", "Judged by all", "KernelBench rejects", "Verified rejects", "tilefuzz rejects", "Confirmed",
     "At the example's shape", "Median seconds to a finding"],
    *(row(source, [record for record in records if record["source"] == source]) for source in sources),
    row("All", records),
)  # fmt: skip
