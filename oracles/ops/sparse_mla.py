"""The oracle for latent attention over listed tokens."""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import decoded
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.attention import Attention, Operand
from tilefuzz.oracles.ops.attention import attention_outputs
from tilefuzz.oracles.ops.varlen import in_base


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    indices = inputs["indices"]
    is_listed = indices >= 0
    latent, rotary = (
        np.where(is_listed[..., None], decoded(cache.reshape(-1, cache.shape[2])[indices]), 0.0)
        for cache in (inputs["k_nope_cache"], inputs["k_rope_cache"])
    )
    q = np.concatenate([decoded(inputs["q_nope"]), decoded(inputs["q_rope"])], -1)
    attention = Attention(inputs["scale"], None, arithmetic, conventions)
    out, lse = attention(q, Operand(np.concatenate([latent, rotary], -1)), Operand(latent), is_listed[:, None], None)
    return attention_outputs(out, in_base(lse, conventions), conventions)
