"""Builds the library that PyPTO's interpreter computes with, from the C++ in PyPTO's own package.

PyPTO would build it again in every process, with optimisation, which takes minutes. It only calls torch, so it is
built here without optimisation, and kept for each pair of versions.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tilefuzz.targets.devices import Unavailable


def load() -> None:
    """Loads the calculator, after building it if no earlier run has. Raises Unavailable."""
    import pypto
    import torch

    pypto_libraries, torch_folder = Path(pypto.__file__).parent / "lib", Path(torch.__file__).parent
    sources = sorted(pypto_libraries.glob("calculator/src/*.cpp"))
    digest = hashlib.sha256(b"".join([torch.__version__.encode(), *(source.read_bytes() for source in sources)]))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilefuzz")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"pypto-calculator-{digest.hexdigest()[:16]}.so"
    with library.with_suffix(".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # on a file system without locks, each job builds its own
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            includes = torch_folder / "include", torch_folder / "include/torch/csrc/api/include"
            _build(library, [
                f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", "-D__DEVICE__",
                *(f"-I{include}" for include in (*includes, pypto_libraries / "calculator/include")),
                *map(str, sources), f"-L{pypto_libraries}", f"-L{torch_folder / 'lib'}",
                "-lc_sec", "-ltorch_cpu", "-lc10",
            ])  # fmt: skip
    ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


def _build(library: Path, arguments: list[str]) -> None:
    if not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        raise Unavailable("PyPTO's interpreter needs a C++ compiler, once. Install g++, or name another in CXX.")
    unfinished = library.with_suffix(f".{os.getpid()}.part")
    command = [compiler, "-O0", "-std=c++17", "-shared", "-fPIC", "-w", *arguments, "-o", str(unfinished)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        error = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
        raise Unavailable(f"{compiler} cannot build PyPTO's calculator for this torch: {error[:300]}")
    unfinished.replace(library)
