"""Prints a campaign's events: a live table on a terminal, and periodic plain lines in a log."""

import time
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tilefuzz.fuzz.reporting import status_table, text
from tilefuzz.fuzz.reporting.events import Compared, Event, Finished, Found, Notice, Progress, Started
from tilefuzz.fuzz.reporting.results import TargetRun, snapshot
from tilefuzz.fuzz.reporting.terminal import count, duration, printable, say

_TERMINAL_INTERVAL = 0.1
# The interval grows with the run, so that a log of days stays short enough to read.
_SHORTEST_LOG_INTERVAL, _LONGEST_LOG_INTERVAL = 15.0, 60.0


class ConsoleReporter(ExitStack):
    def __init__(self, corpus_option: Path | None, *, verbose: bool) -> None:
        super().__init__()
        self._corpus_option, self._verbose = corpus_option, verbose
        self._console = Console()
        self._began = self._shown = time.monotonic()
        self._live: Live | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Progress():
                self._progress(event)
            case Started():
                say(_opening(event))
                self._began = self._shown = time.monotonic()
                if self._console.is_terminal and not self._console.is_dumb_terminal:
                    self._live = self.enter_context(Live(console=self._console, transient=True, auto_refresh=False))
            case Notice():
                say(event.text, self._console)
            case Compared() if self._verbose:
                say(f"{event.run.spec.name}: {event.text}", self._console)
            case Found() if self._verbose or not event.stats.entry.finding.known:
                finding = event.stats.entry.finding
                verb = "found" if event.stats.new else "still has the saved"
                say(f"{event.run.spec.name}: {verb} {finding.symptom} {finding.id}", self._console)
            case Finished():
                self._print_findings(event.run)

    def _print_findings(self, run: TargetRun) -> None:
        in_full = [stats for stats in run.findings.values() if self._verbose or not stats.entry.finding.known]
        for stats in run.findings.values():
            if stats not in in_full:
                say(text.known_line(stats.entry.finding), self._console)
        for stats in in_full:
            say("", self._console)
            say(text.found_text(run, stats, self._corpus_option), self._console)
        if in_full:
            say("", self._console)

    def _progress(self, event: Progress) -> None:
        now = time.monotonic()
        log_interval = min(max(_SHORTEST_LOG_INTERVAL, (now - self._began) / 20), _LONGEST_LOG_INTERVAL)
        if now - self._shown < (_TERMINAL_INTERVAL if self._live else log_interval):
            return
        self._shown, clock = now, duration(event.elapsed)
        if not self._live:
            for run in event.runs:
                if run.doing:
                    say(f"[{clock}] {status_table.line(snapshot(run))}", self._console)
            return
        room = max(1, self._console.height - 3)
        fitting = set(map(id, sorted(event.runs, key=lambda run: (not run.doing, not run.findings))[:room]))
        rows = status_table.table([snapshot(run) for run in event.runs if id(run) in fitting])
        totals = f"{clock} · {count(sum(run.cases for run in event.runs), 'case')}"
        if len(event.runs) > room:
            totals += f" · {len(event.runs) - room} more in `tilefuzz status`"
        table = printable("\n".join([*rows, totals]))
        self._live.update(Text(table, no_wrap=True, overflow="ellipsis"), refresh=True)


def _opening(event: Started) -> str:
    what = f"Fuzzing {count(event.tasks, 'pair' if event.are_pairs else 'target')}"
    if old := event.resumed:
        campaign = f"campaign {old.id} ({' '.join(old.targets) or 'the built-in kernels'})"
        if not old.has_budget_left:
            return (
                f"No kernel runs now, since {campaign} has used its budget. These are its old results. "
                "For new ones, give --time or more --cases, or leave out --resume."
            )
        what = f"Resuming {campaign} after {count(old.cases, 'case')} and {duration(old.seconds)},"
    return f"{what} with --seed {event.seed}. Findings go to {event.corpus}"
