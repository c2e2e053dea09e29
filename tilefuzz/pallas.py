"""Tools for Pallas TPU kernels. They import jax when called."""

from tilefuzz.targets.frameworks.tpu_compiler import Listing, compile_for
from tilefuzz.targets.harness import elementwise

__all__ = ["Listing", "compile_for", "elementwise"]
