"""The verdict on a kernel's outputs for one set of inputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import FLOAT32, Array, Format, format_of
from tilefuzz.core.precision import Precision
from tilefuzz.core.signature import Conventions, Op
from tilefuzz.oracles import attention, rows
from tilefuzz.oracles.arithmetic import WEAK, Arithmetic
from tilefuzz.oracles.compare import Mismatch, compare, error_ratio
from tilefuzz.oracles.expected import Expected

_ORACLES: dict[str, Callable[[Inputs, Arithmetic, Conventions], dict[str, Expected]]] = {
    "paged_attention": attention.paged,
    "paged_mla": attention.paged_mla,
    "attention": attention.dense,
    "softmax": rows.softmax,
}


@dataclass
class Judge:
    op: Op
    inputs: Inputs
    optional: Collection[str]
    precision: Precision
    conventions: Conventions
    closest: float = 0.0  # the largest error over bound among the outputs that passed

    def _expect(self, precision: Precision) -> dict[str, Expected]:
        arithmetic = Arithmetic.of(precision, self.op.input_format(self.inputs))
        with np.errstate(all="ignore"):
            outputs = _ORACLES[self.op.name](self.inputs, arithmetic, self.conventions)
            return {name: outputs[name].rounded_to(self._format(name)) for name in self._specs}

    @cached_property
    def _specs(self) -> dict[str, tuple[tuple[int, ...], np.dtype[np.generic]]]:
        return self.op.output_specs(self.inputs, self.optional)

    def _format(self, name: str) -> Format:
        # A float32 result may have been rounded to the input dtype on the way, so it gets the same room.
        return format_of(self._specs[name][1])

    @cached_property
    def expected(self) -> dict[str, Expected]:
        return self._expect(self.precision)

    @property
    def vacuous(self) -> bool:
        return self.expected["out"].is_vacuous(self._format("out"))

    def misshapen(self, name: str, got: Array) -> str | None:
        """What is wrong with the shape or dtype of an output, if anything."""
        shape, dtype = self._specs[name]
        if got.shape != shape:
            axes = " ".join(self.op.axes(name, self.optional))
            return f"{name} has shape {got.shape}, expected {shape} [{axes}]"
        if got.dtype not in (dtype, FLOAT32.dtype):
            allowed = " or ".join(dict.fromkeys([str(dtype), FLOAT32.name]))
            return f"{name} has dtype {got.dtype}, expected {allowed}"
        return None

    def mismatch(self, name: str, got: Array) -> Mismatch | None:
        ratio = error_ratio(got, self.expected[name], format_of(got.dtype))
        found = compare(name, self.op.axes(name, self.optional), got, self.expected[name], ratio)
        if found is None:
            self.closest = max(self.closest, float(ratio.max(initial=0.0)))
        return found

    def weaker_arithmetic_explains(self, name: str, got: Array, mismatch: Mismatch) -> bool:
        if mismatch.non_finite:
            return False
        for precision in WEAK:
            weak = self._expect(precision)[name]
            # An overflow would have shown as a non-finite result, so it excuses nothing here.
            weak.bound = np.where(weak.bound == np.inf, self.expected[name].bound, weak.bound)
            if (error_ratio(got, weak, format_of(got.dtype)) <= 1).all():
                return True
        return False
