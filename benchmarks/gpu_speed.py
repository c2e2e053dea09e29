"""Cases a second on a GPU, and the share of the time that it is busy, beside a plain loop. It has never run on one.

The plain loop draws a shape, and compares the kernel with a float64 reference on the same GPU.
"""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from statistics import mean

import torch
from common import results, table

SECONDS = 15
KERNELS = {"torch.softmax": lambda a, b: a.softmax(-1), "torch.matmul": torch.mm}


@contextlib.contextmanager
def busy_shares():
    """Yields a list, which afterwards holds the driver's utilisation of the GPU for each tenth of a second."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
    shares, sampler = [], subprocess.Popen(query, stdout=subprocess.PIPE, text=True)
    try:
        yield shares
    finally:
        sampler.terminate()
        shares += [int(line) / 100 for line in sampler.communicate()[0].split()]


def with_tilefuzz(name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (run,) = results(folder, name, "--device", "cuda", "--time", SECONDS, "--seed", 1)
    return run["cases"] / run["seconds"]


def with_a_plain_loop(name: str) -> float:
    cases, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        m, k, n = (random.randint(1, 512) for _ in range(3))
        a, b = torch.randn(m, k, device="cuda").half(), torch.randn(k, n, device="cuda").half()
        torch.allclose(KERNELS[name](a, b).double(), KERNELS[name](a.double(), b.double()), 1e-2, 1e-2)
        cases += 1
    return cases / SECONDS


if not torch.cuda.is_available():
    sys.exit(print("SKIPPED gpu_speed.py: this machine has no GPU."))
rows = [["Kernel", "Way", "Cases a second", "Device busy"]]
for name in KERNELS:
    for way in (with_tilefuzz, with_a_plain_loop):
        with busy_shares() as shares:
            rate = way(name)
        rows.append([name, way.__name__.replace("_", " "), round(rate), f"{mean(shares):.0%}"])
table(*rows)
