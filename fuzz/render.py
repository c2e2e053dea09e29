"""Results as plain text."""

import re
import shlex
from pathlib import Path

from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.describe import value_text
from tilefuzz.fuzz.events import TargetRun
from tilefuzz.fuzz.replay import Replayed, Status

_LOG_LINES = 12


def printable(text: str) -> str:
    """A kernel's output or a saved file must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", re.sub(r"\x1b\[[\d;]*m", "", text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def lines(heading: str, rows: list[tuple[str, str]]) -> str:
    indented = [f"{label:<12}" + text.replace("\n", "\n" + " " * 12) for label, text in rows if text]
    return "\n".join([heading, *indented])


def metrics_text(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())


def _tail(log: str) -> str:
    return "\n".join(line[:300] for line in log.splitlines()[-_LOG_LINES:] if line.strip())


def finding_text(finding: Finding, seen: int, cases: int, source: str, corpus: Path | None) -> str:
    report = finding.report
    heading = [
        f"{'KNOWN' if finding.known else 'FAIL'} {finding.target}",
        finding.case.op,
        finding.kind,
        finding.id,
    ]
    heading.append(f"seen {count(seen, 'time')} in {count(cases, 'case')}" if seen else "its saved case still fails")
    no_effect = f";  no effect: {report.no_effect}" if report.no_effect else ""
    options = ["--target", source] * bool(source) + ["--corpus", str(corpus)] * bool(corpus)
    options += ["--device", finding.device] * (finding.device != "auto" and not finding.compile_for)
    if other := finding.against:
        heading[0] += f" against {other.target}"
        options += ["--against", other.source] + ["--against-device", other.device] * (other.device != finding.device)
    counts = ", ".join(f"{name}×{number}" for name, number in finding.instructions.items())
    changes = [
        " ".join(f"{name}={value_text(each[name])}" for name in each if each[name] != finding.case[name])
        or "the same case"
        for each in finding.before[-3:]
    ]
    after = f"{count(len(finding.before), 'earlier call')} in the same process, with " + "; then ".join(changes)
    return lines(" · ".join(heading), [
        ("known", finding.known or ""),
        ("smallest" if finding.shrunk else "case", report.smallest),
        ("only after", after if finding.before else ""),
        ("cause", report.cause),
        ("where", report.where),
        ("worst", report.worst),
        ("results", report.results),
        ("errors", metrics_text(finding.metrics)),
        ("passes if", report.passes_if + no_effect) if report.passes_if else ("no effect", report.no_effect),
        ("flaky", "does not fail the same way on every call" * finding.flaky),
        ("memory", report.memory),
        ("stderr", _tail(report.log)),
        ("compiled", counts and f"{sum(finding.instructions.values())} compute instructions, in listing.txt: {counts}"),
        ("ran on", report.ran_on),
        ("replay", shlex.join(["tilefuzz", "replay", finding.id, *options])),
        ("shrink", "" if finding.shrunk else shlex.join(["tilefuzz", "shrink", finding.id, *options])),
    ])  # fmt: skip


def summary_text(run: TargetRun) -> str:
    spec = run.spec
    if run.skipped:
        return f"SKIPPED {spec.name} · {run.skipped}"
    known = sum(bool(bucket.entry.finding.known) for bucket in run.buckets)
    found = [count(len(run.buckets) - known, "finding")] * run.failed + [f"{known} known"] * bool(known)
    word = "FAILED" if run.failed else "NOT RUN" if not run.cases else "ok"
    heading = [
        f"{word} {spec.name}" + f" against {run.against}" * bool(run.against),
        f"{count(run.cases, 'case')} in {run.seconds:.1f} s",
        *found,
    ]
    drawn = run.cases + run.rejected + run.declined.total()
    reasons = "; ".join(f"{reason} ({times:,})" for reason, times in run.declined.most_common(3))
    return lines(" · ".join([*heading, f"{run.ran_on}, {run.version}"] if run.ran_on else heading), [
        ("  undecided", f"{count(run.vacuous, 'case')}, where the bound is too wide to judge" if run.vacuous else ""),
        ("  rejected", f"{run.rejected:,} of {count(drawn, 'case')}, by `requires`" if run.rejected else ""),
        ("  declined", f"{count(run.declined.total(), 'case')}: {reasons}" if reasons else ""),
        ("  avoided", f"{count(run.avoided, 'case')} likely to repeat a hang or a runaway" if run.avoided else ""),
        ("  too slow", f"{count(run.too_slow, 'large case')} left out; raise --timeout" if run.too_slow else ""),
        ("  now pass", ", ".join(run.now_passing)),
        ("  not tried", "; ".join(run.not_tried) if run.cases else ""),
        ("  defaults", f"never varied: {', '.join(spec.left_at_default)}" if spec.left_at_default else ""),
    ])  # fmt: skip


def replayed_text(result: Replayed) -> str:
    finding, failure = result.finding, result.failure
    heading = [f"{result.status.upper()} {finding.id}", result.target, finding.case.op]
    heading += [failure.kind if failure else f"was {finding.kind}"] + ["known"] * result.known
    stale_mark = finding.known and result.status is Status.FIXED and result.target == finding.target
    return lines(" · ".join(heading), [
        ("known", (finding.known or "") * result.known),
        ("note", "it is marked known, but passes now" if stale_mark else result.note),
        ("case", finding.report.smallest),
        *([
            ("cause", failure.cause), ("where", failure.where), ("worst", failure.worst),
            ("results", result.results), ("errors", metrics_text(failure.metrics)), ("stderr", _tail(failure.log)),
        ] if failure else []),
        ("ran on", result.ran_on * (result.status is not Status.COULD_NOT_RUN)),
    ])  # fmt: skip
