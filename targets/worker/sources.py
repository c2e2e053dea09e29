"""Sources: the file or module that declares targets, or a solution's file together with its problem's."""

import os
from collections.abc import Callable

_REFERENCE = " --reference "


def is_file(source: str) -> bool:
    return source.endswith((".py", ".json")) or os.sep in source


def paired(solution: str, problem: str) -> str:
    """Returns the source for a solution, given its problem. It reads as it is typed."""
    return f"{solution}{_REFERENCE}{problem}"


def parts_of(source: str) -> list[str]:
    """Returns the file or module of a source, and then its problem's file if it has one."""
    return source.split(_REFERENCE, 1)


def with_files_changed(source: str, change: Callable[[str], str]) -> str:
    return _REFERENCE.join(change(part) if is_file(part) else part for part in parts_of(source))
