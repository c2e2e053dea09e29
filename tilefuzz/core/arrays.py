"""Reading torch and jax arrays as numpy arrays, bit for bit, without importing either."""

import sys

import numpy as np

from tilefuzz.core.formats import FORMATS, Array, dtype_name


def to_numpy(value: object) -> Array:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        return array.view(np.uint8) if array.dtype.name == "hifloat8" else array  # as en_dtypes has it
    tensor = value.detach().cpu()
    if format := FORMATS.get(dtype_name(tensor.dtype)):
        # torch hands bfloat16 and float8 to numpy only as integers of the same width.
        integers = getattr(torch, f"int{8 * format.dtype.itemsize}")
        return np.asarray(tensor.view(integers).numpy()).view(format.dtype)
    return np.asarray(tensor.numpy())
