"""vLLM's triton_scaled_mm sums int8 products in int32, which overflows on rows of more than 133,144 elements."""

import torch
from vllm_files import load

scaled_mm = load("model_executor/layers/quantization/compressed_tensors/triton_scaled_mm", "triton_scaled_mm")
row, one = torch.full((1, 140_000), 127, dtype=torch.int8), torch.ones(1, 1)
got = scaled_mm(row, row.T.contiguous(), one, one, torch.float32).item()
assert got > 0, f"a sum of squares is {got:.4g}"
