"""PRIVATE API: declines a call that Triton's interpreter would not finish in time, so that it is not taken for a hang.

The check comes between programs. A program that never ends does not reach it, and is still a hang.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from tilefuzz.core.errors import TooSlow
from tilefuzz.targets.frameworks.triton.patching import wrap

# Programs differ in length, and the first also pays for rewriting the kernel, so a forecast waits for this share of
# the time, or for this many seconds.
_SHARE_TO_MEASURE, _SECONDS_TO_MEASURE = 1 / 4, 1.0
_USABLE_SHARE = 0.7  # the rest is for the wrapper's own work


@dataclass
class _Progress:
    timeout: float = math.inf
    earlier_seconds: float = 0.0  # of the call's earlier launches
    # Of the current launch.
    began: float = 0.0
    programs: int = 0
    started: int = 0


_progress = _Progress()


@contextmanager
def within(timeout: float) -> Iterator[None]:
    global _progress
    _progress = _Progress(timeout)
    try:
        yield
    finally:
        _progress = _Progress()


def _launch(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    _progress.began, _progress.started = time.monotonic(), 0
    try:
        return original(*arguments, **named)
    finally:
        _progress.earlier_seconds += time.monotonic() - _progress.began


def _set_grid(original: Callable[..., Any], builder: Any, *grid: int) -> Any:
    _progress.programs = math.prod(map(int, grid))
    return original(builder, *grid)


def _begin_program(original: Callable[..., Any], *arguments: Any) -> Any:
    progress = _progress
    seconds, finished = time.monotonic() - progress.began, progress.started
    progress.started += 1
    is_measured = seconds > min(_SHARE_TO_MEASURE * progress.timeout, _SECONDS_TO_MEASURE) and finished > 1
    forecast = progress.earlier_seconds + seconds * (progress.programs / finished if is_measured else 1)
    if forecast > _USABLE_SHARE * progress.timeout:
        raise TooSlow("Triton's interpreter would take longer than --timeout")
    return original(*arguments)


def install() -> None:
    wrap(GridExecutor, "__call__", _launch)
    wrap(InterpreterBuilder, "set_grid_dim", _set_grid)
    wrap(InterpreterBuilder, "set_grid_idx", _begin_program)
