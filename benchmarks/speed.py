"""Ratios of speed, each from runs that follow one another. Arguments, if any, name the parts to run.

Leave the machine otherwise idle. Cases are counted by the kernel, from their inputs, so reruns count for nothing.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import ENVIRONMENT

TIMED = Path(__file__).resolve().with_name("timed.py")
SECONDS, WAIT = 30, 0.02
TILEFUZZ = [sys.executable, "-m", "tilefuzz"]
NEW_SHAPES = (
    "from tilefuzz.strategies.sampling import stream\n"
    "stream._CASES_FOR_A_COMPILED_SHAPE = [(float('inf'), 1)]\n"
    "import tilefuzz.__main__"
)


def calls_of(*command: object, one_core: bool = False) -> tuple[float, list[tuple[float, float, float]]]:
    """The distinct cases in each second of the command's life, and the start, end and digest of each call."""
    pin = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))] * one_core
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        subprocess.run(list(map(str, [*pin, *command])), cwd=folder, env=ENVIRONMENT, check=True, capture_output=True)
        seconds = time.monotonic() - began
        calls = [tuple(map(float, line.split())) for line in Path(folder, "calls").read_text().splitlines()]
    return len({digest for *_, digest in calls}) / seconds, calls


def run(target: str) -> list:
    return ["run", f"{TIMED}::{target}", "--time", SECONDS, "--seed", 1]


def overhead() -> None:
    plain = {style: calls_of(sys.executable, TIMED, style, SECONDS, one_core=True)[0] for style in ("arrays", "seeds")}
    print(f"Plain Hypothesis: {plain['arrays']:.0f} cases/s drawing arrays, {plain['seeds']:.0f} drawing seeds.")
    for target in ("small", "any_size"):
        own, _ = calls_of(*TILEFUZZ, *run(target), one_core=True)
        print(f"{target}: {own:.0f} cases/s, {own / plain['arrays']:.2f} and {own / plain['seeds']:.2f} times those.")


def overlap() -> None:
    for target in ("waiting_softmax", "waiting_attention"):
        _, calls = calls_of(*TILEFUZZ, *run(target))
        # A call counts as 20 ms, even where computing its result took the CPU longer.
        span = calls[-1][1] - calls[0][0] - sum(end - start - WAIT for start, end, _ in calls)
        busy, distinct = (WAIT * len(each) / span for each in (calls, {digest for *_, digest in calls}))
        print(f"{target}: busy {busy:.1%} of the time, and {distinct:.1%} on distinct cases.")


def jitted() -> None:
    for target in ("jitted_softmax", "jitted_attention"):
        own, new = (calls_of(*command, *run(target))[0] for command in (TILEFUZZ, [sys.executable, "-c", NEW_SHAPES]))
        print(f"{target}: {own:.1f} cases/s, and {new:.1f} with a new shape each time: {own / new:.1f} times.")


def start_up() -> None:
    for argument in ("--help", "list"):
        seconds = []
        for _ in range(7):
            began = time.monotonic()
            subprocess.run([*TILEFUZZ, argument], env=ENVIRONMENT, check=True, capture_output=True)
            seconds.append(time.monotonic() - began)
        print(f"tilefuzz {argument}: a median of {median(seconds):.2f} s.")


PARTS = {each.__name__: each for each in (overhead, overlap, jitted, start_up)}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
