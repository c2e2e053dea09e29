"""The verdict on a kernel's outputs for one set of inputs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Definition
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import FLOAT32, FORMATS, Array, Format, stored_name
from tilefuzz.core.op import Conventions, Op, Shapes, Specs
from tilefuzz.core.ops import FAMILIES
from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.bounds.arithmetic import WEAK, Arithmetic
from tilefuzz.oracles.compare import Mismatch, compare, error_ratio
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.ops import attention, elementwise, matmul, rows
from tilefuzz.oracles.ops.nsa import stages, whole
from tilefuzz.oracles.selection import Selection

Answers = Mapping[str, Expected | Selection]

_ORACLES: dict[str, Callable[[Inputs, Arithmetic, Conventions], Answers]] = {
    "paged_attention": attention.paged,
    "paged_mla": attention.paged_mla,
    "attention": attention.dense,
    "grouped_matmul": matmul.grouped,
    "add_quant_gmm": matmul.add_quant,
    "softmax": rows.softmax,
    "log_softmax": rows.log_softmax,
    "rms_norm": rows.norm,
    "layer_norm": rows.norm,
    "topk": rows.topk,
    "slice_copy": rows.slice_copy,
    **{name: partial(elementwise.function, name) for name in (*BINARY, *UNARY)},
    "cast": elementwise.cast,
    "nsa_compress": stages.compress,
    "nsa_compress_mlp": stages.compress_mlp,
    "nsa_compressed_attention": stages.compressed_attention,
    "nsa_block_scores": stages.block_scores,
    "nsa_select": stages.select,
    "nsa_selected_attention": stages.selected_attention,
    "nsa_window_attention": stages.window_attention,
    "nsa_gate": stages.gate,
    "nsa_gate_simple": stages.gate,
    "nsa_combine": stages.combine,
    "nsa": whole.whole,
}
# The ops that have no use for a device's matrix unit.
_WITHOUT_PRODUCTS = {op.name for family in ("Rows", "Elementwise") for op in FAMILIES[family]} | {"nsa_select"}


@dataclass
class Judge:
    op: Op
    inputs: Inputs
    optional: Collection[str]
    precision: Precision
    conventions: Conventions
    definition: Definition | None = None  # of a user's op, if that is in another process
    closest: float = 0.0  # the largest error over bound among the outputs that passed
    _rounded: dict[tuple[str, str], Expected] = field(default_factory=dict, init=False)
    # Before Python 3.12, a cached_property would make every judge wait for one that another thread is preparing.
    _known: dict[Precision, Answers] = field(default_factory=dict, init=False)

    def _answers(self, precision: Precision) -> Answers:
        if (answers := self._known.get(precision)) is None:
            answers = self._known[precision] = self._compute(precision)
        return answers

    def _compute(self, precision: Precision) -> Answers:
        self.op.axis_sizes(self.inputs, self.optional)  # which refuses inputs that no oracle could make sense of
        if self.op.declaration:
            bounds = self.op.defined_by(self.definition).bounds(self.inputs, precision)
            return {
                name: Expected.of(*bounds[name], each.is_whole) for name, each in self.op.declaration.results.items()
            }
        arithmetic = Arithmetic.of(
            precision, self.op.input_format(self.inputs), matrix_unit=self.op.name not in _WITHOUT_PRODUCTS
        )
        with np.errstate(all="ignore"):
            return _ORACLES[self.op.name](self.inputs, arithmetic, self.conventions)

    @cached_property
    def shapes(self) -> Shapes | None:
        """Those of a user's op. Raises Unsupported if its reference refuses the inputs."""
        answers = self.answers if self.op.declaration else {}
        return {name: each.value.shape for name, each in answers.items() if isinstance(each, Expected)} or None

    @cached_property
    def specs(self) -> Specs:
        return self.op.output_specs(self.inputs, self.optional, self.shapes)

    @property
    def answers(self) -> Answers:
        """Without room for rounding the result, which depends on the dtype that it comes in."""
        return self._answers(self.precision)

    def prepare(self) -> None:
        """Does all that can be done without the kernel's outputs."""
        for name, (_, dtype) in self.specs.items():
            if isinstance(answer := self.answers[name], Expected):
                self._with_room(name, answer, self.result_format(name, dtype))

    def _with_room(self, name: str, answer: Expected, format: Format) -> Expected:
        with np.errstate(all="ignore"):
            if answer is not self.answers[name]:
                return answer.rounded_to(format)
            if (name, format.name) not in self._rounded:
                self._rounded[name, format.name] = answer.rounded_to(format)
        return self._rounded[name, format.name]

    def result_format(self, name: str, dtype: np.dtype[np.generic]) -> Format:
        # A float32 result may have been rounded to the input dtype on the way, so it gets the same room.
        formats = (FORMATS.get(stored_name(each), FLOAT32) for each in (self.specs[name][1], dtype))
        return min(formats, key=lambda format: format.bits)

    @property
    def vacuous(self) -> bool:
        name = self.op.results[0]
        answer = self.answers[name]
        return isinstance(answer, Expected) and answer.is_vacuous(self.result_format(name, self.specs[name][1]))

    @property
    def zeros_pass(self) -> float:
        """The share of the result's nonzero elements at which 0 would be accepted. 1 if there are none."""
        name = self.op.results[0]
        if isinstance(answer := self.answers[name], Selection):
            return 0.0
        format = self.result_format(name, self.specs[name][1])
        with np.errstate(all="ignore"):
            ratio = error_ratio(np.zeros(answer.value.shape), answer.rounded_to(format), format, "either")
            nonzero = np.abs(answer.value) > 2 * format.underflow
        return float((ratio[nonzero] <= 1).mean()) if nonzero.any() else 1.0

    def misshapen(self, name: str, got: Array) -> str | None:
        """What is wrong with the shape or dtype of an output, if anything."""
        shape, allowed = self.specs[name][0], self.op.output_dtypes(name, self.inputs)
        if got.shape != shape:
            axes = " ".join(self.op.axes(name, self.optional))
            return f"{name} has shape {got.shape}, expected {shape} [{axes}]"
        if stored_name(got.dtype) not in allowed:
            return f"{name} has dtype {got.dtype}, expected {' or '.join(allowed)}"
        return None

    def mismatch(self, name: str, got: Array) -> Mismatch | None:
        found, ratio = self._compare(name, got, self.answers[name])
        if found is None:
            self.closest = max(self.closest, ratio)
        return found

    def _compare(self, name: str, got: Array, answer: Expected | Selection) -> tuple[Mismatch | None, float]:
        axes = self.op.axes(name, self.optional)
        if isinstance(answer, Selection):
            return answer.mismatch(name, axes, got), 0.0
        with np.errstate(all="ignore"):
            expected, ratio = self._measure(name, got, answer)
            worst = float(ratio.max(initial=0.0))
            return compare(name, axes, got, expected, ratio) if worst > 1 else None, worst

    def _measure(self, name: str, got: Array, answer: Expected) -> tuple[Expected, Array]:
        format = self.result_format(name, got.dtype)
        expected = self._with_room(name, answer, format)
        return expected, error_ratio(got, expected, format, self.conventions.get("float8_overflow", "either"))

    def ratio(self, name: str, got: Array) -> Array | None:
        """Each element's error over its bound. A selection has none."""
        with np.errstate(all="ignore"):
            return self._measure(name, got, answer)[1] if isinstance(answer := self.answers[name], Expected) else None

    def kind_of(self, name: str, got: Array, mismatch: Mismatch) -> Kind:
        """For a result that is seen on these inputs only."""
        explained = not mismatch.is_gross and self.weaker_arithmetic_explains(name, got, mismatch)
        return Kind.PRECISION if explained else Kind.WRONG_VALUE

    def weaker_arithmetic_explains(self, name: str, got: Array, mismatch: Mismatch) -> bool:
        if mismatch.non_finite:
            return False
        for precision in WEAK:
            weak, declared = self._answers(precision)[name], self.answers[name]
            if isinstance(weak, Expected) and isinstance(declared, Expected):
                with np.errstate(all="ignore"):
                    if self._measure(name, got, _without_overflows(weak, declared))[1].max(initial=0.0) <= 1:
                        return True
            elif self._compare(name, got, weak)[0] is None:
                return True
        return False


def _without_overflows(weak: Expected, declared: Expected) -> Expected:
    """An overflow would have shown as a non-finite result, so it excuses nothing."""
    bound = np.where(weak.bound == np.inf, declared.bound, weak.bound)
    under = None if weak.under is None else np.minimum(weak.under, bound)
    return replace(weak, bound=bound, under=under, others=[_without_overflows(each, declared) for each in weak.others])
