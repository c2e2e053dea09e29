"""A reference's exact results on some inputs, each with its bound."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLOAT32, FLUSH, FORMATS, Array, Format, decoded, dtype_name, stored_name
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.bounds.calculator import Calculator
from tilefuzz.oracles.bounds.interval import Bounded, Lineage, magnitude
from tilefuzz.oracles.tracing.tracer import Tracer
from tilefuzz.oracles.tracing.tracked import Tracked

# In another order of multiplying, another partial product is the one that is flushed, and then scaled up.
_FLUSHED_IN_ANY_ORDER = FLUSH * 2.0**25


@dataclass(frozen=True)
class Result:
    name: str | None  # if the reference gave it one
    dtype: str
    value: Array
    bound: Array


@dataclass(frozen=True)
class Derivation:
    results: list[Result]
    work: list[float]  # of each step


def derive(
    reference: Callable[..., Any], declaration: Declaration, inputs: Inputs, precision: Precision, input: Format
) -> Derivation:
    floats = [name for name, tensor in declaration.tensors.items() if not tensor.is_whole]
    largest = {name: float(magnitude(decoded(inputs[name])).max(initial=0.0)) for name in floats}
    calculator = Calculator(precision, input, largest)
    with np.errstate(all="ignore"), torch.inference_mode():
        tracer = Tracer(calculator)
        results = _run(reference, tracer, inputs)
        # A kernel that stores one result may go on to compute another from what it stored.
        storages = [storage for _, tensor in results for storage in tensor.shared.with_sources()]
        reused = [tracer.made.index(storage) for storage in storages if storage.is_used]
        if reused and len(results) > 1 and calculator.storage is not FLOAT32:
            results = _run(reference, Tracer(calculator, reused), inputs)
        declared = [tensor.dtype for tensor in declaration.results.values()]
        declared += [None] * len(results)
        formats = [FORMATS.get(dtype or calculator.storage.name, FLOAT32) for dtype in declared]
        finished = [_finished(name, tensor, format) for (name, tensor), format in zip(results, formats, strict=False)]
        return Derivation(finished, tracer.work)


def run_untraced(reference: Callable[..., Any], inputs: Inputs) -> Any:
    """Calls a reference on ordinary tensors, so that it computes in their dtypes."""
    arguments = dict(inputs)
    for name, given in inputs.items():
        if isinstance(given, np.ndarray):
            dtype = getattr(torch, stored_name(given.dtype))
            arguments[name] = torch.tensor(decoded(given) if dtype.is_floating_point else given).to(dtype)
    with torch.inference_mode():
        return reference(**arguments)


def _run(reference: Callable[..., Any], tracer: Tracer, inputs: Inputs) -> list[tuple[str | None, Tracked]]:
    arguments = {name: _input(tracer, name, value) for name, value in inputs.items()}
    with tracer:
        returned = reference(**arguments)
    if isinstance(returned, torch.Tensor):
        returned = (returned,)
    if isinstance(returned, Mapping):
        results: Collection[tuple[Any, Any]] = returned.items()
    elif isinstance(returned, tuple | list):
        results = list(zip(getattr(returned, "_fields", [None] * len(returned)), returned, strict=True))
    else:
        results = ()
    if not results or not all(isinstance(result, Tracked) for _, result in results):
        raise UsageError(f"the reference must return a tensor, or a tuple or dict of them, not {returned!r:.80}.")
    return list(results)


def _input(tracer: Tracer, name: str, given: Any) -> Any:
    if not isinstance(given, np.ndarray):
        return given
    dtype = getattr(torch, stored_name(given.dtype))
    lineage = Lineage(frozenset([(name, 0)])) if stored_name(given.dtype) in FORMATS else Lineage()
    if not dtype.is_floating_point:
        return tracer.track(Bounded(given, np.zeros(1), lineage), dtype)
    value = decoded(given)
    flushed = np.where(np.isnan(value), np.inf, magnitude(value) * (np.abs(value) < FLUSH))
    return tracer.track(Bounded(value, flushed, lineage).rounded_to(tracer.calculator.arithmetic.operands), dtype)


def _finished(name: str | None, tensor: Tracked, format: Format) -> Result:
    """Returns a result with its bound. The rounding to `format` is left to the judge."""
    result, kept_in = tensor.read(), tensor.shared.kept_in
    if kept_in.bits < format.bits:
        result = result.rounded_to(kept_in)
    bound = result.error + _FLUSHED_IN_ANY_ORDER * tensor.is_floating_point()
    value, bound = (np.atleast_1d(array) for array in (result.value, np.where(np.isnan(result.value), np.inf, bound)))
    return Result(name, dtype_name(tensor.dtype), value, bound)
