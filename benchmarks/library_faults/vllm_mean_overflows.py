"""vLLM's batch-invariant mean_dim sums each block in the input's dtype, so a float16 mean overflows."""

import torch
from vllm_files import load

mean = load("model_executor/determinism/batch_invariant", "mean_dim")(torch.full((1, 1024), 100.0).half(), 1)
assert mean == 100, f"the mean of 1,024 hundreds is {mean.item()}"
