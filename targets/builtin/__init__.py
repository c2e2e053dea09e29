"""The targets that ship with tilefuzz. Importing them imports no framework."""

from tilefuzz.targets.builtin import (  # noqa: F401
    backward,
    cuda,
    grouped,
    jax_rows,
    npu,
    npu_attention,
    npu_layers,
    npu_matmul,
    nsa_jax,
    nsa_torch,
    pallas,
    pallas_attention,
    pallas_elementwise,
    products,
    pypto_kernels,
    pypto_models,
    torch_attention,
    torch_layers,
    torch_rows,
    triton_kernels,
    triton_layers,
)
from tilefuzz.targets.declare import DECLARED

_OWN = [target.spec for target in DECLARED if target.declared_on.__module__.startswith(__name__)]
SPECS = sorted(_OWN, key=lambda spec: spec.name)
