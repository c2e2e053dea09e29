"""References for rotary embeddings, and for a residual sum with its norm."""

from typing import Any

import numpy as np

from tilefuzz.oracles.ops import references


def _rope(q: Any, k: Any, positions: Any, cos_sin: Any, interleaved: bool = False) -> Any:
    rotary = cos_sin.shape[1]
    cos, sin = np.split(cos_sin[positions][:, None], 2, -1)
    first, second = (
        (slice(0, rotary, 2), slice(1, rotary, 2)) if interleaved else (slice(rotary // 2), slice(rotary // 2, rotary))
    )

    def rotated(heads: Any) -> Any:
        x, y, out = heads[..., first], heads[..., second], heads.copy()
        out[..., first], out[..., second] = x * cos - y * sin, y * cos + x * sin
        return out

    return rotated(q), rotated(k)


def _add_rms_norm(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    total = x + residual
    return references.rms_norm(total, weight, eps), total


REFERENCES = {"rope": _rope, "add_rms_norm": _add_rms_norm}
answers_for = references.traced_answers
