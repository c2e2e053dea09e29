"""torch_npu's paged and sparse attention. Checked against its schemas and meta functions; never run on an NPU."""

from typing import Any

from tilefuzz.targets.builtin.npu import HALVES, npu_target


def _large_enough(cache: Any, pages: int) -> Any:
    """Pads a pool with zero pages. It must have as many as its sequences need together, even if they share some."""
    import torch

    return cache if len(cache) >= pages else torch.cat([cache, cache.new_zeros((pages - len(cache), *cache.shape[1:]))])


def _pages(lengths: list[int], page_size: int) -> int:
    return sum(-(-length // page_size) for length in lengths)


@npu_target(
    "paged_attention", "paged_attention", "A2 A3 950",
    where={"dtype": HALVES, "block_size": range(16, 513, 16), "head_dim": range(16, 513, 16), "group": range(1, 65)},
    requires=lambda case: case["kv_heads"] * case["group"] <= 256 and case["kv_heads"] * case["head_dim"] < 2**16,
    knobs={"heads_first": [False, True]},
)  # fmt: skip
def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any, scale: float, lse: Any, heads_first: bool
) -> Any:
    """torch_npu.npu_fused_infer_attention_score"""
    import torch_npu

    lengths, (_, page_size, kv_heads, _) = seq_lens.tolist(), k_cache.shape
    caches = (cache.transpose(1, 2).contiguous() if heads_first else cache.flatten(2) for cache in (k_cache, v_cache))
    key, value = (_large_enough(cache, _pages(lengths, page_size)) for cache in caches)
    out, sums = torch_npu.npu_fused_infer_attention_score(
        q[:, :, None] if heads_first else q[:, None], key, value, input_layout="BNSD" if heads_first else "BSND",
        block_table=block_table, block_size=page_size, actual_seq_lengths_kv=lengths, scale=scale,
        num_heads=q.shape[1], num_key_value_heads=kv_heads, softmax_lse_flag=True,
    )  # fmt: skip
    lse.copy_(sums.reshape(lse.shape))
    return out.reshape(q.shape)


def _declare_mla(*, nz: bool) -> None:
    def kernel(
        q_nope: Any, q_rope: Any, k_nope_cache: Any, k_rope_cache: Any, block_table: Any, seq_lens: Any, scale: float
    ) -> Any:
        import torch_npu

        lengths = seq_lens.tolist()
        page_size = 128 if nz else k_nope_cache.shape[1]
        # In NZ a cache is [page kv_head dim/16 slot 16].
        latent, rope = (
            _large_enough(cache.flatten(2, 3)[:, None] if nz else cache, _pages(lengths, page_size))
            for cache in (k_nope_cache, k_rope_cache)
        )
        return torch_npu.npu_fused_infer_attention_score_v2(
            q_nope[:, None], latent, latent, query_rope=q_rope[:, None], key_rope=rope, input_layout="BSND",
            block_table=block_table, block_size=page_size, actual_seq_kvlen=lengths, softmax_scale=scale,
            num_query_heads=q_nope.shape[1], num_key_value_heads=1,
        )[0][:, 0]  # fmt: skip

    kernel.__doc__ = f"torch_npu.npu_fused_infer_attention_score_v2 with {'an NZ' if nz else 'an ND'} cache"
    sizes = {"head_dim": 512, "rope_dim": 64, "heads": [2**n for n in range(8)], "block_size": 128 if nz else [16, 128]}
    layout = dict.fromkeys(("k_nope_cache", "k_rope_cache"), "nz") if nz else None
    name = "paged_mla_nz" if nz else "paged_mla"
    npu_target("paged_mla", name, "A2 A3 950", where={"dtype": HALVES, **sizes}, layout=layout)(kernel)


_declare_mla(nz=False)
_declare_mla(nz=True)


def _end_to_end(padded: Any, lengths: list[int]) -> Any:
    """Returns [batch kv_head key dim] as [token kv_head dim], without its padding."""
    import torch

    return torch.cat([seq[:, :length].transpose(0, 1) for seq, length in zip(padded, lengths, strict=True)])


def _paged(padded: Any, page_size: int) -> tuple[Any, Any]:
    """Returns [batch kv_head key dim] as a pool [page slot kv_head dim], and its block table."""
    import torch

    keys = padded.transpose(1, 2)
    filling = keys.new_zeros((len(keys), -keys.shape[1] % page_size, *keys.shape[2:]))
    pool = torch.cat([keys, filling], 1).reshape(-1, page_size, *keys.shape[2:]).contiguous()
    return pool, torch.arange(len(pool), dtype=torch.int32).reshape(len(padded), -1).to(pool.device)


def _ends(lengths: list[int]) -> list[int]:
    return [sum(lengths[: seq + 1]) for seq in range(len(lengths))]


_SELECTED = {"dtype": HALVES, "head_dim": 192, "value_dim": 128, "kv_heads": range(1, 5), "batch": range(1, 21)}


@npu_target(
    "nsa_selected_attention", "nsa_select_attention", "A2",
    where=_SELECTED | {
        "group": range(1, 33), "select_block": 64, "top_k": 16, "seq_len": range(1024, 65_537, 64),
        "order": ["ascending", "shuffled"],
    },
)  # fmt: skip
def select_attention(q: Any, k: Any, v: Any, indices: Any, seq_lens: Any, scale: float, select_block: int) -> Any:
    """torch_npu.npu_nsa_select_attention"""
    import torch_npu

    lengths = seq_lens.tolist()
    return torch_npu.npu_nsa_select_attention(
        q, _end_to_end(k, lengths), _end_to_end(v, lengths), indices, scale, q.shape[1], select_block, indices.shape[2],
        actual_seq_qlen=_ends([1] * len(q)), actual_seq_kvlen=_ends(lengths),
    )[0]  # fmt: skip


@npu_target(
    "nsa_selected_attention", "nsa_select_attention_infer", "A2 A3",
    where=_SELECTED | {"group": range(1, 17), "select_block": range(16, 129, 16), "seq_len": range(16, 65_537)},
    requires=lambda case: case["top_k"] * case["select_block"] <= max(case["seq_len"]), knobs={"page_size": [64, 128]},
)  # fmt: skip
def select_attention_infer(
    q: Any, k: Any, v: Any, indices: Any, seq_lens: Any, scale: float, select_block: int, page_size: int
) -> Any:
    """torch_npu.npu_nsa_select_attention_infer"""
    import torch_npu

    (key, table), (value, _) = _paged(k, page_size), _paged(v, page_size)
    return torch_npu.npu_nsa_select_attention_infer(
        q[:, None], key, value, indices, scale, q.shape[1], k.shape[1], select_block, indices.shape[2], page_size,
        layout="BSND", block_table=table, actual_seq_kvlen=seq_lens.tolist(),
    )[:, 0]  # fmt: skip


# The compress ops also select blocks, and need enough of them. Only their attention is judged.
_SELECT_BLOCK, _SELECT_COUNT = 64, 16
_COMPRESSED = _SELECTED | {"compress_block": 32, "compress_stride": 16, "group": [2**n for n in range(6)]}


def _blocks(seq_lens: Any, block: int, stride: int) -> list[int]:
    return [(length - block) // stride + 1 for length in seq_lens.tolist()]


@npu_target(
    "nsa_compressed_attention", "nsa_compress_attention", "A2 A3", where=_COMPRESSED | {"seq_len": range(1024, 65_537)}
)
def compress_attention(
    q: Any, k_compressed: Any, v_compressed: Any, seq_lens: Any, scale: float, compress_stride: int, compress_block: int
) -> Any:
    """torch_npu.npu_nsa_compress_attention"""
    import torch_npu

    blocks = _blocks(seq_lens, compress_block, compress_stride)
    return torch_npu.npu_nsa_compress_attention(
        q, _end_to_end(k_compressed, blocks), _end_to_end(v_compressed, blocks), scale, q.shape[1], compress_block,
        compress_stride, _SELECT_BLOCK, _SELECT_COUNT, actual_seq_qlen=_ends([1] * len(q)),
        actual_cmp_seq_kvlen=_ends(blocks), actual_sel_seq_kvlen=_ends([-(-count // 4) for count in blocks]),
    )[0]  # fmt: skip


@npu_target(
    "nsa_compressed_attention", "nsa_compress_attention_infer", "A2 A3",
    # It wants 128 blocks or more, the default scale, and no NaN or infinity even in a pool's unused slots.
    where=_COMPRESSED | {"seq_len": range(2064, 65_537), "scale": "default", "poison": ["zeros", "noise"]},
    knobs={"page_size": [128, 64, 16]},
)  # fmt: skip
def compress_attention_infer(
    q: Any, k_compressed: Any, v_compressed: Any, seq_lens: Any, scale: float, compress_stride: int,
    compress_block: int, page_size: int,
) -> Any:  # fmt: skip
    """torch_npu.npu_nsa_compress_attention_infer"""
    import torch_npu

    blocks = _blocks(seq_lens, compress_block, compress_stride)  # its table must be just wide enough for them
    (key, table), (value, _) = (_paged(x[:, :, : max(blocks)], page_size) for x in (k_compressed, v_compressed))
    return torch_npu.npu_nsa_compress_attention_infer(
        q, key.flatten(2), value.flatten(2), scale, q.shape[1], key.shape[2], _SELECT_BLOCK, _SELECT_COUNT, page_size,
        compress_block, compress_stride, layout="TND", block_table=table, actual_cmp_seq_kvlen=blocks,
    )[0]  # fmt: skip
