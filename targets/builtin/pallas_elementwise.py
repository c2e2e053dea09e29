"""JAX's elementwise functions as Pallas TPU kernels, through the harness. They have run only in the interpreter."""

from functools import cache
from typing import Any

from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.targets.builtin.jax_rows import function_named
from tilefuzz.targets.builtin.pallas import pallas_tpu
from tilefuzz.targets.frameworks.pallas.elementwise import FORMS, elementwise

# float16 does not compile for a TPU, and three whole tensors must fit VMEM.
_LIMITS = {"dtype": ["bfloat16", "float32"], "rows": range(1, 257), "cols": range(1, 1025)}
_KNOBS = {"form": FORMS, "disable_checks": [False, True]}


@cache
def _kernel(name: str, form: str, disable_checks: bool) -> Any:
    import jax
    import jax.numpy as jnp

    def gelu(x: Any) -> Any:  # JAX's own goes through erfc, which Pallas lacks
        return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))

    function = gelu if name == "gelu" else function_named(name)
    # Most generations have these functions in float32 only.
    return elementwise(
        lambda *xs: function(*(x.astype(jnp.float32) for x in xs)).astype(xs[0].dtype),
        form=form, disable_bounds_checks=disable_checks, disable_semaphore_checks=disable_checks,
    )  # fmt: skip


def _declare(name: str) -> None:
    # The defaults serve saved cases that have no knobs.
    def unary(x: Any, form: str = "pallas_call", disable_checks: bool = False) -> Any:
        return _kernel(name, form, disable_checks)(x)

    def binary(x: Any, y: Any, form: str = "pallas_call", disable_checks: bool = False) -> Any:
        return _kernel(name, form, disable_checks)(x, y)

    kernel = binary if name in BINARY else unary
    kernel.__doc__ = f"JAX's {name} in tilefuzz.pallas.elementwise"
    pallas_tpu(name, name, where=_LIMITS, knobs=_KNOBS)(kernel)


for _name in (*BINARY, *UNARY):
    _declare(_name)
