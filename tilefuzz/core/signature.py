"""The signature of an operation: its arguments, their axes, and the fields of its cases."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import Field
from tilefuzz.core.formats import FLOAT32, Array, Format, format_of
from tilefuzz.core.rules import Rule

Conventions = Mapping[str, str]


@dataclass(frozen=True)
class Argument:
    name: str
    axes: str = ""  # names separated by spaces; a scalar has none
    optional: bool = False
    integer: bool = False
    # For an optional argument, the value that changes nothing. It lets a case run on a more able target.
    neutral: Callable[[Inputs], Any] = lambda inputs: None
    needs: str | None = None  # another optional argument


@dataclass(frozen=True)
class Output:
    """The result, named "out", or an optional float32 buffer that the kernel fills."""

    name: str
    axes: str


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str
    about: str
    arguments: tuple[Argument, ...]  # the first one's dtype is "the input dtype"
    outputs: tuple[Output, ...]
    fields: tuple[Field, ...]
    # The cost of a case, roughly in array elements touched. Generation keeps it within a budget.
    work: Callable[[Mapping[str, Any]], float]
    rules: tuple[Rule, ...] = ()
    # Points on which correct kernels differ, each with its default first.
    conventions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For each argument that has dead memory, a mask of it over the argument's leading axes.
    dead: Callable[[Inputs], dict[str, Array]] = lambda inputs: {}
    # Given a case and a changed copy, makes up for the change with padding, so that shapes stay as they were.
    keep_shapes: Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]] = lambda case, new: dict(new)
    # Default domains that an optional argument widens: (argument, field, added values).
    widens: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()

    @property
    def optional(self) -> tuple[str, ...]:
        names = [each.name for each in self.arguments if each.optional]
        return (*names, *(each.name for each in self.outputs[1:]))

    def axes(self, name: str, optional: Collection[str]) -> list[str]:
        """The axes of an argument or output. "seq|token" is "token" in a call with `q_lens`."""
        tensors: list[Argument | Output] = [*self.arguments, *self.outputs]
        written = next(each.axes for each in tensors if each.name == name)
        return [axis.split("|")[-1 if "q_lens" in optional else 0] for axis in written.split()]

    def input_format(self, inputs: Inputs) -> Format:
        return format_of(inputs[self.arguments[0].name].dtype)

    def output_specs(
        self, inputs: Inputs, optional: Collection[str]
    ) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and dtype of the buffer for each output. Refuses inputs whose axes disagree."""
        sizes: dict[str, int] = {}
        for argument in self.arguments:
            if argument.axes and argument.name in inputs:
                axes, shape = self.axes(argument.name, optional), inputs[argument.name].shape
                if len(axes) != len(shape) or any(
                    sizes.setdefault(axis, size) != size for axis, size in zip(axes, shape, strict=True)
                ):
                    wanted = " ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
                    raise UsageError(f"{argument.name} has shape {shape}, but its axes are [{wanted}].")
        return {
            output.name: (
                tuple(sizes[axis] for axis in self.axes(output.name, optional)),
                self.input_format(inputs).dtype if output.name == "out" else FLOAT32.dtype,
            )
            for output in self.outputs
            if output.name == "out" or output.name in optional
        }

    def resolve_conventions(self, pinned: Conventions | None) -> dict[str, str]:
        for name, value in (pinned or {}).items():
            if name not in self.conventions:
                raise unknown(f"{self.name} convention", name, self.conventions)
            if value not in self.conventions[name]:
                raise unknown(f"value of the convention {name}", value, self.conventions[name])
        return {name: values[0] for name, values in self.conventions.items()} | dict(pinned or {})
