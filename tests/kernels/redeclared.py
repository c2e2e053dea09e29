"""Six common ops, declared from plain references, with their sample kernels. Model-written.

Where a built-in op can express a faulty kernel, it is also declared on that, as `builtin_NAME`.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import tilefuzz
from tilefuzz.core.strides import STYLES

from . import six_ops
from .attention import dense
from .softmaxes import F32, LOG2E, flushed, online, rounded, split, two_pass


@tilefuzz.op({"x": "rows cols"})
def softmax(x):
    return x.softmax(-1)


@tilefuzz.op({"x": "rows cols", "weight": "cols", "eps": [1e-5, 1e-6, 1e-2, 1e-12]})
def rms_norm(x, weight, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@tilefuzz.op({"a": "m k", "b": "k n"})
def matmul(a, b):
    return a @ b


ANGLE = tilefuzz.Tensor("seq half", low=-1, high=1)


@tilefuzz.op({"x": "batch seq heads 2*half", "cos": ANGLE, "sin": ANGLE})
def rope(x, cos, sin):
    x1, x2 = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)


@tilefuzz.op({"gate": "rows cols", "up": "rows cols"})
def swiglu(gate, up):
    return F.silu(gate) * up


KV = "batch kv_heads keys dim"


@tilefuzz.op(
    {"q": "batch kv_heads*group queries dim", "k": KV, "v": KV, "scale": [0.125, 1.0, 0.3], "causal": [False, True]},
    where={"dim": range(1, 257)},
)
def attention(q, k, v, scale, causal):
    queries, keys = q.shape[2], k.shape[2]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


OPS = {each.__name__: each for each in (softmax, rms_norm, matmul, rope, swiglu, attention)}
OPTIONS = {"attention": {"requires": lambda case: not case["causal"] or case["queries"] <= case["keys"]}}


def declare(op, name, kernel, **options):
    tilefuzz.target(OPS[op], name=name, **OPTIONS.get(op, {}), **options)(np.errstate(all="ignore")(kernel))


def as_builtin(op, name, kernel, where):
    if op == "matmul":
        declare = tilefuzz.target("grouped_matmul", name=name, where=where | {"groups": 1})
        declare(lambda x, w, group_sizes: kernel(x, w[0]))
    elif op == "swiglu":
        finite = {"values": ["ones", "normal", "integers", "moderate", "tiny"]}
        tilefuzz.target("silu", name=name, where=where | finite)(lambda x: kernel(x, np.ones_like(x)))
    elif op != "rope":
        tilefuzz.target(op, name=name, where=where)(kernel)


for function, faults in six_ops.FAULTS.items():
    op = function.__name__
    declare(op, f"sound_{op}_tiled", function)
    for bug in faults:
        where = {"strides": STYLES} if "strides" in bug else {}  # which are opt-in
        declare(op, f"{op}_{bug}", partial(function, bug=bug), where=where)
        as_builtin(op, f"builtin_{op}_{bug}", partial(np.errstate(all="ignore")(function), bug=bug), where)


def wide(x):
    return flushed(x.astype(F32))


def in_order(terms):
    return np.cumsum(terms, -1, dtype=F32)[..., -1:]


def softmax_base_2(x):
    scaled = wide(x) * LOG2E
    weights = flushed(np.exp2(scaled - scaled.max(-1, keepdims=True)))
    return flushed(weights * (1 / in_order(weights)))


def rms_norm_rounded(x, weight, eps):
    root = np.sqrt(in_order(wide(x) ** 2) / F32(x.shape[1]) + F32(eps))
    return (rounded(wide(x) / root, x.dtype) * wide(weight)).astype(x.dtype)


def rms_norm_torch(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def rope_one_product(x, cos, sin):
    x1, x2 = np.split(wide(x), 2, -1)
    cos, sin = (np.tile(wide(each), 2)[:, None] for each in (cos, sin))
    return (np.concatenate([-x2, x1], -1) * sin.astype(np.float64) + wide(x) * cos).astype(F32).astype(x.dtype)


def swiglu_rounded(gate, up):
    return (rounded(wide(gate) / (1 + np.exp2(-wide(gate) * LOG2E)), gate.dtype) * wide(up)).astype(gate.dtype)


declare("softmax", "sound_softmax_base_2", softmax_base_2)
declare("softmax", "sound_softmax_torch", lambda x: x.softmax(-1), framework="torch")
declare("rms_norm", "sound_rms_norm_rounded", rms_norm_rounded)
declare("rms_norm", "sound_rms_norm_torch", rms_norm_torch, framework="torch")
declare("matmul", "sound_matmul_reversed", lambda a, b: (wide(a)[:, ::-1] @ wide(b)[::-1]).astype(a.dtype))
declare("matmul", "sound_matmul_torch", lambda a, b: a.float() @ b.float(), framework="torch")
declare("rope", "sound_rope_fused", rope_one_product)
declare("swiglu", "sound_swiglu_rounded", swiglu_rounded)
declare("swiglu", "sound_swiglu_torch", lambda gate, up: F.silu(gate) * up, framework="torch")
for attend in (two_pass, online, split):
    declare(
        "attention",
        f"sound_attention_{attend.__name__}",
        lambda q, k, v, scale, causal, attend=attend: dense(attend, q, k, v, scale, causal=causal),
    )
