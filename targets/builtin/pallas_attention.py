"""The ragged, flash and splash attention kernels that ship with JAX. They have run only in the TPU interpreter."""

from functools import cache
from typing import Any

from tilefuzz.core.ops.attention import BIAS
from tilefuzz.core.precision import Precision
from tilefuzz.targets.builtin.pallas import pallas_tpu

_TPU_FLOATS = ["bfloat16", "float32"]


@pallas_tpu(
    "paged_attention",
    "ragged_paged_attention",
    where={
        # Limits of the kernel: whole 128-lane heads, and a count of KV heads that fills its tiles.
        "dtype": _TPU_FLOATS,
        "head_dim": [128, 256],
        "kv_heads": [1, 2, 4],
        # Limits of ours, for the interpreter. Its own validation accepts empty sequences, so it gets them.
        "block_size": [16, 32],
        "batch": range(1, 5),
        "group": range(1, 9),
        "seq_len": range(257),
        "q_len": range(41),
        "spare_columns": range(5),
        "spare_pages": range(17),
    },
    knobs={"pages_per_block": [1, 2, 4], "queries_per_block": [8, 16]},
    precision=Precision(partials="input"),  # the running output is kept in the query's dtype
)
def ragged_paged_attention(
    q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any, scale: float, window: int | None,
    softcap: float | None, q_lens: Any, pages_per_block: int, queries_per_block: int,
) -> Any:  # fmt: skip
    """jax.experimental.pallas.ops.tpu.ragged_paged_attention"""
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    pages, slots, _, dim = k_cache.shape
    interleaved = jnp.stack([k_cache, v_cache], 3).reshape(pages, slots, -1, dim)
    # Its callers keep a buffer of whole blocks of queries, and use the start of it.
    padded = jnp.pad(q, ((0, -len(q) % queries_per_block if len(q) else queries_per_block), (0, 0), (0, 0)))
    return ragged_paged_attention(
        padded, interleaved, seq_lens, block_table, jnp.pad(q_lens.cumsum(), (1, 0)), jnp.array([len(seq_lens)]),
        sm_scale=scale, sliding_window=window, soft_cap=softcap, num_queries_per_block=queries_per_block,
        num_kv_pages_per_block=min(pages_per_block, block_table.shape[1]),
    )[: len(q)]  # fmt: skip


# Lengths are whole tiles of 128. The other limits are ours, for the interpreter.
_DENSE = {"dtype": _TPU_FLOATS, "batch": [1, 2], "kv_heads": [1, 2], "seq_len": [128, 256, 384]}
_ANY_BIAS = [*BIAS.default, *BIAS.opt_in]


@pallas_tpu(
    "attention",
    "flash_attention",
    # It has no grouped heads, and takes a head of up to 128, or a multiple of that. It sets no limit on the bias.
    where=_DENSE | {"group": 1, "head_dim": [*range(8, 129, 8), 256], "q_len": range(128, 385), "bias": _ANY_BIAS},
    # Its causal mask is finite, so a query whose visible keys all have a bias of -inf attends to the others.
    conventions={"causal_alignment": "start", "empty_rows": "any"},
)
def flash_attention(q: Any, k: Any, v: Any, scale: float, causal: bool, bias: Any) -> Any:
    """jax.experimental.pallas.ops.tpu.flash_attention"""
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    # It adds the bias before it scales.
    return flash_attention(q, k, v, bias.astype(jnp.float32) / scale, causal=causal, sm_scale=scale)


@cache
def _splash(heads: int, queries: int, keys: int, causal: bool, window: int | None) -> Any:
    import jax
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = (queries, keys)
    mask: Any = splash.CausalMask(shape, keys - queries) if causal else splash.FullMask(shape)
    if window is not None:
        mask = splash.LocalMask(shape, (window - 1, 0), keys - queries)
    return jax.jit(jax.vmap(splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * heads))))


@pallas_tpu(
    "attention",
    "splash_attention",
    where=_DENSE | {"group": [1, 2], "head_dim": [64, 128, 192, 256], "q_len": [128, 256], "scale": 1.0},
)
def splash_attention(q: Any, k: Any, v: Any, causal: bool, window: int | None) -> Any:
    """jax.experimental.pallas.ops.tpu.splash_attention"""
    return _splash(q.shape[1], q.shape[2], k.shape[2], causal, window)(q, k, v)
