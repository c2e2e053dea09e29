"""Kernels with weaker arithmetic than the default, each with and without declaring it, and with a logic bug besides.

Model-written.
"""

from functools import partial

import ml_dtypes
import numpy as np

import tilefuzz

from .attention import dense
from .softmaxes import F32, online, rounded, two_pass

BF16 = ml_dtypes.bfloat16


def narrow_scores(q, k, v, scale, causal):
    return dense(lambda scores, *rest: online(rounded(scores, q.dtype), *rest), q, k, v, scale, causal=causal)


def narrow_operands(q, k, v, scale, causal):
    exact = (rounded(q.astype(F32) * F32(scale), BF16), rounded(k, BF16), rounded(v, BF16))
    return dense(lambda scores, v, _, tile: online(scores, v, BF16, tile), *exact, 1.0, causal=causal).astype(q.dtype)


def narrow_accumulator(q, k, v, scale, causal):
    return dense(partial(online, keep=lambda x: rounded(x, BF16)), q, k, v, scale, tile=4, causal=causal)


def crude_exp(q, k, v, scale, causal):
    def attend(scores, *rest):
        return two_pass(scores + F32(2**-12) * np.sin(1000 * np.nan_to_num(scores, neginf=0)), *rest)

    return dense(attend, q, k, v, scale, causal=causal)


DECLARATIONS = {
    narrow_scores: tilefuzz.Precision(scores="input"),
    narrow_operands: tilefuzz.Precision(operands="bfloat16"),
    narrow_accumulator: tilefuzz.Precision(accumulator="bfloat16"),
    crude_exp: tilefuzz.Precision(ulps=2**11 + 4),
}
for kernel, precision in DECLARATIONS.items():
    tilefuzz.target("attention", name=f"declared_{kernel.__name__}", precision=precision)(kernel)
    tilefuzz.target("attention", name=f"undeclared_{kernel.__name__}")(kernel)


def drops_the_last_key_past_a_tile(kernel, q, k, v, scale, causal):
    keys = k.shape[2] - (k.shape[2] > 32 and k.shape[2] % 32 == 1)
    return kernel(q, k[:, :, :keys], v[:, :, :keys], scale, causal)


def mixes_up_heads(kernel, q, k, v, scale, causal):
    return kernel(q, k, v[:, ::-1] if q.shape[1] > k.shape[1] else v, scale, causal)


def is_two_percent_too_small(kernel, q, k, v, scale, causal):
    out = kernel(q, k, v, scale, causal)
    return (out.astype(F32) * F32(0.98 if q.shape[3] > 16 else 1)).astype(out.dtype)


for kernel in DECLARATIONS:
    for bug in (drops_the_last_key_past_a_tile, mixes_up_heads, is_two_percent_too_small):
        tilefuzz.target("attention", name=f"weak_and_{bug.__name__}_{kernel.__name__}")(partial(bug, kernel))
