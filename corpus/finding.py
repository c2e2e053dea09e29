"""A finding, and its form in case.json."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tilefuzz.core.budget import LARGEST_COST
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.field import TRITON_CONFIG
from tilefuzz.core.flush import End, Flush
from tilefuzz.core.formats import WIDE_FLOATS
from tilefuzz.core.layout import Layout
from tilefuzz.core.ops import find_op, op_in_record, op_record
from tilefuzz.core.precision import Precision, precision_in_record, precision_record
from tilefuzz.core.ran_on import RanOn
from tilefuzz.core.rate import Rate
from tilefuzz.core.space import Space
from tilefuzz.corpus import legacy
from tilefuzz.corpus.files import Newer
from tilefuzz.corpus.heat import Heat

FORMAT = 1


@dataclass
class Report:
    """What a person reads. Any entry may be empty."""

    smallest: str = ""
    config: str = ""
    cause: str = ""
    where: str = ""
    worst: str = ""
    results: str = ""
    also_wrong: str = ""
    leak: str = ""
    fails_if: str = ""
    passes_if: str = ""
    no_effect: str = ""
    example: str = ""
    to_accept: str = ""
    memory: str = ""
    ran_on: str = ""
    log: str = ""


@dataclass(frozen=True)
class Against:
    """The other kernel of a pair."""

    target: str
    source: str  # only ever printed, as the finding's own is
    device: str


@dataclass(frozen=True)
class Calling:
    """How the kernel takes its arguments, so that a reproducer can be written without importing it."""

    name: str
    framework: str
    parameters: list[str]
    layout: dict[str, Layout]
    inplace: str | list[str] | None
    atomics: bool
    result_dtype: str | None = None
    readable_padding: int = 0

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Calling":
        layout = {}
        for name, saved in record["layout"].items():
            order = list(map(int, saved["order"]))
            if sorted(order) != list(range(len(order))):
                raise ValueError(f"{order} is no order of axes")
            layout[name] = Layout(order, bool(saved["nz"]), bool(saved.get("swizzled")))
        inplace = record["inplace"]
        inplace = list(map(str, inplace)) if isinstance(inplace, list) else inplace and str(inplace)
        if (result_dtype := record.get("result_dtype")) not in (None, "input", *WIDE_FLOATS):
            raise ValueError(f"{result_dtype!r} is no dtype of a result")
        names = list(map(str, record["parameters"]))
        return Calling(
            str(record["name"]),
            str(record["framework"]),
            names,
            layout,
            inplace,
            bool(record["atomics"]),
            result_dtype,
            int(record.get("readable_padding", 0)),
        )


@dataclass(kw_only=True)
class Finding:
    """One bug of one target: its smallest known case, how that fails, and what was learnt about it."""

    id: str
    target: str
    kind: Kind
    # These five are as in `Failure`.
    output: str | None = None
    exception: str = ""
    non_finite: bool = False
    timeout: float | None = None
    flush: Flush | None = None
    also_wrong: list[str] | None = None  # the other outputs that are wrong on its case, if that was tried
    case: Case
    knobs: list[str] = field(default_factory=list)  # which of the case's fields are the kernel's own
    before: list[Case] = field(default_factory=list)  # calls that must come first, in a fresh worker
    source: str = ""  # how the target was named on the command line. Only ever printed, never imported
    forced: dict[str, Domain] = field(default_factory=dict)  # by --force-where
    known: str | None = None  # why this does not fail a run
    shrunk: bool = False
    is_sampled: bool = False  # whether its case is so large that a sample was judged
    is_first_call: bool = False  # whether it fails only as the first call of a process
    flaky: bool = False
    rate: Rate | None = None  # of a flaky one
    seen: int = 1
    cases: int = 0  # how many the run that found it tried
    found_at_case: int = 0
    shrink_calls: int = 0
    neighbours: dict[str, Any] | None = None  # the nearest cases that passed, which spares finding them again
    # The target's, so that an export has the bounds by which the case was judged.
    precision: Precision = field(default_factory=Precision)
    weaker: Precision | None = None  # what it was judged by instead, after a `precision` finding
    explained_by: Precision | None = None  # the arithmetic that covers a `precision` finding
    conventions: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    device: str = "auto"  # as --device gave it
    compile_for: str | None = None
    ran_on: RanOn = field(default_factory=RanOn)
    against: Against | None = None
    calling: Calling | None = None
    instructions: dict[str, int] = field(default_factory=dict)  # counted in the listing
    listing: str = ""  # of the compiled kernel. It has a file of its own, and is not read back
    heat: Heat | None = None
    leaks: dict[str, list[list[int]]] = field(default_factory=dict)  # dead slots on which the result depends
    rule: dict[str, Any] | None = None  # what `fails if` says, for programs. docs/corpus.md has the keys
    needs_other_shape: bool | None = None  # than that of the example, if its op has one and that was tried
    report: Report = field(default_factory=Report)
    # The inputs, until the finding is written, if its case alone does not give them.
    inputs: Inputs | None = field(default=None, compare=False)

    @property
    def failure(self) -> Failure:
        """The failure as it was saved."""
        return Failure(
            self.kind,
            output=self.output,
            exception=self.exception,
            non_finite=self.non_finite,
            timeout=self.timeout,
            flush=self.flush,
            metrics=self.metrics,
            cause=self.report.cause,
            where=self.report.where,
            worst=self.report.worst,
        )

    @property
    def judged_under(self) -> Precision:
        """The arithmetic whose bounds its case exceeds."""
        return self.weaker or self.precision

    @property
    def has_several_outputs(self) -> bool:
        return len(find_op(self.case.op).output_names(self.case.optional)) > 1

    @property
    def symptom(self) -> str:
        """Its kind, with its output if the op has several."""
        return f"{self.kind} in {self.output}" if self.output and self.has_several_outputs else str(self.kind)

    @property
    def is_provisional(self) -> bool:
        """Whether it is as it was first seen. Either a run is shrinking it now, or that run ended too soon."""
        return not (self.shrunk or self.flaky or self.shrink_calls)

    def to_json(self) -> dict[str, Any]:
        record = {name: getattr(self, name) for name in _AS_THEY_ARE}
        return {
            "format": FORMAT,
            **op_record(self.case.op),
            "optional": self.case.optional,
            **record,
            "failure": {"exception": self.exception, "non_finite": self.non_finite, "timeout": self.timeout},
            "flush": self.flush and self.flush._asdict(),
            "case": dict(self.case),
            "before": [dict(case) for case in self.before],
            "forced": {name: domain.to_json() for name, domain in self.forced.items()},
            "precision": precision_record(self.precision),
            "weaker": self.weaker and precision_record(self.weaker),
            "ran_on": asdict(self.ran_on),
            "explained_by": self.explained_by and precision_record(self.explained_by),
            "rate": self.rate and asdict(self.rate),
            "against": self.against and asdict(self.against),
            "calling": self.calling and asdict(self.calling),
            "heat": self.heat and asdict(self.heat),
            "report": asdict(self.report),
        }

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Finding":
        """Reads a case.json. Raises KeyError, TypeError or ValueError if it is not a valid finding."""
        record = _with_triton_config(with_structured_fields(record))
        plain = {name: record[name] for name in _PLAIN_TYPES}
        for name, value in plain.items():
            if not isinstance(value, _PLAIN_TYPES[name]):
                raise TypeError(f"{name} is {value!r}")
        if plain["kind"] not in list(Kind):
            raise Newer(f"the kind {plain['kind']!r}")
        case, *before = (_valid_case(record, values) for values in (record["case"], *record["before"]))
        if plain["output"] not in (None, *find_op(case.op).output_names(case.optional)):
            raise ValueError(f"{case.op} has no output {plain['output']!r}")
        other, generation = record.get("against"), record.get("compile_for")
        failure, ran_on = record["failure"], record["ran_on"]
        plain["kind"] = Kind(plain["kind"])
        return Finding(
            **plain,
            exception=str(failure["exception"]),
            non_finite=bool(failure["non_finite"]),
            timeout=failure["timeout"] and float(failure["timeout"]),
            flush=_valid_flush(record["flush"]) if record.get("flush") else None,
            is_sampled=bool(record.get("is_sampled")),
            is_first_call=bool(record.get("is_first_call")),
            also_wrong=None if record.get("also_wrong") is None else list(map(str, record["also_wrong"])),
            case=case,
            before=before,
            rate=_valid_rate(record["rate"]) if record.get("rate") else None,
            forced={name: Domain.from_json(domain) for name, domain in record["forced"].items()},
            precision=precision_in_record(record.get("precision", {})),
            weaker=precision_in_record(record["weaker"]) if record.get("weaker") else None,
            explained_by=precision_in_record(record["explained_by"]) if record.get("explained_by") else None,
            conventions=find_op(case.op).resolve_conventions(record.get("conventions")),
            metrics={name: float(value) for name, value in record.get("metrics", {}).items()},
            device=str(record.get("device", "auto")),
            compile_for=generation and str(generation),
            ran_on=RanOn(
                str(ran_on["label"]), str(ran_on["version"]), str(ran_on["device"]), bool(ran_on["is_interpreted"])
            ),
            against=other and Against(str(other["target"]), str(other["source"]), str(other["device"])),
            calling=Calling.from_json(record["calling"]) if record.get("calling") else None,
            instructions={name: int(count) for name, count in record.get("instructions", {}).items()},
            rule=dict(record["rule"]) if record.get("rule") else None,
            needs_other_shape=None if record.get("needs_other_shape") is None else bool(record["needs_other_shape"]),
            heat=Heat.from_json(record["heat"]) if record.get("heat") else None,
            leaks={name: [list(map(int, slot)) for slot in slots] for name, slots in record.get("leaks", {}).items()},
            report=Report(**{line.name: str(record["report"].get(line.name, "")) for line in fields(Report)}),
        )


_PLAIN_TYPES: dict[str, Any] = {
    "id": str, "target": str, "kind": str, "output": str | None, "knobs": list, "source": str, "known": str | None,
    "shrunk": bool, "flaky": bool, "seen": int, "cases": int, "found_at_case": int, "shrink_calls": int,
    "neighbours": dict | None,
}  # fmt: skip
_AS_THEY_ARE = (
    *_PLAIN_TYPES,
    "also_wrong",
    "conventions",
    "metrics",
    "device",
    "compile_for",
    "instructions",
    "leaks",
    "rule",
    "needs_other_shape",
    "is_sampled",
    "is_first_call",
)


def with_structured_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a case.json with the keys that the first release did not write."""
    if "failure" in record:
        return record
    outputs = op_in_record(record).output_names(record["optional"])
    return legacy.structured_fields(record["kind"], record["report"], outputs) | record


def _with_triton_config(record: dict[str, Any]) -> dict[str, Any]:
    """Gives a Triton kernel's finding the first configuration, if it is of a release that ran no other."""
    if (record.get("calling") or {}).get("framework") != "triton" or TRITON_CONFIG in record["knobs"]:
        return record
    case, *before = (values | {TRITON_CONFIG: 0} for values in (record["case"], *record["before"]))
    return record | {"knobs": [*record["knobs"], TRITON_CONFIG], "case": case, "before": before}


def _valid_flush(record: dict[str, Any]) -> Flush:
    (name,) = record["unmapped"]
    return Flush(End(record["end"]), (str(name),), int(record["slack"]), max(1, int(record["alignment"])))


def _valid_rate(record: dict[str, Any]) -> Rate:
    rate = Rate(int(record["failures"]), int(record["calls"]))
    if not 0 < rate.failures <= rate.calls < 2**63:
        raise ValueError(f"{record} is no rate")
    return rate


def _valid_case(record: dict[str, Any], values: dict[str, Any]) -> Case:
    op = op_in_record(record)
    space = Space.of(op, record["optional"], {name: Domain.of([values[name]]) for name in record["knobs"]})
    values = values | {
        name: field.default[0] for name, field in space.fields.items() if field.is_new and name not in values
    }
    case = Case(op.name, values, space.optional)
    if space.pinned_to(values).nearest_valid(values) != case:
        raise UsageError("its fields do not describe a valid case")
    if (cost := op.cost(case)) > LARGEST_COST:
        raise UsageError(f"its case has about {cost:.1e} elements, past the limit of {LARGEST_COST:.1e} of the format")
    return case
