"""The float64 references agree with torch's own attention, driven one query at a time."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from helpers import build, campaign_cases, without_sinks_or_alibi
from tilefuzz import Precision
from tilefuzz.core.ops import OPS
from tilefuzz.oracles.verdict import Judge

SMALL = {"batch": range(1, 4), "seq_len": range(1, 150), "q_len": range(1, 6), "head_dim": range(1, 20)}


def wide(array):
    return torch.from_numpy(array.astype(np.float64))


def one_query(q, k, v, scale, softcap=None, bias=0.0):
    """q [head dim] over k and v [key kv_head dim]."""
    k, v = (each.transpose(0, 1).repeat_interleave(len(q) // k.shape[1], 0) for each in (k, v))
    plain = torch.einsum("hd,hkd->hk", q, k) * scale
    scores = (softcap * torch.tanh(plain / softcap) if softcap else plain) + bias
    out = scaled_dot_product_attention(q[:, None], k, v, attn_mask=(scores - plain)[:, None], scale=scale)
    return out[:, 0], scores.logsumexp(-1)


def paged(inputs):
    if "q_nope" in inputs:
        q = torch.cat([wide(inputs["q_nope"]), wide(inputs["q_rope"])], -1)
        k = torch.cat([wide(inputs["k_nope_cache"]), wide(inputs["k_rope_cache"])], -1)[:, :, None]
        v = wide(inputs.get("v_cache", inputs["k_nope_cache"]))[:, :, None]
    else:
        q = wide(inputs["q"])
        k, v = (wide(inputs[f"{name}_cache"]) * inputs.get(f"{name}_scale", 1) for name in "kv")
    results = []
    for seq, length in enumerate(inputs["seq_lens"]):
        keys, values = (cache[inputs["block_table"][seq].tolist()].flatten(0, 1) for cache in (k, v))
        for end in range(length - (inputs["q_lens"][seq] if "q_lens" in inputs else 1) + 1, length + 1):
            seen = slice(max(0, end - (inputs.get("window") or end)), end)
            results.append(one_query(q[len(results)], keys[seen], values[seen], inputs["scale"], inputs.get("softcap")))
    return [torch.stack(each) for each in zip(*results, strict=True)]


def dense(inputs):
    q, k, v = (wide(inputs[name]).transpose(1, 2) for name in "qkv")
    out, lse = torch.zeros_like(q), torch.zeros_like(q[..., 0])
    for batch, query in np.ndindex(*q.shape[:2]):
        end = k.shape[1] - (q.shape[1] - 1 - query) * bool(inputs.get("causal"))
        seen = slice(max(0, end - (inputs.get("window") or end)), end)
        bias = wide(inputs["bias"])[batch, :, query, seen] if "bias" in inputs else 0.0
        both = one_query(q[batch, query], k[batch, seen], v[batch, seen], inputs["scale"], bias=bias)
        out[batch, query], lse[batch, query] = both
    return out.transpose(1, 2), lse.transpose(1, 2)


@pytest.mark.parametrize("optional", [None, []], ids=["every argument", "no optional argument"])
@pytest.mark.parametrize(
    ("op", "independent"),
    [
        ("paged_attention", paged),
        ("paged_mla", paged),
        ("attention", dense),
        ("softmax", lambda inputs: [wide(inputs["x"]).softmax(-1)]),
    ],
)
def test_reference_matches_torch_in_float64(op, independent, optional):
    has_q_len = op == "attention" or optional is None
    where = {} if op == "softmax" else {name: each for name, each in SMALL.items() if has_q_len or name != "q_len"}
    for case in campaign_cases(op, 60, where=where, optional=without_sinks_or_alibi(op) if optional is None else []):
        inputs = build(case)
        expected = Judge(OPS[op], inputs, case.optional, Precision(), OPS[op].resolve_conventions({})).answers
        for ours, theirs in zip(expected.values(), independent(inputs), strict=False):
            assert (np.abs(ours.value - theirs.numpy()) <= 1e-9 * ours.size + 1e-300).all(), case
