"""Any program as a target: it reads a folder of golden files, and writes its results there."""

import errno
import inspect
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from tilefuzz.targets.worker.host_process import ending

# The shape and dtype of each result that is not a buffer.
Returns = dict[str, tuple[tuple[int, ...], str]]

_DECLINED = 77  # as test harnesses since Automake spell "skipped"
_LEAST_FREE_BYTES = 2**16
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
    working_dir = Path(sys._getframe(1).f_globals.get("__file__", "./_")).resolve().parent
    written = shlex.split(arguments) if isinstance(arguments, str) else arguments
    words = [os.fspath(word) for word in ([written] if isinstance(written, os.PathLike) else written)]
    if not words:
        raise UsageError("command needs a program to run.")
    valid_options = ("where", "requires", "layout", "precision", "conventions", "atomics", "runs_as")
    for option in options.keys() - valid_options:
        raise unknown(
            "option of command", option, ["name", "optional", "result_dtype", "names", "knobs", *valid_options]
        )
    if names not in ("plain", "pypto"):
        raise unknown("value of names", names, ["plain", "pypto"])
    if names == "pypto":
        naming_for(signature.name)  # raises UsageError if PyPTO has no test for the op
        if options.get("layout"):
            raise UsageError('names="pypto" fixes the layout, so leave out layout=.')
    extra = [optional] if isinstance(optional, str) else list(optional)
    for unknown_name in set(extra) - set(signature.optional):
        raise unknown(f"optional argument of {signature.name}", unknown_name, signature.optional)
    stored_as = dtype_name(result_dtype) if result_dtype else None
    if stored_as and stored_as not in FORMATS and stored_as not in _INDEX_DTYPES:
        raise unknown("result_dtype", result_dtype, [*FORMATS, *_INDEX_DTYPES])
    label = options.pop("runs_as", None)

    def runs_as() -> str | None:
        if not shutil.which(working_dir / words[0] if os.sep in words[0] else words[0]):
            raise Unavailable(f"{words[0]} is not an executable program, looking from {working_dir}. Build it first.")
        return label() if callable(label) else label  # type: ignore[no-any-return]

    def kernel(returns: Returns, **given: Any) -> Array | dict[str, Array]:
        with tempfile.TemporaryDirectory(dir=os.environ.get(SCRATCH)) as folder:
            try:
                results = _call(_Program(spec, words, working_dir, names, stored_as), Path(folder), given, returns)
            except Fault:
                if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:  # a program fails in its own way there
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder) from None
                raise
        return results if len(results) > 1 else results.popitem()[1]

    taken = [*(argument.name for argument in signature.arguments if not argument.optional), *extra, *(knobs or {})]
    parameters = [inspect.Parameter(parameter, inspect.Parameter.KEYWORD_ONLY) for parameter in dict.fromkeys(taken)]
    kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    kernel.__doc__ = shlex.join(words)
    target(op, framework="program", name=name or Path(words[0]).name, knobs=knobs, runs_as=runs_as, **options)(kernel)
    spec = DECLARED[-1].spec


@dataclass(frozen=True)
class _Program:
    spec: Spec
    words: list[str]
    working_dir: Path
    names: str
    result_dtype: str | None  # of the file out.bin, or whatever the first result is called


def _call(program: _Program, folder: Path, given: dict[str, Any], returns: Returns) -> dict[str, Array]:
    """Writes a call's golden files into a folder, runs the program on them, and returns the results that it wrote."""
    spec, op, result_dtype = program.spec, program.spec.space.op, program.result_dtype
    buffers = {output.name: given.pop(output.name) for output in op.outputs if output.name in given}
    golden = Golden(op, Case(op.name, {}, spec.space.optional), given, spec.precision, spec.conventions)
    if program.names == "pypto":
        try:
            golden, _ = completed(golden, naming_for(op.name), nz=True)
        except UsageError as reason:
            raise Unsupported(str(reason)) from None
        result_dtype = result_dtype or naming_for(op.name).result_dtype
    forms = dict(returns) | {name: (buffer.shape, stored_name(buffer.dtype)) for name, buffer in buffers.items()}
    files = {name: TensorFile(folder / f"{name}.bin", dtype, shape) for name, (shape, dtype) in forms.items()}
    if result_dtype:
        files[op.results[0]] = replace(files[op.results[0]], dtype=result_dtype)
    manifest = replace(golden, wanted=files, layouts=spec.layout).write(folder)
    _run(program, folder)
    if program.names == "plain":
        _copy_back_inputs(folder, manifest["inputs"], given)
    for name, buffer in buffers.items():
        buffer[...] = _read(name, files[name])
    return {name: _read(name, files[name]) for name in returns}


def _run(program: _Program, folder: Path) -> None:
    command_line = [word.replace(_FOLDER, str(folder)) for word in program.words]
    if command_line == program.words:
        command_line.append(str(folder))
    try:
        status = subprocess.run(command_line, cwd=program.working_dir, stdin=subprocess.DEVNULL, check=False).returncode
    except OSError as error:
        raise UsageError(f"{command_line[0]} does not start: {error.strerror}.") from None
    if status == _DECLINED:
        raise Unsupported(f"the program exited with status {_DECLINED}")
    if status:
        raise Fault(Kind.CRASH, ending(status), f"the program {ending(status)}")


def _copy_back_inputs(folder: Path, records: dict[str, Any], given: dict[str, Any]) -> None:
    """Copies each input's file back into the input, so that the fuzzer sees any change that the program made."""
    for name, record in records.items():
        file = TensorFile.of(folder, record)
        if not file.path.is_file() or file.path.stat().st_size != given[name].nbytes:
            raise Fault(Kind.INPUT_MODIFIED, name, f"the program resized or removed {file.path.name}")
        raw(given[name])[...] = raw(file.read())


def _read(name: str, file: TensorFile) -> Array:
    if not file.path.is_file():
        raise Fault(Kind.UNWRITTEN_OUTPUT, name, f"the program exited with status 0, but wrote no {name}.bin")
    try:
        return file.read()
    except UsageError as problem:
        raise Fault(Kind.WRONG_SHAPE, name, str(problem).replace(f"{file.path.parent}/", "")) from None
