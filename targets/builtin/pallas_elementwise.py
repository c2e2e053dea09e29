"""JAX's elementwise functions as Pallas TPU kernels, through the harness. They have run only in the interpreter."""

from functools import cache
from typing import Any

from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.targets.builtin.jax_rows import function_named
from tilefuzz.targets.builtin.pallas import pallas_tpu
from tilefuzz.targets.frameworks.pallas.elementwise import elementwise

# float16 does not compile for a TPU, and three whole tensors must fit VMEM.
_LIMITS = {"dtype": ["bfloat16", "float32"], "rows": range(1, 257), "cols": range(1, 1025)}


@cache
def _kernel(name: str) -> Any:
    import jax
    import jax.numpy as jnp

    def gelu(x: Any) -> Any:  # JAX's own goes through erfc, which Pallas lacks
        return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))

    function = gelu if name == "gelu" else function_named(name)
    # Most generations have these functions in float32 only.
    return elementwise(lambda *xs: function(*(x.astype(jnp.float32) for x in xs)).astype(xs[0].dtype))


def _declare(name: str) -> None:
    def unary(x: Any) -> Any:
        return _kernel(name)(x)

    def binary(x: Any, y: Any) -> Any:
        return _kernel(name)(x, y)

    kernel = binary if name in BINARY else unary
    kernel.__doc__ = f"JAX's {name} in tilefuzz.pallas.elementwise"
    pallas_tpu(name, name, where=_LIMITS)(kernel)


for _name in (*BINARY, *UNARY):
    _declare(_name)
