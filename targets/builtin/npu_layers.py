"""torch_npu's layers. Checked against its schemas and meta functions; never run on an NPU."""

from typing import Any

from tilefuzz.targets.builtin.npu import HALVES, npu_target

# For the ops whose documentation allows tensors that are not contiguous.
_ANY_STRIDES = ["contiguous", "padded_rows", "every_other", "transposed"]


# The wheel does not document this op. The limits are those of npu_add_rms_norm_cast, which is this op and a cast.
@npu_target("add_rms_norm", "add_rms_norm", "A2 A3", where={"dtype": HALVES})
def add_rms_norm(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    """torch_npu.npu_add_rms_norm"""
    import torch_npu

    out, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
    return out, total


@npu_target("silu_and_mul", "swiglu", "A2", knobs={"dim": [-1, 0]})
def swiglu(gate: Any, up: Any, dim: int) -> Any:
    """torch_npu.npu_swiglu"""
    import torch
    import torch_npu

    return torch_npu.npu_swiglu(torch.cat([gate, up], dim), dim)


@npu_target(
    "rope", "rotary_mul", "A2 A3", where={"unrotated": 0},
    requires=lambda case: case["kv_heads"] * case["group"] < 1000,
    knobs={"axes": ["BSND", "BNSD", "SBND"]},
)  # fmt: skip
def rotary_mul(q: Any, k: Any, positions: Any, cos_sin: Any, interleaved: bool, axes: str) -> Any:
    """torch_npu.npu_rotary_mul, called for q and for k"""
    import torch
    import torch_npu

    def arranged(tensor: Any) -> Any:
        return tensor[None].permute(*map("BSND".index, axes)).contiguous()

    # It takes a cosine and a sine for each channel, where the table has one for each pair.
    cos, sin = (
        arranged(torch.stack([half, half], -1 if interleaved else -2).flatten(-2))
        for half in cos_sin[positions][:, None].chunk(2, -1)
    )
    mode = "interleave" if interleaved else "half"
    return tuple(
        torch_npu.npu_rotary_mul(arranged(heads), cos, sin, mode).permute(*map(axes.index, "BSND"))[0]
        for heads in (q, k)
    )


@npu_target(
    "quantize", "dynamic_quant", "A2 A3",
    where={"dtype": HALVES, "scheme": "per_token", "to": "int8", "strides": _ANY_STRIDES},
)  # fmt: skip
def dynamic_quant(x: Any) -> Any:
    """torch_npu.npu_dynamic_quant"""
    import torch_npu

    codes, scales = torch_npu.npu_dynamic_quant(x)
    return codes, scales[:, None]


def _declare_quant_matmul(name: str, result: str) -> None:
    def kernel(a: Any, b: Any, bias: Any, a_scale: Any, b_scale: Any, transposed: bool) -> Any:
        import torch
        import torch_npu

        return torch_npu.npu_quant_matmul(
            a, b.t().contiguous().t() if transposed else b, b_scale.reshape(-1),
            pertoken_scale=a_scale.reshape(-1), bias=bias, output_dtype=getattr(torch, result),
        )  # fmt: skip

    kernel.__doc__ = f"torch_npu.npu_quant_matmul from int8 to {result}"
    npu_target(
        "matmul", name, "A2 A3", result_dtype=result, knobs={"transposed": [False, True]},
        where={"dtype": "int8", "a_scaling": "per_row", "k": range(1, 2**16), "n": range(1, 2**16)},
    )(kernel)  # fmt: skip


_declare_quant_matmul("quant_matmul", "float16")
_declare_quant_matmul("quant_matmul_bfloat16", "bfloat16")


# It takes 16-bit logits too, but then rounds the weights to 16 bits, and moe_route's are float32.
@npu_target("moe_route", "moe_gating_top_k_softmax", "A2", where={"dtype": "float32"})
def moe_gating_top_k_softmax(logits: Any, top_k: int) -> Any:
    """torch_npu.npu_moe_gating_top_k_softmax"""
    import torch_npu

    weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=top_k)
    return weights, ids


_INDEX_DTYPES = {"index_dtype": ["int64", "int32"]}


# Neither of these two is documented to skip a slot of −1.
@npu_target("kv_cache_write", "scatter_pa_kv_cache", "A2 A3", where={"padding": "none"}, knobs=_INDEX_DTYPES)
def scatter_pa_kv_cache(key: Any, value: Any, k_cache: Any, v_cache: Any, slot_mapping: Any, index_dtype: str) -> None:
    """torch_npu.npu_scatter_pa_kv_cache with ND caches"""
    import torch
    import torch_npu

    slots = slot_mapping.to(getattr(torch, index_dtype))
    torch_npu.npu_scatter_pa_kv_cache(key, value, k_cache, v_cache, slots, cache_mode="Norm")


@npu_target(
    "kv_cache_write", "scatter_nd_update_", "A2 A3", where={"padding": "none", "strides": _ANY_STRIDES},
    knobs=_INDEX_DTYPES,
)  # fmt: skip
def scatter_nd_update_(key: Any, value: Any, k_cache: Any, v_cache: Any, slot_mapping: Any, index_dtype: str) -> None:
    """torch_npu.npu_scatter_nd_update_, called for each cache"""
    import torch
    import torch_npu

    page_size = k_cache.shape[1]
    indices = torch.stack([slot_mapping // page_size, slot_mapping % page_size], 1).to(getattr(torch, index_dtype))
    torch_npu.npu_scatter_nd_update_(k_cache, indices, key)
    torch_npu.npu_scatter_nd_update_(v_cache, indices, value)
