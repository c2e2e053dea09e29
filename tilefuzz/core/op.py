"""The signature of an operation: its arguments, their axes, and the fields of its cases."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import Constraint
from tilefuzz.core.declaration import Declaration, Definition
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import Field
from tilefuzz.core.formats import BFLOAT16, FLOAT16, FLOAT32, WIDE_FLOATS, Array, Format, format_of, numpy_dtype
from tilefuzz.core.large_index import LargeIndex

Conventions = Mapping[str, str]
Fields = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
Specs = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
Dtypes = Callable[[Format, Inputs], tuple[str, ...]]


def indices(input: Format, inputs: Inputs) -> tuple[str, ...]:
    return ("int32", "int64", "int16", "uint32", "uint64", "uint16")


def only_float32(input: Format, inputs: Inputs) -> tuple[str, ...]:
    return (FLOAT32.name,)


def like_input(input: Format, inputs: Inputs) -> tuple[str, ...]:
    return (input.name, FLOAT32.name) if input.name in WIDE_FLOATS else (FLOAT32.name, FLOAT16.name, BFLOAT16.name)


@dataclass(frozen=True)
class Argument:
    name: str
    # Names separated by spaces; a scalar has none. " / " separates the forms of one whose rank varies.
    axes: str = ""
    about: str = ""
    optional: bool = False
    integer: bool = False
    # For an optional argument, the value that changes nothing. It lets a case run on a more able target.
    neutral: Callable[[Inputs], Any] = lambda inputs: None
    needs: str | None = None  # another optional argument


@dataclass(frozen=True)
class Output:
    """A result, which for a built-in op is named "out", or an optional buffer that the kernel fills."""

    name: str
    axes: str
    about: str = ""
    dtypes: Dtypes = like_input  # those that it may have; a buffer for it has the first


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str
    about: str
    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]
    fields: tuple[Field, ...]
    # The cost of a case, roughly in array elements touched. Generation keeps it within a budget.
    cost: Callable[[Fields], float]
    input: str = ""  # the argument whose dtype is "the input dtype", if not the first
    # The sizes of axes that follow from the inputs' values, or from other axes. May refuse the inputs.
    sizes: Callable[[Inputs], dict[str, int]] = lambda inputs: {}
    constraints: tuple[Constraint, ...] = ()
    # Points on which correct kernels differ, each with its default first.
    conventions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For each argument that has dead memory, a mask of it over the argument's leading axes.
    dead: Callable[[Inputs], dict[str, Array]] = lambda inputs: {}
    # Given a case and a changed copy, makes up for the change with padding, so that shapes stay as they were.
    keep_shapes: Callable[[Fields, Fields], dict[str, Any]] = lambda case, new: dict(new)
    # Given a case and an index into its result, changes that keep little but that element's inputs.
    focus: Callable[[Fields, tuple[int, ...]], Iterable[dict[str, Any]]] = lambda case, index: ()
    # Default domains that an optional argument widens: (argument, field, added values).
    widens: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()
    # Named configurations. `export` writes them, and a run tries those that are within its reach.
    presets: Mapping[str, Fields] = field(default_factory=dict)
    # Of a user's op. Only the process that imported its file has the definition.
    declaration: Declaration | None = None
    definition: Definition | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Between processes an op travels by name, since its functions cannot."""
        from tilefuzz.core.ops import find_op

        return find_op, (self.name,)

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The outputs that every kernel must give."""
        return tuple(each.name for each in (self.outputs if self.declaration else self.outputs[:1]))

    @cached_property
    def large_index(self) -> LargeIndex | None:
        return next((constraint for constraint in self.constraints if isinstance(constraint, LargeIndex)), None)

    @property
    def has_own_inputs(self) -> bool:
        """Whether it takes a user's code to make inputs from a case."""
        return bool(self.declaration and self.declaration.recipes)

    def defined_by(self, definition: Definition | None) -> Definition:
        if not (definition := definition or self.definition):
            raise UsageError(f"{self.name} is not a built-in op. Name a kernel of it with --target FILE.")
        return definition

    @cached_property
    def optional(self) -> tuple[str, ...]:
        names = [each.name for each in self.arguments if each.optional]
        return (*names, *(each.name for each in self.outputs[len(self.results) :]))

    @cached_property
    def _forms(self) -> dict[tuple[str, bool], list[list[str]]]:
        tensors: list[Argument | Output] = [*self.outputs, *self.arguments]
        return {
            (each.name, last): [[axis.split("|")[-last] for axis in form.split()] for form in each.axes.split(" / ")]
            for each in tensors
            for last in (False, True)
        }

    def forms(self, name: str, optional: Collection[str]) -> list[list[str]]:
        """The axes of an argument or output, in each of its forms. "seq|token" is "token" in a call with `q_lens`."""
        return self._forms[name, "q_lens" in optional]

    def axes(self, name: str, optional: Collection[str], rank: int | None = None) -> list[str]:
        forms = self.forms(name, optional)
        return list(next((form for form in forms if len(form) == rank), forms[0]))

    @property
    def input_name(self) -> str:
        return self.input or self.arguments[0].name

    def input_format(self, inputs: Inputs) -> Format:
        return format_of(inputs[self.input_name].dtype)

    def output_dtypes(self, name: str, inputs: Inputs) -> tuple[str, ...]:
        output = next(each for each in self.outputs if each.name == name)
        return tuple(dict.fromkeys(output.dtypes(self.input_format(inputs), inputs)))

    def output_specs(self, inputs: Inputs, optional: Collection[str], shapes: Shapes | None = None) -> Specs:
        """The shape and dtype of the buffer for each output. For a user's op, only its reference knows the `shapes`."""
        sizes = self.axis_sizes(inputs, optional)
        return {
            name: (
                shapes[name] if shapes else tuple(sizes[axis] for axis in self.axes(name, optional)),
                numpy_dtype(self.output_dtypes(name, inputs)[0]),
            )
            for name in (each.name for each in self.outputs)
            if name in self.results or name in optional
        }

    def axis_sizes(self, inputs: Inputs, optional: Collection[str]) -> dict[str, int]:
        """Refuses inputs whose axes disagree."""
        sizes: dict[str, int] = {}
        for argument in self.arguments:
            if argument.axes and argument.name in inputs:
                shape = inputs[argument.name].shape
                axes = self.axes(argument.name, optional, len(shape))
                if len(axes) != len(shape) or any(
                    sizes.setdefault(axis, size) != size for axis, size in zip(axes, shape, strict=True)
                ):
                    wanted = " ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
                    raise UsageError(f"{argument.name} has shape {shape}, but its axes are [{wanted}].")
        for axis, size in self.sizes(inputs).items():
            if sizes.setdefault(axis, size) != size:
                raise UsageError(f"the axis {axis} has size {sizes[axis]}, but the other inputs call for {size}.")
        return sizes

    def resolve_conventions(self, pinned: Conventions | None) -> dict[str, str]:
        for name, value in (pinned or {}).items():
            if name not in self.conventions:
                raise unknown(f"{self.name} convention", name, self.conventions)
            if value not in self.conventions[name]:
                raise unknown(f"value of the convention {name}", value, self.conventions[name])
        return {name: values[0] for name, values in self.conventions.items()} | dict(pinned or {})


def need(holds: object, text: str) -> None:
    """For inputs that somebody else made."""
    if not holds:
        raise UsageError(text)
