"""Finds the line of a reference at which something happened."""

import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_OWN_CODE = tuple(
    str(Path(__file__).parents[2] / part) for part in ("oracles", "fuzz", "targets", "strategies", "core")
)
_FRAMEWORKS = tuple(f"-packages/{name}/" for name in ("torch", "jax", "numpy", "einops", "pytest", "_pytest", "pluggy"))


def _is_reference(filename: str) -> bool:
    is_python = filename.startswith((sysconfig.get_path("stdlib"), "<")) and "-packages" not in filename
    return not (is_python or filename.startswith(_OWN_CODE) or any(name in filename for name in _FRAMEWORKS))


def place_among(frames: Iterable[tuple[str, int | None]]) -> str:
    """Returns "FILE, line N" for the first of these frames that is in a reference, or else ""."""
    return next((f"{Path(name).name}, line {line}" for name, line in frames if _is_reference(name)), "")


def current_place() -> str:
    return place_among((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def place_of(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return getattr(error, "place", "") or place_among(reversed(frames))


def error_text(error: BaseException) -> str:
    """Returns an error of a reference in one line, with its place."""
    text, place = f"{type(error).__name__}: {error}".partition("\n")[0], place_of(error)
    return f"{text} ({place})" if place else text
