"""Results as plain text."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.reporting.events import FindingStats, TargetRun
from tilefuzz.fuzz.reporting.terminal import count, duration, lines, share
from tilefuzz.fuzz.triage.build_finding import value_text
from tilefuzz.fuzz.triage.replay import Replayed, Status

_LOG_LINES = 12
_GAPS_SHOWN = 3
_STALE = " (still marked known)"


def corpus_words(corpus: Path | None) -> list[str]:
    return ["--corpus", str(corpus)] * bool(corpus)


def resume_text(corpus: Path | None, targets: Sequence[str] = ()) -> str:
    return shlex.join(["tilefuzz", "run", *targets, "--resume", *corpus_words(corpus)])


def gaps_text(first: Sequence[str], total: int) -> str:
    shown = first[:_GAPS_SHOWN]
    return "; ".join(shown) + f"; and {total - len(shown):,} more" * (total > len(shown))


def metrics_text(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())


def _tail(log: str) -> str:
    return "\n".join(line[:300] for line in log.splitlines()[-_LOG_LINES:] if line.strip())


def command_text(command: str, finding: Finding, source: str, corpus: Path | None) -> str:
    options = ["--target", source] * bool(source) + corpus_words(corpus)
    options += ["--device", finding.device] * (finding.device != "auto" and not finding.compile_for)
    if other := finding.against:
        options += ["--against", other.source] + ["--against-device", other.device] * (other.device != finding.device)
    return shlex.join(["tilefuzz", command, finding.id, *options])


def stale_text(finding: Finding) -> str:
    return f"it is marked known, but passes now. Remove the mark with `tilefuzz known {finding.id} --clear`"


def finding_text(finding: Finding, seen: int, cases: int, source: str, corpus: Path | None) -> str:
    heading, rows = finding_parts(finding, seen, cases, source, corpus)
    return lines(" · ".join(heading), rows)


def finding_parts(
    finding: Finding, seen: int, cases: int, source: str, corpus: Path | None
) -> tuple[list[str], list[tuple[str, str]]]:
    """The words of its heading, and its labelled rows, some of them empty."""
    report = finding.report
    heading = [
        f"{'KNOWN' if finding.known else 'FAIL'} {finding.target}",
        finding.case.op,
        finding.kind,
        finding.id,
    ]
    heading.append(f"seen {count(seen, 'time')} in {count(cases, 'case')}" if seen else "its saved case still fails")
    no_effect = f";  no effect: {report.no_effect}" if report.no_effect else ""
    heading[0] += f" against {finding.against.target}" if finding.against else ""
    counts = ", ".join(f"{name}×{number}" for name, number in finding.instructions.items())
    changes = [
        " ".join(f"{name}={value_text(each[name])}" for name in each if each[name] != finding.case[name])
        or "the same case"
        for each in finding.before[-3:]
    ]
    after = f"{count(len(finding.before), 'earlier call')} in the same process, with " + "; then ".join(changes)
    return heading, [
        ("known", finding.known or ""),
        ("smallest" if finding.shrunk else "case", report.smallest),
        ("only after", after if finding.before else ""),
        ("cause", report.cause),
        ("where", report.where),
        ("worst", report.worst),
        ("leaked", report.leak),
        ("results", report.results),
        ("errors", metrics_text(finding.metrics)),
        ("fails if", report.fails_if),
        ("passes if", report.passes_if + no_effect) if report.passes_if else ("no effect", report.no_effect),
        ("to accept", report.to_accept),
        ("flaky", "does not fail the same way on every call" * finding.flaky),
        ("memory", report.memory),
        ("stderr", _tail(report.log)),
        ("compiled", counts and f"{sum(finding.instructions.values())} compute instructions, in listing.txt: {counts}"),
        ("ran on", report.ran_on),
        ("replay", command_text("replay", finding, source, corpus)),
        ("shrink", "" if finding.shrunk else command_text("shrink", finding, source, corpus)),
    ]  # fmt: skip


def sighting_text(run: TargetRun, sighting: FindingStats, corpus: Path | None) -> str:
    return finding_text(sighting.entry.finding, sighting.seen, max(run.cases, sighting.seen), run.source, corpus)


def summary_text(run: TargetRun, lanes: int = 1) -> str:
    spec = run.spec
    if run.skipped:
        return f"SKIPPED {spec.name} · {run.skipped}"
    known = sum(bool(each.entry.finding.known) for each in run.findings.values())
    found = [count(len(run.findings) - known, "finding")] * run.failed + [f"{known} known"] * bool(known)
    word = "FAILED" if run.failed else "NOT RUN" if not run.cases else "ok"
    heading = [
        f"{word} {spec.name}" + f" against {run.against}" * bool(run.against),
        f"{count(run.cases, 'case')} in {duration(run.seconds)}" + " of lane time" * (lanes > 1),
        *found,
    ]
    drawn = run.cases + run.rejected + run.declined.total()
    cells, gaps = (len(run.coverage.cells), run.coverage.gaps(run.reached)) if run.cases else (0, [])
    reasons = "; ".join(f"{reason} ({times:,})" for reason, times in run.declined.most_common(3))
    return lines(" · ".join([*heading, f"{run.ran_on}, {run.version}"] if run.ran_on else heading), [
        ("  undecided", f"{count(run.vacuous, 'case')}, where the bound is too wide to judge" if run.vacuous else ""),
        ("  rejected", f"{run.rejected:,} of {count(drawn, 'case')}, by `requires`" if run.rejected else ""),
        ("  declined", f"{count(run.declined.total(), 'case')}: {reasons}" if reasons else ""),
        ("  avoided", f"{count(run.avoided, 'case')} likely to repeat a hang or a runaway" if run.avoided else ""),
        ("  too slow", f"{count(run.too_slow, 'large case')} left out; raise --timeout" if run.too_slow else ""),
        ("  now pass", ", ".join(name + _STALE * bool(mark) for name, mark in run.now_passing.items())),
        ("  coverage", f"{share(run.reached.bit_count(), cells)} of {count(cells, 'combination')}" if cells else ""),
        ("  unreached", gaps_text(gaps, len(gaps))),
        ("  not tried", "; ".join(run.space.not_tried()) if run.cases else ""),
        ("  defaults", f"never varied: {', '.join(spec.left_at_default)}" if spec.left_at_default else ""),
    ])  # fmt: skip


def replayed_text(result: Replayed) -> str:
    finding, failure = result.finding, result.failure
    heading = [f"{result.status.upper()} {finding.id}", result.target, finding.case.op]
    heading += [failure.kind if failure else f"was {finding.kind}"] + ["known"] * result.known
    return lines(" · ".join(heading), [
        ("known", (finding.known or "") * result.known),
        ("note", stale_text(finding) if result.has_stale_mark else result.note),
        ("case", finding.report.smallest),
        *([
            ("cause", failure.cause), ("where", failure.where), ("worst", failure.worst),
            ("results", result.results), ("errors", metrics_text(failure.metrics)), ("stderr", _tail(failure.log)),
        ] if failure else []),
        ("ran on", result.ran_on * (result.status is not Status.COULD_NOT_RUN)),
    ])  # fmt: skip
