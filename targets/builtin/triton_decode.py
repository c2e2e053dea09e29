"""An example Triton kernel: paged attention with one query for each sequence. It has run only in the interpreter."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _decode(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, block_table: tl.tensor, seq_lens: tl.tensor, out: tl.tensor,
    scale: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor, window: tl.tensor, width: tl.tensor,
    page_size: tl.tensor, group: tl.tensor, dim: tl.tensor,
    heads_tile: tl.constexpr, keys_tile: tl.constexpr, dim_tile: tl.constexpr,
) -> None:  # fmt: skip
    seq, kv_head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    heads, dims = tl.program_id(2) * heads_tile + tl.arange(0, heads_tile), tl.arange(0, dim_tile)
    rows = ((seq * kv_heads + kv_head) * group + heads[:, None]) * dim + dims[None, :]
    real_rows = (heads[:, None] < group) & (dims[None, :] < dim)
    queries = tl.load(q + rows, mask=real_rows, other=0.0)
    length = tl.load(seq_lens + seq)
    peak = tl.full([heads_tile], float("-inf"), tl.float32)
    total = tl.zeros([heads_tile], tl.float32)
    weighted = tl.zeros([heads_tile, dim_tile], tl.float32)
    for start in range(tl.maximum(length - window, 0), length, keys_tile):
        keys = start + tl.arange(0, keys_tile)
        live = keys < length
        pages = tl.load(block_table + seq * width + keys // page_size, mask=live, other=0).to(tl.int64)
        slots = ((pages * page_size + keys % page_size)[:, None] * kv_heads + kv_head) * dim + dims[None, :]
        # Dead slots may hold NaN, which a zero weight would not cancel, so they are never loaded.
        loaded = live[:, None] & (dims[None, :] < dim)
        k = (tl.load(k_cache + slots, mask=loaded, other=0.0).to(tl.float32) * k_scale).to(queries.dtype)
        v = (tl.load(v_cache + slots, mask=loaded, other=0.0).to(tl.float32) * v_scale).to(queries.dtype)
        scores = tl.where(live[None, :], tl.dot(queries, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        rescale, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = total * rescale + tl.sum(weights, 1)
        weighted = weighted * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak
    tl.store(out + rows, (weighted / tl.maximum(total, 1.0)[:, None]).to(out.dtype.element_ty), mask=real_rows)


def paged_attention(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, block_table: torch.Tensor, seq_lens: torch.Tensor,
    scale: float, window: int | None, k_scale: float, v_scale: float, keys_tile: int,
) -> torch.Tensor:  # fmt: skip
    _, page_size, kv_heads, dim = k_cache.shape
    out, group = torch.empty_like(q), q.shape[1] // kv_heads
    # A tile's sides are powers of two, and at least 16 in a product.
    _decode[len(q), kv_heads, triton.cdiv(group, 16)](
        q, k_cache, v_cache, block_table, seq_lens, out, scale, k_scale, v_scale, window or 2**30,
        block_table.shape[1], page_size, group, dim, 16, keys_tile, max(16, triton.next_power_of_2(dim)),
    )  # fmt: skip
    return out
