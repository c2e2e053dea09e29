"""vLLM's gated RMS norm computes a row's offset in int32, so rows past 2**31 elements are wrong."""

import mmap

import torch
from vllm_files import load

norm = load("model_executor/layers/mamba/ops/layernorm_gated", "rms_norm_gated")
# Three rows that are far apart stand for the many of a large tensor. The zeros before them are never written.
STRIDE = 2**30
memory = torch.frombuffer(mmap.mmap(-1, 2 * (4 * STRIDE + 16)), dtype=torch.float16)
x = memory[2 * STRIDE :].as_strided((3, 16), (STRIDE, 1)).fill_(1)
out = norm(x, torch.ones(16, dtype=torch.float16), None)
assert out[:, 0].tolist() == [1, 1, 1], f"equal rows get the results {out[:, 0].tolist()}"
