"""Reading torch and jax arrays as numpy arrays, bit for bit, without importing either."""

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
    if format := FORMATS.get(dtype_name(tensor.dtype)):
        # torch hands bfloat16 and float8 to numpy only as integers of the same width.
        integers = getattr(torch, f"int{8 * format.dtype.itemsize}")
        return np.asarray(tensor.view(integers).numpy()).view(format.dtype)
    return np.asarray(tensor.numpy())


def by_name(returned: object, names: Sequence[str]) -> dict[str, Any] | None:
    """Returns a kernel's results by name: one result as it is, or several from a tuple or a dict.

    Returns None if they are not those that `names` asks for.
    """
    if len(names) == 1:
        return {names[0]: returned}
    if isinstance(returned, Mapping):
        return {name: returned[name] for name in names} if set(returned) == set(names) else None
    fits = isinstance(returned, tuple | list) and len(returned) == len(names)
    return dict(zip(names, returned, strict=True)) if fits else None  # type: ignore[call-overload]
