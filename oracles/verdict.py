"""The verdict on each of a kernel's outputs, for one set of inputs."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.element_counts import ElementCounts
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import FLOAT32, FORMATS, Array, Format, decoded, stored_name
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.answers import Answers, compute_answers
from tilefuzz.oracles.bounds.arithmetic import WEAK
from tilefuzz.oracles.compare import describe_mismatch, error_ratio
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.selection import Selection

_PLAIN_AXIS = re.compile(r"[A-Za-z_]\w*|\w+\*\w+")


@dataclass(frozen=True)
class Verdict:
    """What the oracle says of one output.

    Attributes:
        failure: what is wrong with it, if anything.
        closest: if it passed, its largest error as a share of the bound.
        elements: if it passed, how much of it was really judged.
    """

    failure: Failure | None = None
    closest: float = 0.0
    elements: ElementCounts = ElementCounts()  # noqa: RUF009

    @property
    def kind(self) -> Kind | None:
        """The kind of failure, for a caller that cannot try other values. It takes a gross error for a logic bug."""
        if self.failure and self.failure.kind is Kind.PRECISION and self.failure.is_gross:
            return Kind.WRONG_VALUE
        return self.failure.kind if self.failure else None


class Judge:
    """Knows what is right for one set of inputs. Creating it runs the oracle.

    Attributes:
        answers: what is right for each output, without room for rounding, which depends on the dtype it comes in.
        buffers: the shape and the usual dtype of each output.
    """

    def __init__(
        self, op: Op, inputs: Inputs, optional: Collection[str], precision: Precision, conventions: Conventions
    ) -> None:
        """Raises UsageError if the inputs make no sense, and Unsupported if a user's reference refuses them."""
        self.op, self.inputs, self.optional = op, inputs, optional
        self._oracle_inputs = inputs
        self.precision, self.conventions = precision, conventions
        op.axis_sizes(inputs, optional)
        self.answers = self._for_any_choice = compute_answers(op, inputs, precision, conventions)
        self._outputs: Mapping[str, Array] = {}  # that were last judged
        self.buffers = op.buffers(inputs, optional, {name: answer.shape for name, answer in self.answers.items()})
        self._weak_answers: dict[Precision, Answers] = {}
        self._with_rounding: dict[tuple[str, str], Expected] = {}

    def under(self, precision: Precision) -> "Judge":
        """Returns a judge of the same inputs for a kernel with other arithmetic."""
        return Judge(self.op, self.inputs, self.optional, precision, self.conventions)

    def verdicts(self, outputs: Mapping[str, Array]) -> dict[str, Verdict]:
        """Judges every output. From then on, `answers` are those that go with these."""
        with np.errstate(all="ignore"):
            self._outputs = outputs
            if any(isinstance(answer, Expected) and answer.given for answer in self._for_any_choice.values()):
                self.answers, self._with_rounding = self._for_the_choices(self._for_any_choice), {}
            return {name: self._verdict(name, got) for name, got in outputs.items()}

    def _for_the_choices(self, answers: Answers) -> Answers:
        """Returns the answers that go with what the kernel chose in its other outputs."""
        chosen = dict(answers)
        for name, answer in answers.items():
            if isinstance(answer, Expected) and answer.given:
                other, answer_for = answer.given
                if other in self._outputs and not self.shape_problem(other, self._outputs[other]):
                    chosen[name] = answer_for(self._outputs[other])
        return chosen

    def _verdict(self, name: str, got: Array) -> Verdict:
        if problem := self.shape_problem(name, got):
            return Verdict(Failure(Kind.WRONG_SHAPE, output=name, cause=problem))
        answer, got = self.answers[name], self._numbers(name, got)
        if isinstance(answer, Selection):
            if (failure := answer.mismatch(name, self.axes(name), got)) is None:
                return Verdict(elements=self.count_elements(name, got))
        else:
            expected, ratio = self._error_ratio(name, got)
            if (closest := float(ratio.max(initial=0.0))) <= 1:
                return Verdict(closest=closest, elements=self.count_elements(name, got))
            failure = describe_mismatch(name, self.axes(name), got, expected, ratio)
        if not failure.non_finite and any(self._passes_under(weak, name, got) for weak in WEAK):
            failure = replace(failure, kind=Kind.PRECISION)
        return Verdict(failure)

    def position(self, name: str, index: tuple[int, ...]) -> tuple[int, ...]:
        """Returns where an element of an output lies in its answer, and in what `ratio` and `errors` return."""
        return index

    def _numbers(self, name: str, got: Array) -> Array:
        """Widens an output of integers in uint8, which would otherwise be read as HiFloat8."""
        return got.astype(np.int16) if got.dtype == np.uint8 and self.op.tensors[name].is_integer else got

    def axes(self, name: str) -> list[str]:
        """Returns a label for each axis of an output. One whose size is a number or a formula gets its position."""
        axes = self.op.axes(name, self.optional)
        return [axis if _PLAIN_AXIS.fullmatch(axis) else f"axis{position}" for position, axis in enumerate(axes)]

    def shape_problem(self, name: str, got: Array) -> str | None:
        """Says what is wrong with the shape or dtype of an output, if anything."""
        shape, usual_dtype = self.buffers[name]
        if got.shape != shape:
            return f"{name} has shape {got.shape}, expected {shape} [{' '.join(self.op.axes(name, self.optional))}]"
        if got.dtype != usual_dtype:
            allowed = self.op.output_dtypes(name, self.inputs)
            if stored_name(got.dtype) not in allowed:
                return f"{name} has dtype {got.dtype}, expected {' or '.join(allowed)}"
        return None

    def result_format(self, name: str, dtype: np.dtype[np.generic]) -> Format:
        """Returns the format whose rounding an output of this dtype is allowed.

        A float32 result may have been rounded to the input dtype on the way, so it gets the same room.
        """
        if self.op.tensors[name].is_integer:
            return FLOAT32
        usual, given = (FORMATS.get(stored_name(held), FLOAT32) for held in (self.buffers[name][1], dtype))
        return given if given.bits < usual.bits else usual

    def ratio(self, name: str, got: Array) -> Array | None:
        """Returns each element's error over its bound, or None for a selection."""
        with np.errstate(all="ignore"):
            return (
                self._error_ratio(name, self._numbers(name, got))[1]
                if isinstance(self.answers[name], Expected)
                else None
            )

    def errors(self, name: str, got: Array) -> tuple[Array, Array]:
        """Returns each element's error, with its sign, and its bound. The output must not be a selection."""
        got = self._numbers(name, got)
        with np.errstate(all="ignore"):
            expected, ratio = self._error_ratio(name, got)
            errors = decoded(got) - expected.value
            # An element may have passed for matching another right answer.
            return np.where(ratio <= 1, np.clip(errors, -expected.bound, expected.bound), errors), expected.bound

    def count_elements(self, name: str, got: Array | None = None) -> ElementCounts:
        """Counts the elements of an output that no bound decides, and the overflows in a result that passed."""
        answer, dtype = self.answers[name], self.buffers[name][1]
        if isinstance(answer, Selection):
            return ElementCounts(math.prod(answer.shape), answer.count_undecided())
        overflowed = 0
        if got is not None and not (is_finite := np.isfinite(got)).all():
            overflowed = int(np.count_nonzero(~is_finite & np.isfinite(answer.value) & (answer.bound < np.inf)))
        is_undecided = answer.undecided(self.result_format(name, dtype))
        statistical = 0 if answer.is_statistical is None else np.count_nonzero(answer.is_statistical & ~is_undecided)
        return ElementCounts(answer.value.size, int(np.count_nonzero(is_undecided)), overflowed, int(statistical))

    def share_that_zeros_pass(self, name: str) -> float:
        """Returns the share of an output's nonzero elements at which 0 would be accepted, or 1 if there are none."""
        answer = self.answers[name]
        if isinstance(answer, Selection):
            return 0.0
        format = self.result_format(name, self.buffers[name][1])
        with np.errstate(all="ignore"):
            ratio = error_ratio(np.zeros(answer.shape), answer.rounded_to(format), format, "either")
            nonzero = np.abs(answer.value) > 2 * format.underflow
        return float((ratio[nonzero] <= 1).mean()) if nonzero.any() else 1.0

    @property
    def float8_overflow(self) -> str:
        return self.conventions.get("float8_overflow", "either")

    def _error_ratio(self, name: str, got: Array) -> tuple[Expected, Array]:
        """Returns the answer with room for rounding to the dtype of `got`, and each element's error over its bound."""
        answer, format = self.answers[name], self.result_format(name, got.dtype)
        assert isinstance(answer, Expected)
        if (expected := self._with_rounding.get((name, format.name))) is None:
            expected = self._with_rounding[name, format.name] = answer.rounded_to(format)
        return expected, error_ratio(got, expected, format, self.float8_overflow)

    def _passes_under(self, precision: Precision, name: str, got: Array) -> bool:
        if precision not in self._weak_answers:
            try:
                self._weak_answers[precision] = compute_answers(
                    self.op, self._oracle_inputs, precision, self.conventions
                )
            except Unsupported:  # such arithmetic could change an index, after which there is no bound
                self._weak_answers[precision] = self.answers
        weak, declared = self._for_the_choices(self._weak_answers[precision])[name], self.answers[name]
        if isinstance(weak, Selection):
            return weak.mismatch(name, self.axes(name), got) is None
        assert isinstance(declared, Expected)
        format = self.result_format(name, got.dtype)
        expected = _without_overflows(weak, declared).rounded_to(format)
        return bool(error_ratio(got, expected, format, self.float8_overflow).max(initial=0.0) <= 1)


def _without_overflows(weak: Expected, declared: Expected) -> Expected:
    """Returns the weak answer with the declared bound wherever weak arithmetic would overflow.

    An overflow would have shown as a non-finite result, so it excuses no finite error.
    """
    bound = np.where(weak.bound == np.inf, declared.bound, weak.bound)
    under = None if weak.under is None else np.minimum(weak.under, bound)
    others = [_without_overflows(other, declared) for other in weak.others]
    return replace(weak, bound=bound, under=under, others=others)
