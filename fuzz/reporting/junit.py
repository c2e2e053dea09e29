"""Results as JUnit XML, which CI services display."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.reporting import json_records, text
from tilefuzz.fuzz.reporting.results import CampaignResult, Replayed, ReplayStatus, Status, TargetRun
from tilefuzz.fuzz.reporting.summary import summary_text
from tilefuzz.fuzz.reporting.terminal import printable

Verdict = Literal["failure", "error", "skipped"] | None


@dataclass(frozen=True)
class Item:
    group: str
    name: str
    verdict: Verdict
    message: str
    text: str
    seconds: float = 0.0


def of_campaign(result: CampaignResult, corpus: Path | None) -> list[Item]:
    """Returns one item for each target, and one for each problem."""
    verdicts: dict[Status, Verdict] = {Status.FAILED: "failure", Status.NOT_RUN: "skipped", Status.OK: None}
    verdicts[Status.INCONCLUSIVE] = "error" if result.is_strict else "skipped"
    items = []
    for run in result.runs:
        reports = [text.found_text(run, stats, corpus) for stats in run.findings.values()]
        name, body = (
            text.pair_name(run.spec.name, run.against),
            "\n\n".join([*reports, summary_text(run, verbose=True)]),
        )
        items.append(Item(run.spec.op, name, verdicts[run.status], _message(run), body, run.seconds))
    return items + [of_problem(f"problem {number}", problem) for number, problem in enumerate(result.problems, 1)]


def _message(run: TargetRun) -> str:
    if run.status is Status.INCONCLUSIVE:
        return f"inconclusive: {'; '.join(run.doubts)}"
    findings = [stats.entry.finding for stats in run.findings.values() if not stats.entry.finding.known]
    listed = "; ".join(f"{finding.symptom} {finding.id}: {finding.report.smallest}" for finding in findings)
    return listed or run.skipped or "no case ran"


def of_problem(name: str, problem: str) -> Item:
    return Item("set-up", name, "error", problem, problem)


def of_replay(result: Replayed) -> Item:
    verdict: Verdict = "error" if result.status is ReplayStatus.COULD_NOT_RUN else None
    if result.status is ReplayStatus.NOT_SEEN:
        verdict = "skipped"
    if result.failure:
        verdict = "skipped" if result.known else "failure"
    message = f"known: {result.finding.known}" if result.known else f"{result.status} {result.note}".strip()
    return Item(result.target, result.finding.id, verdict, message, text.replayed_text(result))


@contextlib.contextmanager
def reporting_refusals(path: Path | None, title: str) -> Iterator[None]:
    """Writes a broken set-up as a report of one error, so that an earlier run's report does not stay in its place."""
    json_records.check_writable(path, "--junit")
    try:
        yield
    except UsageError as problem:
        with contextlib.suppress(UsageError):
            write(path, title, [of_problem("problem 1", str(problem))])
        raise


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "", printable(text))


def write(path: Path | None, title: str, items: list[Item]) -> None:
    if path is None:
        return
    verdicts = [item.verdict for item in items]
    totals = {key: str(verdicts.count(verdict)) for key, verdict in _TOTALS.items()}
    totals |= {"name": title, "tests": str(len(items)), "time": f"{sum(item.seconds for item in items):.3f}"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for item in items:
        names = {"classname": f"tilefuzz.{_legal(item.group)}", "name": _legal(item.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{item.seconds:.3f}")
        details = {"message": _legal(item.message)} if item.verdict else {}
        ElementTree.SubElement(case, item.verdict or "system-out", details).text = _legal(item.text)
    ElementTree.indent(root)
    json_records.write_text(path, ElementTree.tostring(root, "unicode", xml_declaration=True), "--junit")


_TOTALS: dict[str, Verdict] = {"failures": "failure", "errors": "error", "skipped": "skipped"}
