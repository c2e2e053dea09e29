"""Plain references for built-in ops. They give the gradients, and the results of the ops that have no other oracle."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops.training import IGNORED_LABEL
from tilefuzz.oracles.answers import Answers, family_of
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.tracing import primitives
from tilefuzz.oracles.tracing.frontends import Typed
from tilefuzz.oracles.tracing.frontends.numpy.array import TracedArray
from tilefuzz.oracles.tracing.reference import Reference, Trace


def function(name: str, x: TracedArray) -> Any:
    return TracedArray.of(x.traced.function(name), x.dtype)


def silu(x: Any) -> Any:
    return x * function("sigmoid", x)


def _softmax(x: Any) -> Any:
    return TracedArray.of(x.traced.apply(primitives.SOFTMAX), x.dtype)


def _log_softmax(x: TracedArray) -> Any:
    return TracedArray.of(x.traced.apply(primitives.LOG_SOFTMAX), x.dtype)


def attention(
    q: Any, k: Any, v: Any, scale: float, causal: bool = False, window: int | None = None, bias: Any = None,
    softcap: float | None = None, sinks: Any = None, alibi_slopes: Any = None, causal_alignment: str = "end",
) -> Any:  # fmt: skip
    """Attention for tensors [batch head position dim]."""
    queries, keys = q.shape[2], k.shape[2]
    if not (keys and queries):
        return np.zeros_like(q)
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    age = np.arange(queries)[:, None] + (keys - queries if causal_alignment == "end" else 0) - np.arange(keys)
    scores = scores if bias is None else scores + bias
    scores = scores if alibi_slopes is None else scores - alibi_slopes[:, None, None] * np.abs(age).astype(np.float32)
    # A query that sees no key gives NaN here, which leaves its gradients undecided.
    scores = np.where((age >= 0) & (age < (window or math.inf)) | (not causal), scores, -math.inf)
    if sinks is None:
        return _softmax(scores) @ v
    return (
        _softmax(np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], -1))[..., :-1]
        @ v
    )


def _grouped_matmul(x: Any, w: Any, group_sizes: Any) -> Any:
    return np.concatenate(
        [rows @ matrix for rows, matrix in zip(np.split(x, np.cumsum(group_sizes)[:-1]), w, strict=True)]
    )


def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    return x * function("rsqrt", np.square(x).mean(-1, keepdims=True) + eps) * weight


def _cross_entropy(logits: Any, labels: Any, label_smoothing: float) -> Any:
    # A kernel saves the logits and their log-sum-exp, and never rounds log-probabilities.
    log_sum = TracedArray.of(logits.traced.reduce(primitives.LOG_SUM_EXP, -1), logits.dtype)
    target = logits[np.arange(len(labels)), np.maximum(labels, 0)]
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.mean(-1)
    return np.where(labels == IGNORED_LABEL, 0.0, log_sum - target)


_REFERENCES: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "grouped_matmul": _grouped_matmul,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "rms_norm": rms_norm,
    "layer_norm": lambda x, weight, bias, eps: rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias,
    "slice_copy": lambda x, start, stop: x[:, start:stop],
    "silu_and_mul": lambda gate, up: silu(gate) * up,
    "cross_entropy": _cross_entropy,
    "silu": silu,
    "gelu": lambda x: x * (1 + function("erf", x / math.sqrt(2))) / 2,
    **{name: partial(function, name) for name in ("exp", "log", "sqrt", "rsqrt", "sin", "tanh", "sigmoid")},
    **{
        name: lambda x, y, name=name: getattr(np, name)(x, y)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    },
}


def reference_of(op: Op, conventions: Conventions) -> Reference:
    """Returns an op's reference, from here or its family's `REFERENCES`. It gets the conventions that it names."""
    plain = getattr(family_of(op), "REFERENCES", _REFERENCES)[op.name]
    named = {name: value for name, value in conventions.items() if name in inspect.signature(plain).parameters}
    return Reference(partial(plain, **named), "numpy")


def traced_answers(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    """Returns the answers of a built-in op, with bounds that are derived from its reference."""
    trace = Trace(reference_of(op, conventions), inputs)
    return trace.answers(results_of(op, inputs, trace), arithmetic.precision, arithmetic.input)


def results_of(op: Op, inputs: Inputs, trace: Trace) -> dict[str, Typed]:
    """Returns what a reference returned by name, each in the dtype that a kernel will round it to."""
    results = zip(op.results, trace.returned, strict=True)
    return {name: Typed(result.traced, op.output_dtypes(name, inputs)[0]) for name, (_, result) in results}
