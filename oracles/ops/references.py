"""Plain references for built-in ops. They give the gradients, and the results of the ops that have no other oracle."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilefuzz.core.op import Conventions
from tilefuzz.core.ops.training import IGNORED_LABEL
from tilefuzz.oracles.tracing import primitives
from tilefuzz.oracles.tracing.frontends.numpy.array import TracedArray
from tilefuzz.oracles.tracing.reference import Reference


def _function(name: str, x: TracedArray) -> Any:
    return TracedArray.of(x.traced.function(name), x.dtype)


def _softmax(x: Any) -> Any:
    return TracedArray.of(x.traced.apply(primitives.SOFTMAX), x.dtype)


def _log_softmax(x: TracedArray) -> Any:
    return TracedArray.of(x.traced.apply(primitives.LOG_SOFTMAX), x.dtype)


def _attention(
    alignment: str,
    q: Any,
    k: Any,
    v: Any,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    bias: Any = None,
) -> Any:
    queries, keys = q.shape[2], k.shape[2]
    if not keys:
        return np.zeros_like(q)
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    age = np.arange(queries)[:, None] + (keys - queries if alignment == "end" else 0) - np.arange(keys)
    is_visible = (age >= 0) & (age < (window or math.inf)) | (not causal)
    # A query that sees no key gives NaN here, which leaves its gradients undecided.
    return _softmax(np.where(is_visible, scores if bias is None else scores + bias, -math.inf)) @ v


def _grouped_matmul(x: Any, w: Any, group_sizes: Any) -> Any:
    return np.concatenate(
        [rows @ matrix for rows, matrix in zip(np.split(x, np.cumsum(group_sizes)[:-1]), w, strict=True)]
    )


def _rms_norm(x: Any, weight: Any, eps: float) -> Any:
    return x * _function("rsqrt", np.square(x).mean(-1, keepdims=True) + eps) * weight


def _cross_entropy(logits: Any, labels: Any, label_smoothing: float) -> Any:
    # A kernel saves the logits and their log-sum-exp, and never rounds log-probabilities.
    log_sum = TracedArray.of(logits.traced.reduce(primitives.LOG_SUM_EXP, -1), logits.dtype)
    target = logits[np.arange(len(labels)), np.maximum(labels, 0)]
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.mean(-1)
    return np.where(labels == IGNORED_LABEL, 0.0, log_sum - target)


_REFERENCES: dict[str, Callable[..., Any]] = {
    "grouped_matmul": _grouped_matmul,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "rms_norm": _rms_norm,
    "layer_norm": lambda x, weight, bias, eps: _rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias,
    "slice_copy": lambda x, start, stop: x[:, start:stop],
    "silu_and_mul": lambda gate, up: gate * _function("sigmoid", gate) * up,
    "cross_entropy": _cross_entropy,
    "silu": lambda x: x * _function("sigmoid", x),
    "gelu": lambda x: x * (1 + _function("erf", x / math.sqrt(2))) / 2,
    **{name: partial(_function, name) for name in ("exp", "log", "sqrt", "rsqrt", "sin", "tanh", "sigmoid")},
    **{
        name: lambda x, y, name=name: getattr(np, name)(x, y)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    },
}


def reference_of(op: str, conventions: Conventions) -> Reference:
    function = partial(_attention, conventions["causal_alignment"]) if op == "attention" else _REFERENCES[op]
    return Reference(function, "numpy")
