"""Triton kernels: our own example, Liger's and flash-linear-attention's. They have run only in the interpreter."""

from collections.abc import Callable
from typing import Any

from tilefuzz.core.precision import Precision
from tilefuzz.targets.declare import Kernel, target

# Limits of ours: the interpreter pays for each program, and for each turn of a loop.
_FEW_ROWS = {"rows": range(1, 33)}
_FEW_PROGRAMS = {"batch": range(1, 9), "kv_heads": range(1, 5), "seq_len": range(2049)}


@target(
    "paged_attention", name="triton.paged_attention", framework="triton",
    # Larger tiles would not fit a GPU's shared memory.
    where={**_FEW_PROGRAMS, "group": range(1, 41), "head_dim": range(1, 129)}, knobs={"keys_tile": [32, 16, 64]},
)  # fmt: skip
def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any, scale: float, window: int | None,
    k_scale: float, v_scale: float, keys_tile: int,
) -> Any:  # fmt: skip
    """tilefuzz's example of a Triton kernel"""
    from tilefuzz.targets.builtin import triton_decode

    return triton_decode.paged_attention(
        q, k_cache, v_cache, block_table, seq_lens, scale, window, k_scale, v_scale, keys_tile
    )


def _liger(op: str, **where: Any) -> Callable[[Kernel], Kernel]:
    return target(op, name=f"triton.liger_{op}", framework="triton", needs="liger_kernel", where=_FEW_ROWS | where)


# It refuses a row longer than its largest tile.
_ONE_TILE = range(1, 65_537)


@_liger("rms_norm", cols=_ONE_TILE)
def liger_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    """Liger Kernel's RMS norm"""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, eps)


@_liger("layer_norm", cols=_ONE_TILE)
def liger_layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """Liger Kernel's layer norm"""
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, eps)


@_liger("softmax")
def liger_softmax(x: Any) -> Any:
    """Liger Kernel's softmax"""
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return LigerSoftmaxFunction.apply(x)


def _fla(op: str, requires: Any = None, **where: Any) -> Callable[[Kernel], Kernel]:
    # Groups and blocks are tiles. Keys wider than 128 need a Hopper GPU.
    limits = {"group": [16, 32], "head_dim": range(9, 129), "value_dim": range(9, 193), "seq_len": range(1, 1100)}
    return target(
        op, name=f"triton.fla_{op}", framework="triton", needs="fla", where=_FEW_PROGRAMS | limits | where,
        requires=requires, precision=Precision(operands="input"),  # it rounds the scaled query
    )  # fmt: skip


def _end_to_end(padded: Any, lengths: list[int]) -> Any:
    """Returns [batch key kv_head dim] without its padding, as one sequence."""
    import torch

    return torch.cat([seq[:length] for seq, length in zip(padded, lengths, strict=True)])[None]


def _boundaries(seq_lens: Any) -> tuple[Any, Any]:
    """Returns the sequence boundaries of the queries, one to a sequence, and of the keys."""
    import torch

    ends = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0))
    return torch.arange(len(ends), device=ends.device), ends


@_fla("nsa_selected_attention", select_block=[16, 32, 64], top_k=range(1, 17))
def fla_selected(q: Any, k: Any, v: Any, indices: Any, seq_lens: Any, scale: float, select_block: int) -> Any:
    """flash-linear-attention's NSA kernel for selected blocks"""
    from fla.ops.nsa.parallel import ParallelNSAFunction

    keys, values = (_end_to_end(x.transpose(1, 2), seq_lens.tolist()) for x in (k, v))
    return ParallelNSAFunction.apply(
        q[None], keys, values, indices[None], indices.shape[2], select_block, scale, _boundaries(seq_lens)
    )[0]


# Its compressed blocks do not overlap.
@_fla(
    "nsa_compressed_attention", lambda case: case["compress_block"] == case["compress_stride"],
    compress_block=[16, 32, 64], compress_stride=[16, 32, 64],
)  # fmt: skip
def fla_compressed(
    q: Any, k_compressed: Any, v_compressed: Any, seq_lens: Any, scale: float, compress_stride: int, compress_block: int
) -> Any:
    """flash-linear-attention's parallel_nsa_compression"""
    from fla.ops.nsa.compression import parallel_nsa_compression
    from torch.nn.functional import pad

    # It keeps a place for a sequence's last, partial block, which its own pooling would fill.
    places = (-(-seq_lens // compress_block)).tolist()
    whole = (seq_lens // compress_block).tolist()
    keys, values = (
        _end_to_end([pad(seq[:, :n], (0, 0, 0, 1)).transpose(0, 1) for seq, n in zip(x, whole, strict=True)], places)
        for x in (k_compressed, v_compressed)
    )
    return parallel_nsa_compression(
        q[None], keys, values, int(seq_lens.sum()), compress_block, scale, cu_seqlens=_boundaries(seq_lens)
    )[0][0]
