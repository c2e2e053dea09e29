"""The command line."""

import os
import signal

from tilefuzz.fuzz.cli.commands import INTERRUPTED

__all__ = ["main"]


def main() -> None:
    """Runs the command line. Ctrl-C during its imports ends it at once, since they turn that into odd errors."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    from tilefuzz.fuzz.cli import app

    signal.signal(signal.SIGINT, on_interrupt)
    app.main()
