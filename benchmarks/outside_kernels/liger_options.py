"""More of Liger's kernels, and the options of its losses, against the formulas in their docstrings."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from tilefuzz import from_example

x, y, weight, bias = (torch.randn(shape) for shape in ((4, 96), (4, 96), 96, 96))
labels, p, q = torch.tensor([3, 95, -100, 17]), x.softmax(-1), y.softmax(-1)
HALF_TOO = {"dtype": ["float32", "bfloat16"]}


def cross_entropy(logits, labels, scales):
    return liger.liger_cross_entropy(logits.clone(), labels, scales, label_smoothing=0.1)


def capped_cross_entropy(logits, labels):
    return liger.liger_cross_entropy(logits.clone(), labels, reduction="none", softcap=30.0, lse_square_scale=1e-4)


def capped_reference(logits, labels):
    capped = 30 * torch.tanh(logits.float() / 30)
    return F.cross_entropy(capped, labels, reduction="none") + 1e-4 * capped.logsumexp(-1) ** 2 * (labels != -100)


def linear_cross_entropy(x, w, labels, bias):
    return liger.liger_fused_linear_cross_entropy(x, w, labels, bias, reduction="sum")


def group_norm(x, w, b):
    return liger.liger_group_norm(x, w, b, x.shape[1], 2, 1e-5)


def jsd_reference(log_q, log_p):
    log_m = ((log_q.exp() + log_p.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2 / len(log_q)


def poly_norm_reference(x, w, b):
    powers = (x.float() ** power for power in (3, 2, 1))
    return sum(w[at] * F.rms_norm(power, x.shape[-1:], eps=1e-6) for at, power in enumerate(powers)) + b


def sparsemax_reference(x):
    descending = x.sort(-1, descending=True).values
    threshold = ((descending.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)).amax(-1, keepdim=True)
    return (x - threshold).clamp(min=0)


def neighborhood_reference(q, k, v):
    at = torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, attn_mask=(at[:, None] - at).abs() <= 3)


def multi_token_reference(scores, w):
    is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = scores.masked_fill(is_later, -1e9).softmax(-1)
    return F.conv2d(F.pad(weights, (1, 1, 2, 0)), w).masked_fill(is_later, 0)


from_example(
    cross_entropy, lambda logits, labels, scales: F.cross_entropy(logits, labels, scales, label_smoothing=0.1),
    (x, labels, weight.abs() + 0.1), backward=["logits"],
)  # fmt: skip
from_example(capped_cross_entropy, capped_reference, (x, labels), backward=True, where=HALF_TOO)
from_example(
    linear_cross_entropy, lambda x, w, labels, bias: F.cross_entropy(F.linear(x, w, bias), labels, reduction="sum"),
    (x[:, :24].contiguous(), torch.randn(96, 24), labels, bias), backward=True,
)  # fmt: skip
from_example(
    group_norm, lambda x, w, b: F.group_norm(x, 2, w, b), (torch.randn(3, 6, 40), weight[:6], bias[:6]), backward=True
)
from_example(liger.liger_jsd, jsd_reference, (p.log(), q.log()), backward=["log_q"])
from_example(
    lambda p, q: liger.liger_tvd(p, q, reduction="batchmean"), lambda p, q: (p - q).abs().sum() / 2 / len(p), (p, q),
    backward=["p"], name="liger_tvd",
)  # fmt: skip
from_example(
    lambda x, w, b: liger.liger_poly_norm(x, w, b, 1e-6, False), poly_norm_reference, (x, weight[:3], bias[:1]),
    backward=True, where={"w_0": [3]}, name="liger_poly_norm",
)  # fmt: skip
from_example(liger.liger_sparsemax, sparsemax_reference, (x,))
from_example(liger.liger_relu_squared, lambda x: x.relu().square(), (x.half(),), backward=True)
from_example(
    liger.liger_fused_neighborhood_attention, neighborhood_reference, tuple(torch.randn(3, 1, 2, 24, 16)),
    backward=True, where={"v_3": "q_3"},
)  # fmt: skip
from_example(
    lambda scores, w: liger.liger_multi_token_attention(scores, w, padding=1), multi_token_reference,
    (torch.randn(1, 2, 20, 20), torch.randn(2, 2, 3, 3)), name="liger_multi_token_attention",
    where={"scores_3": "scores_2"}, backward=True,
)  # fmt: skip
