"""Inputs as safetensors bytes, and their digest."""

import hashlib
import json

import numpy as np
import safetensors
import safetensors.numpy

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array, numpy_dtype

# safetensors.numpy writes these, but cannot read bfloat16 and float8 back.
DTYPES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "U8": "uint8", "I8": "int8", "I16": "int16", "U32": "uint32", "I32": "int32",
    "I64": "int64",
    "F64": "float64", "BOOL": "bool",
}  # fmt: skip


def split(inputs: Inputs) -> tuple[dict[str, Array], Inputs]:
    """Returns the tensors and the scalars. Makes the tensors contiguous, since safetensors misreads views."""
    tensors = {name: np.asarray(value, order="C") for name, value in inputs.items() if isinstance(value, np.ndarray)}
    return tensors, {name: value for name, value in inputs.items() if name not in tensors}


def digest(inputs: Inputs) -> str:
    tensors, scalars = split(inputs)
    hasher = hashlib.sha256(json.dumps(scalars, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        hasher.update(tensor.tobytes())
    return hasher.hexdigest()


def encode(tensors: dict[str, Array]) -> bytes:
    return safetensors.numpy.save(tensors)


def decode(data: bytes) -> dict[str, Array]:
    """Reads tensors from bytes. Raises ValueError if the bytes are not a whole safetensors file."""
    try:
        return {
            name: np.frombuffer(entry["data"], numpy_dtype(DTYPES[entry["dtype"]])).reshape(entry["shape"])
            for name, entry in safetensors.deserialize(data)
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(str(error)) from None
