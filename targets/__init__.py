"""How to run it: declaring a kernel, and the supervised process that calls it."""

from tilefuzz.targets.declare import target

__all__ = ["target"]
