"""Triton kernels: on a GPU, or else in Triton's interpreter with its arithmetic repaired and its accesses checked."""

import os
import re
import traceback
from collections.abc import Sequence
from typing import Any

from tilefuzz.core.errors import PartlyRun, Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.precision import gpu_profile
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.frameworks.base import Call, Fault, first_line, last_line
from tilefuzz.targets.frameworks.launching import Launching
from tilefuzz.targets.frameworks.without_gpu import pretend_to_have_a_gpu

# What the stock interpreter says of autotuning, of libdevice, and of a float argument.
_STOCK_GAPS = re.compile(r"0 active drivers|cannot convert None|'(float|NoneType)' object has no attribute")
_COMPILER_ONLY = "`_semantic` argument must be provided"
_INTERPRETER = "triton/runtime/interpreter.py"
_NOT_A_KERNEL = re.compile(r"/triton/(runtime|language)/|/frameworks/triton/|/numpy/")


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class Triton(Launching):
    modules = ("triton", "torch")
    kinds = ("cuda", "cpu")

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        # The host chose between the two before the kernels were imported, and @triton.jit holds to that.
        kind = "cpu" if _interpreting() else "cuda"
        if kind not in allowed:
            raise Unavailable(f"it runs on {' or '.join(allowed)}, and Triton is set up for {kind}. See --device.")
        self._broken: dict[str, str] = {}
        self._unrepaired = False
        self._compile_for = device.gpu_generation
        super().__init__(device, [kind] if device.kind is None else allowed)
        if self.kind == "cuda":
            self.profile = gpu_profile(self._architecture, has_tf32=True)  # tl.dot's default for float32
            self.compiles = True

    @property
    def is_interpreted(self) -> bool:
        return _interpreting()

    def _prepare_triton(self) -> None:
        from tilefuzz.targets.frameworks.triton import private, selftest

        if self._compile_for:  # before any launch, since it notes how the language was
            from tilefuzz.targets.frameworks.triton import compiler

        private.on_launch(self._count_launch)
        if not _interpreting():
            return
        pretend_to_have_a_gpu()
        self._unrepaired = not private.install()
        self._broken = selftest.failures()
        self.checks = {f"self-test in {name}": self._broken.get(name, "ok") for name in selftest.DTYPES}
        if self._compile_for:
            if self._unrepaired:
                raise Unavailable(f"--compile-for needs Triton {private.KNOWN_RANGE}.")
            compiler.compile_launches(self._compile_for)
            self.compiles = True

    @property
    def _interpreter_label(self) -> str:
        if not _interpreting():
            return ""
        if self._compile_for:
            return f"Triton interpreter; compiled for {self._compile_for}, not run on a GPU"
        return "Triton interpreter, unrepaired and without bounds checks" if self._unrepaired else "Triton interpreter"

    def call(self, call: Call) -> Any:
        if not _interpreting():
            return super().call(call)
        from triton.runtime.errors import InterpreterError

        from tilefuzz.targets.frameworks.triton import addresses, pacing

        # Every kernel computes in float32, and `cast` names its result's dtype in a scalar.
        scalars = map(str, getattr(call.kernel, "keywords", {}).values())
        for name in self._broken.keys() & {"float32", *scalars, *(slot.dtype.name for slot in call.slots)}:
            raise Unsupported(f"Triton's interpreter fails its self-test in {name} ({self._broken[name]})")
        try:
            with addresses.staged(call.slots, call.memory, is_huge=call.is_huge), pacing.within(call.timeout):
                return super().call(call)
        except Exception as error:
            # What the programs that were left out did not write may have spoilt anything but an offset.
            is_wrapped = isinstance(error, InterpreterError) and isinstance(
                _first_cause(error), addresses.WrappedOffset
            )
            if addresses.has_left_out_programs and not is_wrapped:
                raise PartlyRun from error
            raise
        finally:
            self.is_partial = addresses.has_left_out_programs

    def explain(self, error: BaseException) -> BaseException:
        from triton.compiler.errors import CompilationError
        from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

        if isinstance(error, CompilationError | OutOfResources | PTXASError):
            return Fault(Kind.COMPILE_ERROR, type(error).__name__, f"{type(error).__name__}: {last_line(error)}")
        if self._unrepaired and _STOCK_GAPS.search(str(error)):
            return Unsupported(f"Triton's interpreter cannot run it: {last_line(error)}")
        if not isinstance(error, InterpreterError):
            return super().explain(error)
        cause = _first_cause(error)
        if _COMPILER_ONLY in str(cause):
            return Unsupported("Triton's interpreter cannot run it: it calls a back end's own function")
        if isinstance(cause, NotImplementedError):
            return Unsupported(f"Triton's interpreter cannot run it: {cause}")
        if _is_gap(cause):
            return Unsupported(f"Triton's interpreter cannot run {_kernel_line(cause)}: {first_line(cause)}")
        return cause


def _first_cause(error: BaseException) -> BaseException:
    from triton.runtime.errors import InterpreterError

    while isinstance(error, InterpreterError) and error.__cause__:
        error = error.__cause__
    return error


def _is_gap(error: BaseException) -> bool:
    """Whether an error comes from how the interpreter stands in for the compiler, and not from the kernel."""
    if isinstance(error, AttributeError) and isinstance(error.obj, int | float | range):
        return True  # the compiler would have made a tensor of it
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    return isinstance(error, AttributeError | TypeError | KeyError) and raised_in.endswith(_INTERPRETER)


def _kernel_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not _NOT_A_KERNEL.search(frame.filename):
            return f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return "it"
