"""Between numpy arrays and those of torch and jax, bit for bit. Reading one imports neither."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilefuzz.core.formats import FORMATS, Array, dtype_name


def to_numpy(value: object) -> Array:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        return array.view(np.uint8) if array.dtype.type.__name__ == "hifloat8" else array  # as en_dtypes has it
    tensor = value.detach().cpu()
    if dtype_name(tensor.dtype) == "float4_e2m1fn_x2":
        return np.asarray(tensor.view(torch.uint8).numpy())
    if format := FORMATS.get(dtype_name(tensor.dtype)):
        # torch hands bfloat16 and float8 to numpy only as integers of the same width.
        integers = getattr(torch, f"int{8 * format.dtype.itemsize}")
        return np.asarray(tensor.view(integers).numpy()).view(format.dtype)
    return np.asarray(tensor.numpy())


def to_torch(array: Array) -> Any:
    """Returns a copy of an array as a torch tensor on the CPU."""
    import torch

    integers = np.array(array, order="C").view(f"i{array.itemsize}")
    return torch.from_numpy(integers).view(getattr(torch, array.dtype.name))


def by_name(returned: object, names: Sequence[str]) -> dict[str, Any] | None:
    """Returns a kernel's results by name: one result as it is, or several from a tuple or a dict.

    Returns None if they are not those that `names` asks for.
    """
    if isinstance(returned, Mapping) and set(returned) == set(names):
        return {name: returned[name] for name in names}
    if len(names) == 1:
        return {names[0]: returned}
    fits = isinstance(returned, tuple | list) and len(returned) == len(names)
    return dict(zip(names, returned, strict=True)) if fits else None  # type: ignore[call-overload]
