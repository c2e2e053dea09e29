"""The naive low-precision versions against which FlashAttention's rule measures a kernel."""

import common  # noqa: F401  (it puts the samples on the path)
import numpy as np

from kernels import attention, matmul, nsa, rows  # noqa: F401  (they declare the sound kernels)
from kernels.softmaxes import finish, or_zero, peak_of, rounded
from tilefuzz.core.formats import Array, Format, decoded
from tilefuzz.fuzz.execute.prepared import Fill, PreparedCase
from tilefuzz.targets.declare import DECLARED

# For each op, the last sound kernel in float32 that needs no buffer, setting or layout.
_PLAIN = {
    each.spec.op: each.function
    for each in DECLARED
    if each.spec.name.startswith("sound_")
    and not (each.spec.knobs or each.spec.layout or "out" in each.spec.parameters)
}


def _eager(scores: Array, v: Array, dtype: np.dtype, tile: int) -> tuple[Array, Array]:
    """Scores and weights are tensors of the input dtype, as in FlashAttention's own reference with upcast=False."""
    scores = rounded(scores, dtype)
    peak = peak_of(scores)
    weights = np.exp(scores - or_zero(peak))
    weights, lse = finish(weights, weights.sum(-1, keepdims=True), peak)
    return rounded(weights, dtype) @ v, lse


def naive(prepared: PreparedCase, name: str, exact: Array, format: Format) -> Array:
    """An op without such a version gets float32 arithmetic with one rounding, as eager PyTorch gives."""
    op, inputs = prepared.case.op, prepared.inputs(Fill.ZERO)
    lse = np.zeros(exact.shape, np.float32) if name == "lse" else None
    if op == "paged_mla":
        caches = [inputs.get(each, inputs["k_nope_cache"]) for each in ("k_nope_cache", "k_rope_cache", "v_cache")]
        addresses = [inputs[each] for each in ("block_table", "seq_lens", "scale")]
        out = attention.mla(
            _eager, inputs["q_nope"], inputs["q_rope"], *caches, *addresses, q_lens=inputs.get("q_lens")
        )
    elif op in ("paged_attention", "attention"):
        out = (attention.dense if op == "attention" else attention.paged)(_eager, **inputs, lse=lse)
    elif op == "grouped_matmul":
        scales = {each.name: each.neutral(inputs) for each in prepared.judge.op.arguments if each.optional}
        out = matmul.sound_gmm_scaled_first(**scales | inputs | {"w": inputs["w"].swapaxes(1, 2)})
    elif op == "add_quant_gmm":
        matmul.add_products(**inputs | {"y": (out := inputs["y"].copy())}, tile=2**20)
    elif op == "softmax":
        out = np.exp((x := inputs["x"].astype(np.float32)) - x.max(-1, keepdims=True))
        out /= out.sum(-1, keepdims=True)
    else:
        out = _PLAIN[op](**inputs) if op in _PLAIN and name == "out" else exact
    return decoded(lse) if lse is not None else decoded(decoded(np.asarray(out)).astype(format.dtype))
