"""Oracles for the stages of Native Sparse Attention."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array, decoded, nan_to_num
from tilefuzz.core.op import Conventions, need
from tilefuzz.core.ops.nsa import blocks
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.bounds.attention import Attention, Operand
from tilefuzz.oracles.bounds.dot import layer, mlp, product, sigmoid_bound
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.selection import Selection


def only(mask: Array, array: Array) -> Array:
    """Returns `array` in float64, with zeros outside a mask over its leading axes."""
    return np.where(mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim)), decoded(array), 0.0)


def _windows(x: Array, inputs: Inputs) -> Array:
    """Cuts [batch kv_head key dim] into blocks, as [batch kv_head block dim position]."""
    block, count = inputs["compress_block"], blocks.compressed_count(inputs, x.shape[2])
    live = only(blocks.first(inputs["seq_lens"], x.shape[2]), x)
    padded = np.pad(live, ((0, 0), (0, 0), (0, max(block - x.shape[2], 0)), (0, 0)))
    return sliding_window_view(padded, block, axis=2)[:, :, :: inputs["compress_stride"]][:, :, :count]


def whole_blocks(expected: Expected, inputs: Inputs) -> Expected:
    """Returns compressed keys or values with zeros past each length."""
    value, bound, size = (only(blocks.compressed(inputs, array.shape[2]), array) for array in expected.arrays)
    return Expected(value, bound, size)


def _rotated(x: Array, inputs: Inputs, arithmetic: Arithmetic) -> tuple[Array, Array | None]:
    """Returns the blocks [batch kv_head block position dim] of x, after RoPE if there is `cos`, and their error."""
    x = _windows(x, inputs).mT.copy()
    if "cos" not in inputs:
        return x, None
    cos, sin = decoded(inputs["cos"]), decoded(inputs["sin"])
    rope = np.s_[..., x.shape[-1] - cos.shape[1] :]
    even, odd = x[rope][..., ::2], x[rope][..., 1::2]
    straight, turned = np.concatenate([even, odd], -1) * cos, np.concatenate([-odd, even], -1) * sin
    size = np.abs(straight) + np.abs(turned)
    own = (3 * EPSILON + 3 * extra_roundoff(arithmetic.operands)) * size + 4 * arithmetic.operands.underflow
    rotated, error = Expected(straight + turned, own, size).rounded_to(arithmetic.input), np.zeros_like(x)
    x[rope], error[rope] = rotated.value, rotated.bound
    return x, error


def averaged(x: Array, weight: Array, inputs: Inputs, arithmetic: Arithmetic) -> Expected:
    block, weight = inputs["compress_block"], decoded(weight)
    if "cos" in inputs:
        rotated, error = _rotated(x, inputs, arithmetic)
        assert error is not None
        windows, sizes, carried = rotated.mT, (np.abs(rotated) + error).mT, error.mean(-2)
    else:  # views, since copies of overlapping blocks are large
        windows, sizes, carried = _windows(x, inputs), _windows(np.abs(decoded(x)), inputs), 0.0
    value, size = windows.mean(-1), sizes.mean(-1)
    # Adding zero rounds nothing. The others: the weight, 1 / block, and multiplying by it.
    terms = (sizes != 0).sum(-1) + 3 if arithmetic.narrow_sums else block + 3
    bound = (arithmetic.sum_error(terms) + 3 * extra_roundoff(arithmetic.operands)) * size * np.abs(weight)
    bound += carried * np.abs(weight) + arithmetic.underflow * (block + 2) * (1 + np.abs(weight) + size)
    bound[~(size * block <= arithmetic.accumulator.largest)] = np.inf
    return whole_blocks(Expected(value * weight, bound, size * np.abs(weight)), inputs)


def compress(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    return {"out": averaged(inputs["x"], inputs["weight"], inputs, arithmetic)}


def through_mlp(x: Array, w1: Array, w2: Array, inputs: Inputs, arithmetic: Arithmetic) -> Expected:
    x, error = _rotated(x, inputs, arithmetic)
    flat = (-1, x.shape[-2] * x.shape[-1])
    out = mlp(x.reshape(flat), None if error is None else error.reshape(flat), w1.reshape(flat[1], -1), w2, arithmetic)
    return whole_blocks(out.reshaped((*x.shape[:3], x.shape[-1])), inputs)


def compress_mlp(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    return {"out": through_mlp(inputs["x"], inputs["w1"], inputs["w2"], inputs, arithmetic)}


def one_query_each(inputs: Inputs) -> Inputs:
    """Returns the same problem with a sequence for each query, which ends at that query's position."""
    owner, padded = blocks.owners(inputs), inputs.keys() & {"k", "v", "k_compressed", "v_compressed"}
    return blocks.by_query(inputs) | {name: inputs[name][owner] for name in padded}


def by_group(q: Array, kv_heads: int) -> Array:
    """Reshapes [batch head dim] to [batch kv_head group dim]."""
    need(
        kv_heads and q.shape[1] % kv_heads == 0, f"{q.shape[1]} query heads are not a multiple of {kv_heads} KV heads."
    )
    return decoded(q).reshape(len(q), kv_heads, q.shape[1] // kv_heads, q.shape[-1])


def attention_for(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Attention:
    return Attention(inputs["scale"], None, arithmetic, {"empty_rows": "zero", **conventions})


def _attend(
    inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions, live: Array, names: tuple[str, str] = ("k", "v")
) -> tuple[Attention, Array, Operand, Expected]:
    need(live.shape[-1], f"{names[0]} must have room for at least one key.")
    attention, q = attention_for(inputs, arithmetic, conventions), by_group(inputs["q"], inputs[names[0]].shape[1])
    k, v = (Operand(only(live, inputs[name])) for name in names)
    out, _ = attention(q, k, v, live[:, :, None], None)
    return attention, q, k, out.reshaped((*inputs["q"].shape[:2], out.shape[-1]))


def compressed_attention(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    inputs = one_query_each(inputs)
    live = blocks.compressed(inputs, inputs["k_compressed"].shape[2])
    attention, q, k, out = _attend(inputs, arithmetic, conventions, live, ("k_compressed", "v_compressed"))
    probs = attention.probabilities(q, k, live[:, :, None])
    return {"out": out, "probs": probs.reshaped((*out.shape[:2], live.shape[-1]))}


def selected_attention(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    inputs = one_query_each(inputs)
    return {"out": _attend(inputs, arithmetic, conventions, blocks.selected(inputs))[-1]}


def window_attention(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    inputs = one_query_each(inputs)
    return {"out": _attend(inputs, arithmetic, conventions, blocks.in_window(inputs))[-1]}


def spread_over_blocks(probs: Array, inputs: Inputs, convention: str, width: int) -> Array:
    """Returns score[j] = Σ probs[r·j + shift + a + b] over a < r and b < c, along the last axis."""
    r, c = (inputs[name] // inputs["compress_stride"] for name in ("select_block", "compress_block"))
    shift = {"pypto": 0, "torch_npu": 2 - c, "paper": 2 - r - c, "overlap": 1 - c}[convention]
    margin = r + c
    padded = np.pad(probs, [(0, 0)] * (probs.ndim - 1) + [(margin, margin + max(r * width - probs.shape[-1], 0))])
    windows = sliding_window_view(padded[..., margin + shift :], r + c - 1, axis=-1)[..., ::r, :][..., :width, :]
    scores: Array = windows @ np.convolve(np.ones(r), np.ones(c))
    return scores


def scores_of(
    probs: Expected, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions, length: int
) -> Expected:
    """Returns the block scores for weights [batch kv_head group block], which must be zero where dead."""
    width = blocks.select_count(inputs, length)
    live = blocks.first(blocks.select_count(inputs, inputs["seq_lens"]), width)
    value, carried, size, terms = (
        spread_over_blocks(array.sum(2), inputs, conventions["block_scores"], width) * live
        for array in (probs.value, probs.bound, np.abs(probs.value), (probs.value != 0) + probs.bound > 0)
    )
    own = (arithmetic.sum_error(terms + 1) + extra_roundoff(arithmetic.operands)) * (size + carried)
    return Expected(value, carried + own + terms * arithmetic.underflow, size)


def block_scores(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    need(inputs["max_len"] >= inputs["seq_lens"].max(initial=0), "max_len must be at least the longest of seq_lens.")
    probs = only(blocks.compressed(inputs, inputs["probs"].shape[3])[:, None], inputs["probs"])
    exact = Expected(probs, np.zeros_like(probs), probs)
    return {"out": scores_of(exact, inputs, arithmetic, conventions, inputs["max_len"])}


def choice_of(scores: Array, inputs: Inputs, arithmetic: Arithmetic) -> Selection:
    counts, width = blocks.select_count(inputs, inputs["seq_lens"]), scores.shape[-1]
    live = blocks.first(counts, width)
    return Selection.among(only(live, scores), inputs["top_k"], arithmetic, live, blocks.forced(inputs, counts, width))


def select(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Selection]:
    return {"out": choice_of(inputs["scores"], inputs, arithmetic)}


def gate(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    x = decoded(inputs["x"])
    if "w" in inputs:
        return {"out": sigmoid_bound(layer(x, None, inputs["w"], arithmetic), arithmetic).reshaped((len(x), -1, 3))}
    by_branch = mlp(x, None, inputs["w1"], inputs["w2"], arithmetic).reshaped((len(x), 3, -1))
    value, bound, size = (array.mT for array in by_branch.arrays)
    return {"out": Expected(value, bound, size)}


def gated_sum(branches: list[Expected], gates: Expected, arithmetic: Arithmetic) -> Expected:
    """Returns the sum of branches [token head dim] times gates [token head branch], each with its own error."""
    value, error = (np.stack([getattr(branch, name) for branch in branches], -1) for name in ("value", "bound"))
    undecided = np.isinf(error).any(-1)
    error = nan_to_num(error, posinf=0.0)
    exact = not error.any() and not gates.bound.any()
    out = product(value, gates.value[..., None], arithmetic, a_error=None if exact else error)
    carried = (np.abs(value) + error) @ gates.bound[..., None]
    size = np.stack([branch.size for branch in branches], -1) @ gates.size[..., None]
    out = replace(out, bound=out.bound + carried * (1 + arithmetic.sum_error(8)), size=size).reshaped(value.shape[:-1])
    out.bound[undecided | np.isnan(out.bound)] = np.inf
    return out


def combine(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    arrays = (decoded(inputs[name]) for name in ("compressed", "selected", "windowed", "gates"))
    *branches, gates = (Expected(array, np.zeros_like(array), np.abs(array)) for array in arrays)
    return {"out": gated_sum(branches, gates, arithmetic)}
