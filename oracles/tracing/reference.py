"""A reference's exact results and gradients on some inputs, each with its bound."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Differentiation
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLOAT32, FLUSH, Array, Format, decoded
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.bounds.arithmetic import extra_roundoff
from tilefuzz.oracles.bounds.calculator import Calculator
from tilefuzz.oracles.bounds.interval import magnitude
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.selection import Selection
from tilefuzz.oracles.tracing.dead_memory import read_elements
from tilefuzz.oracles.tracing.decays import allow_for_chunks, find_recurrences
from tilefuzz.oracles.tracing.frontends import Typed, front_end
from tilefuzz.oracles.tracing.gradients import gradients
from tilefuzz.oracles.tracing.graph import Graph, Operand
from tilefuzz.oracles.tracing.indices import ranking_of
from tilefuzz.oracles.tracing.primitives import CAST
from tilefuzz.oracles.tracing.statistical import statistical_errors
from tilefuzz.oracles.tracing.traced import Traced, format_for, is_float
from tilefuzz.oracles.tracing.worst_case import WorstCase

# In another order of multiplying, another partial product is the one that is flushed, and then scaled up.
_FLUSHED_IN_ANY_ORDER = FLUSH * 2.0**25
# Where the worst case leaves more than this share of a result undecided, the statistical bound is worked out.
_UNDECIDED_SHARE = 0.1


@dataclass(frozen=True)
class Reference:
    """A reference that takes its arguments by name.

    Attributes:
        framework: "torch", "numpy" or "jax".
        rounds_as_written: whether a kernel may also round wherever the reference does, in the inputs' dtypes.
    """

    function: Callable[..., Any]
    framework: str
    rounds_as_written: bool = False


class Trace:
    """One run of a reference.

    Attributes:
        returned: each tensor that it returned, with its name if it gave one.
        updated: the arguments that it changed, as it left them.
    """

    def __init__(self, reference: Reference, inputs: Inputs, *, is_differentiated: bool = False) -> None:
        self.graph = Graph(rounds_as_written=reference.rounds_as_written, is_differentiated=is_differentiated)
        self._inputs = {
            name: self._input(name, value) for name, value in inputs.items() if isinstance(value, np.ndarray)
        }
        with np.errstate(all="ignore"):
            returned, self.arguments = front_end(reference.framework).trace(
                self.graph, reference.function, inputs, self._inputs
            )
            self._recurrences = find_recurrences(self.graph)
            allow_for_chunks(self.graph, self._recurrences)
        self.returned = _listed(returned)
        self.updated = {
            name: tensor
            for name, tensor in self.arguments.items()
            if not np.array_equal(tensor.traced.ids, self._inputs[name].traced.ids)
        }
        # A result may be far larger than any step, if it is only gathered.
        for _, result in self.returned:
            self.graph.count_work(result.traced.ids.size)

    def _input(self, name: str, array: Array) -> Typed:
        if not is_float(dtype := array.dtype.name):
            return Typed(Traced(self.graph, self.graph.constant(array, name=name if dtype == "int8" else "")), dtype)
        value = decoded(array)
        flushed = np.where(np.isnan(value), np.inf, magnitude(value) * (np.abs(value) < FLUSH))
        return Typed(
            Traced(self.graph, self.graph.constant(value, flushed if flushed.any() else 0.0, name=name)), dtype
        )

    def dead_memory(self, results: Collection[Typed]) -> dict[str, Array]:
        """Returns a mask for each input of floats that has elements which the reference never reads."""
        is_read = read_elements(self.graph, (result.traced.ids for result in results))
        masks = {name: ~is_read[tensor.traced.ids] for name, tensor in self._inputs.items() if is_float(tensor.dtype)}
        return {name: np.asarray(mask) for name, mask in masks.items() if mask.any()}

    def gradient_answers(
        self, results: Mapping[str, Typed], wanted: Differentiation, inputs: Inputs, precision: Precision, input: Format
    ) -> dict[str, Expected | Selection]:
        """Returns what is right for each gradient. `inputs` has the cotangents of these results."""
        pairs = []
        for result, name in wanted.cotangents.items():
            if inputs[name].size != results[result].traced.ids.size:
                raise UsageError(
                    f"{name} has shape {inputs[name].shape}, unlike {result}, {results[result].traced.shape}."
                )
            pairs.append(
                (results[result].traced, self._input(name, inputs[name]).traced.reshape(*results[result].traced.shape))
            )
        storage = Calculator(precision, input, {}).storage
        with np.errstate(all="ignore"):
            found = gradients(
                self.graph,
                pairs,
                {name: self._inputs[name].traced for name in wanted.inputs},
                storage,
                self._recurrences,
            )
        typed = {f"d_{name}": Typed(gradient, self._inputs[name].dtype) for name, gradient in found.items()}
        answers = self.answers(typed, precision, input, saved=results.values())
        # A loss's kernel stores the gradient in its forward pass, and later multiplies that by the cotangent.
        largest = max(float(magnitude(cotangent.value).max(initial=0.0)) for _, cotangent in pairs)
        for answer in answers.values():
            assert isinstance(answer, Expected)
            size = magnitude(answer.value)
            answer.bound = answer.bound + np.minimum(extra_roundoff(storage) * size + storage.underflow * largest, size)
        return answers

    def answers(
        self, results: Mapping[str, Typed], precision: Precision, input: Format, saved: Collection[Typed] = ()
    ) -> dict[str, Expected | Selection]:
        """Returns what is right for each result. Rounding it to its own dtype is left to the judge.

        For gradients, `saved` has the forward results, which a backward kernel may read back.
        """
        calculator = Calculator(precision, input, self._largest_inputs(), recomputes=bool(saved))
        operands = {name: self.graph.operand(result.traced.ids) for name, result in results.items()}
        # A kernel that stores one result may go on to compute another from what it stored.
        stored = [
            result for result in (saved or results.values()) if is_float(result.dtype) and (saved or len(results) > 1)
        ]
        stored_steps = {step for result in stored for step in self._steps_behind(self.graph.operand(result.traced.ids))}
        with np.errstate(all="ignore"):
            worst_case = WorstCase(self.graph, calculator, list(operands.values()), stored_steps)
            answers = {
                name: _answer(worst_case, results[name], operand, len(results) > 1)
                for name, operand in operands.items()
            }
            wide = {
                name: (answer, mask)
                for name, answer in answers.items()
                if isinstance(answer, Expected) and is_float(results[name].dtype)
                and (mask := answer.undecided(FLOAT32) & np.isfinite(answer.value)).sum() > _UNDECIDED_SHARE * mask.size
            }  # fmt: skip
            errors = statistical_errors(worst_case, [operands[name] for name in wide]) if wide else []
        for (name, (answer, is_undecided)), error in zip(wide.items(), errors, strict=True):
            bound = np.atleast_1d(error) + _FLUSHED_IN_ANY_ORDER
            is_statistical = is_undecided & (bound < answer.bound)
            answers[name] = replace(
                answer, bound=np.where(is_statistical, bound, answer.bound), is_statistical=is_statistical
            )
        return answers

    def _largest_inputs(self) -> dict[str, float]:
        steps = [step for step in self.graph.steps if step.name and not step.is_certain]
        return {
            step.name: float(magnitude(self.graph.values[step.start : step.stop]).max(initial=0.0)) for step in steps
        }

    def _steps_behind(self, result: Operand) -> list[int]:
        """Returns the steps that computed a result, and those that it is a cast of."""
        numbers = [number for number in result.sources if self.graph.steps[number].primitive]
        casts = [self.graph.steps[number] for number in numbers if self.graph.steps[number].primitive is CAST]
        return numbers + [number for cast in casts for number in self._steps_behind(cast.operands[0])]


def _listed(returned: Any) -> list[tuple[str | None, Typed]]:
    """Returns a reference's results with their names. A None among them is an optional result that it left out."""
    if isinstance(returned, Mapping):
        results = list(returned.items())
    else:
        results = [(None, result) for result in (returned if type(returned) is tuple else [returned])]
    for _, result in results:
        if not isinstance(result, Typed | None):
            raise UsageError(f"the reference must return a tensor, or a tuple or dict of them, not {result!r:.80}.")
    return [(name, result) for name, result in results if result is not None]


def _answer(worst_case: WorstCase, result: Typed, operand: Operand, has_company: bool) -> Expected | Selection:
    """Returns the answer for a result, whose dtype is the one that it will be rounded to."""
    if not is_float(result.dtype) and (ranking := ranking_of(worst_case, operand, is_ordered=has_company)):
        return ranking
    value, bound = result.traced.value, worst_case.error_of_result(operand, format_for(result.dtype))
    bound = np.where(np.isnan(value) | np.isnan(bound), np.inf, bound + _FLUSHED_IN_ANY_ORDER * is_float(result.dtype))
    return Expected.of(np.atleast_1d(value), np.atleast_1d(bound), is_whole=not is_float(result.dtype))
