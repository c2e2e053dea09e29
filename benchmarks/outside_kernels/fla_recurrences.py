"""flash-linear-attention's other linear attentions, against the references that it ships."""

import torch
import torch.nn.functional as F
from fla.ops import based, kda, linear_attn, rebased, retention, rwkv6
from fla.ops.based.naive import naive_parallel_based
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.linear_attn.naive import naive_recurrent_linear_attn
from fla.ops.rebased.naive import naive_parallel_rebased
from fla.ops.retention.naive import naive_retention
from fla.ops.rwkv6.recurrent_naive import naive_recurrent_rwkv6

from tilefuzz import from_example

q, k, v = torch.randn(1, 40, 2, 16), F.normalize(torch.randn(1, 40, 2, 16), dim=-1), torch.randn(1, 40, 2, 24)
g, beta, bonus = F.logsigmoid(torch.randn(1, 40, 2, 16)), torch.rand(1, 40, 2), torch.randn(2, 16)


def output(function, **options):
    """Returns the function without its final state."""

    def call(q, k, v, *more):
        result = function(q, k, v, *more, **options)
        return result[0] if isinstance(result, tuple) else result

    return call


def heads_first(reference, **options):
    """Returns a reference that takes its heads before its tokens, in the kernels' layout."""

    def call(q, k, v, *more):
        tensors = (x.transpose(1, 2) if x.ndim == 4 else x for x in (q, k, v, *more))
        return output(reference, **options)(*tensors).transpose(1, 2)

    return call


from_example(
    output(retention.chunk_retention), heads_first(naive_retention), (q, k, v), backward=True, name="chunk_retention"
)
from_example(
    output(retention.fused_chunk_retention), heads_first(naive_retention), (q, k, v), backward=True,
    name="fused_chunk_retention",
)  # fmt: skip
from_example(
    output(linear_attn.chunk_linear_attn, normalize=False), output(naive_recurrent_linear_attn), (q, k, v),
    backward=True, name="chunk_linear_attn",
)  # fmt: skip
from_example(
    output(based.parallel_based, use_norm=False), heads_first(naive_parallel_based, use_norm=False), (q, k, v),
    backward=True, name="parallel_based",
)  # fmt: skip
from_example(
    output(based.fused_chunk_based, use_norm=False), heads_first(naive_parallel_based, use_norm=False), (q, k, v),
    backward=True, name="fused_chunk_based",
)  # fmt: skip
from_example(
    output(rebased.parallel_rebased, use_normalize=False), heads_first(naive_parallel_rebased, use_norm=False),
    (q, k, v), backward=True, name="parallel_rebased",
)  # fmt: skip
from_example(
    output(rwkv6.fused_recurrent_rwkv6), heads_first(naive_recurrent_rwkv6), (q, k, v, g, bonus), backward=True,
    name="fused_recurrent_rwkv6",
)  # fmt: skip
from_example(output(rwkv6.chunk_rwkv6), heads_first(naive_recurrent_rwkv6), (q, k, v, g, bonus), name="chunk_rwkv6")
from_example(
    output(kda.fused_recurrent_kda), output(naive_recurrent_kda), (q, k, v, g, beta), name="fused_recurrent_kda"
)
