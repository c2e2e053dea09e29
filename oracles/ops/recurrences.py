"""References for linear attention and state-space layers."""

from itertools import pairwise
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.bounds.delta_rule import delta_rule
from tilefuzz.oracles.ops import references


def _gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, cu_seqlens: Any, scale: float, initial_state: Any = None
) -> Any:
    """Gives the gradients. The results have a sharper oracle of their own."""
    rows, states = [], []
    for sequence, (start, stop) in enumerate(pairwise(cu_seqlens)):
        state = np.zeros((*k.shape[1:], v.shape[2]), np.float32) if initial_state is None else initial_state[sequence]
        for token in range(start, stop):
            state, key = state * np.exp(g[token])[:, None, None], k[token][:, None]
            state = state + key.mT @ (beta[token][:, None, None] * (v[token][:, None] - key @ state))
            rows.append((q[token][:, None] @ state)[:, 0] * scale)
        states.append(state)
    return np.stack(rows) if rows else v, np.stack(states)


def _causal_conv1d(
    x: Any, weight: Any, states: Any, cu_seqlens: Any, state_indices: Any, has_initial_state: Any, bias: Any = None,
    silu: bool = False,
) -> Any:  # fmt: skip
    width, windows, states = weight.shape[1], [], states.copy()
    for (start, stop), slot, has_state in zip(pairwise(cu_seqlens), state_indices, has_initial_state, strict=True):
        row = np.concatenate(
            [states[slot] if has_state and slot >= 0 else np.zeros_like(states[0]), x[:, start:stop]], 1
        )
        windows.append(row[:, np.arange(stop - start)[:, None] + np.arange(width)])
        if slot >= 0 and stop > start:
            states[slot] = row[:, 1 - width :]
    out = (np.concatenate(windows, 1) * weight[:, None]).sum(-1)
    out = out if bias is None else out + bias[:, None]
    is_padding = np.repeat(state_indices < 0, np.diff(cu_seqlens))
    return np.where(is_padding, np.nan, references.silu(out) if silu else out), states


def _selective_state_update(
    state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any = None, z: Any = None, dt_bias: Any = None,
    dt_softplus: bool = False,
) -> Any:  # fmt: skip
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (np.logaddexp(dt, 0.0) if dt_softplus else dt)[..., None]
    b, c = (groups.repeat(x.shape[1] // groups.shape[1], 1)[:, :, None] for groups in (B, C))
    state = state * np.exp(dt * A) + dt * b * x[..., None]
    out = (state * c).sum(-1)
    out = out if D is None else out + D * x
    return out if z is None else out * references.silu(z), state


REFERENCES = {
    "gated_delta_rule": _gated_delta_rule,
    "causal_conv1d": _causal_conv1d,
    "selective_state_update": _selective_state_update,
}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    if op.name == "gated_delta_rule":
        return delta_rule(inputs, arithmetic)
    return references.traced_answers(op, inputs, arithmetic, conventions)
