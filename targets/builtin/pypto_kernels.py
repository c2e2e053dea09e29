"""Kernels in PyPTO's Python API. Each has a module of its own, since defining one imports PyPTO."""

from typing import Any

from tilefuzz.targets.declare import target

# The cube unit takes 16-bit operands in tiles of 16. The upper limits are ours: the interpreter pays for each page.
PAGED_MLA_WHERE = {
    "dtype": ["float16", "bfloat16"], "heads": [16, 32], "head_dim": range(16, 513, 16), "rope_dim": range(16, 65, 16),
    "block_size": range(16, 257, 16), "batch": range(1, 5), "seq_len": range(1, 601),
}  # fmt: skip


@target("paged_mla", name="pypto.paged_mla", framework="pypto", where=PAGED_MLA_WHERE)
def paged_mla(
    q_nope: Any, q_rope: Any, k_nope_cache: Any, k_rope_cache: Any, block_table: Any, seq_lens: Any, scale: float
) -> Any:
    """Paged MLA in PyPTO's Python API (never run on an NPU)"""
    import torch

    from tilefuzz.targets.builtin import pypto_paged_mla

    out = torch.empty_like(q_nope, dtype=torch.float32)
    matrices = (tensor.flatten(0, 1) for tensor in (q_nope, q_rope, k_nope_cache, k_rope_cache))
    pypto_paged_mla.paged_mla(*matrices, block_table, seq_lens, out.flatten(0, 1), k_nope_cache.shape[1], scale, 16)
    return out
