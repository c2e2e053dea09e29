"""Tools for Pallas TPU kernels. They import jax when called."""

from tilefuzz.targets.frameworks.pallas.elementwise import elementwise
from tilefuzz.targets.frameworks.pallas.tpu_compiler import Listing, compile_for

__all__ = ["Listing", "compile_for", "elementwise"]
