"""Imports a file or a module for the targets that it declares. Only a host does this."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.declare import BROKEN, DECLARED, Target
from tilefuzz.targets.frameworks import EXTRAS, install_hint
from tilefuzz.targets.frameworks.base import asks_for_a_gpu
from tilefuzz.targets.frameworks.without_gpu import pretending_for_triton
from tilefuzz.targets.worker.sources import is_file, parts_of

_OWN_FILES = (str(Path(__file__).parents[2]), "<frozen", str(Path(importlib.__file__).parent))


class NoSuchModule(UsageError):
    """The source is the name of a module that does not exist."""


def load(source: str) -> list[Target]:
    """Imports a source, and returns the targets that it declares. Raises UsageError."""
    sys.path.insert(0, os.getcwd())
    try:
        with pretending_for_triton():
            if len(files := parts_of(source)) > 1:
                # As a user's file would, it declares an op and a target. So it lies above this package.
                importlib.import_module("tilefuzz.fuzz.user_ops.problems").declare_pair(*map(Path, files))
            elif is_file(source):
                import_file(Path(source).resolve())
            else:
                importlib.import_module(source)
    except BaseException as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}.")
        error_type = NoSuchModule if is_absent and not is_file(source) else UsageError
        raise error_type(f"cannot import {source}: {_explain(error)}") from None
    for name, count in Counter(target.spec.name for target in DECLARED).items():
        if count > 1:
            raise UsageError(f"{source} declares {count} targets named {name}. Tell them apart with name=.")
    if not DECLARED and BROKEN:
        raise UsageError(f"cannot run {source}: " + "\n".join(dict.fromkeys(BROKEN.values())))
    if not DECLARED:
        raise UsageError(f'{source} declares no target. Put @tilefuzz.target("OP") above a function in it.')
    return list(DECLARED)


def import_root(path: Path) -> Path:
    """Returns the folder that a file is imported from: its own, or the one that holds its package."""
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    return root


def import_file(path: Path, names: Mapping[str, Any] | None = None) -> ModuleType:
    """Imports a file, and returns its module. Unless it is part of a package, it starts with these names."""
    root = import_root(path)
    name = ".".join([*path.parent.relative_to(root).parts, path.stem])
    sys.path.insert(0, str(root))
    if root != path.parent:
        # Part of a package, so that its relative imports work; siblings can still be imported by name.
        sys.path.append(str(path.parent))
        return importlib.import_module(name.removesuffix(".__init__"))
    name = name.replace(".", "_")
    if name in sys.modules:
        name += "_under_test"
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(sys.modules[name]).update(names or {})
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _explain(error: BaseException) -> str:
    text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        text = install_hint(error.name)
    elif asks_for_a_gpu(error):
        text = f"it asks for a GPU as it is imported. Use one, or make that line depend on the tensors' device: {text}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_FILES)]
    mine = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f"{text} ({Path(mine[-1].filename).name}, line {mine[-1].lineno})" if mine else text
