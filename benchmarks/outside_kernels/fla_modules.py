"""flash-linear-attention's helpers and layers, against plain torch or the references that it ships."""

import torch
import torch.nn.functional as F
from fla.modules.activations import ops as activations
from fla.modules.causal_conv1d.ops import causal_conv1d
from fla.modules.fused_cross_entropy.ops import cross_entropy_loss
from fla.modules.norm import fused_norm_gate, layernorm
from fla.modules.token_shift import naive as naive_shift
from fla.modules.token_shift import ops as shift
from fla.ops import utils
from fla.ops.gated_delta_rule import gate as gdn
from fla.ops.kda import gate as kda
from fla.ops.rwkv7 import fused_k_update
from fla.ops.utils.matmul import addmm

from tilefuzz import from_example

x, y, weight, bias = torch.randn(2, 5, 48), torch.randn(2, 5, 48), torch.randn(48), torch.randn(48)
heads, labels = torch.randn(2, 70, 3, 16), torch.tensor([3, 47, -100, 17, 0])


def convolution(x, w, b):
    return causal_conv1d(x, w, b, activation="silu")[0]


def convolution_reference(x, w, b):
    return F.silu(F.conv1d(F.pad(x.mT, (w.shape[1] - 1, 0)), w[:, None], b, groups=len(w))).mT


def smoothed_loss(logits, labels):
    return cross_entropy_loss(logits, labels, label_smoothing=0.1, logit_scale=0.5)[0]


def smoothed_reference(logits, labels):
    return F.cross_entropy(logits.float() * 0.5, labels, reduction="none", label_smoothing=0.1)


def pooling_reference(x):
    return torch.stack([chunk.float().mean(1) for chunk in x.split(16, 1)], 1)


def fla_addmm(x, a, b):
    return addmm(x, a, b, 0.5, 2.0)


from_example(activations.logsigmoid, F.logsigmoid, (x,), backward=True, name="logsigmoid")
from_example(activations.swiglu, lambda x, y: F.silu(x) * y, (x, y), backward=True, name="swiglu")
from_example(activations.elu_p1, lambda x: torch.where(x > 0, x + 1, x.clamp(max=0).exp()), (x,), backward=True)
from_example(
    convolution, convolution_reference, (x, torch.randn(48, 4), bias), backward=True, where={"w_1": range(1, 9)}
)
from_example(smoothed_loss, smoothed_reference, (x[0], labels), backward=True)
from_example(
    fused_norm_gate.layer_norm_gated, lambda x, g, w, b: F.layer_norm(x, w.shape, w, b, 1e-6) * F.silu(g),
    (x, y, weight, bias), backward=True,
)  # fmt: skip
from_example(
    layernorm.group_norm, layernorm.group_norm_ref, (x, weight, bias), kwargs={"num_groups": 4, "eps": 1e-5},
    backward=True,
)  # fmt: skip
from_example(shift.token_shift, naive_shift.naive_token_shift, (x,), backward=True)
from_example(
    lambda x: utils.chunk_global_cumsum(x, reverse=True), lambda x: x.flip(1).cumsum(1).flip(1), (heads,),
    name="reverse_cumsum",
)  # fmt: skip
from_example(utils.chunk_global_cumsum, lambda x: x.cumsum(1), (x,))
from_example(utils.logsumexp_fwd, lambda x: x.logsumexp(-1), (x,))
from_example(utils.softmax_fwd, lambda x: x.softmax(-1), (x,))
from_example(lambda x: utils.mean_pooling(x, 16), pooling_reference, (heads,), backward=True, name="mean_pooling")
from_example(utils.matmul, lambda a, b: a @ b, (x[0], torch.randn(48, 20)))
from_example(fla_addmm, lambda x, a, b: 2 * x + 0.5 * a @ b, (torch.randn(5, 20), x[0], torch.randn(48, 20)))
from_example(gdn.fused_gdn_gate, gdn.naive_gdn_gate, (x, weight, bias), backward=True)
from_example(kda.fused_kda_gate, kda.naive_kda_gate, (heads, weight[:3], bias), backward=True)
from_example(fused_k_update.fused_k_rwkv7, fused_k_update.k_update_ref, (x, y, weight), backward=True)
