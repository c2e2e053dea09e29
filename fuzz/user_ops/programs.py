"""Any program as a target: it reads a folder of golden files, and writes its results there."""

import inspect
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import FORMATS, Array, dtype_name, raw, stored_name
from tilefuzz.core.ops import find_op
from tilefuzz.corpus.golden import Golden, TensorFile
from tilefuzz.corpus.pypto import naming_for
from tilefuzz.fuzz.export.golden import completed
from tilefuzz.targets.declare import DECLARED, target
from tilefuzz.targets.devices import SCRATCH, Unavailable
from tilefuzz.targets.frameworks.base import Fault
from tilefuzz.targets.spec import Spec
from tilefuzz.targets.worker.supervisor import ending

_DECLINED = 77  # as test harnesses since Automake spell "skipped"
_FOLDER = "{dir}"
_INDEX_DTYPES = ("int32", "int64")


def command(
    op: str | Callable[..., Any],
    arguments: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    name: str | None = None,
    optional: Sequence[str] = (),
    result_dtype: str | None = None,
    names: str = "plain",
    knobs: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Declares a program as a kernel to fuzz. It is run once for each call, on a new folder of golden files.

    Args:
        op: the operation that the program implements.
        arguments: its command line, which no shell sees. "{dir}" stands for the folder; without one, the folder
            is the last argument. It runs in the folder of the file that declares it.
        name: the target's name. The default is the program's.
        optional: the optional arguments and buffers that it supports.
        result_dtype: what out.bin holds, if not what a buffer named `out` would.
        names: "pypto" for the names and forms that PyPTO's C++ tests read.
        knobs: its own settings, which it finds among the scalars.
        options: `where`, `requires`, `layout`, `precision`, `conventions`, `atomics` and `runs_as`, as for `target`.
    """
    signature = find_op(op)
    home = Path(sys._getframe(1).f_globals.get("__file__", "./_")).resolve().parent
    written = shlex.split(arguments) if isinstance(arguments, str) else arguments
    words = [os.fspath(each) for each in ([written] if isinstance(written, os.PathLike) else written)]
    if not words:
        raise UsageError("command needs a program to run.")
    valid = ("where", "requires", "layout", "precision", "conventions", "atomics", "runs_as")
    for option in options.keys() - valid:
        raise unknown("option of command", option, ["name", "optional", "result_dtype", "names", "knobs", *valid])
    if names not in ("plain", "pypto"):
        raise unknown("value of names", names, ["plain", "pypto"])
    if names == "pypto" and naming_for(signature.name) and options.get("layout"):
        raise UsageError('names="pypto" fixes the layout, so leave out layout=.')
    extra = [optional] if isinstance(optional, str) else list(optional)
    for each in set(extra) - set(signature.optional):
        raise unknown(f"optional argument of {signature.name}", each, signature.optional)
    stored_as = result_dtype and dtype_name(result_dtype)
    if stored_as and stored_as not in FORMATS and stored_as not in _INDEX_DTYPES:
        raise unknown("result_dtype", result_dtype, [*FORMATS, *_INDEX_DTYPES])
    label = options.pop("runs_as", None)

    def runs_as() -> str | None:
        if not shutil.which(home / words[0] if os.sep in words[0] else words[0]):
            raise Unavailable(f"{words[0]} is not an executable program, looking from {home}. Build it first.")
        return label() if callable(label) else label  # type: ignore[no-any-return]

    def kernel(**given: Any) -> Array:
        with tempfile.TemporaryDirectory(dir=os.environ.get(SCRATCH)) as folder:
            return _call(spec, words, home, Path(folder), given, names, stored_as)

    taken = [*(each.name for each in signature.arguments if not each.optional), *extra, *(knobs or {})]
    taken += signature.results[1:]
    parameters = [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in dict.fromkeys(taken)]
    kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    kernel.__doc__ = shlex.join(words)
    target(op, framework="program", name=name or Path(words[0]).name, knobs=knobs, runs_as=runs_as, **options)(kernel)
    spec = DECLARED[-1].spec


def _call(
    spec: Spec, words: list[str], home: Path, folder: Path, given: dict[str, Any], names: str, dtype: str | None
) -> Array:
    op = find_op(spec.op)
    shape, usual_dtype = given.pop("result")
    buffers = {each.name: given.pop(each.name) for each in op.outputs if each.name in given}
    golden = Golden(Case(op.name, {}, spec.space.optional), given, spec.precision, spec.conventions)
    if names == "pypto":
        try:
            golden, _ = completed(golden, naming_for(op.name), nz=True)
        except UsageError as reason:
            raise Unsupported(str(reason)) from None
        dtype = dtype or naming_for(op.name).result_dtype
    results = {
        name: TensorFile(folder / f"{name}.bin", stored_name(each.dtype), each.shape) for name, each in buffers.items()
    }
    first = op.results[0]
    results[first] = TensorFile(folder / f"{first}.bin", dtype or usual_dtype, tuple(shape))
    manifest = replace(golden, wanted=results, layouts=spec.layout).write(folder)

    line = [each.replace(_FOLDER, str(folder)) for each in words]
    line += [str(folder)] * (line == words)
    try:
        status = subprocess.run(line, cwd=home, stdin=subprocess.DEVNULL, check=False).returncode
    except OSError as error:
        raise UsageError(f"{words[0]} does not start: {error.strerror}.") from None
    if status == _DECLINED:
        raise Unsupported(f"the program exited with status {_DECLINED}")
    if status:
        raise Fault(Kind.CRASH, ending(status), f"the program {ending(status)}")

    for name, record in manifest["inputs"].items() if names == "plain" else ():
        # The fuzzer compares the inputs after a call, so a change to a file must reach them.
        file = TensorFile.of(folder, record)
        if not isinstance(given.get(name), np.ndarray):
            continue
        if not file.path.is_file() or file.path.stat().st_size != given[name].nbytes:
            raise Fault(Kind.INPUT_MODIFIED, name, f"the program resized or removed {file.path.name}")
        raw(given[name])[...] = raw(file.read())
    for name, buffer in buffers.items():
        buffer[...] = _read(name, results[name])
    return _read(first, results[first])


def _read(name: str, slot: TensorFile) -> Array:
    if not slot.path.is_file():
        raise Fault(Kind.UNWRITTEN_OUTPUT, name, f"the program exited with status 0, but wrote no {name}.bin")
    try:
        return slot.read()
    except UsageError as problem:
        raise Fault(Kind.WRONG_SHAPE, name, str(problem).replace(f"{slot.path.parent}/", "")) from None
