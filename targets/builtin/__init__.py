"""The targets that ship with tilefuzz. Importing them imports no framework."""

from tilefuzz.targets.builtin import (  # noqa: F401
    grouped,
    jax_rows,
    nsa_jax,
    nsa_torch,
    pallas,
    pypto_models,
    torch_attention,
    torch_rows,
)
from tilefuzz.targets.declare import DECLARED

_OWN = [target.spec for target in DECLARED if target.function.__module__.startswith(__name__)]
SPECS = sorted(_OWN, key=lambda spec: spec.name)
