"""Model-written faults in the gated delta rule, causal convolutions and Mamba's decode step.

They were written without sight of tilefuzz's strategies. Those with an address model a public report. The others are
invented.
"""

from itertools import pairwise

import numpy as np

from .labels import twins

F32 = np.float32
LOG2E = F32(1.4426950408889634)
HALVES = ["float16", "bfloat16"]


def rounded(x, dtype):
    return x.astype(dtype).astype(F32)


def first_states(initial_state, cu_seqlens, k, v):
    if initial_state is None:
        return np.zeros((len(cu_seqlens) - 1, *k.shape[1:], v.shape[-1]), F32)
    return initial_state.copy()


def recurrent_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, fault):
    """One token at a time, all in float32."""
    dtype, out, states = v.dtype, np.empty_like(v), first_states(initial_state, cu_seqlens, k, v)
    q, k, v, beta, decay = q.astype(F32) * F32(scale), k.astype(F32), v.astype(F32), beta.astype(F32), np.exp(g)
    if fault == "rounded_decay":
        decay = rounded(decay, dtype)
    for seq, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = states[seq - 1].copy() if fault == "state_leaks" and seq else states[seq]
        for t in range(start, end):
            faded = state * decay[t, :, None, None]
            predicted = k[t, :, None] @ (state if fault == "late_decay" else faded)
            state = faded + k[t, :, :, None] * (beta[t, :, None, None] * (v[t, :, None] - predicted))
            out[t] = (q[t, :, None] @ state)[:, 0]
        states[seq] = state
    return out, states


def unit_lower_inverse(a):
    """(I + a)⁻¹ for a strictly lower a, by forward substitution."""
    inverse = -a
    for row in range(2, a.shape[-1]):
        inverse[:, row : row + 1, :row] += inverse[:, row : row + 1, :row] @ inverse[:, :row, :row]
    return inverse + np.eye(a.shape[-1], dtype=F32)


def chunked_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, fault, chunk=64, narrow=True):
    """The WY form. If narrow, it rounds to the input dtype wherever flash-linear-attention does."""
    dtype, out, states = v.dtype, np.empty_like(v), first_states(initial_state, cu_seqlens, k, v)
    low = (lambda x: rounded(x, dtype)) if narrow else (lambda x: x)
    scale = F32(scale)
    for seq, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = states[seq]
        for first in range(start, end, chunk):
            rows = slice(first, min(first + chunk, end))
            qs, ks, vs = (x[rows].astype(F32).swapaxes(0, 1) for x in (q, k, v))
            betas = beta[rows].astype(F32).T[..., None]
            gates = (np.cumsum(g[rows], 0, dtype=F32) * LOG2E).T[..., None]
            if fault == "rounded_gates":
                gates = rounded(gates, dtype)
            size, keys_t = ks.shape[1], ks.swapaxes(1, 2)
            if fault == "factored_decay":
                decays = np.tril(np.exp2(gates) * np.exp2(-gates).swapaxes(1, 2))
            elif fault == "multiplies_mask":
                decays = np.exp2(gates - gates.swapaxes(1, 2)) * np.tri(size, dtype=F32)
            else:
                decays = np.tril(np.exp2(gates - gates.swapaxes(1, 2)))
            inverse = low(unit_lower_inverse(np.tril(ks @ keys_t * decays, -1) * betas))
            w = low(inverse @ low(low(ks * betas) * np.exp2(gates)))
            u = low(inverse @ low(vs * betas))
            stored = low(state)
            fresh = u - w @ stored
            result = qs @ stored * np.exp2(gates) * scale + low(qs @ keys_t * decays * scale) @ low(fresh)
            out[rows] = result.swapaxes(0, 1)
            last = gates[:, -1:]
            kept = F32(1) if fault == "masked_last_gate" and size < chunk else np.exp2(last)
            state = state * kept + keys_t @ low(fresh * np.exp2(last - gates))
        states[seq] = state
    return out, states


@twins("gated_delta_rule")
def delta_factored_decay(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug):
    """The decay between two tokens is exp(G) times exp(−G), which is 0 times infinity when it is strong.

    https://github.com/pytorch/executorch/pull/21417
    """
    fault = bug and "factored_decay"
    return chunked_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, fault, chunk=32, narrow=False)


@twins("gated_delta_rule", where={"dtype": HALVES})
def delta_multiplies_by_mask(q, k, v, g, beta, cu_seqlens, scale, bug):
    """The causal mask multiplies the decays, whose entries above the diagonal can be infinite."""
    return chunked_delta(q, k, v, g, beta, cu_seqlens, scale, None, bug and "multiplies_mask")


@twins("gated_delta_rule", where={"dtype": HALVES})
def delta_masked_last_gate(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug):
    """The old state's decay comes from the chunk's last lane, which in a partial chunk is masked to 0."""
    return chunked_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug and "masked_last_gate")


@twins("gated_delta_rule", where={"dtype": HALVES})
def delta_rounds_summed_gates(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug):
    """The running sum of the gates is stored in the input dtype, so its differences lose their digits."""
    return chunked_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug and "rounded_gates")


@twins("gated_delta_rule")
def delta_predicts_before_decay(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug):
    """The value is predicted from the state before it has decayed."""
    return recurrent_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug and "late_decay")


@twins("gated_delta_rule")
def delta_state_leaks(q, k, v, g, beta, cu_seqlens, scale, bug):
    """A persistent program does not clear its state between sequences."""
    return recurrent_delta(q, k, v, g, beta, cu_seqlens, scale, None, bug and "state_leaks")


@twins("gated_delta_rule")
def delta_rounds_decay(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug):
    """Each token's decay is rounded to the input dtype, so a weak one becomes 1 and the error compounds."""
    return recurrent_delta(q, k, v, g, beta, cu_seqlens, scale, initial_state, bug and "rounded_decay")


def convolve(x, weight, states, cu_seqlens, indices, has_initial, bias, silu, fault, tile=256, bias_first=True):
    """Each tile of tokens loads the inputs before it as a halo."""
    out, taps, halo = np.zeros_like(x), weight.astype(F32), weight.shape[1] - 1
    offset = F32(0) if bias is None or fault == "no_bias" else bias.astype(F32)[:, None]
    for seq, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        slot, length = int(indices[seq]), end - start
        if slot < 0 and fault != "writes_padding":
            continue
        history = states[slot].astype(F32)
        if fault == "multiplies_flag":
            history *= F32(has_initial[seq])
        elif not has_initial[seq] and fault != "always_initial":
            history[:] = 0
        line = np.concatenate([history, x[:, start:end].astype(F32)], 1)
        for first in range(0, length, tile):
            size = min(tile, length - first)
            window = line[:, first : first + halo + size].copy()
            if fault == "halo_from_state":
                window[:, :halo] = history
            total = np.zeros((len(x), size), F32) + (offset if bias_first else F32(0))
            for tap in range(halo + 1):
                total += taps[:, tap, None] * window[:, tap : tap + size]
            if not bias_first:
                total += offset
            out[:, start + first : start + first + size] = total / (1 + np.exp(-total)) if silu else total
        if fault == "no_shift" and length < halo:
            line[:, length:halo] = history[:, : halo - length]
        states[slot] = line[:, -halo:]
    return out


@twins("causal_conv1d")
def conv_ignores_initial_flag(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, bug):
    """Every sequence starts from its slot's contents, whether it has a state or not.

    https://github.com/vllm-project/vllm-ascend/pull/10558
    """
    fault = bug and "always_initial"
    return convolve(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, fault, 4096, False)


@twins("causal_conv1d")
def conv_ignores_bias(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, bug):
    """The accumulator does not start from the bias, which is never used.

    https://github.com/tile-ai/tilelang-ascend/pull/926
    """
    return convolve(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, bug and "no_bias")


@twins("causal_conv1d")
def conv_short_sequence_no_shift(x, weight, states, cu_seqlens, state_indices, has_initial_state, silu, bug):
    """A sequence shorter than the state overwrites its end, but does not shift the older inputs along."""
    return convolve(x, weight, states, cu_seqlens, state_indices, has_initial_state, None, silu, bug and "no_shift")


@twins("causal_conv1d")
def conv_halo_from_state(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, bug):
    """Every tile of 1,024 tokens takes its halo from the initial state, as only the first should."""
    fault = bug and "halo_from_state"
    return convolve(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, fault, 1024, False)


@twins("causal_conv1d")
def conv_multiplies_by_flag(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, bug):
    """A slot's old contents are cleared by multiplying them by the flag, which keeps NaN."""
    fault = bug and "multiplies_flag"
    return convolve(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, False, fault)


@twins("causal_conv1d", where={"padding": ["none", "some"]})
def conv_writes_padding_state(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, bug):
    """A padding sequence is not skipped, and its index of −1 overwrites the last slot."""
    fault = bug and "writes_padding"
    return convolve(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu, fault)


def mamba_step(state, x, dt, A, B, C, fault, D=None, z=None, dt_bias=None, softplus=False, base_two=False):
    dtype, heads, groups = x.dtype, x.shape[1], B.shape[1]
    x, dt = x.astype(F32), dt.astype(F32)
    if dt_bias is not None and fault != "late_bias":
        dt = dt + dt_bias
    if softplus:
        smooth = np.log1p(np.exp(dt))
        if fault == "blended_softplus":
            small = (dt <= 20).astype(F32)
            dt = small * smooth + (1 - small) * dt
        else:
            dt = np.where(dt <= 20, smooth, dt)
    if fault == "late_bias":
        dt = dt + dt_bias
    group = np.arange(heads) % groups if fault == "group_modulo" else np.arange(heads) // (heads // groups)
    B, C = (m.astype(F32)[:, group, None] for m in (B, C))
    if fault == "tied_decay":
        A = A[..., :1]
    if base_two:
        new = state.astype(F32) * np.exp2(dt[..., None] * (A * LOG2E)) + (dt * x)[..., None] * B
    else:
        new = state.astype(F32) * np.exp(dt[..., None] * A) + dt[..., None] * B * x[..., None]
    state[...] = new
    terms = new * C
    if fault == "whole_warps" and terms.shape[-1] > 32:
        terms = terms[..., : terms.shape[-1] // 32 * 32]
    out = terms.sum(-1)
    if D is not None:
        out += D * x
    if z is not None:
        z = z.astype(F32)
        out *= z * (1 / (1 + np.exp(-z)))
    return out.astype(dtype)


@twins("selective_state_update")
def mamba_blended_softplus(state, x, dt, A, B, C, D, dt_bias, dt_softplus, bug):
    """The two branches of softplus are blended by a 0 or 1, so the unused one's infinity gives NaN.

    The report is about the same softplus in a gated delta decode step.
    https://github.com/flashinfer-ai/flashinfer/pull/3127
    """
    return mamba_step(state, x, dt, A, B, C, bug and "blended_softplus", D, None, dt_bias, dt_softplus)


@twins("selective_state_update")
def mamba_bias_after_softplus(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, bug):
    """The bias is added to dt after softplus."""
    return mamba_step(state, x, dt, A, B, C, bug and "late_bias", D, z, dt_bias, dt_softplus, base_two=True)


@twins("selective_state_update")
def mamba_group_modulo(state, x, dt, A, B, C, D, z, bug):
    """A head's group is its number modulo the number of groups."""
    return mamba_step(state, x, dt, A, B, C, bug and "group_modulo", D, z)


@twins("selective_state_update")
def mamba_tied_decay(state, x, dt, A, B, C, dt_softplus, bug):
    """One A is loaded for all of a channel's state, which is right only for Mamba-2."""
    return mamba_step(state, x, dt, A, B, C, bug and "tied_decay", softplus=dt_softplus, base_two=True)


@twins("selective_state_update")
def mamba_sums_whole_warps(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, bug):
    """In a state longer than a warp, the output's sum leaves out the entries after the last multiple of 32."""
    return mamba_step(state, x, dt, A, B, C, bug and "whole_warps", D, z, dt_bias, dt_softplus)
