"""PRIVATE API: compiles each launch in Triton's interpreter for a GPU that is not there. Nothing compiled is run.

The interpreter rewrites `triton.language`, and makes every kernel an object that the compiler does not know. So each
compilation happens in a fork that undoes both. That also keeps a crash of the compiler from ending the worker.
"""

import gc
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CellType, SimpleNamespace
from typing import Any, NoReturn

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import cache, driver
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tilefuzz.core.errors import Unsupported
from tilefuzz.targets.frameworks import autotuning
from tilefuzz.targets.frameworks.base import last_line
from tilefuzz.targets.frameworks.triton.patching import wrap
from tilefuzz.targets.frameworks.triton.private import LibdeviceStandIn
from tilefuzz.targets.frameworks.without_gpu import SHARED_MEMORY
from tilefuzz.targets.worker.host_process import ending

_MOST_THREADS, _TENSOR_MEMORY_COLUMNS = 1024, 512
# What the interpreter rewrites, as it was before any launch.
_LANGUAGE = {
    owner: dict(vars(owner))
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
}  # fmt: skip


@dataclass(frozen=True)
class _Refusal:
    """One of Triton's own errors, which autotuners and wrappers catch by type."""

    error: Callable[..., Exception]
    arguments: tuple[Any, ...]


def compile_launches(generation: str) -> None:
    """Makes each launch compile first, for a generation such as "sm90", and raise what a launch on that GPU would."""
    refusals: dict[Hashable, _Refusal | None] = {}
    cache.triton_key()  # it hashes Triton's library, which each fork would otherwise do again

    def launch(original: Callable[..., Any], kernel: Any, *given: Any, grid: Any, warmup: bool, **named: Any) -> Any:
        arguments = dict(zip(kernel.arg_names, given, strict=False)) | named
        key = kernel, *((name, _specialised(value, _is_constant(kernel, name))) for name, value in arguments.items())
        if key not in refusals:
            refusals[key] = _in_a_fork(partial(_compile, generation, kernel, given, named))
        if refusal := refusals[key]:
            raise refusal.error(*refusal.arguments)
        return original(kernel, *given, grid=grid, warmup=warmup, **named)

    wrap(InterpretedFunction, "run", launch)
    autotuning.compiles_every_config = True


def _is_constant(kernel: Any, name: str) -> bool:
    """Whether an argument is a constexpr, or an option of the launch such as `num_warps`."""
    return name not in kernel.arg_names or "constexpr" in str(kernel.fn.__annotations__.get(name))


def _specialised(value: Any, is_constant: bool) -> Hashable:
    """Returns as much of an argument as the compiler is told."""
    if isinstance(value, tuple):
        return tuple(_specialised(item, is_constant) for item in value)
    if hasattr(value, "data_ptr"):
        return value.dtype, value.data_ptr() % 16 == 0
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return value.base.dtype, tuple(value.block_shape), getattr(value, "padding", None)
    if isinstance(value, int) and not is_constant:
        return isinstance(value, bool), value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63
    return float if isinstance(value, float) and not is_constant else repr(value)


def _in_a_fork(compile_kernel: Callable[[], _Refusal | None]) -> _Refusal | None:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _answer(compile_kernel, writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        return _Refusal(CompilationError, (None, None, f"the compiler {ending(status)}"))
    refusal: _Refusal | None = pickle.loads(answer)
    return refusal


def _answer(compile_kernel: Callable[[], _Refusal | None], writing: int) -> NoReturn:
    try:
        try:
            refusal = compile_kernel()
        except Exception as error:  # not the compiler's, so the kernel is not to blame
            refusal = _Refusal(Unsupported, (f"tilefuzz cannot hand it to Triton's compiler: {error!r:.200}",))
        with open(writing, "wb") as pipe:
            pickle.dump(refusal, pipe)
        os._exit(0)
    finally:
        os._exit(1)


def _compile(generation: str, kernel: Any, given: tuple[Any, ...], named: dict[str, Any]) -> _Refusal | None:
    warnings.simplefilter("ignore")  # they would fill a finding's log
    _undo_the_interpreter()
    kernel, given = _for_the_compiler((kernel, given))
    target = GPUTarget("cuda", int(generation.removeprefix("sm")), 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    try:
        needs = kernel.run(*given, grid=(1,), warmup=True, **named).metadata
    except PTXASError as error:
        return _Refusal(PTXASError, (_ptxas_message(error),))
    except Exception as error:
        return _compilation_error(error, kernel)
    for resource, required, limit in (
        ("shared memory", needs.shared, SHARED_MEMORY[generation]),
        ("tensor memory", getattr(needs, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS),
        ("threads", needs.num_warps * target.warp_size, _MOST_THREADS),
    ):
        if required > limit:
            return _Refusal(OutOfResources, (required, limit, resource))
    return None


def _undo_the_interpreter() -> None:
    triton.knobs.runtime.interpret = False
    for owner, attributes in _LANGUAGE.items():
        for name in vars(owner).keys() - attributes.keys():
            delattr(owner, name)
        for name, value in attributes.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)
    stand_ins = [value for value in gc.get_objects() if type(value) in (InterpretedFunction, LibdeviceStandIn)]
    for kernel in stand_ins:
        is_standard = type(kernel) is InterpretedFunction and kernel.fn.__module__.startswith(tl.__name__)
        if is_standard and hasattr(tl.tensor, kernel.fn.__name__):
            setattr(tl.tensor, kernel.fn.__name__, _for_the_compiler(kernel))  # as in `x.sum()`
    # A kernel names its helpers as globals, in a closure or as attributes, and any of those may be a tuple of them.
    tuples = [holder for holder in gc.get_referrers(*stand_ins) if isinstance(holder, tuple)]
    for holder in gc.get_referrers(*stand_ins, *tuples):
        if isinstance(holder, CellType):
            holder.cell_contents = _for_the_compiler(holder.cell_contents)
        elif isinstance(names := holder if isinstance(holder, dict) else getattr(holder, "__dict__", None), dict):
            names.update({name: _for_the_compiler(value) for name, value in list(names.items())})


def _for_the_compiler(value: Any) -> Any:
    """Returns a value with each of the interpreter's stand-ins in it replaced."""
    if type(value) is LibdeviceStandIn:
        return value.original
    if type(value) is InterpretedFunction:
        if not hasattr(value, "for_the_compiler"):
            value.for_the_compiler, value.fn.__defaults__ = value, _for_the_compiler(value.fn.__defaults__)
            with suppress(OSError, ValueError):  # it has no source, which matters only if it is called
                value.for_the_compiler = JITFunction(value.fn, **value.kwargs)
        return value.for_the_compiler
    if issubclass(type(value), tuple):
        items = list(map(_for_the_compiler, value))
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _ptxas_message(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if re.search(r"\b(error|fatal)\s+:", line)]
    return re.sub(r"^ptxas \S+, line \d+; ", "", lines[0]) if lines else last_line(error)


def _compilation_error(error: BaseException, kernel: Any) -> _Refusal:
    """Returns the first cause of an error, with the line of the kernel that led to it."""
    print(error, file=sys.stderr, flush=True)
    line = kernel.starting_line_number
    if node := getattr(error, "node", None):
        line += getattr(node, "lineno", 1) - 1 + kernel.raw_src.index(next(filter(_is_def, kernel.raw_src)))
    kind: Callable[..., Exception] = CompilationError
    while True:
        if isinstance(error, InterpreterError) or re.search("InterpreterError|InterpretedFunction|StandIn", str(error)):
            return _Refusal(Unsupported, ("tilefuzz cannot hand one of its helpers to Triton's compiler",))
        kind = CompileTimeAssertionFailure if isinstance(error, CompileTimeAssertionFailure) else kind
        if not error.__cause__:
            break
        error = error.__cause__
    message = " ".join(str(getattr(error, "error_message", None) or error or type(error).__name__).split())
    return _Refusal(kind, (None, None, f"{Path(kernel.fn.__code__.co_filename).name}:{line}: {message}"))


def _is_def(line: str) -> bool:
    return line.lstrip().startswith("def ")
