"""Reading files that may be damaged or too new, and writing them so that they are never half there."""

import contextlib
import errno
import json
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilefuzz.core.errors import UsageError

LARGEST_FILE = 2**26
LFS_POINTER = b"version https://git-lfs."
_MOST_VALUES = 2_000_000
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)  # which Windows lacks


class Newer(Exception):
    """Raised for a file from a newer release. Its message says what the file uses that this release lacks."""


class Refused(ValueError):
    """Raised for a file that is not damaged, but cannot be read as it is. Its message follows the file's name."""


class CannotRead(UsageError):
    """A file cannot be read. The message names it, and the remedy."""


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

        flags = os.O_RDONLY if self.path.is_dir() else os.O_RDWR | os.O_CREAT
        descriptor = os.open(self.path, flags | os.O_NOFOLLOW, 0o666)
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


def refuse_links(*paths: Path) -> None:
    """Raises CannotWrite if one of these is a link, through which a corpus could have files written anywhere."""
    for path in paths:
        if path.is_symlink():
            raise CannotWrite(f"{path} is a link, and tilefuzz writes through none in a corpus. Put a copy there.")


def read_bytes(path: str | Path) -> bytes:
    """Reads a plain file. Raises ValueError if it is too large, and Refused if it is no such file."""
    # Opening a pipe would wait for a writer.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Refused("is not a plain file, but a pipe or a device. Restore it")
        if status.st_size > LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {LARGEST_FILE // 2**20} MiB")
        data = file.read(status.st_size)
    if data.startswith(LFS_POINTER):
        raise Refused("is a Git LFS pointer, not the data. Run `git lfs pull`")
    return data


def parse_json(data: bytes) -> Any:
    """Parses JSON. Raises ValueError for so many values that they would take hundreds of megabytes."""
    if len(data) > _MOST_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise ValueError(f"it holds more than the limit of {_MOST_VALUES:,} values")
    return json.loads(data)


@contextlib.contextmanager
def reading(path: str | Path, remedy: str = "Restore it, or delete its folder") -> Iterator[None]:
    """Turns any error in reading this file into CannotRead, which names the file and the remedy."""
    try:
        yield
    except (CannotWrite, CannotRead):
        raise
    except Newer as newer:
        raise CannotRead(f"{path} comes from a newer release: it uses {newer}. Upgrade tilefuzz.") from None
    except Refused as reason:
        raise CannotRead(f"{path} {reason}.") from None
    except OSError as error:
        raise CannotRead(f"cannot read {path}: {error.strerror}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")[:300]
        if isinstance(error, json.JSONDecodeError):
            problem = f"it is not complete JSON, at line {error.lineno}"
        raise CannotRead(f"{path} is damaged: {problem}. {remedy}.") from None
