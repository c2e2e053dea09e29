"""A target's summary: one line, and below it what needs action."""

from collections import Counter

from tilefuzz.fuzz.reporting.declaration_text import inferred_text
from tilefuzz.fuzz.reporting.refusals import refusal_advice
from tilefuzz.fuzz.reporting.results import Status, TargetRun
from tilefuzz.fuzz.reporting.terminal import count, duration, lines, share
from tilefuzz.fuzz.reporting.text import Rows, gaps_text, pair_name

_WORDS = {Status.FAILED: "FAILED", Status.INCONCLUSIVE: "INCONCLUSIVE", Status.OK: "ok", Status.NOT_RUN: "NOT RUN"}
_REASONS_SHOWN = 3
# A smaller share of undecided elements, or of cases that were turned down, asks for no action.
_NOTABLE_SHARE = 0.1


def summary_text(run: TargetRun, jobs: int = 1, *, verbose: bool = False) -> str:
    """Returns one target's summary. With `verbose`, it also says what was covered and what was never tried."""
    if run.skipped:
        return f"SKIPPED {run.spec.name} · {run.skipped}"
    rows = [("inferred", inferred_text(run.space.op)), *_untested_rows(run, 0.0 if verbose else _NOTABLE_SHARE)]
    rows += _coverage_rows(run) if verbose else []
    return lines(_heading(run, jobs), [(f"  {label}", text) for label, text in rows])


def _heading(run: TargetRun, jobs: int) -> str:
    time_spent = f"{duration(run.seconds)} of job time" if jobs > 1 else duration(run.seconds)
    parts = [
        f"{_WORDS[run.status]} {pair_name(run.spec.name, run.against)}",
        f"{count(run.cases, 'case')} in {time_spent}",
    ]
    known = sum(bool(stats.entry.finding.known) for stats in run.findings.values())
    if run.failed:
        parts.append(count(len(run.findings) - known, "finding"))
    if known:
        parts.append(f"{known} known")
    if overflowed := sum(counts.overflowed for counts in run.elements.values()):
        parts.append(f"{count(overflowed, 'overflow')} excused")
    if run.ran_on:
        parts.append(f"{run.ran_on}, {run.version}")
    return " · ".join(parts)


def _untested_rows(run: TargetRun, least_share: float) -> Rows:
    """Returns a row for each way in which more than this share of the cases, or of an output, went untested."""
    is_inconclusive, drawn = run.status is Status.INCONCLUSIVE, run.cases + run.rejected + run.declined.total()
    rows = [("because", doubt) for doubt in run.doubts if is_inconclusive]
    undecided = [
        f"{share(counts.undecided, counts.total) if counts.undecided_share >= 0.01 else 'under 1%'} of {name}"
        for name, counts in run.elements.items()
        if counts.undecided_share > least_share and not (is_inconclusive and counts.is_mostly_undecided)
    ]
    if undecided:
        rows.append(("undecided", f"{' and '.join(undecided)}, where the bound is too wide to judge"))
    statistical = [
        f"{share(counts.statistical, counts.total)} of {name}"
        for name, counts in run.elements.items()
        if counts.statistical > counts.total / 200
    ]
    if statistical:
        rows.append(("bounds", f"statistical for {' and '.join(statistical)}, where the worst case decides nothing"))
    if 0 < run.without_launch < run.cases - run.failing:
        rows.append(("no launch", f"{count(run.without_launch, 'case')} passed without launching a kernel"))
    if run.rejected > least_share * drawn and (not least_share or run.status is not Status.OK):
        rows.append(("rejected", f"{run.rejected:,} of {count(drawn, 'case')}, by `requires`"))
    for line in run.refused:
        rows.append(("refused", f"{count(run.declined[line], 'case')} by {line}\n{refusal_advice(run, line)}"))
    if declined := Counter({reason: times for reason, times in run.declined.items() if reason not in run.refused}):
        reasons = "; ".join(f"{reason} ({times:,})" for reason, times in declined.most_common(_REASONS_SHOWN))
        rows.append(("declined", f"{count(declined.total(), 'case')}: {reasons}"))
    if run.avoided:
        rows.append(("avoided", f"{count(run.avoided, 'case')} likely to repeat a hang or a runaway"))
    rows += _reach_rows(run)
    for finding in (stats.entry.finding for stats in run.findings.values()):
        if finding.explained_by:
            rows.append(("bounds", f"widened to cover {finding.id}, so its repeats are not counted"))
    now_passing = [f"{name} (still marked known)" if mark else name for name, mark in run.now_passing.items()]
    rows.append(("now pass", ", ".join(now_passing)))
    return rows + [("note", note if times == 1 else f"{note} ({times:,} times)") for note, times in run.notes.items()]


def _reach_rows(run: TargetRun) -> Rows:
    """Returns how far the run went in sizes and in Triton's configurations."""
    rows = []
    if run.too_slow:
        left_out = f"{count(run.too_slow, 'large case')} left out, for the sake of more small ones"
        largest = ", ".join(f"{name} up to {size:,}" for name, size in run.largest.items())
        rows.append(("too slow", f"{left_out}\nit ran {largest}" if largest else left_out))
    if unreached := run.out_of_reach:
        sizes = ", ".join(f"{name} above {size:,}" for name, size in unreached.items())
        rows.append(("too large", f"{sizes} never ran. Give the run more time, or ask for just those with --where"))
    if run.configs:
        ran, every = sum(len(ran) for ran, _ in run.configs.values()), sum(every for _, every in run.configs.values())
        rows.append(
            (
                "configs",
                f"{min(ran, every)} of {count(every, 'Triton configuration')} ran",
            )
        )
    if run.sampled:
        rows.append(("sampled", f"{count(run.sampled, 'case')} of production size, judged on some rows and tiles"))
    parts = []
    for problem in sorted(set(run.huge.values())):
        axes = ", ".join(axis for axis in run.huge if run.huge[axis] == problem)
        parts.append(f"not along {axes}, since {problem}" if problem else f"ran along {axes}")
    return [*rows, ("past 2³¹", "; ".join(parts))]


def _coverage_rows(run: TargetRun) -> Rows:
    rows = []
    if run.cases:
        cells, gaps = len(run.coverage.cells), run.coverage.gaps(run.reached)
        if cells:
            rows.append(("coverage", f"{share(run.reached.bit_count(), cells)} of {count(cells, 'combination')}"))
        rows += [("unreached", gaps_text(gaps, len(gaps))), ("not tried", "; ".join(run.space.not_tried()))]
    if run.spec.left_at_default:
        rows.append(("defaults", f"never varied: {', '.join(run.spec.left_at_default)}"))
    return rows
