"""A finding, and its form in case.json."""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.core.layout import Layout
from tilefuzz.core.ops import find_op
from tilefuzz.core.ops.declared import op_name_in, op_record
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space, refuse_if_too_large
from tilefuzz.corpus.heat import Heat

FORMAT = 1
# Another machine, or a harmless edit, changes a fault's errors a little. This much more is another fault.
_FAR_WORSE = 16


def symptom(kind: str, cause: str) -> str:
    """What stays the same about a failure when its kernel is edited: the kind, and an exception's type."""
    return f"{kind} {cause.partition(':')[0]}" if kind == Kind.EXCEPTION else kind


@dataclass
class Report:
    """What a person reads. Any entry may be empty."""

    smallest: str = ""
    cause: str = ""
    where: str = ""
    worst: str = ""
    results: str = ""
    leak: str = ""
    fails_if: str = ""
    passes_if: str = ""
    no_effect: str = ""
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
    inplace: str | None
    atomics: bool

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Calling":
        layout = {
            name: Layout(list(map(int, each["order"])), bool(each["nz"])) for name, each in record["layout"].items()
        }
        for each in layout.values():
            if sorted(each.order) != list(range(len(each.order))):
                raise ValueError(f"{each.order} is no order of axes")
        inplace = record["inplace"] and str(record["inplace"])
        names = list(map(str, record["parameters"]))
        return Calling(str(record["name"]), str(record["framework"]), names, layout, inplace, bool(record["atomics"]))


@dataclass(kw_only=True)
class Finding:
    id: str
    target: str
    kind: str
    case: Case
    knobs: list[str] = field(default_factory=list)  # which of the case's fields are the kernel's own
    before: list[Case] = field(default_factory=list)  # calls that must come first, in a fresh worker
    source: str = ""  # how the target was named on the command line. Only ever printed, never imported
    forced: dict[str, Domain] = field(default_factory=dict)  # by --force-where
    known: str | None = None  # why this does not fail a run
    shrunk: bool = False
    flaky: bool = False
    seen: int = 1
    cases: int = 0  # how many the run that found it tried
    found_at_case: int = 0
    shrink_calls: int = 0
    neighbours: dict[str, Any] | None = None  # the nearest cases that passed, which spares finding them again
    # The target's, so that an export has the bounds by which the case was judged.
    precision: Precision = field(default_factory=Precision)
    conventions: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    device: str = "auto"  # as --device gave it
    compile_for: str | None = None
    against: Against | None = None
    calling: Calling | None = None
    instructions: dict[str, int] = field(default_factory=dict)  # counted in the listing
    listing: str = ""  # of the compiled kernel. It has a file of its own, and is not read back
    heat: Heat | None = None
    leaks: dict[str, list[list[int]]] = field(default_factory=dict)  # dead slots on which the result depends
    report: Report = field(default_factory=Report)
    # Until it is written, if only a user's code can make them.
    inputs: Inputs | None = field(default=None, compare=False)

    @property
    def symptom(self) -> str:
        return symptom(self.kind, self.report.cause)

    def covers(self, kind: str, cause: str, worst: str, metrics: dict[str, float]) -> bool:
        """Whether a failure of this finding's own case is the one that was saved."""
        if symptom(kind, cause) != self.symptom:
            return False
        if self.flaky or kind not in (Kind.WRONG_VALUE, Kind.PRECISION):
            return True
        now, then = (text.startswith(("got nan", "got inf", "got -inf")) for text in (worst, self.report.worst))
        return now == then and (now or metrics.get("RMSE", 0.0) <= _FAR_WORSE * self.metrics.get("RMSE", math.inf))

    @property
    def is_provisional(self) -> bool:
        """Saved when first seen, by a run that ended before it could work on it."""
        return not (self.shrunk or self.flaky or self.shrink_calls)

    def to_json(self) -> dict[str, Any]:
        record = {
            each.name: getattr(self, each.name) for each in fields(self) if each.name not in ("listing", "inputs")
        }
        return {"format": FORMAT, **op_record(self.case.op), "optional": self.case.optional} | record | {
            "case": dict(self.case),
            "before": [dict(case) for case in self.before],
            "forced": {name: domain.to_json() for name, domain in self.forced.items()},
            "precision": asdict(self.precision),
            "against": self.against and asdict(self.against),
            "calling": self.calling and asdict(self.calling),
            "heat": self.heat and asdict(self.heat),
            "report": asdict(self.report),
        }  # fmt: skip

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Finding":
        """Raises KeyError, TypeError or ValueError if the record is not a valid finding."""
        plain = {name: record[name] for name in _PLAIN_TYPES}
        for name, value in plain.items():
            if not isinstance(value, _PLAIN_TYPES[name]):
                raise TypeError(f"{name} is {value!r}")
        case, *before = (_valid_case(record, each) for each in (record["case"], *record["before"]))
        forced = {name: Domain.from_json(domain) for name, domain in record["forced"].items()}
        report = Report(**{each.name: str(record["report"].get(each.name, "")) for each in fields(Report)})
        other, generation = record.get("against"), record.get("compile_for")
        return Finding(
            device=str(record.get("device", "auto")), compile_for=generation and str(generation),
            against=other and Against(*(str(other[each.name]) for each in fields(Against))),
            calling=Calling.from_json(record["calling"]) if record.get("calling") else None,
            heat=Heat.from_json(record["heat"]) if record.get("heat") else None,
            leaks={name: [list(map(int, at)) for at in each] for name, each in record.get("leaks", {}).items()},
            instructions={name: int(count) for name, count in record.get("instructions", {}).items()},
            case=case, before=before, forced=forced, report=report, precision=Precision(**record.get("precision", {})),
            conventions=find_op(case.op).resolve_conventions(record.get("conventions")),
            metrics={name: float(value) for name, value in record.get("metrics", {}).items()}, **plain,
        )  # fmt: skip


_PLAIN_TYPES: dict[str, Any] = {
    "id": str, "target": str, "kind": str, "knobs": list, "source": str, "known": str | None, "shrunk": bool,
    "flaky": bool, "seen": int, "cases": int, "found_at_case": int, "shrink_calls": int,
    "neighbours": dict | None,
}  # fmt: skip


def _valid_case(record: dict[str, Any], values: dict[str, Any]) -> Case:
    op = find_op(op_name_in(record))
    space = Space.of(op, record["optional"], {name: Domain.of([values[name]]) for name in record["knobs"]})
    case = Case(op.name, values, space.optional)
    if space.pinned_to(values).nearest_valid(values) != case:
        raise UsageError("its fields do not describe a valid case")
    refuse_if_too_large(op, case, "its case")
    return case
