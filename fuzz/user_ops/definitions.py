"""A user's functions, wrapped so that what they return is checked and what they raise declines the case."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tilefuzz.core.arrays import by_name, to_numpy
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Bounds, Declaration
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.formats import Array, decoded, format_of
from tilefuzz.core.precision import Precision
from tilefuzz.core.tensor import Tensor
from tilefuzz.corpus.files import LARGEST_FILE
from tilefuzz.strategies.ops.declared import declared_inputs
from tilefuzz.targets.devices import installed
from tilefuzz.targets.frameworks import install_hint

if TYPE_CHECKING:
    from tilefuzz.oracles.tracing.reference import Derivation

MakeInputs = Callable[[Case, np.random.Generator], Mapping[str, Any]]


@contextlib.contextmanager
def _declining(who: str, function: Callable[..., Any]) -> Iterator[None]:
    """Turns an unexpected error in a user's function into Unsupported, which declines the case."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        user_file = getattr(getattr(function, "__code__", None), "co_filename", "")
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == user_file]
        on_line = f" on line {frames[-1].lineno}" if frames else ""
        if isinstance(error, UsageError):
            place = f" ({Path(user_file).name}, line {frames[-1].lineno})" if frames else ""
            raise UsageError(f"{error}{place}") from None
        # Numbers are masked, so that the same cause at different sizes is counted as one.
        message = re.sub(r"\b\d+\b", "N", str(error).partition("\n")[0])[:200]
        raise Unsupported(f"{who} raised {type(error).__name__}{on_line}: {message}") from None


@dataclass(frozen=True)
class UserDefinition:
    function: Callable[..., Any]
    declaration: Declaration
    make_inputs: MakeInputs | None
    extras: ClassVar[tuple[str, ...]] = ()  # parameters that the function may have besides the op's arguments

    def inputs(self, case: Case) -> Inputs:
        assert self.make_inputs is not None
        with _declining("inputs", self.make_inputs):
            made = self.make_inputs(case, np.random.default_rng(case["seed"]))
        tensors = self.declaration.tensors
        if not isinstance(made, Mapping):
            raise UsageError(f"inputs must return a dict of arrays by name, not {made!r:.80}.")
        inputs = declared_inputs(self.declaration, case)
        if sum(array.nbytes for array in inputs.values()) > LARGEST_FILE - 2**20:
            raise Unsupported(f"inputs of your own must be stored, and the limit is {LARGEST_FILE >> 20} MiB")
        for name, value in made.items():
            if name not in tensors:
                raise unknown("tensor from inputs", name, tensors)
            array, usual = to_numpy(value), inputs[name]
            if array.shape != usual.shape:
                axes = tensors[name].axes
                raise UsageError(f"inputs made {name} with shape {array.shape}, but [{axes}] is {usual.shape}.")
            if tensors[name].is_whole:
                inputs[name] = array.astype(usual.dtype)
            else:
                inputs[name] = format_of(usual.dtype).encode(decoded(array))
        return inputs

    def bounds(self, inputs: Inputs, precision: Precision) -> Bounds:
        raise NotImplementedError

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        return {}


class TracedReference(UserDefinition):
    def derivation(self, inputs: Inputs, precision: Precision) -> "Derivation":
        if not installed("torch"):
            raise UsageError(install_hint("torch"))
        from tilefuzz.oracles.tracing.reference import derive

        with _declining("the reference", self.function):
            return derive(
                self.function, self.declaration, inputs, precision, format_of(inputs[self.declaration.input].dtype)
            )

    def bounds(self, inputs: Inputs, precision: Precision) -> Bounds:
        results, names = self.derivation(inputs, precision).results, self.declaration.results
        if len(results) != len(names):
            raise UsageError(f"the reference returned {len(results)} results, but the op has {', '.join(names)}.")
        named = {result.name: result for result in results}
        ordered = [named[name] for name in names] if named.keys() == names.keys() else results
        for name, result in zip(names, ordered, strict=True):
            if result.value.ndim != len(names[name].axes.split()):  # as after squeeze()
                raise Unsupported(f"the reference gave {name} another number of axes than usual")
        return {name: (result.value, result.bound) for name, result in zip(names, ordered, strict=True)}

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        from tilefuzz.oracles.tracing.reference import run_untraced

        with _declining("the reference", self.function):
            results = by_name(run_untraced(self.function, inputs), list(self.declaration.results)) or {}
            return {name: np.atleast_1d(to_numpy(result)) for name, result in results.items()}


class CustomOracle(UserDefinition):
    extras = ("precision",)

    def bounds(self, inputs: Inputs, precision: Precision) -> Bounds:
        floats = [name for name, tensor in self.declaration.tensors.items() if not tensor.is_whole]
        arguments = {
            name: np.array(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()
        }
        arguments |= {name: decoded(inputs[name]) for name in floats}
        if "precision" in inspect.signature(self.function).parameters:
            arguments.setdefault("precision", precision)
        with _declining("the oracle", self.function), np.errstate(all="ignore"):
            returned = self.function(**arguments)
        names = list(self.declaration.results)
        pairs = returned if isinstance(returned, Mapping) else {names[0]: returned}
        if set(pairs) != set(names):
            raise UsageError(f"the oracle must return a dict with the keys {', '.join(names)}.")
        return {name: _checked(name, pairs[name], tensor) for name, tensor in self.declaration.results.items()}


def _checked(name: str, pair: Any, declared: Tensor) -> tuple[Array, Array]:
    try:
        exact, bound = pair if isinstance(pair, tuple) else ()
        value = np.atleast_1d(np.asarray(exact, np.float64))
        bound = np.broadcast_to(np.asarray(bound, np.float64), value.shape)
    except (TypeError, ValueError):
        raise UsageError(f"for {name} the oracle must return (exact, bound), two arrays of one shape.") from None
    if value.ndim != len(declared.axes.split()):
        raise UsageError(f"the oracle gave {name} the shape {value.shape}, but its axes are [{declared.axes}].")
    if (bound < 0).any():
        raise UsageError(f"the oracle's bound for {name} is negative.")
    return value, np.where(np.isnan(bound), np.inf, bound)
