"""Builds an op from a declaration, as `@tilefuzz.op` and `@tilefuzz.custom_op` do."""

import math
from dataclasses import replace

from tilefuzz.core.declaration import Declaration, Definition
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.field import Field, Role, size
from tilefuzz.core.formats import FLOAT8S, INT8, WIDE_FLOATS
from tilefuzz.core.op import Fields, Op
from tilefuzz.core.ops.common import DTYPE, SEED, STRIDES, values
from tilefuzz.core.tensor import Tensor
from tilefuzz.core.tensor_spec import Argument, ScalarSpec, TensorSpec

RECIPES = (
    "ones", "normal", "integers", "positive", "spike", "negative", "offset", "rising", "falling", "flat", "sparse",
    "small", "peaked", "huge", "tiny", "wild",
)  # fmt: skip
_TAKEN = ("dtype", "values", "seed", "strides", "poison")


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
    name.op = Op(
        name=name,
        about=declaration.about,
        family="declared",
        arguments=tuple(_argument(key, described) for key, described in declaration.arguments.items()),
        outputs=tuple(TensorSpec(key, tensor.axes, dtype=tensor.dtype) for key, tensor in declaration.results.items()),
        fields=_fields(declaration),
        cost=cost,
        input=declaration.input,
        rebuilds_inputs=not declaration.recipes,
        declaration=declaration,
        definition=definition,
    )
    return name.op


def _argument(name: str, described: Tensor | Domain) -> Argument:
    if isinstance(described, Domain):
        return ScalarSpec(name, kind="any")
    formats = (INT8.name, "int16", "int32", "int64") if described.dtype == INT8.name else (*WIDE_FLOATS, *FLOAT8S)
    return TensorSpec(name, described.axes, dtype=described.dtype, formats=formats)


def _fields(declaration: Declaration) -> tuple[Field, ...]:
    """Returns a field for each axis and each scalar, and those that every op has."""
    sizes, fixed_dtype = declaration.sizes, declaration.tensors[declaration.input].dtype
    scalars = {name: domain for name, domain in declaration.arguments.items() if isinstance(domain, Domain)}
    for name in {*sizes, *scalars} & {*_TAKEN}:
        raise UsageError(f"every op has a field named {name}, so give that axis or scalar another name.")
    every_field = [
        replace(DTYPE, default=Domain((fixed_dtype,))) if fixed_dtype else replace(DTYPE, opt_in=FLOAT8S),
        *(_axis_field(declaration, name) for name in sizes),
        *(scalar_field(name, domain) for name, domain in scalars.items() if name not in sizes),
        STRIDES,
        values(declaration.recipes or RECIPES),
        SEED,
    ]
    fields = {field.name: field for field in every_field}
    scalars_that_are_sizes = {name: scalars[name] for name in sizes if name in scalars}
    for name, given in (scalars_that_are_sizes | dict(declaration.where)).items():
        field, domain = fields[name], fields[name].domain(given)
        # The op limits its other fields for all its kernels. Which strides work depends on the kernel alone.
        valid = (*field.default.named, *field.opt_in) if field is STRIDES else ()
        fields[name] = replace(field, default=domain, opt_in=tuple(value for value in valid if value not in domain))
    return tuple(fields.values())


def _axis_field(declaration: Declaration, name: str) -> Field:
    """Returns the field for an axis. Kernels tile their last axes, so those are drawn larger than a leading batch."""
    from_end, from_start = [], []
    for tensor in declaration.tensors.values():
        axes = tensor.axes.split()
        for position, axis in enumerate(axes):
            if name in Tensor(axis).names:
                from_end.append(len(axes) - 1 - position)
                from_start.append(position)
    if min(from_end, default=0) == 0:
        return size(name, "an axis", 262_144, usual=72, popular=(64, 128, 768, 1024, 4096), headline=True)
    if min(from_end) == 1:
        usual = 24
    elif max(from_start) > 0:
        usual = 8
    else:
        usual = 4
    return size(name, "an axis", 70_000, usual=usual, popular=(8, 16, 32, 128), headline=True)


def scalar_field(name: str, domain: Domain) -> Field:
    return Field(name=name, about="a scalar", default=domain, role=Role.SETTING, type="scalar", usual=16, feature=True)
