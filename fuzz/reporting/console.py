"""The terminal reporter: a live table on a terminal, and periodic plain lines in a log."""

import time
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tilefuzz.fuzz.reporting import status_table, text
from tilefuzz.fuzz.reporting.events import Event, Finished, Found, Notice, Progress, snapshot
from tilefuzz.fuzz.reporting.terminal import count, duration, printable, say

_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.1, 5.0


class Reporter(ExitStack):
    def __init__(self, corpus_option: Path | None) -> None:
        super().__init__()
        self._corpus_option = corpus_option
        self._console = Console()
        self._began = self._shown = time.monotonic()
        self._live = None
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = self.enter_context(Live(console=self._console, transient=True, auto_refresh=False))

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._progress(event)
        elif isinstance(event, Notice):
            say(event.text, self._console)
        elif isinstance(event, Found):
            finding = event.sighting.entry.finding
            news = "found" if event.sighting.new else "still has the saved"
            say(f"{event.run.spec.name}: {news} {finding.kind} {finding.id}", self._console)
        elif isinstance(event, Finished) and event.run.findings:
            for each in event.run.findings.values():
                say("", self._console)
                say(text.sighting_text(event.run, each, self._corpus_option), self._console)
            say("", self._console)

    def _progress(self, event: Progress) -> None:
        now = time.monotonic()
        # A log of days should stay short enough to read.
        interval = _TERMINAL_INTERVAL if self._live else min(max(_LOG_INTERVAL, (now - self._began) / 20), 60.0)
        if now - self._shown < interval:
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
        hidden = f" · {len(event.runs) - room} more in `tilefuzz status`" * (len(event.runs) > room)
        text = printable("\n".join([*rows, totals + hidden]))
        self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
