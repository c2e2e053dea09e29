"""An operation: its tensors, the fields of its cases, and the constraints between them.

Built-in ops and users' ops are both instances of `Op`, and the engine treats them alike.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import Constraint
from tilefuzz.core.declaration import Declaration, Definition, Differentiation
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import Field, Purpose
from tilefuzz.core.formats import FLOAT32, FORMATS, Array, Format, numpy_dtype, stored_name
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.separable import Separable
from tilefuzz.core.tensor_spec import Argument, TensorSpec

Conventions = Mapping[str, str]
Fields = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
# The shape and dtype of a buffer for each output.
Buffers = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
# The preset with the sizes of the example that an op was inferred from.
EXAMPLE = "example"


@dataclass(frozen=True)
class Paging:
    """The arguments of an op that reads caches through a block table. A cache's first axes are page and slot."""

    table: str
    lengths: str
    caches: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Op:
    """What every part of tilefuzz knows about an operation.

    Attributes:
        family: the module in `strategies.ops` that makes its inputs, and the one in `oracles.ops` that judges it.
        cost: the cost of a case, roughly in array elements touched. Sampling keeps it within a `Budget`.
        input: the argument whose dtype is "the input dtype", if not the first.
        uses_matrix_unit: whether a device's matrix unit may round its operands, which widens its bounds there.
        sizes: returns the sizes of axes that follow from the inputs' values or from other axes. It raises UsageError
            for inputs that make no sense.
        conventions: points on which correct kernels differ, each with its default first.
        dead: returns a mask over the leading axes of each argument that has dead memory.
        keep_shapes: given a case and a changed copy, adds the padding that keeps the tensors' shapes as they were.
        focus: given a case and an index into an output, returns changes that keep little but that element's inputs.
        sequence_of: given a case and an index into an output, returns the sequence that the element belongs to.
        widens: default domains that an optional argument widens, as (argument, field, added values).
        separable: how a large case is judged on a sample, if it can be.
        presets: named cases. `export` writes them, and a run tries those that it can afford.
        rebuilds_inputs: whether every release makes the same inputs from a case. If not, findings store them.
        declaration: the data that it was built from, if any.
        definition: the code that goes with `declaration`. Only the process that imported it has it.
        forward: for an op of gradients, the op that they are of.
        gradients: for such an op, which they are.
    """

    name: str
    about: str
    family: str
    arguments: tuple[Argument, ...]
    outputs: tuple[TensorSpec, ...]
    fields: tuple[Field, ...]
    cost: Callable[[Fields], float]
    input: str = ""
    uses_matrix_unit: bool = False
    sizes: Callable[[Inputs], dict[str, int]] = lambda inputs: {}
    constraints: tuple[Constraint, ...] = ()
    conventions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    dead: Callable[[Inputs], dict[str, Array]] = lambda inputs: {}
    paging: Paging | None = None
    keep_shapes: Callable[[Fields, Fields], dict[str, Any]] = lambda case, changed: dict(changed)
    focus: Callable[[Fields, tuple[int, ...]], Iterable[dict[str, Any]]] = lambda case, index: ()
    sequence_of: Callable[[Fields, tuple[int, ...]], int] = lambda case, index: index[0]
    widens: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()
    separable: Separable | None = None
    presets: Mapping[str, Fields] = field(default_factory=dict)
    rebuilds_inputs: bool = True
    declaration: Declaration | None = None
    definition: Definition | None = None
    forward: "Op | None" = None
    gradients: Differentiation | None = None

    def __post_init__(self) -> None:
        huge = [value for growth in self.large_indices for value in growth.strides]
        fields = (
            replace(own, opt_in=tuple(dict.fromkeys([*own.opt_in, *huge]))) if own.purpose is Purpose.STRIDES else own
            for own in self.fields
        )
        object.__setattr__(self, "fields", tuple(fields))

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The outputs that every kernel must give."""
        return tuple(output.name for output in self.outputs if not output.optional)

    @cached_property
    def optional(self) -> tuple[str, ...]:
        """The optional arguments and outputs."""
        return tuple(spec.name for spec in (*self.arguments, *self.outputs) if spec.optional)

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """The tensors among its arguments, and then its outputs."""
        return {spec.name: spec for spec in (*self.arguments, *self.outputs) if isinstance(spec, TensorSpec)}

    @cached_property
    def large_indices(self) -> tuple[LargeIndex, ...]:
        return tuple(constraint for constraint in self.constraints if isinstance(constraint, LargeIndex))

    def large_index(self, case: Fields) -> LargeIndex | None:
        """Returns how the tensors of a case grow, if it has huge ones."""
        return next((growth for growth in self.large_indices if case["strides"] in growth.strides), None)

    @cached_property
    def _by_purpose(self) -> dict[Purpose, Field]:
        return {field.purpose: field for field in self.fields if field.purpose}

    def field_for(self, purpose: Purpose) -> Field:
        """Returns the field that serves a purpose. Only an op with dead memory has one for poison."""
        return self._by_purpose[purpose]

    @property
    def input_name(self) -> str:
        return self.input or self.arguments[0].name

    def input_format(self, inputs: Inputs) -> Format:
        return FORMATS.get(stored_name(inputs[self.input_name].dtype), FLOAT32)

    def defined(self) -> Definition:
        """Returns the code of a declared op. Raises UsageError if this process has only its declaration."""
        if self.definition is None:
            raise UsageError(f"{self.name} is not a built-in op. Name a kernel of it with --target FILE.")
        return self.definition

    def with_definition(self, definition: Definition | None) -> "Op":
        """Returns a declared op with this code."""
        op = replace(self, definition=definition, forward=self.forward and self.forward.with_definition(definition))
        if not (self.declaration and self.declaration.has_dead_memory):
            return op
        return replace(op, dead=lambda inputs: op.defined().dead_memory(inputs, op.gradients))

    def with_result_dtype(self, dtype: str | None) -> "Op":
        """Returns the op with one dtype, or "input", required of each result that could otherwise have several."""

        def only(input_format: Format, inputs: Inputs) -> tuple[str, ...]:
            return (input_format.name if dtype == "input" else str(dtype),)

        is_forward_too = self.forward and self.gradients and self.gradients.with_forward
        names = {*(self.forward if self.forward and is_forward_too else self).results} - set(
            self.results_in_place(None)
        )
        return replace(self, outputs=tuple(
            replace(output, output_dtypes=only) if dtype and output.name in names and output.dtype is None else output
            for output in self.outputs
        ))  # fmt: skip

    def forms(self, name: str, optional: Collection[str]) -> list[list[str]]:
        """Returns the axes of a tensor in each of its forms, in a call that has these optional arguments."""
        spec = self.tensors[name]
        return spec.packed_forms if spec.packed_by in optional else spec.unpacked_forms

    def axes(self, name: str, optional: Collection[str], rank: int | None = None) -> list[str]:
        """Returns the axes of a tensor in the form that has this rank, or else in its first form."""
        forms = self.forms(name, optional)
        return list(next((form for form in forms if len(form) == rank), forms[0]))

    def named_axes(self, name: str, optional: Collection[str], rank: int | None = None) -> list[str]:
        """Returns `axes`, but for a cotangent those of its result, since its own may be mere labels."""
        if self.forward and self.gradients:
            for result, cotangent in self.gradients.cotangents.items():
                if cotangent == name:
                    return self.forward.axes(result, optional, rank)
        return self.axes(name, optional, rank)

    def output_names(self, optional: Collection[str]) -> list[str]:
        """Returns the outputs of a call that has these optional arguments and outputs."""
        return [output.name for output in self.outputs if not output.optional or output.name in optional]

    def output_dtypes(self, name: str, inputs: Inputs) -> tuple[str, ...]:
        return self.tensors[name].allowed_dtypes(self.input_format(inputs), inputs)

    def buffers(self, inputs: Inputs, optional: Collection[str], known_shapes: Shapes | None = None) -> Buffers:
        """Returns the shape and dtype of a buffer for each output of a call.

        A shape that is not among `known_shapes` must follow from the axes of the inputs.
        """
        buffers = {}
        for name in self.output_names(optional):
            shape = (known_shapes or {}).get(name)
            if shape is None:
                sizes = self.axis_sizes(inputs, optional)
                shape = tuple(sizes[axis] for axis in self.axes(name, optional))
            buffers[name] = shape, numpy_dtype(self.output_dtypes(name, inputs)[0])
        return buffers

    def with_neutral_arguments(self, inputs: Inputs, optional: Collection[str]) -> Inputs:
        """Returns the inputs with a value that changes nothing for each of these optional arguments that they lack."""
        lacking = [argument for argument in self.arguments if argument.name in optional and argument.name not in inputs]
        return inputs | {argument.name: argument.neutral(inputs) for argument in lacking}

    def results_in_place(self, inplace: str | Sequence[str] | None) -> dict[str, str]:
        """Returns {result: argument} for the results that a kernel leaves in its arguments.

        A result with an argument's name always is. Each other argument in `inplace` takes the first result that is left
        with its axes and dtype, if there is one.
        """
        held = {argument.name: argument for argument in self.arguments if isinstance(argument, TensorSpec)}
        holders = {name: name for name in self.results if name in held}
        for argument in map(held.get, [inplace] if isinstance(inplace, str) else inplace or ()):
            if argument is None or argument.optional or argument.name in holders.values():
                continue
            for name in self.results:
                fits = (self.tensors[name].axes, self.tensors[name].dtype) == (argument.axes or "1", argument.dtype)
                if fits and name not in holders:
                    holders[name] = argument.name
                    break
        return holders

    def are_related(self, first: str | None, second: str | None) -> bool:
        """Whether failures of these outputs may be one bug. None stands for a failure of the whole call.

        Two outputs are related only if one is a by-product of the other.
        """
        if first is None or second is None or first == second:
            return True
        return self.tensors[first].by_product_of == second or self.tensors[second].by_product_of == first

    def axis_sizes(self, inputs: Inputs, optional: Collection[str]) -> dict[str, int]:
        """Returns the size of each axis of the inputs. Raises UsageError if they disagree."""
        sizes: dict[str, int] = {}
        for argument in self.arguments:
            if not isinstance(argument, TensorSpec) or argument.name not in inputs:
                continue
            shape = inputs[argument.name].shape
            axes = self.axes(argument.name, optional, len(shape)) if argument.axes else []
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
        """Returns the value of every convention. Raises UsageError if a pinned one is unknown."""
        for name, value in (pinned or {}).items():
            if name not in self.conventions:
                raise unknown(f"{self.name} convention", name, self.conventions)
            if value not in self.conventions[name]:
                raise unknown(f"value of the convention {name}", value, self.conventions[name])
        return {name: values[0] for name, values in self.conventions.items()} | dict(pinned or {})


def is_same_op(first: Op, second: Op) -> bool:
    """Whether the cases of one op are cases of the other. A user's op may have been edited, or have a namesake."""
    first_arguments, second_arguments = ({argument.name for argument in op.arguments} for op in (first, second))
    return first.name == second.name and first_arguments == second_arguments


def need(holds: object, text: str) -> None:
    """Raises UsageError with this text unless a condition on the inputs holds. Users can supply their own inputs."""
    if not holds:
        raise UsageError(text)
