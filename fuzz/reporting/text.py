"""Findings and replays as plain text."""

import json
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import decoded, stored_name
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.reporting.case_text import value_text
from tilefuzz.fuzz.reporting.results import FindingStats, Replayed, ReplayStatus, TargetRun
from tilefuzz.fuzz.reporting.terminal import count, lines
from tilefuzz.targets.worker.sources import parts_of

# Labelled lines. Those without text are left out when they are printed.
Rows = list[tuple[str, str]]

_HIDES_ANOTHER = "declaring this arithmetic would hide another finding, so fix that one first"
_LOG_LINES = 12
_LONGEST_REASON, _VALUES_SHOWN = 80, 16
_GAPS_SHOWN = _EARLIER_CALLS_SHOWN = 3


def _corpus_words(corpus: Path | None) -> list[str]:
    return ["--corpus", str(corpus)] if corpus else []


def target_words(source: str) -> list[str]:
    """Returns the options that name a target."""
    target, *problem = parts_of(source)
    return ["--target", target, *(["--reference", *problem] if problem else [])]


def resume_command(corpus: Path | None, targets: Sequence[str] = ()) -> str:
    return shlex.join(["tilefuzz", "run", *targets, "--resume", *_corpus_words(corpus)])


def finding_command(command: str, finding: Finding, source: str, corpus: Path | None) -> str:
    """Returns the command line that runs a command, such as replay, on a finding in the set-up it was found in."""
    words = ["tilefuzz", command, finding.id]
    if source:
        words += target_words(source)
    words += _corpus_words(corpus)
    if finding.device != "auto" and not finding.compile_for:
        words += ["--device", finding.device]
    if other := finding.against:
        words += ["--against", other.source]
        if other.device != finding.device:
            words += ["--against-device", other.device]
    return shlex.join(words)


def gaps_text(first: Sequence[str], total: int) -> str:
    shown = list(first[:_GAPS_SHOWN])
    if total > len(shown):
        shown.append(f"and {total - len(shown):,} more")
    return "; ".join(shown)


def metrics_text(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())


def stale_text(finding: Finding) -> str:
    return f"it is marked known, but passes now. Remove the mark with `tilefuzz known {finding.id} --clear`"


def _log_tail(log: str) -> str:
    return "\n".join(line[:300] for line in log.splitlines()[-_LOG_LINES:] if line.strip())


def pair_name(name: str, against: str | None) -> str:
    return f"{name} against {against}" if against else name


def seen_text(seen: int, cases: int) -> str:
    return f"seen {count(seen, 'time')} in {count(cases, 'case')}" if seen else "its saved case still fails"


def finding_text(finding: Finding, seen: int, cases: int, source: str, corpus: Path | None) -> str:
    return lines(_heading(finding, seen, cases), finding_rows(finding, source, corpus))


def _heading(finding: Finding, seen: int, cases: int) -> str:
    name = pair_name(finding.target, finding.against.target if finding.against else None)
    heading = [f"{'KNOWN' if finding.known else 'FAIL'} {name}", finding.case.op, finding.kind, finding.id]
    return " · ".join(heading if finding.explained_by else [*heading, seen_text(seen, cases)])


def finding_rows(finding: Finding, source: str, corpus: Path | None) -> Rows:
    report = finding.report
    neighbours = ("no effect", report.no_effect)
    if report.passes_if:
        neighbours = ("passes if", report.passes_if + (f";  no effect: {report.no_effect}" if report.no_effect else ""))
    return [
        ("known", finding.known or ""),
        ("output", (finding.output or "") if finding.has_several_outputs else ""),
        ("smallest" if finding.shrunk else "case", report.smallest),
        ("config", report.config),
        ("only after", _earlier_calls_text(finding)),
        ("only as", "the first call of a process: after a small call, it passes" if finding.is_first_call else ""),
        ("cause", report.cause),
        ("where", report.where),
        ("worst", report.worst),
        ("also wrong", report.also_wrong),
        ("leaked", report.leak),
        ("results", report.results),
        ("errors", metrics_text(finding.metrics)),
        ("fails if", report.fails_if),
        neighbours,
        ("example", report.example),
        ("to accept", report.to_accept),
        ("note", _HIDES_ANOTHER if finding.explained_by and not report.to_accept else ""),
        ("flaky", str(finding.rate or "does not fail the same way on every call") if finding.flaky else ""),
        ("memory", report.memory),
        ("stderr", _log_tail(report.log)),
        ("compiled", _instructions_text(finding.instructions)),
        ("ran on", report.ran_on),
        ("replay", finding_command("replay", finding, source, corpus)),
        ("shrink", "" if finding.shrunk else finding_command("shrink", finding, source, corpus)),
    ]


def inputs_text(inputs: Inputs) -> str:
    """Returns a line for each argument, with the values of those that are short."""
    arguments = []
    for name, value in inputs.items():
        if hasattr(value, "shape"):
            numbers = value if value.dtype.kind in "ib" or value.size > _VALUES_SHOWN else decoded(value)
            items = json.dumps(numbers.tolist()) if value.size <= _VALUES_SHOWN else ""
            arguments.append(f"{name}: {stored_name(value.dtype)}{list(value.shape)} {items}".rstrip())
        else:
            arguments.append(f"{name}: {value}")
    return "\n".join(arguments)


def _earlier_calls_text(finding: Finding) -> str:
    if not finding.before:
        return ""
    calls = []
    for case in finding.before[-_EARLIER_CALLS_SHOWN:]:
        changes = [f"{name}={value_text(case[name])}" for name in case if case[name] != finding.case[name]]
        calls.append(" ".join(changes) or "the same case")
    return f"{count(len(finding.before), 'earlier call')} in the same process, with {'; then '.join(calls)}"


def _instructions_text(instructions: dict[str, int]) -> str:
    counts = ", ".join(f"{name}×{number}" for name, number in instructions.items())
    return f"{sum(instructions.values())} compute instructions, in listing.txt: {counts}" if counts else ""


def found_text(run: TargetRun, stats: FindingStats, corpus: Path | None) -> str:
    """Returns a finding with the counts of this run."""
    finding, cases = stats.entry.finding, max(run.cases, stats.seen)
    if stats.entry.inputs_record:
        return finding_text(finding, stats.seen, cases, run.source, stats.other_corpus or corpus)
    fields = " ".join(f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in finding.case.items())
    rows = [(label, line) for label, line in finding_rows(finding, "", None) if label not in ("replay", "shrink")]
    return lines(
        _heading(finding, stats.seen, cases), [*rows, ("not saved", f"nothing can be written. Its case is {fields}")]
    )


def known_line(finding: Finding) -> str:
    """Returns a known finding in one line. `tilefuzz show` has the rest."""
    reason = textwrap.shorten(finding.known or "", _LONGEST_REASON, placeholder=" …")
    return f"KNOWN {finding.target} · {finding.symptom} · {finding.id} · {reason}"


def replayed_text(result: Replayed) -> str:
    finding, failure = result.finding, result.failure
    heading = [f"{result.status.upper()} {finding.id}", result.target, finding.case.op]
    heading.append(failure.kind if failure else f"was {finding.kind}")
    rows = []
    if result.known:
        heading.append("known")
        rows.append(("known", finding.known or ""))
    rows += [("note", stale_text(finding) if result.has_stale_mark else result.note), ("case", finding.report.smallest)]
    if failure:
        rows += [
            ("cause", failure.cause),
            ("where", failure.where),
            ("worst", failure.worst),
            ("results", result.results),
            ("errors", metrics_text(failure.metrics)),
            ("stderr", _log_tail(failure.log)),
        ]
    if result.status is not ReplayStatus.COULD_NOT_RUN:
        rows.append(("ran on", result.ran_on))
    return lines(" · ".join(heading), rows)
