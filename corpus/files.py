"""Reading files that may be damaged or too new, and writing them so that they are never half there."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from tilefuzz.core.errors import UsageError

_LARGEST_FILE = 2**26


class Newer(Exception):
    """Says what a file uses that this release does not have."""


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"it is larger than the limit of {_LARGEST_FILE // 2**20} MiB")
    return path.read_bytes()


@contextlib.contextmanager
def reading(path: Path, remedy: str = "Restore it, or delete its folder") -> Iterator[None]:
    try:
        yield
    except Newer as newer:
        raise UsageError(f"{path} comes from a newer release: it uses {newer}. Upgrade tilefuzz.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        if isinstance(error, json.JSONDecodeError):
            problem = f"it is not complete JSON, at line {error.lineno}"
        raise UsageError(f"{path} is damaged: {problem}. {remedy}.") from None
