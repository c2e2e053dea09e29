"""The NSA selection branch: softmax attention over the listed blocks, with no causal mask."""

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

_KEY_WIDTH, _VALUE_WIDTH = 192, 128


def train(
    query, key, value, topk_indices, scale_value, head_num, select_block_size, select_block_count,
    actual_seq_qlen, actual_seq_kvlen,
):  # fmt: skip
    require_in("select_block_size", select_block_size, [64])
    require_in("select_block_count", select_block_count, [16])
    require_between("head_num", head_num, 1, 128)
    # The training ops are documented to take any strides.
    tokens, _, _ = require_tensor("query", query, HALVES, ["T", head_num, _KEY_WIDTH], contiguous=False)
    rows, kv_heads, _ = require_tensor("key", key, [query.dtype], ["Tkv", "Nkv", _KEY_WIDTH], contiguous=False)
    require_tensor("value", value, [query.dtype], [rows, kv_heads, _VALUE_WIDTH], contiguous=False)
    require_tensor("topk_indices", topk_indices, [torch.int32], [tokens, kv_heads, 16], contiguous=False)
    require_between("query heads per KV head", group_size(head_num, kv_heads), 1, 32)
    queries, keys = spans("actual_seq_qlen", actual_seq_qlen, tokens), spans("actual_seq_kvlen", actual_seq_kvlen, rows)
    require(len(queries) == len(keys), "actual_seq_qlen and actual_seq_kvlen must be equally long")
    require_between("the batch size", len(queries), 1, 65536)
    require((topk_indices >= 0).all(), "topk_indices must not be negative")

    outs = []
    for q, kv in zip(queries, keys, strict=True):
        require_between("a query length", length(q), 1, 2**17)
        require_between("a KV length", length(kv), 1024, 2**17)
        require(length(kv) % 64 == 0, f"a KV length must be a multiple of 64, got {length(kv)}")
        outs.append(attend(query[q], key[kv], value[kv], scale_value, _counts(topk_indices[q], 64, length(kv)))[0])
    placeholder = torch.zeros(tokens, head_num, 8, dtype=torch.float32)
    return torch.cat(outs).to(query.dtype), placeholder, placeholder.clone()


def infer(
    query, key, value, topk_indices, scale_value, head_num, key_value_head_num, select_block_size,
    select_block_count, page_block_size, layout, block_table, actual_seq_kvlen,
):  # fmt: skip
    kv_heads, lengths = key_value_head_num, actual_seq_kvlen
    require_in("layout", layout, ("BSH", "BSND", "TND"))
    require_in("page_block_size", page_block_size, (64, 128))
    require_between("key_value_head_num", kv_heads, 1, 256)
    require_between("query heads per KV head", group_size(head_num, kv_heads), 1, 16)
    aligned = select_block_size > 0 and select_block_size % 16 == 0
    require(aligned, f"select_block_size must be a multiple of 16, got {select_block_size}")
    q = decode_query("query", query, layout, head_num)
    require_in("the head width of query", q.shape[2], [_KEY_WIDTH])
    require_between("the batch size", len(q), 1, 3072)

    def by_head(name, cache, pool, width):
        row = [kv_heads, width] if layout == "BSND" else [kv_heads * width]
        require_tensor(f"{name} for {layout}", cache, [query.dtype], [pool, page_block_size, *row])
        return cache.view(len(cache), page_block_size, kv_heads, width)

    keys = by_head("key", key, "pages", _KEY_WIDTH)
    values = by_head("value", value, len(keys), _VALUE_WIDTH)
    require_tensor("topk_indices", topk_indices, [torch.int32], [len(q), kv_heads, select_block_count])
    require_nonempty(key=key, topk_indices=topk_indices)
    require(lengths and len(lengths) == len(q), f"actual_seq_kvlen must hold {len(q)} lengths, got {lengths}")
    require(min(lengths) > 0, f"actual_seq_kvlen must be positive, got {lengths}")
    selected = select_block_count * select_block_size
    require(selected <= max(lengths), f"the selection spans {selected} tokens but the longest KV is {max(lengths)}")
    used = topk_indices >= 0
    require((topk_indices >= -1).all(), "topk_indices must not be below -1")
    require((used[..., :-1] >= used[..., 1:]).all(), "-1 may only trail in topk_indices")
    require(used[..., 0].all(), "each row of topk_indices must select a block")

    outs = []
    for i, pages in enumerate(page_lists(block_table, lengths, page_block_size, len(keys))):
        k, v = gather(keys, pages, lengths[i]), gather(values, pages, lengths[i])
        counts = _counts(topk_indices[i : i + 1], select_block_size, lengths[i])
        outs.append(attend(q[i : i + 1], k, v, scale_value, counts)[0])
    return like_query(torch.cat(outs), query)


def _counts(indices, block_size, tokens):
    """How often each (query, KV head) lists each token: a block listed twice is gathered twice."""
    blocks = pages_for(tokens, block_size)
    require(indices.max() < blocks, f"topk_indices names block {int(indices.max())} in a sequence of {blocks} blocks")
    counts = torch.zeros(*indices.shape[:2], blocks, dtype=torch.int16)
    counts.scatter_add_(2, indices.clamp(min=0).long(), (indices >= 0).to(counts.dtype))
    return counts.repeat_interleave(block_size, 2)[..., :tokens]
