"""The targets that ship with tilefuzz. Importing them imports no framework."""

from tilefuzz.targets.builtin import pallas, pypto_models, torch_ops
from tilefuzz.targets.declare import DECLARED

_MODULES = {module.__name__ for module in (pallas, pypto_models, torch_ops)}
SPECS = [target.spec for target in DECLARED if target.function.__module__ in _MODULES]
