"""The array that a numpy reference computes with."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilefuzz.core.formats import Array, numpy_dtype
from tilefuzz.oracles.tracing.frontends import Typed
from tilefuzz.oracles.tracing.graph import CannotBound, Graph
from tilefuzz.oracles.tracing.places import current_place
from tilefuzz.oracles.tracing.traced import Traced, format_for, is_float

# Methods that do what the function of the same name does, and those that only move elements.
_FUNCTIONS = (
    "sum", "mean", "var", "std", "max", "min", "prod", "any", "all", "cumsum", "cumprod", "argmax", "argmin", "argsort",
    "clip", "dot", "round", "take", "repeat", "nonzero", "trace",
)  # fmt: skip
_MOVES = ("reshape", "transpose", "swapaxes", "squeeze", "ravel", "flatten", "copy", "diagonal")


class TracedArray(NDArrayOperatorsMixin):
    """An array of a graph. A view of `ids` is a view of the array, so assignment works as it does in numpy."""

    def __init__(self, graph: Graph, ids: Any, dtype: Any) -> None:
        self.graph, self.ids, self.dtype = graph, np.asarray(ids), np.dtype(dtype)

    @staticmethod
    def of(traced: Traced, dtype: Any) -> "TracedArray":
        held = numpy_dtype(dtype) if isinstance(dtype, str) else dtype
        return TracedArray(traced.graph, np.array(traced.ids, order="C"), held)

    @staticmethod
    def lifted(graph: Graph, value: Any) -> "TracedArray":
        """Returns an array, a number or a nested list of any of these as a traced array."""
        if isinstance(value, TracedArray):
            return value
        if isinstance(value, list | tuple) and traced_arrays_in(value):
            parts = [TracedArray.lifted(graph, item) for item in value]
            return TracedArray(graph, np.stack([part.ids for part in parts]), common_dtype(parts))
        return TracedArray(graph, graph.constant(value), np.asarray(value).dtype)

    @property
    def traced(self) -> Traced:
        return Traced(self.graph, self.ids)

    @property
    def typed(self) -> Typed:
        return Typed(self.traced, self.dtype.name)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype.name)

    def plain(self, what: str = "numpy.asarray") -> Array:
        """Returns the values as an ordinary array, which they must be exact for."""
        why = "a computed float loses its error on the way into an ordinary array or a Python number"
        error = CannotBound(what, why, current_place()) if self.is_float else None
        return self.graph.plain(self.ids, error).astype(self.dtype)

    def moved(self, ids: Any) -> "TracedArray":
        return TracedArray(self.graph, ids, self.dtype)

    def astype(self, dtype: Any, *_: Any, **__: Any) -> "TracedArray":
        return TracedArray.of(self.traced.cast(self.dtype.name, np.dtype(dtype).name), np.dtype(dtype))

    def view(self, dtype: Any) -> "TracedArray":
        return TracedArray.of(self.traced.bits_as(self.dtype.name, np.dtype(dtype).name), np.dtype(dtype))

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self) -> Any:
        return self.plain("item").item()

    def tolist(self) -> Any:
        return self.plain("tolist").tolist()

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size"):
            return getattr(self.ids, name)
        if name in ("T", "mT"):
            return self.moved(getattr(self.ids, name))
        if name in _MOVES:
            return lambda *args, **kwargs: self.moved(getattr(self.ids, name)(*args, **kwargs))
        if name in _FUNCTIONS:
            return partial(getattr(np, name), self)
        if name == "itemsize":
            return self.dtype.itemsize
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise CannotBound(f"ndarray.{name}")
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(self.moved, self.ids)

    def __getitem__(self, index: Any) -> "TracedArray":
        return self.moved(self.ids[with_plain_arrays(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.ids[with_plain_arrays(index)] = TracedArray.lifted(self.graph, value).astype(self.dtype).ids

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.plain().astype(dtype or self.dtype)

    def __bool__(self) -> bool:
        return bool((self != 0).plain() if self.is_float else self.plain())

    def __int__(self) -> int:
        return int(self.astype(np.int64).item())

    __index__ = __int__

    def __float__(self) -> float:
        return float(self.plain("float()").item())

    def __repr__(self) -> str:
        return f"traced({self.traced.value}, dtype={self.dtype})"

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        from tilefuzz.oracles.tracing.frontends.numpy.functions import call_ufunc

        return self._rounded(lambda: call_ufunc(self.graph, ufunc, method, operands, options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from tilefuzz.oracles.tracing.frontends.numpy.functions import call_function

        return self._rounded(lambda: call_function(self.graph, function, args, kwargs))

    def _rounded(self, call: Callable[[], Any]) -> Any:
        first_step = len(self.graph.steps)
        if isinstance(result := call(), TracedArray):
            self.graph.round_as_written(result.ids, format_for(result.dtype.name), first_step)
        return result


def traced_arrays_in(value: Any) -> list[TracedArray]:
    if isinstance(value, list | tuple):
        return [array for item in value for array in traced_arrays_in(item)]
    return [value] if isinstance(value, TracedArray) else []


def with_plain_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(with_plain_arrays, value))
    return value.plain() if isinstance(value, TracedArray) else value


def common_dtype(operands: Any) -> np.dtype[Any]:
    """Returns the dtype that numpy gives a result. It has none for bfloat16 beside float16, which is then float32."""
    try:
        return np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))
    except TypeError:
        return np.dtype(np.float32)
