"""The paged and decode attention kernels that ship with JAX. The branches for a real TPU or GPU have never run."""

import math
from collections.abc import Callable
from typing import Any

from tilefuzz.core.precision import Precision
from tilefuzz.targets.declare import Kernel, target

_HEADS_FIRST = {"k_cache": "kv_head page slot dim", "v_cache": "kv_head page slot dim"}


def on_gpu() -> bool:
    import jax

    return bool(jax.config.values["jax_default_device"].platform == "gpu")


def pallas_tpu(op: str, name: str, **options: Any) -> Callable[[Kernel], Kernel]:
    return target(op, name=f"pallas.tpu_{name}", framework="jax", device=["tpu", "cpu"], **options)


def pallas_gpu(op: str, name: str, **options: Any) -> Callable[[Kernel], Kernel]:
    def runs_as() -> str | None:
        return None if on_gpu() else "Pallas interpreter"

    return target(op, name=f"pallas.gpu_{name}", framework="jax", device=["cuda", "cpu"], runs_as=runs_as, **options)


@pallas_tpu(
    "paged_attention",
    "paged_attention",
    where={
        # Limits of the kernel: float16 does not compile for a TPU, nor does a head narrower than a
        # 128-lane register, and it has no softmax scale.
        "dtype": ["bfloat16", "float32"],
        "head_dim": [128, 256],
        "scale": 1.0,
        # Limits of ours: the interpreter takes tens of milliseconds for each page of each KV head.
        "block_size": [16, 32, 64],
        "batch": range(1, 5),
        "kv_heads": [1, 2],
        "group": range(1, 33),
        "seq_len": range(513),
        "spare_columns": range(9),
        "spare_pages": range(65),
    },
    knobs={"pages_per_block": [1, 2, 4], "inline_seq_dim": [True, False]},
    layout=_HEADS_FIRST,
    # It rounds K and V to bfloat16 whatever their dtype, and keeps the running output in the query's.
    precision=Precision(operands="bfloat16", partials="input"),
)
def tpu_paged_attention(
    q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any, softcap: float | None,
    pages_per_block: int, inline_seq_dim: bool,
) -> Any:  # fmt: skip
    """jax.experimental.pallas.ops.tpu.paged_attention"""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    return paged_attention(
        q, k_cache, v_cache, seq_lens, block_table, attn_logits_soft_cap=softcap, inline_seq_dim=inline_seq_dim,
        pages_per_compute_block=math.gcd(pages_per_block, block_table.shape[1]),  # it must divide the table's width
    )  # fmt: skip


@pallas_gpu(
    "paged_attention",
    "paged_attention",
    where={
        # Triton's tiles are powers of two, at least 16 a side in a product. There is no softmax scale.
        # Both kernels have code for empty sequences, so they get them.
        "head_dim": [16, 32, 64, 128, 256],
        "block_size": [16, 32, 64, 128],
        "scale": 1.0,
        "seq_len": range(65_537),
    },
    knobs={"splits": [1, 2, 4, 16], "pages_per_block": [1, 2, 8]},
    layout=_HEADS_FIRST,
    # It keeps the result of each split in the query's dtype.
    precision=Precision(partials="input"),
)
def gpu_paged_attention(
    q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any, softcap: float | None,
    splits: int, pages_per_block: int,
) -> Any:  # fmt: skip
    """jax.experimental.pallas.ops.gpu.paged_attention"""
    import jax
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    # Each split's share of the table is a tile as well, so it too must be a power of two.
    width = block_table.shape[1]
    padded_width = max(splits, 1 << (width - 1).bit_length())
    table = jnp.pad(block_table, ((0, 0), (0, padded_width - width)), mode="edge")
    # On a GPU the default would round float32 operands to TF32.
    with jax.default_matmul_precision("highest"):
        return paged_attention(
            q, k_cache, v_cache, table, seq_lens, attn_logits_soft_cap=softcap, k_splits=splits,
            pages_per_compute_block=pages_per_block, interpret=not on_gpu(),
        )  # fmt: skip


@pallas_gpu(
    "nsa_window_attention",
    "decode_attention",
    where={"head_dim": [16, 64], "value_dim": [16, 64]},
    requires=lambda case: case["head_dim"] == case["value_dim"],
    knobs={"splits": [1, 2, 16], "keys_tile": [16, 128]},
    precision=Precision(partials="input"),  # as in paged attention
)
def gpu_decode_attention(
    q: Any, k: Any, v: Any, seq_lens: Any, scale: float, window: int, splits: int, keys_tile: int
) -> Any:
    """jax.experimental.pallas.ops.gpu.decode_attention"""
    import jax
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.gpu.decode_attention import gqa

    # Each split's share of the keys is a tile, and so a power of two.
    keys = max(16 * splits, 1 << (k.shape[2] - 1).bit_length())
    k, v = (jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, keys - x.shape[2]), (0, 0), (0, 0))) for x in (k, v))
    with jax.default_matmul_precision("highest"):
        return gqa(
            q, k, v, jnp.maximum(seq_lens - window, 0), seq_lens, scale, block_k=keys_tile, k_splits=splits,
            interpret=not on_gpu(),
        )  # fmt: skip
