"""Runs a target's Pallas kernels in the TPU interpreter with its checks on, and compiles them if asked to."""

import contextlib
import io
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.formats import decoded
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.frameworks.base import Fault, first_line, last_line
from tilefuzz.targets.frameworks.pallas import private, tpu_compiler

Result = TypeVar("Result")

_OUT_OF_BOUNDS = re.compile(r"Out-of-bounds .*|Range .* out of bounds.*")
# What the interpreter says when it lacks a feature, so that the kernel is not at fault.
_INTERPRETER_LIMIT = re.compile(
    r"Transform' object has no attribute|masked load_p|Out-of-bounds masked swap|Unsupported TPU device kind"
)
_SOURCE_LINE = re.compile(r"([^/\s]+\.py:\d+)")


class Interpreter:
    def __init__(self, compile_for: str | None) -> None:
        self._compile_for = compile_for
        self._patched = private.install(compile_for)
        self.state = "ok" if self._patched else f"unpatched, since jax {jax.__version__} is not known"
        self.mode = self.listing = ""
        self.is_for_tpu = False  # whether the kernel has been seen in the TPU interpreter
        if compile_for and not self._patched:
            raise Unavailable(f"--compile-for needs jax {' or '.join(private.KNOWN_VERSIONS)}*.")

    def run(self, function: Callable[[], Result], fresh: int) -> Result:
        """Runs `function` with each DMA as late as it may be, and then, if there are any, as early.

        Raises Fault for what the checks find.
        """
        self.listing = ""
        late = self._once(function, "on_wait", fresh)
        if any(kernel.copies for kernel in private.launched):
            early = self._once(function, "eager", fresh)
            if not all(map(_same, jax.tree.leaves(late), jax.tree.leaves(early))):
                raise Fault(Kind.RACE, "DMA", "the result depends on when a DMA runs between its start and its wait")
        return late

    def _once(self, function: Callable[[], Result], dma_mode: str, fresh: int) -> Result:
        printed = io.StringIO()
        try:
            with (
                contextlib.redirect_stdout(printed),
                pltpu.force_tpu_interpret_mode(private.prepare(dma_mode, fresh)),
            ):
                result = function()
        except Exception as error:
            private.recover()
            self._note_kernels()
            _raise_races(printed.getvalue())
            raise _explained(error) from None
        finally:
            if "RACE DETECTED" not in printed.getvalue():
                sys.stdout.write(printed.getvalue()[-2000:])
        self._note_kernels()
        _raise_races(printed.getvalue())
        return result

    def _note_kernels(self) -> None:
        kernels = list(dict.fromkeys(private.launched))
        for_tpu = [kernel for kernel in kernels if kernel.for_tpu]
        if kernels:
            self.is_for_tpu = bool(for_tpu)
            self.mode = "Pallas TPU interpreter" if for_tpu else "Pallas interpreter"
            self.mode += "" if self._patched else ", unpatched and without some checks"
        if self._compile_for and for_tpu:
            self.mode += f"; compiled for TPU {self._compile_for}, not run on one"
            self.listing = "\n".join(str(self._compiled(kernel, self._compile_for)) for kernel in for_tpu)

    def _compiled(self, kernel: private.Kernel, generation: str) -> tpu_compiler.Listing:
        if kernel.compiled is None:
            try:
                kernel.compiled = tpu_compiler.compile_for(generation, kernel.call, *kernel.arguments)
            except Exception as error:
                message = f"{type(error).__name__}: {first_line(error)}"
                # Sizes and types differ between repeats of one rejection.
                place = " ".join(re.findall(r"\b[A-Za-z_.]+\b", message)[:14])
                kernel.compiled = Fault(Kind.COMPILE_ERROR, place, f"the compiler for {generation} says {message}")
        if isinstance(kernel.compiled, Fault):
            raise kernel.compiled
        listing: tpu_compiler.Listing = kernel.compiled
        return listing


def _same(a: Any, b: Any) -> bool:
    return not hasattr(a, "dtype") or np.array_equal(decoded(np.asarray(a)), decoded(np.asarray(b)), equal_nan=True)


def _source_line(text: str) -> str | None:
    match = _SOURCE_LINE.search(text)
    return match[1] if match else None


def _raise_races(printed: str) -> None:
    """Raises Fault for a race in the interpreter's output. The interpreter itself only prints races."""
    if "RACE DETECTED" in printed:
        accesses = [
            f"a {verb} at {_source_line(rest) or 'a BlockSpec'}"
            for verb, rest in re.findall(r"(read|write) of (.*)", printed.partition("RACE DETECTED")[2])[:2]
        ]
        # One missing wait can race with many accesses, but they all meet the same write.
        raise Fault(Kind.RACE, max(accesses, default=""), f"nothing orders {' and '.join(accesses)}")
    if "has non-zero count" in printed:
        raise Fault(
            Kind.RACE, "semaphore", "a semaphore is not zero at the end: a DMA or a signal was never waited for"
        )


def _interpreter_broke(error: Exception) -> bool:
    """Whether the interpreter failed while it translated the kernel. What it refuses on purpose is a ValueError."""
    frames = traceback.extract_tb(error.__traceback__)
    return "mosaic/interpret" in frames[-1].filename and not isinstance(error, ValueError)


def _explained(error: Exception) -> BaseException:
    if _INTERPRETER_LIMIT.search(str(error)) or _interpreter_broke(error):
        return Unsupported(f"the Pallas TPU interpreter cannot run it: {type(error).__name__}: {last_line(error)}")
    if isinstance(error, jax.errors.JaxRuntimeError) and (messages := _OUT_OF_BOUNDS.findall(str(error))):
        return Fault(Kind.OUT_OF_BOUNDS, _source_line(messages[-1]) or "a block", messages[-1])
    return error
