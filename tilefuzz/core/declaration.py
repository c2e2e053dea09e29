"""An op as data, which can be saved and sent, and its code, which stays in the process that declared it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FORMATS, Array
from tilefuzz.core.precision import Precision
from tilefuzz.core.tensor import Tensor

# For each result, its exact value and how far a sound kernel may be from it before the result is rounded.
Bounds = dict[str, tuple[Array, Array]]


class Definition(Protocol):
    """The code of a declared op. Its methods raise Unsupported for a case that the code refuses."""

    def inputs(self, case: Case) -> Inputs:
        """Returns the tensors of a case. It is called only if the declaration has `recipes`."""

    def bounds(self, inputs: Inputs, precision: Precision) -> Bounds:
        """Returns the exact value and the bound of each result."""

    def run_as_written(self, inputs: Inputs) -> dict[str, Array]:
        """Returns what the reference gives in the inputs' own dtypes. There is nothing for a custom oracle."""


@dataclass(frozen=True)
class Declaration:
    name: str
    about: str
    arguments: Mapping[str, Tensor | Domain]  # a scalar is its domain
    where: Mapping[str, Domain]  # default domains, where they are not the usual ones
    recipes: tuple[str, ...] = ()  # all of them, if it takes the user's code to make inputs
    results: Mapping[str, Tensor] = field(default_factory=dict)
    # The terms of `Op.cost`, each a factor and the powers of the sizes that multiply it.
    cost: tuple[tuple[float, Mapping[str, int]], ...] = ()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.arguments.items() if isinstance(tensor, Tensor)}

    @property
    def input(self) -> str:
        """The tensor whose dtype is "the input dtype"."""
        numeric = [name for name, tensor in self.tensors.items() if tensor.dtype in (None, *FORMATS)]
        if not numeric:
            raise UsageError("it needs at least one tensor of floats or of int8.")
        return min(numeric, key=lambda name: self.tensors[name].dtype is not None)

    @property
    def sizes(self) -> list[str]:
        return list(dict.fromkeys(name for tensor in self.tensors.values() for name in tensor.names))

    def to_text(self) -> str:
        return json.dumps({
            "name": self.name, "about": self.about, "recipes": self.recipes, "work": self.cost,
            "arguments": {name: _to_json(argument) for name, argument in self.arguments.items()},
            "where": {name: domain.to_json() for name, domain in self.where.items()},
            "results": {name: _to_json(tensor) for name, tensor in self.results.items()},
        })  # fmt: skip

    @staticmethod
    def from_text(text: str) -> "Declaration":
        """Reads what `to_text` wrote. Raises KeyError, TypeError or ValueError if the text is not a declaration."""
        record = json.loads(text)
        arguments: dict[str, Tensor | Domain] = {
            name: Tensor(**argument) if "axes" in argument else Domain.from_json(argument)
            for name, argument in record["arguments"].items()
        }
        results = {name: Tensor(**tensor) for name, tensor in record["results"].items()}
        if not results or not all(name.isidentifier() for name in (*arguments, *results)):  # they name files
            raise ValueError("an op needs results, and plain names for them and its arguments")
        return Declaration(
            str(record["name"]), str(record["about"]), arguments,
            {name: Domain.from_json(domain) for name, domain in record["where"].items()},
            tuple(map(str, record["recipes"])), results,
            tuple((float(factor), dict(powers)) for factor, powers in record["work"]),
        )  # fmt: skip


def _to_json(argument: Tensor | Domain) -> dict[str, Any]:
    if isinstance(argument, Domain):
        return argument.to_json()
    return {key: value for key, value in asdict(argument).items() if value is not None and value is not False}
