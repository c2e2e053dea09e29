"""The terminal reporter: a live line on a terminal, and periodic plain lines in a log."""

import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from tilefuzz.fuzz import render
from tilefuzz.fuzz.events import Event, Finished, Found

_STYLES = {
    "FAIL(ED|ING)?|FLAKY": "bold red",
    "KNOWN|SKIPPED|NOT RUN|COULD NOT RUN": "bold yellow",
    "ok|FIXED": "bold green",
}
_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.1, 5.0


def say(text: str, console: Console | None = None) -> None:
    shown = Text(render.printable(text))
    for words, style in _STYLES.items():
        if match := re.match(rf"({words}) ", shown.plain):
            shown.stylize(style, 0, match.end(1))
    (console or Console()).print(shown, soft_wrap=True)


def complain(text: str) -> None:
    print(f"error: {render.printable(text)}", file=sys.stderr)


class Reporter(ExitStack):
    def __init__(self, corpus_option: Path | None) -> None:
        super().__init__()
        self._corpus_option = corpus_option
        self._console = Console()
        self._began = self._shown = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = None
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = self.enter_context(
                Live(self._spinner, console=self._console, transient=True, auto_refresh=False)
            )

    def __call__(self, event: Event) -> None:
        run = event.run
        if isinstance(event, Found):
            finding = event.bucket.entry.finding
            # A new finding's id changes if a smaller case of it turns up, so it waits for the report.
            news = f"found {finding.kind}" if event.bucket.new else f"still has the saved {finding.kind} {finding.id}"
            say(f"{run.spec.name}: {news}", self._console)
        elif isinstance(event, Finished):
            for bucket in run.buckets:
                seen = bucket.seen if bucket.new else bucket.seen - 1
                text = render.finding_text(bucket.entry.finding, seen, run.cases, run.source, self._corpus_option)
                say("", self._console)
                say(text, self._console)
            if run.buckets:
                say("", self._console)
        elif (now := time.monotonic()) - self._shown > (_TERMINAL_INTERVAL if self._live else _LOG_INTERVAL):
            self._shown = now
            counts = f"{render.count(run.cases, 'case')}, {render.count(len(run.buckets), 'finding')}"
            line = f"[{now - self._began:4.0f} s] {run.spec.name}: {counts} · {event.doing}"
            if self._live:
                self._spinner.update(text=Text(render.printable(line)))
                self._live.refresh()
            else:
                say(line, self._console)
