"""The signals that stop a campaign."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[..., None]) -> Iterator[None]:
    """Sets a handler for a while. A signal that nohup or a shell ignores stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()  # no other may set one
    heeded = [number for number in STOPPING if is_main and signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler or signal.SIG_DFL)


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Callable[[], None]]:
    """Gives a function that raises KeyboardInterrupt if a signal has come, so that no count is left half updated.

    A second signal does not wait for it.
    """
    has_come = False

    def check() -> None:
        if has_come:
            raise KeyboardInterrupt

    def note(*_: object) -> None:
        nonlocal has_come
        check()
        has_come = True

    with handling_stop_signals(note):
        yield check
