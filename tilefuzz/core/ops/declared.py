"""Builds an op from a declaration, as `@tilefuzz.op` and `@tilefuzz.custom_op` do."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tilefuzz.core.axes import axis_names
from tilefuzz.core.constraints import Constraint, Fits, LengthsFit, SumsTo
from tilefuzz.core.declaration import Declaration, Definition, Described
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.field import Field, Role, size
from tilefuzz.core.formats import FLOAT8S, INT8, WIDE_FLOATS
from tilefuzz.core.op import EXAMPLE, Fields, Op
from tilefuzz.core.ops.common import DTYPE, POISON, SEED, STRIDES, values
from tilefuzz.core.ops.declared_axes import large_indices, separable
from tilefuzz.core.tensor import BlockTable, Lengths, Offsets, Tensor
from tilefuzz.core.tensor_spec import Argument, ScalarSpec, TensorSpec

RECIPES = (
    "ones", "normal", "integers", "positive", "spike", "negative", "offset", "rising", "falling", "flat", "sparse",
    "small", "peaked", "huge", "tiny", "wild", "last",
)  # fmt: skip
COMMON_FIELDS = ("dtype", "values", "seed", "strides", "poison", "cotangent", "cotangent_strides")


class OpRef(str):
    """The name of a declared op, which also leads to the op.

    A case names its op by a string, and two files, or two versions of one, may use the same name for different ops.
    """

    op: Op


def declared_op(declaration: Declaration, definition: Definition | None = None) -> Op:
    """Builds the op that a declaration describes. Without its `definition`, it can be sampled but not judged."""

    def cost(case: Fields) -> float:
        terms = declaration.cost
        return sum(factor * math.prod(case[key] ** power for key, power in powers.items()) for factor, powers in terms)

    name = OpRef(declaration.name)
    # A result without axes is judged, and held, as one of a single element.
    outputs = (TensorSpec(key, tensor.axes or "1", dtype=tensor.held_as) for key, tensor in declaration.results.items())
    fields = _fields(declaration)
    growths = large_indices(declaration, {field.name: field for field in fields})
    name.op = Op(
        name=name,
        about=declaration.about,
        family="declared",
        arguments=tuple(_argument(key, described) for key, described in declaration.arguments.items()),
        outputs=tuple(outputs),
        fields=fields,
        constraints=(*_constraints(declaration), *growths),
        separable=separable(declaration),
        cost=cost,
        input=declaration.input,
        presets={} if declaration.example is None else {EXAMPLE: declaration.example},
        rebuilds_inputs=not (declaration.recipes or declaration.has_dead_memory),
        declaration=declaration,
    ).with_definition(definition)
    return name.op


def lengths_field(name: str, tensor: Tensor) -> str:
    """Returns the name of the field that holds the lengths behind `Offsets` or `Lengths`."""
    return f"{name}_lengths" if isinstance(tensor, Offsets) else name


def _argument(name: str, described: Described) -> Argument:
    if not isinstance(described, Tensor):
        return ScalarSpec(name, kind="any")
    formats = (INT8.name, "int16", "int32", "int64") if described.dtype == INT8.name else (*WIDE_FLOATS, *FLOAT8S)
    own_format = () if described.is_whole or described.dtype in (None, *formats) else (str(described.dtype),)
    return TensorSpec(name, described.axes, dtype=described.held_as, formats=(*formats, *own_format))


def _fields(declaration: Declaration) -> tuple[Field, ...]:
    """Returns a field for each axis, each list of lengths and each scalar, and those that every op has."""
    sizes, fixed_dtype = declaration.sizes, declaration.tensors[declaration.input].held_as
    scalars = {name: domain for name, domain in declaration.arguments.items() if isinstance(domain, Domain)}
    lengths = list(_length_fields(declaration))
    for name in {*sizes, *scalars, *(field.name for field in lengths)} & {*COMMON_FIELDS[:5]}:
        raise UsageError(f"every op has a field named {name}, so give that axis or scalar another name.")
    for name in {field.name for field in lengths} & {*sizes, *scalars}:
        raise UsageError(f"{name} is the field of some lengths, so give that axis or scalar another name.")
    every_field = [
        replace(DTYPE, default=Domain((fixed_dtype,))) if fixed_dtype else replace(DTYPE, opt_in=FLOAT8S),
        *(_axis_field(declaration, name) for name in sizes),
        *lengths,
        *(scalar_field(name, domain) for name, domain in scalars.items() if name not in sizes),
        STRIDES,
        values(declaration.recipes or RECIPES),
        *([POISON] if declaration.has_dead_memory else []),
        SEED,
    ]
    fields = {field.name: field for field in every_field}
    scalars_that_are_sizes = {name: scalars[name] for name in sizes if name in scalars}
    for name, given in (scalars_that_are_sizes | dict(declaration.where)).items():
        field, domain = fields[name], fields[name].domain(given)
        # The op limits its other fields for all its kernels. Which strides work depends on the kernel alone, and an
        # example only gives defaults.
        is_open = field is STRIDES or declaration.example is not None
        valid = (*field.default.named, *field.opt_in) if is_open else ()
        fields[name] = replace(field, default=domain, opt_in=tuple(value for value in valid if value not in domain))
    return tuple(fields.values())


def _axis_field(declaration: Declaration, name: str) -> Field:
    """Returns the field for an axis. Kernels tile their last axes, so those are drawn larger than a leading batch."""
    from_end, from_start = [], []
    for tensor in declaration.tensors.values():
        axes = tensor.axes.split()
        for position, axis in enumerate(axes):
            if name in axis_names(axis):
                from_end.append(len(axes) - 1 - position)
                from_start.append(position)
    usual = _ragged_axes(declaration).get(name)
    if usual is None and min(from_end, default=0) == 0:
        return size(name, "an axis", 262_144, usual=72, popular=(64, 128, 768, 1024, 4096), opt_in=(0,), headline=True)
    if usual is None:
        usual = 24 if min(from_end) == 1 else 8 if max(from_start) > 0 else 4
    return size(name, "an axis", 70_000, usual=usual, popular=(8, 16, 32, 128), opt_in=(0,), headline=True)


def _ragged_axes(declaration: Declaration) -> dict[str, int]:
    """Returns the usual sizes of the axes that offsets, lengths and tables give a meaning to."""
    usual: dict[str, int] = {}
    for tensor in declaration.tensors.values():
        if isinstance(tensor, Offsets):
            usual |= {tensor.count: 4, tensor.total: 96}
        elif isinstance(tensor, Lengths):
            usual |= {tensor.axes: 4}
        elif isinstance(tensor, BlockTable):
            usual |= {tensor.axes.split()[1]: 8, str(tensor.below): 48, tensor.page_size: 16}
    return usual


def _length_fields(declaration: Declaration) -> Iterator[Field]:
    tensors = declaration.tensors
    tables = [tensor for tensor in tensors.values() if isinstance(tensor, BlockTable)]
    for table in tables:
        if not isinstance(lengths := tensors.get(table.lengths), Lengths) or lengths.axes != table.axes.split()[0]:
            raise UsageError(f"{table} needs an argument {table.lengths} that is the Lengths of its rows.")
    if len({tensor.axes for tensor in tensors.values() if isinstance(tensor, Lengths)}) > 1:
        raise UsageError("all its Lengths must have the same axis.")
    for name, tensor in tensors.items():
        about: dict[str, object] = {"role": Role.ARRANGEMENT, "opt_in": (0,), "headline": True}
        if isinstance(tensor, Offsets):
            about |= {"per": tensor.count, "within": tensor.total}
        elif isinstance(tensor, Lengths):
            page_sizes = (table.page_size for table in tables if table.lengths == name)
            about |= {"per": tensor.axes, "tile": next(filter(str.isidentifier, page_sizes), None)}
        else:
            continue
        yield size(lengths_field(name, tensor), "the length of each sequence", 2**21, usual=64, **about)  # type: ignore[arg-type]


def _constraints(declaration: Declaration) -> Iterator[Constraint]:
    for formula in declaration.formulas:
        if "-" in formula or "//" in formula:
            yield Fits("1", formula, f"the axis {formula} may not be negative", is_a_wish=True)
    for small, large in declaration.limits:
        yield Fits(small, large, f"{small} may not exceed {large}")
    for name, tensor in declaration.tensors.items():
        if tensor.unique:
            yield Fits(tensor.axes.split()[-1], str(tensor.below), f"the indices in {name} are distinct")
        if isinstance(tensor, Offsets):
            yield SumsTo(lengths_field(name, tensor), tensor.total, f"the lengths in {name} add up to {tensor.total}")
        elif isinstance(tensor, Lengths):
            yield LengthsFit(name, str(tensor.high), f"{name} may not exceed {tensor.high}")
        elif isinstance(tensor, BlockTable):
            room = f"({tensor.axes.split()[1]})*({tensor.page_size})"
            yield LengthsFit(tensor.lengths, room, f"{tensor.lengths} may not exceed the slots of {name}")


def scalar_field(name: str, domain: Domain) -> Field:
    return Field(name=name, about="a scalar", default=domain, role=Role.SETTING, type="scalar", usual=16, feature=True)
