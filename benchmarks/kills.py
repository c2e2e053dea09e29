"""Disturbs one campaign 200 times at random moments, and checks that no sound kernel is blamed and nothing is lost.

It mounts a small disk, so it starts itself again in a mount namespace, which needs `unshare`.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from common import ENVIRONMENT, SOFTMAX, descendants, results, tilefuzz

from tilefuzz.corpus.store import Corpus, Entry
from tilefuzz.fuzz.execute.prepared import RECIPES

EVENTS, TARGETS, CASES, TIMEOUT = 200, 24, 500, 1
# Many targets, so that findings are being saved and shrunk all along. Each has two faults, and a sound twin.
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

    @tilefuzz.target("softmax", name=f"sound{{number}}", where={{"rows": range(1, 12), "cols": range(1, 400)}})
    def sound(x):
        time.sleep(0.004)
        print("a line for each call" * 50)
        return softmax(x)
"""
if not os.environ.get("IN_NAMESPACE"):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv]
    os.execvpe(command[0], command, os.environ | {"IN_NAMESPACE": "1"})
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


def send(pids: list[int], how: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, how)


def workers_and_hosts(run: int) -> list[int]:
    """The processes below the jobs, which are in sessions of their own."""
    found = []
    for pid in descendants(run):
        with contextlib.suppress(ProcessLookupError):
            found += [pid] * (os.getsid(pid) != os.getsid(0))
    return found


def stop_the_run(process: subprocess.Popen) -> None:
    process.send_signal(rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]))
    process.wait()


def pause_everything(process: subprocess.Popen) -> None:
    send([process.pid], signal.SIGSTOP)
    send(family := descendants(process.pid), signal.SIGSTOP)
    time.sleep(1.5 * TIMEOUT)
    send(family, signal.SIGCONT)


def stop_one_process(process: subprocess.Popen) -> None:
    send(rng.sample(others := descendants(process.pid)[1:], min(1, len(others))), signal.SIGSTOP)


def kill_a_worker_or_host(process: subprocess.Popen) -> None:
    how = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    send(rng.sample(others := workers_and_hosts(process.pid), min(1, len(others))), how)


def fill(disk: Path) -> None:
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        for _ in range(10**6):
            filler.write(bytes(4096))
    time.sleep(1.0)
    (disk / "filler").unlink(missing_ok=True)


def fill_the_temporary_folder(process: subprocess.Popen) -> None:
    fill(Path(ENVIRONMENT["TMPDIR"]))


def fill_the_corpus(process: subprocess.Popen) -> None:
    fill(corpus.root)


EVENT_COUNTS = {
    stop_the_run: 50, pause_everything: 25, stop_one_process: 25, kill_a_worker_or_host: 60,
    fill_the_temporary_folder: 20, fill_the_corpus: 20,
}  # fmt: skip
events = rng.sample(list(EVENT_COUNTS), EVENTS, counts=EVENT_COUNTS.values())

with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as mounts:
    Path(folder, "k.py").write_text(KERNELS)
    corpus, ENVIRONMENT["TMPDIR"] = Corpus(Path(folder, "tilefuzz-corpus")), f"{folder}/tmp"
    for disk in (corpus.root, Path(ENVIRONMENT["TMPDIR"])):
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", disk], check=True)
        mounts.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    arguments = ["k.py", "--cases", CASES, "--seed", 1, "--jobs", 2, "--timeout", TIMEOUT]
    counts, faults, shrunk, process = {}, set(), set(), None
    for event in events:
        if process is None:
            process = tilefuzz(folder, "run", *arguments, "--resume")
            threading.Thread(target=process.stdout.read, daemon=True).start()
        time.sleep(rng.uniform(0.1, 1.0))
        assert process.poll() in (None, 2), "the campaign ended before its last event"
        family = descendants(process.pid)
        event(process)
        if process.poll() is None:
            continue
        process = None
        deadline = time.monotonic() + 5
        while any(map(descendants, family)):
            assert time.monotonic() < deadline, "a process was left"
        findings = [Entry.read(each) for each in corpus.folders()]  # raises if one is half written
        for each in findings:
            each.inputs(RECIPES)
        assert not any(each.finding.target.startswith("sound") for each in findings), "a sound kernel was blamed"
        now = status(folder)
        assert all(now[name] >= cases for name, cases in counts.items()), "a count fell"
        assert faults <= (faults := {(each.finding.target, each.finding.kind) for each in findings}), "a fault was lost"
        assert shrunk <= (shrunk := {each.finding.id for each in findings if each.finding.shrunk}), "an id was lost"
        counts = now
    if process:
        process.terminate()
        process.wait()
    resumed = results(folder, *arguments, "--resume")
    assert len(corpus.folders()) == 2 * TARGETS, [os.listdir(each.parent) for each in corpus.folders()]
    undisturbed = results(folder, *arguments, "--corpus", "undisturbed")
    differing = [pair for pair in zip(outcome(resumed), outcome(undisturbed), strict=True) if pair[0] != pair[1]]
    assert not differing, differing
print(f"{EVENTS} events, the last after {sum(counts.values()):,} of {2 * TARGETS * CASES:,} cases:")
print(dict(Counter(event.__name__ for event in events)))
print(f"No sound kernel was blamed. The {2 * TARGETS} findings and their counts equal those of an undisturbed run.")
