"""The signature that follows from a user's declaration."""

import json
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilefuzz.core.declaration import Declaration, Definition
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.field import Field, Role, size
from tilefuzz.core.formats import FLOAT8S, FLOAT32, FORMATS, WIDE_FLOATS
from tilefuzz.core.op import Argument, Dtypes, Fields, Op, Output, like_input
from tilefuzz.core.ops.common import DTYPE, SEED, STRIDES, values
from tilefuzz.core.tensor import Tensor

RECIPES = (
    "ones", "normal", "integers", "positive", "spike", "negative", "offset", "rising", "falling", "flat", "sparse",
    "small", "peaked", "huge", "tiny", "wild",
)  # fmt: skip
_TAKEN = ("dtype", "values", "seed", "strides", "poison")


class OpName(str):
    """The name of a user's op, which leads to the op. Two files, or two versions of one, may use the same name."""

    op: Op

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.op.declaration is not None
        return _name_from_text, (self.op.declaration.to_text(),)


@lru_cache(maxsize=256)
def _name_from_text(text: str) -> str:
    return op_of(Declaration.from_text(text)).name


def op_record(name: str) -> dict[str, Any]:
    """The keys with which a JSON record names its op."""
    declaration = name.op.declaration if isinstance(name, OpName) else None
    return {"op": name} | ({"declaration": json.loads(declaration.to_text())} if declaration else {})


def op_name_in(record: dict[str, Any]) -> str:
    return _name_from_text(json.dumps(record["declaration"])) if "declaration" in record else record["op"]


def op_of(declaration: Declaration, definition: Definition | None = None) -> Op:
    tensors, input, name = declaration.tensors, declaration.input, OpName(declaration.name)

    def work(case: Fields) -> float:
        terms = declaration.work
        return sum(factor * math.prod(case[key] ** power for key, power in powers.items()) for factor, powers in terms)

    name.op = Op(
        name=name, about=declaration.about, input=input, cost=work, declaration=declaration, definition=definition,
        arguments=tuple(
            Argument(key, tensors[key].axes, integer=tensors[key].dtype not in (None, *FORMATS))
            if key in tensors else Argument(key)
            for key in declaration.arguments
        ),
        outputs=tuple(Output(key, each.axes, dtypes=_dtypes(each)) for key, each in declaration.results.items()),
        fields=_fields(declaration, tensors[input].dtype),
    )  # fmt: skip
    return name.op


def _dtypes(result: Tensor) -> Dtypes:
    if result.dtype is None:
        return like_input
    allowed = [result.dtype]
    if result.dtype in ("int32", "int64"):
        allowed += ["int32", "int64"]
    if result.dtype in WIDE_FLOATS:
        allowed += [FLOAT32.name]
    return lambda input, inputs: tuple(allowed)


def _fields(declaration: Declaration, fixed_dtype: str | None) -> tuple[Field, ...]:
    sizes = declaration.sizes
    scalars = {name: each for name, each in declaration.arguments.items() if isinstance(each, Domain)}
    for name in {*sizes, *scalars} & {*_TAKEN}:
        raise UsageError(f"every op has a field named {name}, so give that axis or scalar another name.")
    every = [
        replace(DTYPE, default=Domain((fixed_dtype,))) if fixed_dtype else replace(DTYPE, opt_in=FLOAT8S),
        *(_axis(declaration, name) for name in sizes),
        *(scalar_field(name, domain) for name, domain in scalars.items() if name not in sizes),
        STRIDES, values(declaration.recipes or RECIPES), SEED,
    ]  # fmt: skip
    fields = {each.name: each for each in every}
    for name, given in ({name: scalars[name] for name in sizes if name in scalars} | dict(declaration.where)).items():
        field, domain = fields[name], fields[name].domain(given)
        others = tuple(each for each in (*field.default.named, *field.opt_in) if each not in domain)
        fields[name] = replace(field, default=domain, opt_in=others * (name == "strides"))
    return tuple(fields.values())


def _axis(declaration: Declaration, name: str) -> Field:
    """Kernels tile their last axes, so those are drawn larger. An axis that only ever comes first is a batch."""
    places = [
        (len(axes) - 1 - at, at)
        for axes in (each.axes.split() for each in declaration.tensors.values())
        for at, axis in enumerate(axes)
        if name in Tensor(axis).names
    ]
    from_end, from_start = min(places, default=(0, 0))[0], max((at for _, at in places), default=0)
    if from_end == 0:
        return size(name, "an axis", 262_144, usual=72, popular=(64, 128, 768, 1024, 4096), headline=True)
    usual = 24 if from_end == 1 else 8 if from_start else 4
    return size(name, "an axis", 70_000, usual=usual, popular=(8, 16, 32, 128), headline=True)


def scalar_field(name: str, domain: Domain) -> Field:
    return Field(name=name, about="a scalar", default=domain, role=Role.SETTING, type="scalar", usual=16, feature=True)


def is_same_op(a: Op, b: Op) -> bool:
    """Whether the cases of one are cases of the other. A user's op may have been edited, or have a namesake."""
    return a.name == b.name and set(a.arguments) == set(b.arguments)
