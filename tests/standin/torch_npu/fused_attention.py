"""npu_fused_infer_attention_score and its _v2, for paged decode with one query token.

The two compute the same thing under different argument names, but their documented limits differ.
"""

import torch

from .attention import attend, decode_query, gather, like_query, page_lists
from .limits import group_size, require, require_between, require_in, require_nonempty, require_tensor


def v1(
    query, key, value, query_rope, key_rope, actual_seq_lengths, actual_seq_lengths_kv, block_table,
    num_heads, num_key_value_heads, scale, input_layout, block_size, inner_precise, softmax_lse_flag,
):  # fmt: skip
    if query_rope is not None:
        require_in("num_heads for MLA", num_heads, (32, 64, 128))
        require_in("input_layout for MLA", input_layout, ("BSH", "BSND", "BNSD"))
        require(not softmax_lse_flag, "MLA has no lse in this version of the op")
    elif input_layout == "TND":
        require_tensor("a TND query", query, [torch.bfloat16], ["T", num_heads, 192])
        require_in("num_heads for TND", num_heads, (8, 16, 32, 64, 128))
        require_in("num_key_value_heads for TND", num_key_value_heads, (0, num_heads))
    return _decode(
        query, key, value, query_rope, key_rope, actual_seq_lengths, actual_seq_lengths_kv, block_table,
        num_heads, num_key_value_heads, scale, input_layout, block_size, inner_precise, softmax_lse_flag,
    )  # fmt: skip


def v2(
    query, key, value, query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen, block_table,
    num_query_heads, num_key_value_heads, softmax_scale, input_layout, block_size, inner_precise, return_softmax_lse,
):  # fmt: skip
    if query_rope is not None:
        require_in("num_query_heads for MLA", num_query_heads, (1, 2, 4, 8, 16, 32, 64, 128))
    elif input_layout == "TND":
        batch, _, width = require_tensor("a TND query without rope", query, [torch.bfloat16], ["T", "N", "D"])
        require_in("the head width for TND without rope", width, (128, 192))
        require_between("the batch size for TND without rope", batch, 1, 4096)
    return _decode(
        query, key, value, query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen, block_table,
        num_query_heads, num_key_value_heads, softmax_scale, input_layout, block_size, inner_precise,
        return_softmax_lse,
    )  # fmt: skip


def _decode(
    query, key, value, query_rope, key_rope, query_lengths, lengths, block_table,
    heads, kv_heads, scale, layout, block_size, inner_precise, want_lse,
):  # fmt: skip
    require(block_table is not None, "block_table is required: the stand-in implements only paged attention")
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope must be given together")
    require_in("input_layout", layout, ("BSH", "BSND", "BNSD", "TND"))
    require_in("inner_precise", inner_precise, (0, 1))
    require_between("the number of query heads", heads, 1, 256)
    kv_heads = kv_heads or heads
    group = group_size(heads, kv_heads)
    q = decode_query("query", query, layout, heads)
    batch, _, width = q.shape
    require_between("the batch size", batch, 1, 65536)
    require_between("the head width", width, 1, 512)
    lengths = _kv_lengths(query_lengths, lengths, batch, layout)

    mla = query_rope is not None
    if mla:
        require_in("the head width for MLA", width, [512])
        require_in("num_key_value_heads for MLA", kv_heads, [1])
        require_in("block_size for MLA with this cache", block_size, [128] if key.dim() == 5 else (16, 128))
        rope = decode_query("query_rope", query_rope, layout, heads, [query.dtype])
        require_tensor("query_rope, by head,", rope, [query.dtype], [batch, heads, 64])
        q = torch.cat([q, rope], -1)
    else:
        require_between("query heads per KV head", group, 1, 64)
        require_between("block_size", block_size, 16, 512)
        require(block_size % 16 == 0, f"block_size must be a multiple of 16, got {block_size}")

    require_in("the rank of key", key.dim(), (3, 4, 5))
    require(key.dim() != 4 or layout in ("BNSD", "TND"), f"a 4-D cache needs a BNSD or TND query, not {layout}")
    require(key.dim() != 5 or mla, "a float NZ cache is documented only for MLA")
    require(key.dim() != 5 or layout != "BNSD", "an NZ cache cannot go with a BNSD query")
    geometry = (query.dtype, key.dim(), len(key), block_size, kv_heads)
    keys, values = _cache("key", key, width, *geometry), _cache("value", value, width, *geometry)
    ropes = _cache("key_rope", key_rope, 64, *geometry) if mla else None
    tables = page_lists(block_table, lengths, block_size, len(key))
    needed = sum(map(len, tables))
    require(len(key) >= needed, f"the pool has {len(key)} pages but the sequences need {needed}, shared or not")

    results = []
    for token, pages, tokens in zip(q.split(1), tables, lengths, strict=True):
        k, v = gather(keys, pages, tokens), gather(values, pages, tokens)
        if mla:
            same = torch.equal(k.view(torch.int16), v.view(torch.int16))
            require(same, "MLA needs the same latent cache as key and as value")
            k = torch.cat([k, gather(ropes, pages, tokens)], -1)
        results.append(attend(token, k, v, scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    lse = lse[..., None] if layout == "TND" else lse[..., None, None]
    return like_query(out, query), lse.float() if want_lse else torch.empty(0, dtype=torch.float32)


def _kv_lengths(query_lengths, lengths, batch, layout):
    """One KV length for each sequence."""
    require(lengths, "KV lengths are required")
    if layout == "TND":
        one_each = query_lengths == list(range(1, batch + 1))
        require(one_each, f"TND needs cumulative query lengths, here 1 to {batch}; got {query_lengths}")
        require(len(lengths) == batch, f"{batch} sequences need {batch} KV lengths, got {len(lengths)}")
    else:
        require(set(query_lengths or []) <= {1}, f"{layout} query lengths must each be 1, got {query_lengths}")
        for given in filter(None, (query_lengths, lengths)):
            require(len(given) == 1 or len(given) >= batch, f"give one length or at least {batch}, not {len(given)}")
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    for tokens in lengths:
        require_between("a KV length", tokens, 0, 262144)
    return lengths


def _cache(name, cache, width, dtype, rank, pool, block_size, kv_heads):
    """Any of the three cache forms as (pages, block_size, Nkv, D)."""
    shapes = {
        3: [pool, block_size, kv_heads * width],
        4: [pool, kv_heads, block_size, width],
        5: [pool, kv_heads, width // 16, block_size, 16],
    }
    require_tensor(name, cache, [dtype], shapes[rank])
    require_nonempty(**{name: cache})
    require(cache.numel() < 2**31, f"{name} has more elements than an int32 can count")
    if rank == 3:
        require_between(f"the last axis of a 3-D {name}", kv_heads * width, 1, 65535)
        return cache.unflatten(2, (kv_heads, width))
    return cache.transpose(1, 2) if rank == 4 else cache.permute(0, 3, 1, 2, 4).flatten(3)
