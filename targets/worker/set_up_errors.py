"""Tells an exception that says something about a kernel from one that only shows a broken set-up."""

import errno
import inspect
import os
import re
import traceback
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.frameworks.base import first_line

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_WRONG_ARGUMENTS = re.compile(
    r"\(\) (got an unexpected keyword|got multiple values|missing \d+ required|takes .* positional argument)"
)
_CHECKS_A_RESULT = re.compile(r"isnan|isinf|isfinite|allclose|assert_close|\bnans?\b", re.IGNORECASE)
_REFUSAL = re.compile(r"support|must|require|expect|exceed", re.IGNORECASE)
_FRAMEWORK = re.compile(r"-packages/(torch|triton|jax|numpy)/")
# Frames in which a launch passes its arguments on.
_LAUNCHERS = (
    inspect.__file__,
    os.sep + os.path.join("triton", "runtime", ""),
    str(Path(__file__).parents[1] / "frameworks"),
)


def set_up_problem(error: BaseException, home: str | None) -> str | None:
    """Returns what is wrong with the set-up, if a call raised for that reason. `home` is the target's file."""
    if isinstance(error, UsageError):
        return str(error)
    summary = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
    if isinstance(error, ImportError):
        return f"{summary}. Fix that import."
    if any(text in str(error) for text in _NO_ROOM):
        return f"a disk is full ({summary}). Make room, or set TMPDIR to a folder that has some."
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if not _only_passes_on(frame)), None)
    if last and last.filename == home and _is_wrong_whatever_the_inputs(error):
        return f"{summary} ({Path(last.filename).name}, line {last.lineno}). Fix that line."
    return None


def _only_passes_on(frame: traceback.FrameSummary) -> bool:
    return frame.name == "__getattr__" or any(part in frame.filename for part in _LAUNCHERS)


def _is_wrong_whatever_the_inputs(error: BaseException) -> bool:
    """Whether the line that raised could never have run. What a variable holds may depend on the path."""
    if isinstance(error, NameError):
        return not isinstance(error, UnboundLocalError) and "is not defined" in str(error)
    if isinstance(error, AttributeError):
        return inspect.ismodule(error.obj) or hasattr(error.obj, "shape")
    return isinstance(error, TypeError) and bool(_WRONG_ARGUMENTS.search(str(error)))


def asserted_limit(error: BaseException) -> str | None:
    """Returns the line with which a kernel refused its arguments on purpose, if that is what the error is."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not _FRAMEWORK.search(frame.filename) and not _only_passes_on(frame)]
    line = (own[-1].line or "") if own else ""
    if _CHECKS_A_RESULT.search(f"{line} {error}"):
        return None
    is_raised_there = bool(own) and own[-1] is frames[-1]
    is_assertion = isinstance(error, AssertionError) and (is_raised_there or "static_assert" in line)
    says_so = isinstance(error, ValueError | NotImplementedError) or _REFUSAL.search(str(error))
    is_refusal = is_raised_there and line.startswith("raise") and says_so
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}: {line[:160]}" if is_assertion or is_refusal else None
