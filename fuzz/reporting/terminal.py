"""Numbers, tables and messages for a terminal or a log."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {
    "FAIL(ED|ING)?|FLAKY": "bold red",
    "KNOWN|SKIPPED|INCONCLUSIVE|NOT RUN|NOT SEEN|COULD NOT RUN": "bold yellow",
    "ok|FIXED": "bold green",
}


def say(text: str, console: "Console | None" = None) -> None:
    """Prints text, with a verdict at its start in colour. `console` is for when a live table is on the screen."""
    text = printable(text)
    verdicts = [(match, style) for words, style in _STYLES.items() if (match := re.match(rf"({words}) ", text))]
    if not (console.is_terminal if console else verdicts and sys.stdout.isatty()):
        try:
            print(text, flush=True)
        except BrokenPipeError:  # as after `| head`. The work and its exit status do not depend on a reader
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError:  # such as a log on a full disk, which must not end the run or hide a finding
            with contextlib.suppress(OSError):
                os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
                sys.stdout.flush()
        return
    from rich.console import Console
    from rich.text import Text

    shown = Text(text)
    for match, style in verdicts:
        shown.stylize(style, 0, match.end(1))
    (console or Console()).print(shown, soft_wrap=True)


def complain(text: str) -> None:
    print(f"error: {printable(text)}", file=sys.stderr)


def printable(text: str) -> str:
    """Removes control characters, so that a kernel's output or a saved file cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", re.sub(r"\x1b\[[\d;]*m", "", text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def share(part: int, whole: int) -> str:
    """Returns a percentage, rounded down so that 100% means all."""
    return f"{100 * part // whole if whole else 100}%"


def duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{int(seconds % 60):02}s" if minutes else f"{seconds:.1f} s"


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    form = "".join(f"  {{:{'>' if at in right else '<'}{width or ''}}}" for at, width in enumerate(widths))
    return [form.format(*row).rstrip() for row in rows]


def lines(heading: str, rows: list[tuple[str, str]]) -> str:
    """Returns a heading with labelled lines below it. Rows without text are left out."""
    indented = [f"{label:<12}" + text.replace("\n", "\n" + " " * 12) for label, text in rows if text]
    return "\n".join([heading, *indented])
