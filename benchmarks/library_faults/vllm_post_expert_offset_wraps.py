"""vLLM's fused norm and sum over routes computes a token's offset in int32, so tokens past 2**31 elements are wrong."""

import mmap

import torch
from vllm_files import load

finalize = load("model_executor/layers/fused_moe/post_expert_norm", "fused_post_expert_finalize")
# Three tokens that are far apart stand for the many of a large tensor. The zeros before them are never written.
STRIDE = 2**30
memory = torch.frombuffer(mmap.mmap(-1, 2 * (4 * STRIDE + 16)), dtype=torch.float16)
routed = memory[2 * STRIDE :].as_strided((3, 1, 16), (STRIDE, 16, 1)).fill_(1)
out = finalize(routed, None, torch.ones(3, 1), 1e-6, 0.0, False, torch.empty(3, 16, dtype=torch.float16))
assert out[:, 0].tolist() == [1, 1, 1], f"equal tokens get the results {out[:, 0].tolist()}"
