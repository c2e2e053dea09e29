"""vLLM's unified attention leaves the query's position out of the ALiBi bias, which a sink does not cancel."""

import torch
from vllm_files import load

unified_attention = load("v1/attention/ops/triton_unified_attention", "unified_attention")


def last_row(queries):
    """Returns the output for the last of 8 tokens, when that many of them are queries."""
    q, k, v = torch.zeros(queries, 1, 16), torch.zeros(1, 16, 1, 16), torch.ones(1, 16, 1, 16)
    out, table = torch.empty_like(q), torch.zeros(1, 32, dtype=torch.int32)
    unified_attention(
        q, k, v, out, torch.tensor([0, queries]).int(), queries, torch.tensor([8]).int(), 8, 1.0, True, (-1, -1),
        table, 0, None, None, None, alibi_slopes=torch.tensor([0.5]), sinks=torch.tensor([1.0]),
    )  # fmt: skip
    return out[-1, 0, 0]


decoded, prefilled = last_row(1), last_row(8)
assert abs(decoded - prefilled) < 0.01, f"one token gives {decoded:.3f} when decoded and {prefilled:.3f} when prefilled"
