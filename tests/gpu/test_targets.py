"""Every built-in target that can run on a GPU. Each alarm here needs triage: a fault, a limit, or our own model."""

from fnmatch import fnmatch

import pytest

from tilefuzz.fuzz.execute.hosts import BUILTINS

ON_A_GPU = [target.spec.name for target in BUILTINS if "cuda" in target.spec.devices and not target.unavailable]
# Those that compile slowly get a run each. The others are dealt into runs that share a worker's start-up.
ALONE = [name for name in ON_A_GPU if fnmatch(name, "cuda.*") or ("attention" in name and "model." not in name)]
SHARED = sorted(set(ON_A_GPU) - set(ALONE))
RUNS = [[name] for name in ALONE] + [SHARED[start::16] for start in range(16)]


def test_doctor(on_gpu):
    rows = on_gpu("doctor", "--json", "result.json").json["back_ends"]
    assert len(rows) == 3 and {row["status"] for row in rows} == {"ok"}


def test_the_default_run(on_gpu):
    result = on_gpu("run", "--seed", 1)
    assert result.status == 0 and any(run["ran_on"].startswith("cuda") for run in result.json["targets"])


@pytest.mark.parametrize("names", RUNS, ids=lambda names: names[0] + "+" * (len(names) > 1))
def test_targets_run_clean(on_gpu, names):
    # A run of a minute or more would try huge tensors, and sixteen of those do not fit one GPU.
    budget = ("--time", 50) if len(names) == 1 else ("--time", 100, "--where", "strides=contiguous")
    result = on_gpu("run", *names, *budget, "--seed", 1)
    runs = result.json["targets"]
    assert result.status == 0 and [run["name"] for run in runs if not run["cases"]] == []
    assert [run["name"] for run in runs if "interpreter" in run["ran_on"]] == []
