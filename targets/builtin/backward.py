"""Backward passes: torch's attention, Liger's training kernels and Pallas's flash attention."""

from collections.abc import Callable
from typing import Any

from tilefuzz.targets.builtin.pallas import pallas_tpu
from tilefuzz.targets.declare import Kernel, target


@target(
    "attention", name="torch.sdpa_backward", framework="torch", device=["cuda", "cpu"], backward=True,
    conventions={"causal_alignment": "start"},
    # On a CPU it adds the d_k and d_v of a group's heads in the input dtype, which has no useful bound in 16 bits.
    requires=lambda case: case["group"] == 1 or case["dtype"] == "float32",
)  # fmt: skip
def sdpa(q: Any, k: Any, v: Any, scale: float, causal: bool) -> Any:
    """torch.nn.functional.scaled_dot_product_attention, and its backward pass"""
    from torch.nn.functional import scaled_dot_product_attention

    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def _liger(op: str, name: str, **options: Any) -> Callable[[Kernel], Kernel]:
    # The limit on the rows is ours, for the interpreter. That on the columns is its largest tile.
    where = {"rows": range(1, 33), "cols": range(1, 65_537)}
    return target(
        op, name=f"triton.liger_{name}_backward", framework="triton", needs="liger_kernel", backward=True, where=where,
        **options,
    )  # fmt: skip


@_liger("rms_norm", "rms_norm")
def liger_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    """Liger Kernel's RMS norm, and its backward pass"""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, eps)


@_liger("layer_norm", "layer_norm")
def liger_layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """Liger Kernel's layer norm, and its backward pass"""
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, eps)


@_liger("silu_and_mul", "swiglu")
def liger_swiglu(gate: Any, up: Any) -> Any:
    """Liger Kernel's SwiGLU, and its backward pass"""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


@_liger("cross_entropy", "cross_entropy")
def liger_cross_entropy(logits: Any, labels: Any, label_smoothing: float) -> Any:
    """Liger Kernel's cross entropy, and its backward pass"""
    from liger_kernel.transformers.functional import liger_cross_entropy

    # By design it overwrites the logits with their gradient.
    return liger_cross_entropy(logits.clone(), labels, label_smoothing=label_smoothing, reduction="none")


@pallas_tpu(
    "attention", "flash_attention_backward", backward=True, conventions={"causal_alignment": "start"},
    # Its backward pass takes whole tiles of 128, and no grouped heads. The other limits are ours, for the interpreter.
    where={
        "dtype": ["bfloat16", "float32"], "batch": 1, "kv_heads": [1, 2], "group": 1, "head_dim": range(8, 129, 8),
        "seq_len": [128, 256], "q_len": [128, 256],
    },
)  # fmt: skip
def flash_attention(q: Any, k: Any, v: Any, scale: float, causal: bool) -> Any:
    """jax.experimental.pallas.ops.tpu.flash_attention, and its backward pass"""
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    return flash_attention(q, k, v, causal=causal, sm_scale=scale)
