"""The gated delta rule, with a statistical bound that holds for recurrent and for chunked kernels.

A worst-case bound takes each later update to add to an error. In fact an update removes the part of the state that lies
along its key, and the error with it. So the errors' covariance over the key axis goes through the same updates as the
state. A chunked kernel works out all the updates of a chunk from the state at its start, and so corrects an error only
in later chunks.
"""

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array, decoded
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.expected import EPSILON, Expected

_CHUNK = 64
# An update is rounded about five times, each with a deviation of 0.4 roundoffs, so this is six deviations.
_ROUNDOFFS = 5.0


def _largest(matrices: Array) -> Array:
    return np.asarray(np.abs(matrices).max((-2, -1), keepdims=True))


def delta_rule(inputs: Inputs, arithmetic: Arithmetic) -> dict[str, Expected]:
    """Returns the answers for `out` and `final_state`. Each step takes one token of every sequence that has one."""
    q, k, v = (decoded(inputs[name])[:, :, None] for name in "qkv")
    g, beta = (decoded(inputs[name])[..., None, None] for name in ("g", "beta"))
    q, lengths, (_, heads, _, key_dim) = q * inputs["scale"], np.diff(inputs["cu_seqlens"]), k.shape
    longest_first = np.argsort(-lengths, kind="stable")
    starts, lengths, shape = inputs["cu_seqlens"][longest_first], lengths[longest_first], (len(lengths), heads)
    given = inputs.get("initial_state")
    states = np.zeros((*shape, key_dim, v.shape[3])) if given is None else decoded(given)[longest_first]
    operand = max(extra_roundoff(arithmetic.input), arithmetic.roundoff) + (key_dim + 4) ** 0.5 * EPSILON
    underflow = max(arithmetic.input.underflow, arithmetic.underflow)
    # What a kernel that keeps the state from token to token may add to it each time, in any direction.
    per_step = arithmetic.error_of("exp") + 2 * arithmetic.sum_error(1)
    # The covariances of the errors in this chunk and in earlier ones.
    recent, earlier = np.zeros((2, *shape, key_dim, key_dim))
    # The largest state, and the sum of −g, that this chunk may have seen; and a bound on what `per_step` has added.
    peaks, log_decays, drifts = _largest(states), *np.zeros((2, *shape, 1, 1))
    # The largest update in this chunk, without its decay.
    updates = np.zeros_like(peaks)
    out = Expected.zeros(v.shape)
    for step in range(lengths[0]):
        count = np.count_nonzero(lengths > step)
        token, state, new, old = starts[:count] + step, states[:count], recent[:count], earlier[:count]
        peak, log_decay, drift = peaks[:count], log_decays[:count], drifts[:count]
        key, query, decay, share = k[token], q[token], np.exp(g[token]), beta[token]
        state *= decay
        recalled = key @ state
        update = share * (v[token] - recalled)
        state += key.mT * update
        updates[:count] = np.maximum(updates[:count] * (1 - 0.5 / _CHUNK), _largest(update))
        peak[:] = np.maximum(peak * decay * (1 - 0.5 / _CHUNK), np.maximum(_largest(state), _largest(recalled)))
        # Decays within a chunk come from differences of a running sum of g.
        log_decay[:] = log_decay * (1 - 0.5 / _CHUNK) - np.nan_to_num(g[token], neginf=0.0)
        relative = operand + arithmetic.error_of("exp") + 2 * EPSILON * log_decay
        old[:] = decay**2 * (old + new / _CHUNK)
        old -= share * key.mT * (key @ old)
        old -= share * (old @ key.mT) * key
        new *= decay**2 * (1 - 1 / _CHUNK)
        new += key.mT * key * ((relative * share + underflow) * np.hypot(_largest(v[token]), peak) + underflow) ** 2
        drift[:] = drift * decay + per_step * peak
        # The rounded query meets the rounded state, and the query's products with the keys are rounded.
        direct = (relative + underflow) * np.abs(query).sum(-1, keepdims=True).clip(max=4 * _largest(query)) * peak
        # Those products hold the decay, so they may be subnormal, with an error that does not decay.
        subnormal = underflow * max(1.0, abs(inputs["scale"])) * updates[:count]
        variance = np.abs(query @ (old + new) @ query.mT) + direct**2 + subnormal**2
        out.value[token], out.size[token] = query @ state, _largest(np.abs(query) @ np.abs(state))
        out.bound[token] = _ROUNDOFFS * variance**0.5 + np.abs(query).sum(-1, keepdims=True) * (drift + underflow)
    variances = np.abs(np.diagonal(recent + earlier, axis1=2, axis2=3))[..., None] + (operand * peaks) ** 2
    bound = np.broadcast_to(_ROUNDOFFS * variances**0.5 + drifts + underflow, states.shape)
    final = Expected(states, bound, np.broadcast_to(_largest(states), states.shape))
    answers = {
        "out": out.rearranged(lambda array: array[:, :, 0]),
        "final_state": final.rearranged(lambda array: array[np.argsort(longest_first)]),
    }
    for answer in answers.values():
        answer.is_statistical = np.ones(answer.shape, bool)
    return answers
