"""The NSA compression branch: attention over keys that are already compressed.

Only the attention output is computed. The top-k and softmax statistics are placeholders of the right shape.
"""

import torch

from .attention import attend, decode_query, gather, like_query, page_lists, pages_for
from .limits import (
    HALVES,
    group_size,
    length,
    require,
    require_between,
    require_in,
    require_nonempty,
    require_tensor,
    spans,
)

# The docs end their list of sizes with 118, which can only be a slip for 128.
_SIZES = range(16, 129, 16)


def train(
    query, key, value, scale_value, head_num, compress_block_size, compress_stride, select_block_size,
    select_block_count, topk_mask, atten_mask, actual_seq_qlen, actual_cmp_seq_kvlen, actual_sel_seq_kvlen,
):  # fmt: skip
    require_in("compress_block_size", compress_block_size, [32])
    require_in("compress_stride", compress_stride, [16])
    require_in("select_block_size", select_block_size, [64])
    require_in("select_block_count", select_block_count, [16])
    # The training ops are documented to take any strides.
    tokens, _, width = require_tensor("query", query, HALVES, ["T", head_num, "D"], contiguous=False)
    rows, kv_heads, _ = require_tensor("key", key, [query.dtype], ["Tkv", "Nkv", width], contiguous=False)
    require_tensor("value", value, [query.dtype], [rows, kv_heads, "Dv"], contiguous=False)
    require_nonempty(query=query, key=key)
    require_between("the head width of value", value.shape[2], 1, width)
    require_in("query heads per KV head", group_size(head_num, kv_heads), (1, 2, 4, 8, 16, 32, 64))
    queries = spans("actual_seq_qlen", actual_seq_qlen, tokens)
    keys = spans("actual_cmp_seq_kvlen", actual_cmp_seq_kvlen, rows)
    blocks = spans("actual_sel_seq_kvlen", actual_sel_seq_kvlen)
    require(len(queries) == len(keys) == len(blocks), "the three length lists must be equally long")
    for q, kv, selectable in zip(queries, keys, blocks, strict=True):
        require(length(q), "the stand-in does not implement a sequence with no query")
        require_between("a compressed length", length(kv), 1, 14000)
        count = pages_for(length(kv), select_block_size // compress_stride)
        require_in(f"the step in actual_sel_seq_kvlen for {length(kv)} compressed keys", length(selectable), [count])
        require(count >= select_block_count, f"cannot select {select_block_count} blocks out of {count}")

    longest = max(map(length, queries))
    if topk_mask is not None:
        require_tensor("topk_mask", topk_mask, [torch.bool], [longest, max(map(length, blocks))])
    if atten_mask is not None:
        require_tensor("atten_mask", atten_mask, [torch.bool], [longest, max(map(length, keys))])
        stairs = (atten_mask[:, :-1] <= atten_mask[:, 1:]).all() and (atten_mask[:-1] >= atten_mask[1:]).all()
        require(stairs, "atten_mask must leave a lower triangle visible, with True for the positions left out")

    outs = []
    for q, kv in zip(queries, keys, strict=True):
        visible = None if atten_mask is None else ~atten_mask[: length(q), None, : length(kv)]
        outs.append(attend(query[q], key[kv], value[kv], scale_value, visible)[0])
    placeholder = torch.zeros(tokens, head_num, 8, dtype=torch.float32)
    topk = _first_blocks([tokens, kv_heads], select_block_count)
    return torch.cat(outs).to(query.dtype), topk, placeholder, placeholder.clone()


def infer(
    query, key, value, scale_value, head_num, key_value_head_num, select_block_size, select_block_count,
    page_block_size, compress_block_size, compress_stride, layout, block_table, actual_cmp_seq_kvlen,
):  # fmt: skip
    kv_heads, lengths = key_value_head_num, actual_cmp_seq_kvlen
    require_in("layout", layout, ("TND", "BSND"))
    require_in("page_block_size", page_block_size, _SIZES)
    require_in("compress_stride", compress_stride, _SIZES[:4])
    require_in("compress_block_size", compress_block_size, _SIZES)
    require_in("select_block_size", select_block_size, _SIZES)
    ordered = compress_stride <= compress_block_size <= select_block_size
    require(ordered, "compress_stride <= compress_block_size <= select_block_size must hold")
    require(select_block_size % compress_stride == 0, "compress_stride must divide select_block_size")
    require_in("query heads per KV head", group_size(head_num, kv_heads), (1, 2, 4, 8, 16, 32, 64, 128))
    q = decode_query("query", query, layout, head_num)
    batch, _, width = q.shape
    require_between("the batch size", batch, 1, 20)
    require_between("the head width of query", width, 1, 192)
    pool, _, _ = require_tensor("key", key, [query.dtype], ["pages", page_block_size, kv_heads * width])
    _, _, row = require_tensor("value", value, [query.dtype], [pool, page_block_size, "Nkv * Dv"])
    require(row % kv_heads == 0, f"{kv_heads} KV heads do not divide the width of value, {row}")
    require_between("the head width of value", row // kv_heads, 1, min(width, 128))

    require(lengths and len(lengths) == batch, f"actual_cmp_seq_kvlen must hold {batch} lengths, got {lengths}")
    for tokens in lengths:
        require_between("a compressed length", tokens, 128, 4096)
        covered = (tokens - 1) * compress_stride + compress_block_size
        require(covered <= 4096 * select_block_size, f"{covered} tokens make more than 4096 select blocks")
        require_between("select_block_count", select_block_count, 1, covered // select_block_size)
    tables = page_lists(block_table, lengths, page_block_size, pool)
    require(block_table.shape[1] == max(map(len, tables)), "block_table must be just wide enough for the longest")
    require(abs(scale_value * width**0.5 - 1) < 1e-6, "scale_value must be D^-0.5")
    require(all(part.isfinite().all() for part in (q, key, value)), "query, key and value must not hold inf or NaN")
    needed = batch * max(map(len, tables))
    require(pool >= needed, f"the pool has {pool} pages but needs {needed}: the longest sequence's, for each sequence")

    outs = []
    for token, pages, tokens in zip(q.split(1), tables, lengths, strict=True):
        k, v = (gather(cache.unflatten(2, (kv_heads, -1)), pages, tokens) for cache in (key, value))
        outs.append(attend(token, k, v, scale_value)[0])
    return like_query(torch.cat(outs), query), _first_blocks([*query.shape[:-2], kv_heads], select_block_count)


def _first_blocks(shape, count):
    return torch.arange(count, dtype=torch.int32).expand(*shape, count)
