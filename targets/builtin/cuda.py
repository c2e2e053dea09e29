"""The kernels of NVIDIA's libraries and of torch's CUDA back ends, one back end at a time. None has run on a GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.strides import STYLES
from tilefuzz.targets.declare import Kernel, target
from tilefuzz.targets.devices import Unavailable

_HALVES = ["float16", "bfloat16"]


def _cuda_target(op: str, name: str, least: int = 80, **options: Any) -> Callable[[Kernel], Kernel]:
    """Declares a target that is skipped on a GPU whose compute capability is below `least`."""

    def check_gpu() -> None:
        import torch

        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor < least:
            raise Unavailable(f"it needs sm{least} or later, and this GPU is sm{major}{minor}.")

    def declare(function: Kernel) -> Kernel:
        function.__doc__ = f"{function.__doc__} (never run on a GPU)"
        return target(op, name=f"cuda.{name}", framework="torch", device="cuda", runs_as=check_gpu, **options)(function)

    return declare


def _declare_sdpa(name: str, backend: str, **options: Any) -> None:
    def kernel(q: Any, k: Any, v: Any, scale: float, causal: bool) -> Any:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        try:
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
        except RuntimeError as error:
            if "No available kernel" in str(error):
                raise Unsupported("torch does not give this case to that back end") from None
            raise

    kernel.__doc__ = f"scaled_dot_product_attention under SDPBackend.{backend}"
    _cuda_target("attention", f"sdpa_{name}", conventions={"causal_alignment": "start"}, **options)(kernel)


_declare_sdpa(
    "flash", "FLASH_ATTENTION", where={"dtype": _HALVES, "head_dim": range(1, 257)},
    requires=lambda case: not case["causal"] or case["q_len"] == case["seq_len"],
)  # fmt: skip
_declare_sdpa("efficient", "EFFICIENT_ATTENTION", where={"group": 1, "head_dim": range(8, 513, 8)})
# cuDNN builds a plan for each shape.
_declare_sdpa("cudnn", "CUDNN_ATTENTION", where={"dtype": _HALVES, "head_dim": range(8, 129, 8)}, compiles=True)


@cache
def _compiled_flex_attention() -> Any:
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    # Past its limit torch would quietly run the function eagerly, and no compiled kernel would be tested.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 2**20
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


@_cuda_target("attention", "flex_attention", where={"head_dim": [16, 32, 64, 128]}, compiles=True)
def flex_attention(q: Any, k: Any, v: Any, scale: float, causal: bool, window: int | None) -> Any:
    """flex_attention under torch.compile, with a block mask"""
    from torch.nn.attention.flex_attention import create_block_mask

    queries, keys = q.shape[2], k.shape[2]
    shift, reach = keys - queries, window or keys

    def is_visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query + shift) & (key > query + shift - reach)

    mask = create_block_mask(is_visible, None, None, queries, keys, device=q.device) if causal else None
    return _compiled_flex_attention()(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)


@_cuda_target("matmul", "cublas", where={"strides": STYLES}, knobs={"library": ["cublas", "cublaslt"]})
def cublas(a: Any, b: Any, library: str) -> Any:
    """torch.mm, through cuBLAS and through cuBLASLt"""
    import torch

    torch.backends.cuda.preferred_blas_library(library)
    return a.mm(b)


_EIGHTS, _SIXTEENS = range(8, 16_385, 8), range(16, 16_385, 16)  # rows are whole multiples of 16 bytes


@_cuda_target(
    "grouped_matmul",
    "grouped_mm",
    90,
    where={"dtype": "bfloat16", "groups": range(1, 1024), "k": _EIGHTS, "n": _EIGHTS},
)
def grouped_mm(x: Any, w: Any, group_sizes: Any) -> Any:
    """torch._grouped_mm"""
    import torch

    return torch._grouped_mm(x, w, group_sizes.cumsum(0, dtype=torch.int32))


@_cuda_target(
    "matmul", "scaled_mm", 89, layout={"b": "n k"}, knobs={"fast_sums": [False, True]},
    where={"dtype": "float8_e4m3fn", "k": _SIXTEENS, "n": _SIXTEENS},
    requires=lambda case: (case["a_scaling"] == "per_row") == (case["b_scaling"] != "per_tensor"),
)  # fmt: skip
def scaled_mm(a: Any, b: Any, a_scale: Any, b_scale: Any, fast_sums: bool) -> Any:
    """torch._scaled_mm, with a scale for each tensor, or for each row and column"""
    import torch

    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast_sums)
