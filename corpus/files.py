"""Reading files that may be damaged or too new, and writing them so that they are never half there."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from tilefuzz.core.errors import UsageError

LARGEST_FILE = 2**26


class Newer(Exception):
    """Raised for a file from a newer release. Its message says what the file uses that this release lacks."""


class CannotWrite(UsageError):
    """The corpus cannot be written. Unlike a broken target, this ends a run, whose next finding would be lost."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room" if is_full else "Choose a writable folder with --corpus"
        raise CannotWrite(f"cannot write to the corpus at {path}: {error.strerror}. {remedy}.") from None


class Lock:
    """A lock that excludes other processes. It is released when the process that holds it ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def take(self) -> bool:
        """Tries to lock the file or folder, without waiting. Raises OSError if the file cannot be made."""
        import fcntl  # which Windows lacks, where a corpus can still be read

        descriptor = os.open(self.path, os.O_RDONLY if self.path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        except OSError:  # a file system without locks, on which nobody else can hold one either
            pass
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        import fcntl

        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked child may have the file open too
            os.close(self._descriptor)
            self._descriptor = None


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


def read_bytes(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {LARGEST_FILE // 2**20} MiB")
        return file.readall()


@contextlib.contextmanager
def reading(path: str | Path, remedy: str = "Restore it, or delete its folder") -> Iterator[None]:
    """Turns any error in reading this file into a UsageError that names the file and the remedy."""
    try:
        yield
    except CannotWrite:
        raise
    except Newer as newer:
        raise UsageError(f"{path} comes from a newer release: it uses {newer}. Upgrade tilefuzz.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        if isinstance(error, json.JSONDecodeError):
            problem = f"it is not complete JSON, at line {error.lineno}"
        raise UsageError(f"{path} is damaged: {problem}. {remedy}.") from None
