"""vLLM's unified attention loads a whole tile of block-table entries without a mask, and so reads past the table."""

import ctypes
import mmap
import os

import torch
from vllm_files import load

unified_attention = load("v1/attention/ops/triton_unified_attention", "unified_attention")
memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.int32)
ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0)


def status_with(columns):
    """Returns the wait status of one call on a table that ends at an unmapped page."""
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    table = torch.from_numpy(memory.numpy()[mmap.PAGESIZE // 4 - columns : mmap.PAGESIZE // 4])[None]
    q, cache = torch.ones(1, 1, 16), torch.ones(1, 16, 1, 16)
    unified_attention(
        q, cache, cache, q.clone(), torch.tensor([0, 1]).int(), 1, torch.tensor([16]).int(), 16, 1.0, True, (-1, -1),
        table, 0, None, None, None,
    )  # fmt: skip
    os._exit(0)


if status_with(2):
    raise RuntimeError("it fails even with a spare column")
assert not status_with(1), "it crashes on a table with just the column that its 16 tokens need"
