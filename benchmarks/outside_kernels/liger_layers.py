"""Liger's newer layers and fused losses, against the formulas in their docstrings."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from tilefuzz import from_example

x, y, weight, bias = (torch.randn(shape) for shape in ((2, 5, 48), (2, 5, 48), 48, 48))
streams, mix = torch.randn(2, 5, 4, 48), torch.rand(2, 5, 4)


def modulated_rms_norm(x, w, scale, shift):
    return liger.liger_modulated_rms_norm(x, w, scale, shift, in_place=False)


def modulated_reference(x, w, scale, shift):
    return F.rms_norm(x, w.shape, w, 1e-6) * (1 + scale[:, None]) + shift[:, None]


def attn_res_reference(blocks, query, w):
    weights = (F.rms_norm(blocks, w.shape, w, 1e-6) * query).sum(-1, keepdim=True).softmax(0)
    return (weights * blocks).sum(0)


def post_res_reference(x, f_out, h_post, h_res):
    return h_res @ x + h_post[..., None] * f_out[..., None, :]


def linear_kl_div(x, w, target):
    return liger.liger_fused_linear_kl_div(x, w, target)


def linear_kl_reference(x, w, target):
    return F.kl_div((x @ w.T).log_softmax(-1), target, reduction="batchmean")


def sparsemax_reference(x):
    descending = x.sort(1, descending=True).values
    threshold = ((descending.cumsum(1) - 1) / torch.arange(1, x.shape[1] + 1)[:, None]).amax(1, keepdim=True)
    return (x - threshold).clamp(min=0)


def add_rms_norm(x, residual, w):
    return liger.liger_fused_add_rms_norm(x, residual, w, 1e-6, in_place=False)


def linear_jsd_reference(x, w, teacher_x, teacher_w):
    log_q, log_p = (x @ w.T).log_softmax(-1), (teacher_x @ teacher_w.T).log_softmax(-1)
    log_m = ((log_q.exp() + log_p.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2 / len(x)


from_example(modulated_rms_norm, modulated_reference, (x, weight, x[:, 0].clone(), y[:, 0].clone()), backward=True)
from_example(liger.liger_attn_res, attn_res_reference, (torch.randn(3, 2, 5, 48), weight, bias), backward=True)
from_example(liger.liger_mhc_pre, lambda x, h_pre: (x * h_pre[..., None]).sum(-2), (streams, mix), backward=True)
from_example(
    liger.liger_mhc_post_res, post_res_reference, (streams, x, mix, torch.rand(2, 5, 4, 4)), backward=True,
    where={"h_post_2": "x_2", "x_2": [1, 2, 4, 8, 16]},  # it does not compile for other numbers of streams
)  # fmt: skip
from_example(
    linear_kl_div, linear_kl_reference, (x[0], torch.randn(30, 48), torch.randn(5, 30).softmax(-1)), backward=["x", "w"]
)
from_example(lambda x: liger.liger_sparsemax(x, 1), sparsemax_reference, (x,), name="inner_sparsemax")
from_example(add_rms_norm, lambda x, r, w: (F.rms_norm(x + r, w.shape, w, 1e-6), x + r), (x, y, weight), backward=True)
from_example(
    liger.liger_fused_linear_jsd, linear_jsd_reference,
    (x[0], torch.randn(30, 48) / 7, torch.randn(5, 20), torch.randn(30, 20) / 4), backward=["x", "w"],
)  # fmt: skip
