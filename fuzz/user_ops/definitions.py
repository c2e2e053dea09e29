"""A user's functions, wrapped so that what they return is checked and what they raise declines the case."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tilefuzz.core.arrays import by_name, to_numpy
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Declaration, Differentiation
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.formats import FLOAT32, FORMATS, Array, Format, decoded, format_of, stored_name
from tilefuzz.core.precision import Precision
from tilefuzz.core.tensor import Tensor
from tilefuzz.corpus.files import LARGEST_FILE
from tilefuzz.corpus.tensors import digest
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.tracing.frontends import Typed, front_end
from tilefuzz.oracles.tracing.places import place_of
from tilefuzz.oracles.tracing.reference import Reference, Trace
from tilefuzz.oracles.tracing.traced import is_float
from tilefuzz.strategies.ops.declared import declared_inputs

MakeInputs = Callable[[Case, np.random.Generator], Mapping[str, Any]]
# Within this distance of 1, taking a scalar from 1 magnifies its rounding at least threefold.
_NEAR_ONE = 0.25


@contextlib.contextmanager
def declining(who: str) -> Iterator[None]:
    """Turns an unexpected error in a user's function into Unsupported, which declines the case."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        place = place_of(error)
        if isinstance(error, UsageError):
            raise UsageError(f"{error} ({place})" if place else str(error)) from None
        # Numbers are masked, so that the same cause at different sizes is counted as one.
        message = re.sub(r"\b\d+\b", "N", str(error).partition("\n")[0])[:200]
        on_line = f" on {place.rpartition(', ')[2]}" if place else ""
        raise Unsupported(f"{who} raised {type(error).__name__}{on_line}: {message}") from None


@dataclass(frozen=True)
class UserDefinition:
    function: Callable[..., Any]
    declaration: Declaration
    make_inputs: MakeInputs | None = None
    extras: ClassVar[tuple[str, ...]] = ()  # parameters that the function may have besides the op's arguments

    def inputs(self, case: Case) -> Inputs:
        assert self.make_inputs is not None
        with declining("inputs"):
            made = self.make_inputs(case, np.random.default_rng(case["seed"]))
        tensors = self.declaration.tensors
        if not isinstance(made, Mapping):
            raise UsageError(f"inputs must return a dict of arrays by name, not {made!r:.80}.")
        inputs = declared_inputs(self.declaration, case)
        if sum(inputs[name].nbytes for name in tensors) > LARGEST_FILE - 2**20:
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

    def answers(self, inputs: Inputs, precision: Precision, gradients: Differentiation | None) -> Answers:
        raise NotImplementedError

    def dead_memory(self, inputs: Inputs, gradients: Differentiation | None) -> dict[str, Array]:
        return {}

    def result_shapes(self, inputs: Inputs) -> dict[str, tuple[int, ...]]:
        raise UsageError(f"{self.declaration.name} has no gradient, since custom_op has no reference to differentiate.")

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        return {}


@dataclass(frozen=True)
class TracedReference(UserDefinition):
    """The definition of an op by a plain reference.

    Attributes:
        is_example: whether the reference came with an example. A kernel may then round wherever it does, and the
            arguments that it changes are results.
        check: runs the reference untraced on a case's inputs, to raise what the framework itself would.
    """

    framework: str = "torch"
    is_example: bool = False
    check: Callable[[Inputs], object] | None = None
    # Making a case's inputs and judging them often need the same trace.
    _last_trace: dict[tuple[str, bool], Trace] = field(default_factory=dict, init=False, compare=False)

    def trace(self, inputs: Inputs, *, is_differentiated: bool = False) -> Trace:
        key = digest(inputs), is_differentiated
        if key not in self._last_trace:
            self._last_trace.clear()
            with declining("the reference"):
                if self.check:
                    self.check(inputs)
                reference = Reference(self.function, self.framework, rounds_as_written=self.is_example)
                self._last_trace[key] = Trace(reference, inputs, is_differentiated=is_differentiated)
        return self._last_trace[key]

    def _results(self, trace: Trace, input: Format) -> dict[str, Typed]:
        """Returns each declared result, in the dtype that a kernel will round it to."""
        declared = self.declaration.results
        found = named_results(trace, list(declared), [name for name in declared if name in self.declaration.arguments])
        results = {}
        for name, tensor in declared.items():
            if max(found[name].traced.ndim, 1) != max(len(tensor.axes.split()), 1):  # as after squeeze()
                raise Unsupported(f"the reference gave {name} another number of axes than usual")
            usual = input.name if is_float(input.name) and input.dtype.itemsize > 1 else FLOAT32.name
            results[name] = Typed(found[name].traced, tensor.held_as or usual)
        return results

    def _input_format(self, inputs: Inputs) -> Format:
        return FORMATS.get(stored_name(inputs[self.declaration.input].dtype), FLOAT32)

    def answers(self, inputs: Inputs, precision: Precision, gradients: Differentiation | None) -> Answers:
        answers = self._answers(inputs, precision, gradients)
        # A kernel gets its scalars in float32. The bound has room for that, unless 1 - beta magnifies the rounding.
        rounded = {
            name: float(np.float32(value))
            for name, value in inputs.items()
            if isinstance(value, float) and abs(abs(value) - 1) < _NEAR_ONE and float(np.float32(value)) != value
        }
        for name, other in (self._answers({**inputs, **rounded}, precision, gradients) if rounded else {}).items():
            answer = answers[name]
            if isinstance(answer, Expected) and isinstance(other, Expected) and answer.shape == other.shape:
                with np.errstate(invalid="ignore"):
                    answer.bound = np.fmax(answer.bound, np.abs(other.value - answer.value) + other.bound)
        return answers

    def _answers(self, inputs: Inputs, precision: Precision, gradients: Differentiation | None) -> Answers:
        input = self._input_format(inputs)
        trace = self.trace(gradients.forward_inputs(inputs) if gradients else inputs, is_differentiated=bool(gradients))
        results = self._results(trace, input)
        with declining("bounding the reference"):
            if gradients is None:
                return trace.answers(results, precision, input)
            self._last_trace.clear()  # which the backward pass is added to
            forward = trace.answers(results, precision, input) if gradients.with_forward else {}
            return forward | trace.gradient_answers(results, gradients, inputs, precision, input)

    def dead_memory(self, inputs: Inputs, gradients: Differentiation | None) -> dict[str, Array]:
        trace = self.trace(gradients.forward_inputs(inputs) if gradients else inputs, is_differentiated=bool(gradients))
        return trace.dead_memory(self._results(trace, self._input_format(inputs)).values())

    def result_shapes(self, inputs: Inputs) -> dict[str, tuple[int, ...]]:
        results = self._results(self.trace(inputs, is_differentiated=True), self._input_format(inputs))
        return {name: result.traced.shape for name, result in results.items()}

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        in_place = [name for name in self.declaration.results if name in inputs]
        with declining("the reference"):
            returned, arguments = front_end(self.framework).run(self.function, inputs)
            names = [name for name in self.declaration.results if name not in in_place]
            results = (by_name(returned, names) or {} if names else {}) | {name: arguments[name] for name in in_place}
            return {name: np.atleast_1d(to_numpy(result)) for name, result in results.items()}


def returned_besides(trace: Trace, in_place: list[str]) -> list[tuple[str | None, Typed]]:
    """Returns what a reference returned, without the arguments that are results in place."""
    updated = [trace.updated[name].traced.ids for name in in_place if name in trace.updated]
    return [
        (name, result)
        for name, result in trace.returned
        if name not in in_place and not any(np.array_equal(result.traced.ids, ids) for ids in updated)
    ]


def named_results(trace: Trace, names: list[str], in_place: list[str]) -> dict[str, Typed]:
    """Returns a trace's results under these names, of which those `in_place` are arguments."""
    by_key = {name: result for name, result in trace.returned if name}
    wanted, returned = [name for name in names if name not in in_place], trace.returned
    if len(returned) > len(wanted):
        returned = returned_besides(trace, in_place)
    if len(returned) > len(wanted):  # an argument that it returns, and did not change on this case
        unchanged = [trace.arguments[name].traced.ids for name in in_place]
        returned = [pair for pair in returned if not any(np.array_equal(pair[1].traced.ids, ids) for ids in unchanged)]
    if len(returned) != len(wanted):
        raise UsageError(f"the reference returned {len(trace.returned)} results, but the op has {', '.join(names)}.")
    in_order = [by_key[name] for name in wanted] if by_key.keys() >= set(wanted) else [result for _, result in returned]
    return dict(zip(wanted, in_order, strict=True)) | {
        name: by_key.get(name, trace.arguments[name]) for name in in_place
    }


class CustomOracle(UserDefinition):
    extras = ("precision",)

    def answers(self, inputs: Inputs, precision: Precision, gradients: Differentiation | None) -> Answers:
        if gradients:
            self.result_shapes(inputs)  # which says that it has none
        floats = [name for name, tensor in self.declaration.tensors.items() if not tensor.is_whole]
        arguments = {
            name: np.array(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()
        }
        arguments |= {name: decoded(inputs[name]) for name in floats}
        if "precision" in inspect.signature(self.function).parameters:
            arguments.setdefault("precision", precision)
        with declining("the oracle"), np.errstate(all="ignore"):
            returned = self.function(**arguments)
        names = list(self.declaration.results)
        pairs = returned if isinstance(returned, Mapping) else {names[0]: returned}
        if set(pairs) != set(names):
            raise UsageError(f"the oracle must return a dict with the keys {', '.join(names)}.")
        return {name: _checked(name, pairs[name], tensor) for name, tensor in self.declaration.results.items()}


def _checked(name: str, pair: Any, declared: Tensor) -> Expected:
    try:
        exact, bound = pair if isinstance(pair, tuple) else ()
        value = np.atleast_1d(np.asarray(exact, np.float64))
        bound = np.broadcast_to(np.asarray(bound, np.float64), value.shape)
    except (TypeError, ValueError):
        raise UsageError(f"for {name} the oracle must return (exact, bound), two arrays of one shape.") from None
    if value.ndim != max(len(declared.axes.split()), 1):
        raise UsageError(f"the oracle gave {name} the shape {value.shape}, but its axes are [{declared.axes}].")
    if (bound < 0).any():
        raise UsageError(f"the oracle's bound for {name} is negative.")
    return Expected.of(value, np.where(np.isnan(bound), np.inf, bound), is_whole=declared.is_whole)
