"""Tensors for a built-in op, from the same recipes as a user's op has."""

from typing import Any

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.formats import Array
from tilefuzz.core.tensor import Tensor
from tilefuzz.strategies.ops.declared import declared_inputs


def tensors_for(case: Case, tensors: dict[str, Tensor], **sizes: Any) -> Inputs:
    """Returns tensors whose axes are fields of the case, or further `sizes`, with the values of its recipe."""
    return declared_inputs(Declaration(case.op, "", tensors, {}), Case(case.op, {**case, **sizes}))


def offsets(lengths: list[int], dtype: str = "int32") -> Array:
    return np.cumsum([0, *lengths]).astype(dtype)
