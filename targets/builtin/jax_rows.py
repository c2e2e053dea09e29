"""JAX's elementwise and row ops under `jax.jit`, and the row kernels that ship with Pallas."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tilefuzz.core.formats import FLOAT8_E4M3FNUZ, FLOAT8_E5M2FNUZ, FLOAT8S, WIDE_FLOATS
from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.core.precision import Precision
from tilefuzz.targets.builtin.pallas import on_gpu, pallas_gpu
from tilefuzz.targets.declare import Kernel, target

_CASTS = (*WIDE_FLOATS, *FLOAT8S, FLOAT8_E4M3FNUZ.name, FLOAT8_E5M2FNUZ.name)
# A limit of ours: the interpreter copies the whole tensor for each row.
_FEW_ROWS = {"rows": range(1, 129)}
# JAX computes each step of these in the input dtype, where others widen first.
_NARROW = {
    **dict.fromkeys(("sigmoid", "silu", "gelu"), Precision(operands="input")),
    **dict.fromkeys(("softmax", "log_softmax"), Precision(scores="input", partials="input")),
}


def _jitted(op: str, **where: Any) -> Callable[[Kernel], Kernel]:
    return target(op, name=f"jax.{op}", framework="jax", where=where, precision=_NARROW.get(op))


@cache
def function_named(name: str) -> Any:
    import jax
    import jax.numpy as jnp

    special: dict[str, Any] = {
        "rsqrt": jax.lax.rsqrt,
        "gelu": lambda x: jax.nn.gelu(x, approximate=False),
        "cast": lambda x, to: x.astype(to),
        "topk": lambda x, k: jax.lax.top_k(x, k)[1],
        "slice_copy": lambda x, span: jax.lax.slice_in_dim(x, span[0], span[1], axis=1),
    }
    function = special.get(name) or getattr(jnp, name, None) or getattr(jax.nn, name)
    return jax.jit(function, static_argnums=(1,) if name in ("cast", "topk", "slice_copy") else ())


def _declare(name: str) -> None:
    def unary(x: Any) -> Any:
        return function_named(name)(x)

    def binary(x: Any, y: Any) -> Any:
        return function_named(name)(x, y)

    kernel = binary if name in BINARY else unary
    kernel.__doc__ = f"JAX's {name} under jax.jit"
    _jitted(name)(kernel)


for _name in (*BINARY, *UNARY, "softmax", "log_softmax"):
    _declare(_name)


@_jitted("cast", dtype=_CASTS, to=_CASTS)
def cast(x: Any, to: str) -> Any:
    """astype under jax.jit"""
    return function_named("cast")(x, to)


@_jitted("topk")
def topk(x: Any, k: int) -> Any:
    """jax.lax.top_k under jax.jit"""
    return function_named("topk")(x, k)


@_jitted("slice_copy")
def slice_copy(x: Any, start: int, stop: int) -> Any:
    """jax.lax.slice_in_dim under jax.jit"""
    return function_named("slice_copy")(x, (start, stop))


# It subtracts the maximum before it widens.
@pallas_gpu("softmax", "softmax", where=_FEW_ROWS, precision=Precision(scores="input"))
def gpu_softmax(x: Any) -> Any:
    """jax.experimental.pallas.ops.gpu.softmax"""
    from jax.experimental.pallas.ops.gpu.softmax import softmax

    return softmax(x, interpret=not on_gpu())


@pallas_gpu("rms_norm", "rms_norm", where=_FEW_ROWS)
def gpu_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    """jax.experimental.pallas.ops.gpu.rms_norm"""
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.gpu.rms_norm import rms_norm

    return rms_norm(x[None], weight, jnp.zeros_like(weight), eps=eps, interpret=not on_gpu())[0]


@pallas_gpu("layer_norm", "layer_norm", where=_FEW_ROWS)
def gpu_layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """jax.experimental.pallas.ops.gpu.layer_norm"""
    from jax.experimental.pallas.ops.gpu.layer_norm import layer_norm

    return layer_norm(x[None], weight, bias, eps=eps, interpret=not on_gpu())[0]
