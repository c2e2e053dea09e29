"""The tensors that a reference computes with: they have a case's dtypes outside, and the ids of a graph inside."""

from typing import Any

import numpy as np
import torch

from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import dtype_name
from tilefuzz.oracles.tracing.frontends import Typed
from tilefuzz.oracles.tracing.graph import CannotBound, Graph
from tilefuzz.oracles.tracing.traced import Traced


class Tracked(torch.Tensor):
    """A tensor of a graph. `ids` has its strides, so that a view of one is a view of the other."""

    graph: Graph
    ids: torch.Tensor

    @staticmethod
    def __new__(cls, graph: Graph, ids: torch.Tensor, dtype: torch.dtype) -> "Tracked":
        self = torch.Tensor._make_wrapper_subclass(cls, ids.shape, ids.stride(), ids.storage_offset(), dtype=dtype)
        self.graph, self.ids = graph, ids
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UsageError("a tensor that the reference made was kept, as by a cache, and then used outside it.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tracked({self.traced.value}, dtype={self.dtype})"

    @staticmethod
    def of(traced: Traced, dtype: torch.dtype) -> "Tracked":
        return Tracked(traced.graph, torch.from_numpy(np.array(traced.ids, np.int32, order="C")), dtype)

    @property
    def traced(self) -> Traced:
        with torch._C._DisableTorchDispatch():
            return Traced(self.graph, self.ids.numpy())

    @property
    def typed(self) -> Typed:
        return Typed(self.traced, dtype_name(self.dtype))

    def plain(self) -> Any:
        """Returns the values of a tensor of integers, as a numpy array."""
        return self.graph.plain(self.traced.ids).astype(dtype_name(self.dtype))

    def tolist(self) -> Any:
        if not self.is_floating_point():
            return self.plain().tolist()
        return self.item() if not self.ndim else [row.tolist() for row in self]

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_floating_point():
            raise CannotBound("Tensor.numpy of floats", "what numpy does with the values cannot be followed")
        return self.plain()
