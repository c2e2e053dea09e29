"""vLLM's packed RoPE computes a token's offset in int32, so tokens past 2**31 elements are not rotated."""

import mmap

import torch
from vllm_files import load

kernel = load("model_executor/layers/rotary_embedding/packed_qk_rope", "_packed_qk_rope_kernel")
# Three tokens that are far apart stand for the many of a large tensor. The zeros before them are never used.
STRIDE = 2**30
memory = torch.frombuffer(mmap.mmap(-1, 2 * (4 * STRIDE + 2)), dtype=torch.float16)
qk = memory[2 * STRIDE :].as_strided((3, 1, 2), (STRIDE, 2, 1)).fill_(1)
half_turns = torch.tensor([[-1.0, 0.0]] * 3)
kernel[(1, 1)](qk, half_turns, 3, STRIDE, 2, rotary_dim=2, BLOCK_M=4)
assert qk[:, 0, 0].tolist() == [-1, -1, -1], f"equal tokens get the results {qk[:, 0, 0].tolist()}"
