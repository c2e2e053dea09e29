"""Quantising each row to int8, and the product of two int8 matrices."""

import torch

from .dtypes import SCALAR_TYPES
from .limits import HALVES, require, require_between, require_in, require_nonempty, require_tensor


def dynamic_quant(input):
    require(input.dim() > 1, f"input must have at least 2 axes, got {input.dim()}")
    require_tensor("input", input, HALVES, input.shape, contiguous=False)
    scale = (input.double().abs().amax(-1) / 127).float()
    # The documented formula is 0 / 0 for a row of zeros.
    codes = (input.double() / scale[..., None]).nan_to_num(0).round().clamp(-127, 127)
    return codes.to(torch.int8), scale


def quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    """The two documented combinations of dtypes that have a pertoken_scale."""
    dtype = SCALAR_TYPES.get(output_dtype, output_dtype)
    require_in("output_dtype", dtype, HALVES)
    m, k = require_tensor("x1", x1, [torch.int8], ["m", "k"])
    _, n = require_tensor("x2", x2, [torch.int8], [k, "n"], contiguous=False)
    require(x2.is_contiguous() or x2.t().is_contiguous(), f"x2 must be contiguous or transposed, got {x2.stride()}")
    require_nonempty(x1=x1, x2=x2)
    require_between("the last axis of x1", k, 1, 65535)
    require_between("the last axis of x2", n, 1, 65535)
    (scales,) = require_tensor("scale", scale, {torch.float32, dtype} - {torch.float16}, ["t"])
    require_in("the length of scale", scales, (1, n))
    require_tensor("pertoken_scale", pertoken_scale, [torch.float32], [m])
    y = x1.double() @ x2.double() * scale.double() * pertoken_scale.double()[:, None]
    if bias is not None:
        # The wheel gives no formula. A floating bias is taken to be added after the scales.
        require(bias.dtype != torch.int32, "the stand-in does not implement an int32 bias")
        require_tensor("bias", bias, (torch.float32, dtype), [n])
        y += bias
    return y.to(dtype)
