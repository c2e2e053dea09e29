"""PyTorch's own attention."""

from typing import Any

from tilefuzz.core.ops.attention import SCALE, VALUES
from tilefuzz.targets.declare import target


# Its documentation sets no limit on the scale or on the values, so it gets the opt-in ones too.
@target(
    "attention",
    name="torch.sdpa",
    framework="torch",
    device=["cuda", "cpu"],
    where={field.name: [*field.default, *field.opt_in] for field in (SCALE, VALUES)},
    conventions={"causal_alignment": "start"},
)
def sdpa(q: Any, k: Any, v: Any, scale: float, causal: bool) -> Any:
    """torch.nn.functional.scaled_dot_product_attention with is_causal"""
    from torch.nn.functional import scaled_dot_product_attention

    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


@target("attention", name="torch.sdpa_masked", framework="torch", device=["cuda", "cpu"])
def sdpa_masked(q: Any, k: Any, v: Any, scale: float, causal: bool, window: int | None, bias: Any) -> Any:
    """torch.nn.functional.scaled_dot_product_attention with an additive attn_mask"""
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    if causal:
        queries, keys = bias.shape[-2:]
        age = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).to(bias.device)
        bias = bias.masked_fill((age < 0) | (age >= (window or keys)), -torch.inf)
    return scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale, enable_gqa=True)
