"""flash-linear-attention's other attention kernels, against the references that it ships."""

import torch
import torch.nn.functional as F
from fla import ops
from fla.ops.attn.naive import naive_parallel_attn
from fla.ops.forgetting_attn.naive import naive_forgetting_attn
from fla.ops.gla.naive import naive_recurrent_gla
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla
from fla.ops.stickbreaking_attn.naive import naive_stickbreaking_attn

from tilefuzz import from_example

q, k, v = torch.randn(1, 40, 2, 16), torch.randn(1, 40, 2, 16), torch.randn(1, 40, 2, 24)
g, gk = F.logsigmoid(torch.randn(1, 40, 2)), F.logsigmoid(torch.randn(1, 40, 2, 16))
WITH_STATE = {"output_final_state": True}


def first(function):
    """Some of these also return weights or a maximum, which the kernels leave out."""

    def call(q, k, v, *gate, **options):
        result = function(q, k, v, *gate, **options)
        return result[0] if isinstance(result, tuple) else result

    return call


from_example(
    first(ops.parallel_attn), first(naive_parallel_attn), (q, k, v), kwargs={"window_size": 9}, backward=True,
    name="parallel_attn", arguments={"window_size": [1, 9, 64]},
)  # fmt: skip
from_example(
    first(ops.parallel_forgetting_attn), first(naive_forgetting_attn), (q, k, v, g), backward=True, name="forgetting"
)
from_example(
    first(ops.parallel_stickbreaking_attn), first(naive_stickbreaking_attn), (q, k, v), backward=True,
    name="stickbreaking",
)  # fmt: skip
from_example(ops.fused_recurrent_gla, naive_recurrent_gla, (q, k, v, gk), kwargs=WITH_STATE, backward=True)
from_example(ops.chunk_gla, naive_recurrent_gla, (q, k, v, gk), kwargs=WITH_STATE)
from_example(ops.chunk_simple_gla, naive_recurrent_simple_gla, (q, k, v, g), kwargs=WITH_STATE, backward=True)
from_example(
    first(ops.parallel_simple_gla), first(naive_recurrent_simple_gla), (q, k, v, g), backward=True,
    name="parallel_simple_gla",
)  # fmt: skip
