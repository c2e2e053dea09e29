"""vLLM's fused pair of norms computes a token's offset in int32, so tokens past 2**31 elements are wrong."""

import mmap

import torch
from vllm_files import load

norms = load("kernels/triton/fused_pre_fc_norms", "fused_pre_fc_norms")
# Three tokens that are far apart stand for the many of a large tensor. The zeros before them are never written.
STRIDE = 2**30
memory = torch.frombuffer(mmap.mmap(-1, 2 * (4 * STRIDE + 16)), dtype=torch.float16)
embeddings = memory[2 * STRIDE :].as_strided((3, 16), (STRIDE, 1)).fill_(1)
weight = torch.zeros(16, dtype=torch.float16)
out = norms(embeddings, embeddings.contiguous(), weight, weight, 1e-6)
assert out[:, 0].tolist() == [1, 1, 1], f"equal tokens get the results {out[:, 0].tolist()}"
