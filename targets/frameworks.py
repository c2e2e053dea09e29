"""Adapters between numpy arrays and each framework's own. They import their framework only when used."""

import importlib
import importlib.util
from typing import Any

import numpy as np

from tilefuzz.core.formats import Array


class Numpy:
    module = "numpy"
    # Whether the kernel works on the staged memory itself, so that guards and strides reach it.
    shares_memory = True
    # Whether a new shape usually means a compilation.
    compiles = False

    def device(self) -> str:
        return "cpu"

    def version(self) -> str:
        return f"{self.module} {importlib.import_module(self.module).__version__}"

    def argument(self, array: Array, following: Array) -> Any:
        """`following` is the bytes from the array's first element to the end of its guard."""
        return array

    def buffer(self, array: Array, following: Array) -> Any:
        """An output for the kernel to fill."""
        return self.argument(array, following)

    def read_back(self, buffer: Any, array: Array) -> None:
        """Makes `array` hold what the kernel wrote to `buffer`."""


class Torch(Numpy):
    module = "torch"

    def argument(self, array: Array, following: Array) -> Any:
        import torch

        # The storage takes in the guard, so an overrun through as_strided lands there as on a device.
        storage = torch.frombuffer(following, dtype=getattr(torch, array.dtype.name))
        return storage.as_strided(array.shape, [stride // array.itemsize for stride in array.strides])


class Jax(Numpy):
    module = "jax"
    shares_memory = False
    compiles = True

    def device(self) -> str:
        import jax

        return str(jax.devices()[0].device_kind)

    def argument(self, array: Array, following: Array) -> Any:
        import jax

        # jax may keep a host buffer instead of copying it, and the staged one is about to be reused.
        return jax.device_put(np.array(array))

    def buffer(self, array: Array, following: Array) -> Any:
        import jax

        return jax.new_ref(self.argument(array, following))

    def read_back(self, buffer: Any, array: Array) -> None:
        array[...] = np.asarray(buffer[...])


FRAMEWORKS = {"numpy": Numpy(), "torch": Torch(), "jax": Jax()}


def install_hint(module: str) -> str:
    return f"{module} is not installed. Install it with `pip install {module}`, or tilefuzz's [{module}] extra."


def why_unavailable(framework: str) -> str | None:
    module = FRAMEWORKS[framework].module
    return None if importlib.util.find_spec(module) else install_hint(module)
