"""npu_add_quant_gmm: groups split K, and each adds a scaled 8-bit product to its own slice of `self`."""

import torch

from .dtypes import CODES, decode_e8m0, decode_hifloat8
from .limits import group_spans, length, require, require_between, require_in, require_tensor

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# With the e8m0 keyword a scale's own dtype only has to be one byte wide.
_BYTES = (torch.uint8, torch.int8, torch.float8_e8m0fnu, *_FLOAT8)


def accumulate(
    self, x1, x2, x2_scale, group_list, x1_scale, group_list_type, x1_dtype, x2_dtype, x1_scale_dtype, x2_scale_dtype
):
    """The new value of `self`; the dispatcher's kernel writes it back for the in-place form."""
    mx = x1.dtype in _FLOAT8
    storage = _FLOAT8 if mx else [torch.uint8]
    g, m, n = require_tensor("self", self, [torch.float32], ["g", "M", "N"])
    k, _ = require_tensor("x2", x2, storage, ["K", n])
    require_tensor("x1", x1, storage, [m, k], contiguous=False)
    _require_swapped("x1", x1)
    require_between("K", k, 0, 2**21 - 1)
    require(x1_scale is not None, "x1_scale is required")
    groups = group_spans(group_list, 0 if group_list_type is None else group_list_type, g)
    require(groups[-1].stop <= k, f"group_list covers {groups[-1].stop} rows but K is {k}")

    data_code, scale_code = (None, CODES["float8_e8m0fnu"]) if mx else (CODES["hifloat8"], None)
    require_in(f"x1_dtype for {x1.dtype} data", x1_dtype, [data_code])
    require_in(f"x2_dtype for {x2.dtype} data", x2_dtype, [data_code])
    require_in(f"x1_scale_dtype for {x1.dtype} data", x1_scale_dtype, [scale_code])
    require_in(f"x2_scale_dtype for {x2.dtype} data", x2_scale_dtype, [scale_code])
    if mx:
        require_tensor("x1_scale", x1_scale, _BYTES, [m, k // 64 + g, 2], contiguous=False)
        _require_swapped("x1_scale", x1_scale)
        require_tensor("x2_scale", x2_scale, _BYTES, [k // 64 + g, n, 2])
    else:
        for name, scale, shapes in ("x1_scale", x1_scale, []), ("x2_scale", x2_scale, [(g, n)]):
            require_in(f"the shape of {name}", tuple(scale.shape), [(g,), (g, 1), *shapes])
            require_tensor(name, scale, [torch.float32], scale.shape)

    result = self.clone()
    for i, rows in enumerate(groups):
        if not length(rows):  # Its scales are padding.
            continue
        if mx:
            left = _mx_rows(x1.t(), x1_scale.transpose(0, 1), i, rows)
            product = left.t() @ _mx_rows(x2, x2_scale, i, rows)
        else:
            product = decode_hifloat8(x1[:, rows]) @ decode_hifloat8(x2[rows])
            product = product * x2_scale[i].double() * x1_scale[i].double()
        result[i] = self[i].double() + product
    return result


def _require_swapped(name, tensor):
    require(
        tensor.transpose(0, 1).is_contiguous(),
        f"{name} must be a contiguous tensor with its first two axes transposed, got strides {tensor.stride()}",
    )


def _mx_rows(data, scales, group, rows):
    """One group of (K, width) data, dequantised. Blocks of 32 count from the group's start, two to a scale row."""
    block = torch.arange(length(rows)) // 32
    first = rows.start // 64 + group
    return data[rows].double() * decode_e8m0(scales.view(torch.uint8)[first + block // 2, :, block % 2])
