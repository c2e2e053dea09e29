"""npu_grouped_matmul with one x, one 3-D weight and groups that split M."""

import torch

from .dtypes import SCALAR_TYPES
from .limits import HALVES, group_spans, require, require_between, require_in, require_tensor

_BIAS = {
    torch.float16: torch.float16,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.int8: torch.int32,
}


def split_m(x, weight, bias, scale, per_token_scale, group_list, split_item, group_type, group_list_type, output_dtype):
    require_in("group_type", group_type, [0])
    require_in("split_item", split_item, (2, 3))
    x, weight, bias = _only("x", x), _only("weight", weight), _only("bias", bias)
    scale, per_token_scale = _only("scale", scale), _only("per_token_scale", per_token_scale)

    m, k = require_tensor("x", x, (*HALVES, torch.float32, torch.int8), ["M", "K"])
    g, _, n = require_tensor("weight", weight, [x.dtype], ["g", k, "N"], contiguous=False)
    require(
        weight.is_contiguous() or weight.mT.is_contiguous(),
        f"weight must be contiguous, or so with its last two axes transposed; got strides {weight.stride()}",
    )
    require_between("K", k, 0, 65535)
    require_between("the innermost axis of weight", n if weight.is_contiguous() else k, 0, 65535)
    groups = group_spans(group_list, 0 if group_list_type is None else group_list_type, g)
    require(g > 1 or not group_list_type, "a group_list of sizes must have more than one entry")
    require(groups[-1].stop == m, f"group_list covers {groups[-1].stop} rows but M is {m}")
    if bias is not None:
        require_tensor("bias", bias, [_BIAS[x.dtype]], [g, n])

    if x.dtype == torch.int8:
        require_tensor("scale", scale, (torch.float32, torch.bfloat16), [g, n])
        if per_token_scale is not None:
            require_tensor("per_token_scale", per_token_scale, [torch.float32], [m])
        dtype = torch.float16 if scale.dtype == torch.float32 else torch.bfloat16
    else:
        require(scale is None and per_token_scale is None, f"{x.dtype} inputs take no scale or per_token_scale")
        dtype = x.dtype
    asked = x.dtype if output_dtype is None else SCALAR_TYPES.get(output_dtype, output_dtype)
    require(asked == dtype, f"output_dtype must be {dtype} for these inputs, got {asked}")

    y = torch.empty(m, n, dtype=torch.float64)
    for i, rows in enumerate(groups):
        y[rows] = x[rows].double() @ weight[i].double()
        if bias is not None:
            y[rows] += bias[i]
        if scale is not None:
            y[rows] *= scale[i]
    if per_token_scale is not None:
        y *= per_token_scale[:, None]
    return [y.to(dtype)]


def _only(name, tensors):
    if not tensors:
        return None
    require(len(tensors) == 1, f"the stand-in implements one tensor in {name}, got {len(tensors)}")
    return tensors[0]
