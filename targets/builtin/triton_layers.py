"""flash-linear-attention's delta rule, and Liger's RoPE and fused norm. They have run only in the interpreter."""

from collections.abc import Callable
from typing import Any

from tilefuzz.core.precision import Precision
from tilefuzz.targets.declare import Kernel, target


def _delta_rule(name: str, **where: Any) -> Callable[[Kernel], Kernel]:
    # These limits are ours, for the interpreter.
    few = {"batch": range(1, 5), "heads": range(1, 5), "seq_len": range(1, 600)}
    return target("gated_delta_rule", name=f"triton.fla_{name}", framework="triton", needs="fla", where=few | where)


def _as_one_sequence(function: Callable[..., Any], tensors: dict[str, Any], **options: Any) -> tuple[Any, Any]:
    out, state = function(**{name: x[None] for name, x in tensors.items()}, output_final_state=True, **options)
    return out[0], state


@_delta_rule("chunk_delta_rule")
def chunked(q: Any, k: Any, v: Any, g: Any, beta: Any, cu_seqlens: Any, scale: float, initial_state: Any) -> Any:
    """flash-linear-attention's chunk_gated_delta_rule"""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return _as_one_sequence(
        chunk_gated_delta_rule, tensors, cu_seqlens=cu_seqlens, scale=scale, initial_state=initial_state
    )


@_delta_rule("recurrent_delta_rule")
def recurrent(q: Any, k: Any, v: Any, g: Any, beta: Any, cu_seqlens: Any, scale: float, initial_state: Any) -> Any:
    """flash-linear-attention's fused_recurrent_gated_delta_rule"""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return _as_one_sequence(
        fused_recurrent_gated_delta_rule, tensors, cu_seqlens=cu_seqlens, scale=scale, initial_state=initial_state
    )


@target(
    "rope", name="triton.liger_rope_backward", framework="triton", needs="liger_kernel", backward=True,
    where={"tokens": range(1, 33)},  # ours, for the interpreter
    precision=Precision(operands="input"),  # it multiplies in the dtype of the table
)  # fmt: skip
def liger_rope(q: Any, k: Any, positions: Any, cos_sin: Any) -> Any:
    """Liger Kernel's rotary embedding, and its backward pass"""
    from liger_kernel.ops.rope import LigerRopeFunction

    cos, sin = (half.repeat(1, 2)[None] for half in cos_sin[positions].chunk(2, -1))
    # By design it overwrites its inputs, and on the way back the cotangents.
    rotated = LigerRopeFunction.apply(*(x.clone()[None].transpose(1, 2) for x in (q, k)), cos, sin)
    return tuple(x[0].transpose(0, 1) * 1 for x in rotated)


@target(
    "add_rms_norm", name="triton.liger_add_rms_norm_backward", framework="triton", needs="liger_kernel", backward=True,
    where={"rows": range(1, 33), "cols": range(1, 65_537)},  # ours for the interpreter, and its largest tile
)  # fmt: skip
def liger_add_rms_norm(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    """Liger Kernel's fused residual sum and RMS norm, and its backward pass"""
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps)
