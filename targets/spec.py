"""Everything about a target except its code. The fuzzing process sees only this."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from tilefuzz.core.domain import Domain
from tilefuzz.core.formats import FORMATS, numpy_dtype
from tilefuzz.core.layout import Layout
from tilefuzz.core.ops import find_op, op_in_record, op_record
from tilefuzz.core.precision import Precision, precision_in_record, precision_record
from tilefuzz.core.space import Space

# The frameworks that take torch tensors and count the kernels that a call launches, with their names for people.
LAUNCHING = {"pypto": "PyPTO", "triton": "Triton"}


@dataclass(frozen=True)
class Spec:
    name: str
    declared_as: str  # its name in its source, which `name` may differ from
    op: str
    framework: str
    devices: list[str]  # the kinds that it can run on
    needs: list[str]  # the modules that it cannot run without
    about: str
    parameters: list[str]  # the arguments, buffers and knobs that the function takes
    left_at_default: list[str]  # its other parameters
    where: dict[str, Domain]
    knobs: dict[str, Domain]
    layout: dict[str, Layout]
    inplace: str | list[str] | None  # the arguments that receive results
    precision: Precision
    conventions: dict[str, str]
    atomics: bool
    compiles: bool | None  # None leaves it to the framework
    filters: bool  # has a `requires`
    result_dtype: str | None = None
    expects_launch: bool = False  # whether a call that launches no kernel has tested nothing
    readable_padding: int = 0

    @cached_property
    def space(self) -> Space:
        op = find_op(self.op)
        optional = [name for name in op.optional if name in self.parameters]
        space = Space.of(op, optional, self.knobs).where(self.where)
        is_opted_out = self.where.get(space.strides_field) == Domain(("contiguous",))
        return space if is_opted_out or self.framework == "program" else space.with_huge_tensors()

    @cached_property
    def updated_arguments(self) -> dict[str, str]:
        """The argument that holds each result that the kernel writes in place."""
        return self.space.op.results_in_place(self.inplace)

    @cached_property
    def returned(self) -> list[str]:
        """The results that the function returns, having no buffer for them."""
        return [name for name in self.space.op.results if name not in (*self.parameters, *self.updated_arguments)]

    @property
    def kernel_language(self) -> str:
        """What the kernels that it should launch are written in."""
        return LAUNCHING.get(self.framework, "Triton")

    def load_dtypes(self) -> None:
        """Imports the dtypes that numpy lacks, if this target has a use for any. That can take a second."""
        for name, field in self.space.fields.items():
            if field.type == "dtype":
                for dtype in FORMATS.keys() & self.space.domains[name]:
                    numpy_dtype(dtype)

    def to_json(self) -> dict[str, Any]:
        record = {field.name: getattr(self, field.name) for field in fields(self)} | op_record(self.op)
        for key in ("where", "knobs"):
            record[key] = {name: domain.to_json() for name, domain in record[key].items()}
        layouts = {name: asdict(layout) for name, layout in self.layout.items()}
        return record | {"precision": precision_record(self.precision), "layout": layouts}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Spec":
        for key in ("where", "knobs"):
            record[key] = {name: Domain.from_json(domain) for name, domain in record[key].items()}
        record["precision"] = precision_in_record(record["precision"])
        record["layout"] = {name: Layout(**layout) for name, layout in record["layout"].items()}
        record["op"] = op_in_record(record).name
        return Spec(**{field.name: record[field.name] for field in fields(Spec)})
