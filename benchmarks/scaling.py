"""How an oracle's time and memory grow when a case's own work grows tenfold, along each of its long axes."""

import time
import tracemalloc

from common import table
from threadpoolctl import threadpool_limits

from tilefuzz import Precision
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build_inputs
from tilefuzz.targets.worker.allocator import keep_freed_memory

HEADS = {"kv_heads": 2, "group": 4, "head_dim": 32}
# Each is about the size of a run's average case.
USUAL = {
    "softmax": ({"rows": 16, "cols": 1024}, "rows cols"),
    "layer_norm": ({"rows": 16, "cols": 1024}, "rows cols"),
    "exp": ({"rows": 16, "cols": 1024}, "cols"),
    "grouped_matmul": ({"m": 64, "k": 128, "n": 64}, "m k"),
    "paged_attention": ({**HEADS, "block_size": 16, "seq_len": [512]}, "seq_len group"),
    "attention": ({**HEADS, "q_len": [16], "seq_len": [128]}, "seq_len q_len"),
    "nsa": ({"group": 4, "head_dim": 32, "value_dim": 32, "seq_len": [512], "select_block": 32, "top_k": 4}, "seq_len"),
}


def cost(op: str, fields: dict, tries: int = 9) -> tuple[float, int]:
    """The least seconds, and the peak bytes."""
    case = Space.of(OPS[op]).nearest_valid({"dtype": "bfloat16", "values": "normal", **fields})
    inputs, seconds = build_inputs(OPS[op], case), []
    for attempt in range(tries + 1):
        if attempt == tries:
            tracemalloc.start()
        began = time.process_time()
        Judge(OPS[op], inputs, (), Precision(), OPS[op].resolve_conventions({}))
        seconds.append(time.process_time() - began)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


keep_freed_memory()
threadpool_limits(1)
rows = []
for op, (fields, axes) in USUAL.items():
    for axis in axes.split():
        larger = [10 * fields[axis][0]] if isinstance(fields[axis], list) else 10 * fields[axis]
        (seconds, peak), (more_seconds, higher_peak) = cost(op, fields), cost(op, fields | {axis: larger})
        rows.append([f"`{op}`", f"`{axis}`", f"{more_seconds / seconds:.1f}", f"{higher_peak / peak:.1f}"])
table(["Op", "Ten times", "Time grows by", "Memory grows by"], *rows)
_, peak = cost("attention", {"head_dim": 8, "q_len": [4096], "seq_len": [8192]}, tries=0)
print(f"\n4,096 queries over 8,192 keys take {peak / 2**20:.0f} MiB. Their scores would take {4096 * 8192 * 8 >> 20}.")
