"""Kills one campaign 50 times at random moments, resuming it each time, and checks that nothing is lost."""

import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import SOFTMAX, descendants, results, tilefuzz

from tilefuzz.corpus.store import Corpus, Entry
from tilefuzz.fuzz.execute.prepared import RECIPES

KILLS, TARGETS, CASES = 50, 24, 500
# Many targets, so that findings are being saved and shrunk all along. Each has two faults.
KERNELS = f"""{SOFTMAX}
for number in range({TARGETS}):
    @tilefuzz.target("softmax", name=f"kernel{{number}}", where={{"rows": range(1, 12), "cols": range(1, 400)}})
    def kernel(x, number=number):
        time.sleep(0.004)
        if len(x) > 9:
            raise KeyError
        y = softmax(x)
        y[:, 100 + number :] = 0
        return y
"""
rng = random.Random(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on an ignored SIGINT


def status(folder: str) -> dict[str, int]:
    tilefuzz(folder, "status", "--json", "status.json").communicate()
    path = Path(folder, "status.json")
    targets = json.loads(path.read_text())["campaigns"][0]["targets"] if path.exists() else []
    return {each["name"]: each["cases"] for each in targets}


def outcome(targets: list[dict]) -> list:
    return [
        (each["cases"], sorted(json.dumps([one["case"], one["seen"]]) for one in each["findings"])) for each in targets
    ]


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "k.py").write_text(KERNELS)
    arguments = ["k.py", "--cases", CASES, "--seed", 1, "--jobs", 2]
    corpus, counts, faults, shrunk, tally = Corpus(Path(folder, "tilefuzz-corpus")), {}, set(), set(), Counter()
    for _ in range(KILLS):
        process = tilefuzz(folder, "run", *arguments, "--resume")
        time.sleep(rng.uniform(0.2, 4.5))
        assert process.poll() is None, "the campaign ended before it was killed"
        how, family = rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]), descendants(process.pid)
        process.send_signal(how)
        process.communicate()
        time.sleep(0.3)
        assert not any(map(descendants, family)), "a process was left"
        findings = [Entry.read(each) for each in corpus.folders()]  # raises if one is half written
        for each in findings:
            each.inputs(RECIPES)
        now = status(folder)
        assert all(now[name] >= cases for name, cases in counts.items()), "a count fell"
        assert faults <= (faults := {(each.finding.target, each.finding.kind) for each in findings}), "a fault was lost"
        assert shrunk <= (shrunk := {each.finding.id for each in findings if each.finding.shrunk}), "an id was lost"
        counts = now
        tally.update([how.name, *["while shrinking"] * any(each.finding.is_provisional for each in findings)])
    resumed = results(folder, *arguments, "--resume")
    assert len(corpus.folders()) == 2 * TARGETS, os.listdir(corpus.root)
    assert outcome(resumed) == outcome(results(folder, *arguments, "--corpus", "undisturbed")), "the results differ"
print(f"{KILLS} kills {dict(tally)}, the last after {sum(counts.values()):,} of {TARGETS * CASES:,} cases.")
print(f"The {2 * TARGETS} findings, their cases and their counts equal those of an undisturbed run.")
