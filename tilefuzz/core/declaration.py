"""An op as data, which can be saved and sent, and its code, which stays in the process that declared it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tilefuzz.core.axes import axis_names, is_axis
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import E8M0, FORMATS, Array
from tilefuzz.core.precision import Precision
from tilefuzz.core.tensor import BlockTable, Lengths, Offsets, Size, Tensor

# A scalar is its domain.
Described = Tensor | Size | Domain
_KINDS = {kind.__name__: kind for kind in (Tensor, Offsets, Lengths, BlockTable)}


class Differentiation(NamedTuple):
    """The gradients that are wanted of an op.

    Attributes:
        cotangents: the argument that holds the cotangent of each result.
        inputs: the arguments whose gradients are results, as d_NAME.
        with_forward: whether the op's own results are judged too.
    """

    cotangents: Mapping[str, str]
    inputs: tuple[str, ...]
    with_forward: bool

    def forward_inputs(self, inputs: Inputs) -> Inputs:
        return {name: value for name, value in inputs.items() if name not in self.cotangents.values()}


class Definition(Protocol):
    """The code of a declared op. Its methods raise Unsupported for a case that the code refuses."""

    def inputs(self, case: Case) -> Inputs:
        """Returns the tensors of a case. It is called only if the declaration has `recipes`."""

    def answers(self, inputs: Inputs, precision: Precision, gradients: Differentiation | None) -> Mapping[str, Any]:
        """Returns what is right for each result, as the oracles have it."""

    def dead_memory(self, inputs: Inputs, gradients: Differentiation | None) -> dict[str, Array]:
        """Returns a mask for each input that has elements which the reference never reads."""

    def result_shapes(self, inputs: Inputs) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each result, for the cotangents."""

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        """Returns what the reference gives in the inputs' own dtypes. There is nothing for a custom oracle."""


@dataclass(frozen=True)
class Declaration:
    """An op as data.

    Attributes:
        where: default domains, where they are not the usual ones.
        recipes: all of them, if it takes the user's code to make inputs.
        results: one that has the name of an argument is that argument, updated in place.
        cost: the terms of `Op.cost`, each a factor and the powers of the sizes that multiply it.
        limits: pairs of axes, of which the first is never the larger.
        example: the sizes of the example that it was inferred from, if it was.
    """

    name: str
    about: str
    arguments: Mapping[str, Described]
    where: Mapping[str, Domain]
    recipes: tuple[str, ...] = ()
    results: Mapping[str, Tensor] = field(default_factory=dict)
    cost: tuple[tuple[float, Mapping[str, int]], ...] = ()
    limits: tuple[tuple[str, str], ...] = ()
    has_dead_memory: bool = False
    example: Mapping[str, int] | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.arguments.items() if isinstance(tensor, Tensor)}

    @property
    def input(self) -> str:
        """The tensor whose dtype is "the input dtype"."""
        if not (tensors := self.tensors):
            raise UsageError("it needs at least one tensor.")
        dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        return min(
            dtypes, key=lambda name: (dtypes[name] is not None, dtypes[name] not in FORMATS, dtypes[name] == E8M0.name)
        )

    @property
    def formulas(self) -> list[str]:
        """Every axis that an argument mentions."""
        of_sizes = [size.axis for size in self.arguments.values() if isinstance(size, Size)]
        return list(dict.fromkeys([*(axis for tensor in self.tensors.values() for axis in tensor.formulas), *of_sizes]))

    @property
    def sizes(self) -> list[str]:
        return list(dict.fromkeys(name for formula in self.formulas for name in axis_names(formula)))

    def to_text(self) -> str:
        record = {
            "name": self.name, "about": self.about, "recipes": self.recipes, "work": self.cost,
            "arguments": {name: _to_json(argument) for name, argument in self.arguments.items()},
            "where": {name: domain.to_json() for name, domain in self.where.items()},
            "results": {name: _to_json(tensor) for name, tensor in self.results.items()},
        }  # fmt: skip
        more = {"limits": self.limits or None, "has_dead_memory": self.has_dead_memory or None, "example": self.example}
        return json.dumps(record | {key: value for key, value in more.items() if value is not None})

    @staticmethod
    def from_text(text: str) -> "Declaration":
        """Reads what `to_text` wrote. Raises KeyError, TypeError or ValueError if the text is not a declaration."""
        record = json.loads(text)
        arguments = {name: _from_json(argument) for name, argument in record["arguments"].items()}
        results = {name: Tensor(**tensor) for name, tensor in record["results"].items()}
        if not results or not all(name.isidentifier() for name in (*arguments, *results)):  # they name files
            raise ValueError("an op needs results, and plain names for them and its arguments")
        limits, example = tuple((small, large) for small, large in record.get("limits", ())), record.get("example")
        if not all(is_axis(axis) for limit in limits for axis in limit):
            raise ValueError("a limit is a pair of axes")
        return Declaration(
            str(record["name"]), str(record["about"]), arguments,
            {name: Domain.from_json(domain) for name, domain in record["where"].items()},
            tuple(map(str, record["recipes"])), results,
            tuple((float(factor), dict(powers)) for factor, powers in record["work"]), limits,
            bool(record.get("has_dead_memory")), example and {name: int(size) for name, size in example.items()},
        )  # fmt: skip


def _to_json(argument: Described) -> dict[str, Any]:
    if isinstance(argument, Domain):
        return argument.to_json()
    if isinstance(argument, Size):
        return {"size": argument.axis}
    kind = {} if type(argument) is Tensor else {"kind": type(argument).__name__}
    return {"axes": argument.axes, **argument.options, **kind}


def _from_json(record: dict[str, Any]) -> Described:
    if "axes" in record:
        return _KINDS[record.pop("kind", "Tensor")](**record)
    return Size(record["size"]) if "size" in record else Domain.from_json(record)
