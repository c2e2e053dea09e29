"""Liger's kernels against torch's own functions, which Liger's tests use as their references."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from tilefuzz import from_example

x, y, weight, bias = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((4, 96), (4, 96), 96, 96))
labels = torch.tensor([3, 95, -100, 17])

from_example(liger.liger_rms_norm, lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), (x, weight, 1e-6), backward=True)
from_example(
    liger.liger_layer_norm, lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps), (x, weight, bias, 1e-6),
    backward=True,
)  # fmt: skip
from_example(liger.liger_swiglu, lambda a, b: F.silu(a) * b, (x, y), backward=True)
from_example(liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, (x, y), backward=True)
from_example(liger.liger_softmax, lambda x: x.softmax(-1), (x,), backward=True)
# By design it overwrites the logits with their gradient.
from_example(
    lambda logits, labels: liger.liger_cross_entropy(logits.clone(), labels), F.cross_entropy, (x, labels),
    backward=True, name="liger_cross_entropy",
)  # fmt: skip
from_example(
    lambda x, alpha, gamma, beta: liger.liger_dyt(x, alpha, gamma, beta),
    lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta, (x, bias[:1], weight, bias),
    backward=True, name="liger_dyt",
)  # fmt: skip
from_example(
    lambda log_q, p: liger.liger_kl_div(log_q, p, reduction="batchmean"),
    lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
    (x.float().log_softmax(-1), y.float().softmax(-1)), backward=["log_q"], name="liger_kl_div",
)  # fmt: skip
