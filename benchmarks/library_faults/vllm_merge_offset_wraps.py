"""vLLM's merge_attn_states computes a token's offset in int32, so tokens past 2**31 elements read other memory."""

import mmap

import torch
from vllm_files import load

merge_attn_states = load("v1/attention/ops/triton_merge_attn_states", "merge_attn_states")
# Three tokens that are far apart stand for the many of a large tensor. The zeros before them are never written.
STRIDE = 2**30
memory = torch.frombuffer(mmap.mmap(-1, 2 * (4 * STRIDE + 16)), dtype=torch.float16)
part = memory[2 * STRIDE :].as_strided((3, 1, 16), (STRIDE, STRIDE, 1)).fill_(1)
out, lse = torch.empty(3, 1, 16, dtype=torch.float16), torch.zeros(1, 3)
merge_attn_states(out, part, lse, part, lse)
assert out.eq(1).all(), f"equal tokens merge to {out[:, 0, 0].tolist()}"
