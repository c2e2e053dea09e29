"""torch's and JAX's own products of two matrices."""

from typing import Any

from tilefuzz.core.formats import FLOAT8S
from tilefuzz.core.strides import STYLES
from tilefuzz.targets.declare import target


@target("matmul", name="torch.matmul", framework="torch", device=["cuda", "cpu"], where={"strides": STYLES})
def matmul(a: Any, b: Any) -> Any:
    """torch.matmul"""
    return a @ b


@target("matmul", name="torch.addmm_backward", framework="torch", device=["cuda", "cpu"], backward=True)
def addmm(a: Any, b: Any, bias: Any) -> Any:
    """torch.addmm, and its backward pass"""
    return bias.addmm(a, b)


@target(
    "matmul", name="torch.scaled_matmul", framework="torch", device="cpu", layout={"b": "n k"},
    where={"dtype": FLOAT8S},
    requires=lambda case: (case["a_scaling"] == "per_row") == (case["b_scaling"] != "per_tensor"),
)  # fmt: skip
def scaled_matmul(a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
    """torch._scaled_mm, with a scale for each tensor, or for each row and column"""
    import torch

    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)


@target(
    "int4_matmul", name="torch.int4_matmul", framework="torch", device="cpu",
    where={"packing": "gptq", "group_size": [32, 64, 128], "k": range(128, 16_385, 128), "n": range(16, 16_385, 16)},
)  # fmt: skip
def int4_matmul(x: Any, qweight: Any, scales: Any, group_size: int) -> Any:
    """torch._weight_int4pack_mm_for_cpu, on weights that are packed anew in its own order"""
    import torch

    codes = (qweight.T[..., None] >> 4 * torch.arange(8, dtype=torch.int32) & 15).flatten(1).contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 2)
    return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, group_size, torch.stack([scales, 0 * scales], -1))


@target("matmul", name="jax.matmul", framework="jax")
def jax_matmul(a: Any, b: Any) -> Any:
    """jax.numpy.matmul"""
    return a @ b
