"""Copies a user's kernel files to a host that does not share this one's disk."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.worker.loader import import_root
from tilefuzz.targets.worker.sources import is_file, parts_of

# Code, and what it compiles or loads. Data and other files beside a kernel are not sent.
_SUFFIXES = {".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so", ".ptx", ".cubin"}
_MOST_FILES, _MOST_BYTES = 20_000, 2**27


@dataclass(frozen=True)
class SourceBundle:
    files: dict[str, tuple[bytes, bool]]  # by relative path, with whether each is executable
    sources: dict[str, str]  # the path in the bundle of each source that is in it

    @staticmethod
    def of(sources: list[str]) -> "SourceBundle":
        """Bundles each source with the code in and below its folder. A module from elsewhere must be installed."""
        paths = {part: path for source in sources for part in parts_of(source) if (path := _file_of(part))}
        roots = list(dict.fromkeys(import_root(path) for path in paths.values()))
        files, size = {}, 0
        for number, root in enumerate(roots):
            for path in _code_in(root):
                size += path.stat().st_size
                if size > _MOST_BYTES:
                    raise _too_much(root)
                files[f"{number}/{path.relative_to(root)}"] = path.read_bytes(), os.access(path, os.X_OK)
        bundled_paths = {}
        for source, path in paths.items():
            root = import_root(path)
            bundled_paths[source] = f"{roots.index(root)}/{path.relative_to(root)}"
            files.setdefault(bundled_paths[source], (path.read_bytes(), False))  # a problem may be JSON
        return SourceBundle(files, bundled_paths)

    def unpack(self, parent: str) -> dict[str, str]:
        """Writes the files into a folder under `parent`, and returns the path of each source there.

        A job may be killed at any time, so jobs share one lasting copy.
        """
        digest = hashlib.sha256()
        for name, (data, _) in sorted(self.files.items()):
            digest.update(os.fsencode(name) + hashlib.sha256(data).digest())
        folder = Path(parent, f"tilefuzz-kernels-{os.getuid()}-{digest.hexdigest()[:16]}")
        if self.files and not folder.exists():
            staging = Path(tempfile.mkdtemp(dir=parent))
            for name, (data, is_executable) in self.files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).write_bytes(data)
                (staging / name).chmod(0o700 if is_executable else 0o600)
            try:
                staging.rename(folder)
            except OSError:  # another job was quicker
                shutil.rmtree(staging)
        if self.files and folder.stat().st_uid != os.getuid():
            raise UsageError(f"{folder} belongs to another user. Remove it, or set TMPDIR on that node.")
        return {source: str(folder / name) for source, name in self.sources.items()}


def _file_of(source: str) -> Path | None:
    module = Path(*source.split("."))
    candidates = [Path(source)] if is_file(source) else [module.with_suffix(".py"), module / "__init__.py"]
    return next((path.resolve() for path in candidates if path.is_file()), None)


def _code_in(root: Path) -> Iterator[Path]:
    file_count = 0
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if name[0] != "." and not Path(folder, name, "pyvenv.cfg").exists()]
        file_count += len(names)
        if file_count > _MOST_FILES:
            raise _too_much(root)
        for path in (Path(folder, name) for name in names if name[0] != "."):
            is_program = not path.suffix and os.access(path, os.X_OK)
            if (path.suffix in _SUFFIXES or is_program) and path.is_file() and os.access(path, os.R_OK):
                yield path


def _too_much(root: Path) -> UsageError:
    return UsageError(
        f"{root} holds too much to ship: the limits are {_MOST_FILES:,} files and {_MOST_BYTES // 2**20} MiB of code. "
        "Move the kernel file to a folder of its own, and install what it imports on the nodes."
    )
