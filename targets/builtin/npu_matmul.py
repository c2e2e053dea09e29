"""torch_npu's grouped matrix products. Checked against its schemas and meta functions; never run on an NPU."""

from typing import Any

from tilefuzz.core.formats import FLOAT8S
from tilefuzz.targets.builtin.npu import npu_target


def _declare_add_quant_gmm(mode: str, where: dict[str, Any], *, in_place: bool) -> None:
    suffix = "_" if in_place else ""
    function = f"npu_add_quant_gmm{suffix}"

    def kernel(y: Any, x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, group_list: Any, group_list_type: int) -> Any:
        import torch
        import torch_npu

        # torch has no dtype for hifloat8, and torch_npu takes none for e8m0, so both go as bytes with a code.
        codes = dict.fromkeys(("x1_dtype", "x2_dtype"), torch_npu.hifloat8)
        if mode == "mx":
            codes = dict.fromkeys(("x1_scale_dtype", "x2_scale_dtype"), torch_npu.float8_e8m0fnu)
            x1_scale, x2_scale = x1_scale.view(torch.uint8).transpose(0, 1), x2_scale.view(torch.uint8)
        return getattr(torch_npu, function)(
            y, x1.t(), x2, x2_scale, group_list, x1_scale=x1_scale, group_list_type=group_list_type, **codes
        )

    kernel.__doc__ = f"torch_npu.{function} with {'MX scales' if mode == 'mx' else 'hifloat8'}"
    npu_target(
        "add_quant_gmm", f"add_quant_gmm_{mode}{suffix}", "950", where=where,
        inplace="y" if in_place else None,
        layout={"x1": "k m", "x1_scale": "r m pair"},  # it takes only transposed views of these
    )(kernel)  # fmt: skip


for _in_place in (False, True):
    _declare_add_quant_gmm(
        "hifloat8", {"dtype": "hifloat8", "scaling": ["per_tensor", "per_channel"]}, in_place=_in_place
    )
    _declare_add_quant_gmm(
        "mx", {"dtype": FLOAT8S, "x2_dtype": ["same", *FLOAT8S], "scaling": "mx"}, in_place=_in_place
    )


def _grouped(x: Any, w: Any, group_sizes: Any, as_sizes: bool, **options: Any) -> Any:
    import torch_npu

    as_sizes &= len(group_sizes) > 1  # a list of one size is refused
    listed = group_sizes.long() if as_sizes else group_sizes.long().cumsum(0)
    (result,) = torch_npu.npu_grouped_matmul(
        [x], [w], group_list=listed, group_list_type=int(as_sizes), group_type=0, split_item=2, **options
    )
    return result


@npu_target(
    "grouped_matmul", "grouped_matmul", "A2 A3 950", knobs={"as_sizes": [False, True], "transposed": [False, True]}
)
def grouped_matmul(x: Any, w: Any, group_sizes: Any, as_sizes: bool, transposed: bool) -> Any:
    """torch_npu.npu_grouped_matmul"""
    return _grouped(x, w.mT.contiguous().mT if transposed else w, group_sizes, as_sizes)


@npu_target(
    "grouped_matmul", "grouped_matmul_int8", "A2 A3 950", where={"dtype": "int8"}, knobs={"as_sizes": [False, True]}
)
def grouped_matmul_int8(x: Any, w: Any, group_sizes: Any, x_scale: Any, w_scale: Any, as_sizes: bool) -> Any:
    """torch_npu.npu_grouped_matmul with a scale for each token and each channel"""
    import torch

    return _grouped(x, w, group_sizes, as_sizes, scale=[w_scale], per_token_scale=[x_scale], output_dtype=torch.float16)
