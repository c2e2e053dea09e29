"""The bound that holds however rounding falls: each step carries its operands' errors on at their worst."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array, Format
from tilefuzz.oracles.bounds.calculator import Calculator
from tilefuzz.oracles.bounds.interval import Bounded, Lineage
from tilefuzz.oracles.tracing.graph import Graph, Operand, Step
from tilefuzz.oracles.tracing.primitives import CAST

_NO_LINEAGE = Lineage()


class WorstCase:
    """The error of every element that some results depend on. Creating it checks the graph's assumptions.

    Attributes:
        needed: the numbers of the steps that the results depend on.
        kept_in: the format of each of them.
        errors: of each element, before it is rounded to that format.
    """

    def __init__(
        self, graph: Graph, calculator: Calculator, results: Sequence[Operand], stored: Collection[int]
    ) -> None:
        """`stored` has the steps that a kernel may round to the input dtype before it uses them."""
        self.graph, self.calculator = graph, calculator
        self.needed = graph.ancestors([*results, *(assumption.operand for assumption in graph.assumptions)])
        self.errors = np.zeros(graph.size)
        self.kept_in: dict[int, Format] = {}
        self._lineages: dict[int, Lineage] = {}
        for number in self.needed:
            step = graph.steps[number]
            result = self._computed(step) if step.primitive else self._given(step)
            self.errors[step.start : step.stop].reshape(step.shape)[...] = result.error
            self._lineages[number] = result.lineage
            is_stored = number in stored and calculator.storage.bits < step.kept_in.bits
            self.kept_in[number] = calculator.storage if is_stored else step.kept_in
        for operand, error in graph.assumptions:
            if self.read(operand).error.any():
                raise error

    def _given(self, step: Step) -> Bounded:
        value = self.graph.values[step.start : step.stop].reshape(step.shape)
        given = Bounded(
            value, np.asarray(step.error), Lineage(frozenset([(step.name, 0)])) if step.name else _NO_LINEAGE
        )
        return given.rounded_to(self.calculator.arithmetic.operands) if step.name and not step.is_certain else given

    def _computed(self, step: Step) -> Bounded:
        assert step.primitive is not None
        # Rounding to one format twice is no worse than once.
        allowed = step.kept_in if step.primitive is CAST else FLOAT32
        operands = [self.read(operand, allowed) for operand in step.operands]
        if step.is_whole and not any(operand.error.any() for operand in operands):
            return Bounded(np.zeros(()), np.zeros(()))
        result = step.primitive.bound(self.calculator, *operands)
        return replace(result, error=result.error + step.error) if isinstance(step.error, np.ndarray) else result

    def format_of(self, operand: Operand) -> Format:
        return min(
            (self.kept_in[source] for source in operand.sources), key=lambda format: format.bits, default=FLOAT32
        )

    def lineage_of(self, operand: Operand) -> Lineage:
        lineage = reduce(or_, {self._lineages[source] for source in operand.sources} or [_NO_LINEAGE])
        if operand.offset and len(lineage.inputs) == 1 and not lineage.is_computed:
            # The halves of a packed tensor, such as a gate and what it gates, count as two inputs.
            ((name, start),) = lineage.inputs
            lineage = replace(lineage, inputs=frozenset([(name, start + operand.offset)]))
        if lineage.is_computed and self.format_of(operand).bits <= self.calculator.storage.bits < FLOAT32.bits:
            return replace(lineage, is_computed=False)  # rounding it to the input dtype again would change nothing
        return lineage

    def read(self, operand: Operand, allowed: Format = FLOAT32) -> Bounded:
        """Returns elements as a kernel may hold them. Rounding to the format `allowed` is left out."""
        value, error = np.asarray(self.graph.values.take(operand.ids)), np.asarray(self.errors.take(operand.ids))
        bounded, format = Bounded(value, error, self.lineage_of(operand)), self.format_of(operand)
        return bounded if format is allowed else bounded.rounded_to(format)

    def error_of_result(self, operand: Operand, format: Format) -> Array:
        """Returns the error of a result, without that of rounding it to `format`."""
        kept_in = self.format_of(operand)
        return self.read(operand, kept_in if kept_in.bits >= format.bits else FLOAT32).error
