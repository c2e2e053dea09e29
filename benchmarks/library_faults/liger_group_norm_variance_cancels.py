"""Liger's group_norm takes the variance as E[x**2] - E[x]**2 in float32, which cancels if the mean is large."""

import torch
import triton.language as tl
from liger_kernel.ops import group_norm
from liger_kernel.transformers.functional import liger_group_norm

group_norm.rsqrt = lambda x: tl.rsqrt(x)  # the stock interpreter has no libdevice
x = torch.tensor([[[9999.0, 10001.0]]])
out = liger_group_norm(x, torch.ones(1), torch.zeros(1), 1, 1, 1e-5)
assert abs(out[0, 0, 1] - 1) < 0.01, f"9,999 and 10,001 become {out.flatten().tolist()}, not -1 and 1"
