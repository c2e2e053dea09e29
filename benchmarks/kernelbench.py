"""How many KernelBench problems load unedited, and how well their cases tell a right result from a wrong one.

    python benchmarks/kernelbench.py CHECKOUT [PATTERN]

Each problem's own Model stands in as the solution. Its result must pass. The same result with its last row zeroed, or
times 1.05, must fail on some case. Each problem runs in a process of its own, and the calls are made in that process.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CASES, SECONDS, LEAST_CASES, LIMIT = 24, 4.0, 3, 240


def without_last_row(result):
    changed = result.copy()
    changed.reshape(-1, result.shape[-1] if result.ndim > 1 else 1)[-1] = 0
    return changed


def five_percent_off(result):
    return (result * 1.05).astype(result.dtype) if result.dtype.kind == "f" else result + 1


def measure(path):
    import numpy as np

    from tilefuzz.core.arrays import to_numpy
    from tilefuzz.core.errors import Unsupported
    from tilefuzz.core.precision import Precision
    from tilefuzz.core.space import Space
    from tilefuzz.fuzz.user_ops.problems.kernelbench import Problem
    from tilefuzz.oracles.expected import Expected
    from tilefuzz.oracles.tracing.frontends import front_end
    from tilefuzz.oracles.verdict import Judge
    from tilefuzz.strategies.inputs import build_inputs
    from tilefuzz.strategies.sampling.stream import stream

    began, problem = time.monotonic(), Problem(path)
    problem.solution = problem.file.namespace({})["Model"]
    op = problem.op()
    record = {"load": round(time.monotonic() - began, 1), "cases": 0, "declined": 0, "alarms": [], "caught": []}
    shapes, undecided, began = set(), [], time.monotonic()
    for case in itertools.islice(stream(Space.of(op), "1", compiles=False), 4 * CASES):
        is_enough = record["cases"] >= LEAST_CASES and time.monotonic() - began > SECONDS * (
            1 if len(record["caught"]) == 2 else 8
        )
        if is_enough or record["cases"] == CASES:
            break
        try:
            inputs = build_inputs(op, case)
            judge = Judge(op, inputs, (), Precision(), {})
        except Unsupported:
            record["declined"] += 1
            continue
        returned, _ = front_end("torch").run(problem.call_solution, inputs)
        results = [np.atleast_1d(to_numpy(part)) for part in (returned if isinstance(returned, tuple) else [returned])]

        def is_wrong(name, result, judge=judge):
            if isinstance(judge.answers[name], Expected):  # without the reruns that only name the kind of failure
                return bool(judge.ratio(name, result).max(initial=0) > 1)
            return bool(judge.verdicts({name: result})[name].failure)

        record["cases"] += 1
        shapes.add(tuple(case[name] for name in op.declaration.sizes))
        undecided.append(judge.count_elements("out").undecided_share)
        if any(map(is_wrong, op.results, results)):
            record["alarms"].append(dict(case))
            continue
        for change in (without_last_row, five_percent_off):
            if change.__name__ not in record["caught"] and is_wrong("out", change(results[0])):
                record["caught"].append(change.__name__)
    return record | {"shapes": len(shapes), "undecided": round(float(np.mean(undecided or [1])), 2)}


def serve():
    """Answers each path on standard input from a forked process, so that torch is imported once."""
    import signal

    import torch._dynamo  # noqa: F401

    import tilefuzz.fuzz.user_ops.problems.kernelbench
    import tilefuzz.oracles.tracing.frontends.torch
    import tilefuzz.strategies.sampling.stream  # noqa: F401
    from tilefuzz.targets.worker.allocator import keep_freed_memory

    keep_freed_memory()
    for line in sys.stdin:
        if not (child := os.fork()):
            signal.alarm(LIMIT)
            try:
                record = measure(Path(line.strip()))
            except Exception as error:
                record = {"error": f"{type(error).__name__}: {error}"[:300]}
            print(json.dumps(record), flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            print(json.dumps({"error": f"it took more than {LIMIT} s, or ran out of memory"}), flush=True)


def run_share(paths):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, __file__, "--serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as server:
        records = []
        for path in paths:
            print(path, file=server.stdin, flush=True)
            records.append(json.loads(server.stdout.readline()))
            print(f"{path.parent.name}/{path.stem} {json.dumps(records[-1])}", flush=True)
        server.stdin.close()
    return records


def main(checkout, pattern="*"):
    paths = iter(sorted(Path(checkout).glob(f"KernelBench/level[123]/{pattern}.py")))
    jobs = int(os.environ.get("JOBS", os.cpu_count()))
    with ThreadPoolExecutor(jobs) as pool:
        records = [record for share in pool.map(run_share, [paths] * jobs) for record in share]
    loaded = [record for record in records if record.get("shapes", 0) > 1]
    print(f"{len(loaded)} of {len(records)} load and vary their sizes, in {sum(r['cases'] for r in loaded):,} cases")
    print(f"{sum(bool(record['alarms']) for record in loaded)} have a false alarm")
    for change in (without_last_row, five_percent_off):
        print(f"{change.__name__}: caught in {sum(change.__name__ in record['caught'] for record in loaded)}")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main(*sys.argv[1:])
