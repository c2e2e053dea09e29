"""flash-linear-attention's kernels against the references that it ships."""

import torch
import torch.nn.functional as F
from fla.modules.norm import l2norm, layernorm
from fla.modules.rotary.ops import rotary_embedding, rotary_embedding_ref
from fla.ops import gated_delta_rule, hgrn
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from fla.ops.hgrn.naive import naive_recurrent_hgrn

from tilefuzz import from_example

x, weight, bias = torch.randn(2, 5, 48), torch.randn(48), torch.randn(48)
q, k, v = (
    F.normalize(torch.randn(1, 70, 2, 16), dim=-1),
    F.normalize(torch.randn(1, 70, 2, 16), dim=-1),
    torch.randn(1, 70, 2, 24),
)
beta, g, angles = torch.rand(1, 70, 2), F.logsigmoid(torch.randn(1, 70, 2)), torch.randn(70, 8)

from_example(layernorm.layer_norm, layernorm.layer_norm_ref, (x, weight, bias), kwargs={"eps": 1e-5}, backward=True)
from_example(layernorm.rms_norm, layernorm.rms_norm_ref, (x, weight, bias), kwargs={"eps": 1e-5}, backward=True)
from_example(l2norm.l2norm, lambda x, eps: x * (x.square().sum(-1, True) + eps).rsqrt(), (x, 1e-6), backward=True)
from_example(rotary_embedding, rotary_embedding_ref, (v[..., :16], angles.cos(), angles.sin()), backward=["x"])
from_example(hgrn.fused_recurrent_hgrn, naive_recurrent_hgrn, (x, F.logsigmoid(x)), backward=True)
from_example(hgrn.chunk_hgrn, naive_recurrent_hgrn, (x, F.logsigmoid(x)), backward=True)
from_example(
    gated_delta_rule.fused_recurrent_gated_delta_rule, naive_recurrent_gated_delta_rule, (q, k, v),
    kwargs={"beta": beta, "g": g, "output_final_state": True},
)  # fmt: skip
from_example(
    gated_delta_rule.chunk_gated_delta_rule, naive_recurrent_gated_delta_rule,
    (q.bfloat16(), k.bfloat16(), v.bfloat16()),
    kwargs={"beta": beta.bfloat16(), "g": g, "output_final_state": True},
)  # fmt: skip
