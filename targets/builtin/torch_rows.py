"""PyTorch's eager elementwise and row ops."""

from collections.abc import Callable
from typing import Any

from tilefuzz.core.formats import FLOAT8_E4M3FNUZ, FLOAT8_E5M2FNUZ, FLOAT8S, WIDE_FLOATS
from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.core.precision import Precision
from tilefuzz.core.strides import STYLES
from tilefuzz.targets.declare import Kernel, target

# torch promises the same result for any strides, and takes other code paths for them.
_ANY_STRIDES = {"strides": STYLES}
_NARROW = {
    # Past the last whole vector, the root is rounded to the input dtype before it is inverted.
    "rsqrt": Precision(operands="input"),
    # The sum and its logarithm are stored in the input dtype.
    "log_softmax": Precision(partials="input"),
}
_CASTS = (*WIDE_FLOATS, *FLOAT8S, FLOAT8_E4M3FNUZ.name, FLOAT8_E5M2FNUZ.name)


def _eager(op: str, **where: Any) -> Callable[[Kernel], Kernel]:
    return target(
        op, name=f"torch.{op}", framework="torch", device=["cuda", "cpu"], where=_ANY_STRIDES | where,
        precision=_NARROW.get(op),
    )  # fmt: skip


def _function(name: str) -> Any:
    import torch

    return getattr(torch.nn.functional if name in ("silu", "gelu") else torch, name)


def eager_kernel(name: str) -> Callable[..., Any]:
    def unary(x: Any) -> Any:
        return _function(name)(x)

    def binary(x: Any, y: Any) -> Any:
        return _function(name)(x, y)

    def along_rows(x: Any) -> Any:
        return _function(name)(x, -1)

    kernel: Callable[..., Any] = along_rows
    if name in UNARY:
        kernel = unary
    elif name in BINARY:
        kernel = binary
    kernel.__doc__ = f"torch's eager {name}"
    return kernel


for _name in (*BINARY, *UNARY, "softmax", "log_softmax"):
    _eager(_name)(eager_kernel(_name))


@_eager("cast", dtype=_CASTS, to=_CASTS)
def cast(x: Any, to: str) -> Any:
    """torch.Tensor.to"""
    import torch

    return x.to(getattr(torch, to))


@_eager("rms_norm")
def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    """torch.nn.functional.rms_norm"""
    from torch.nn import functional

    return functional.rms_norm(x, weight.shape, weight, eps)


@_eager("layer_norm")
def layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """torch.nn.functional.layer_norm"""
    from torch.nn import functional

    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@_eager("topk")
def topk(x: Any, k: int) -> Any:
    """torch.topk"""
    return x.topk(k, sorted=False).indices


@_eager("slice_copy")
def slice_copy(x: Any, start: int, stop: int) -> Any:
    """torch.slice_copy"""
    import torch

    return torch.slice_copy(x, 1, start, stop)
