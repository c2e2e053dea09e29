"""The parts that the attention stand-ins share: layouts, page tables and the softmax."""

import math

import torch

from .limits import HALVES, require, require_nonempty, require_tensor

_MAX_SCORES = 2**22


def decode_query(name, query, layout, heads, dtypes=HALVES):
    """A query with one token per sequence, as (B, N, D)."""
    shapes = {
        "BSH": ["B", 1, "H"],
        "BSND": ["B", 1, heads, "D"],
        "BNSD": ["B", heads, 1, "D"],
        "TND": ["T", heads, "D"],
    }
    require_tensor(f"{name} ({layout}, one token per sequence)", query, dtypes, shapes[layout])
    require_nonempty(**{name: query})
    require(query[0].numel() % heads == 0, f"{heads} heads do not divide the width of {name}, {query.shape[-1]}")
    return query.view(len(query), heads, -1)


def like_query(out, query):
    """A (B, N, Dv) result in the query's layout and dtype."""
    return out.reshape(*query.shape[:-1], -1).to(query.dtype)


def pages_for(tokens, page_size):
    return -(-tokens // page_size)


def page_lists(block_table, lengths, page_size, pool):
    """The live page ids of each sequence. The rest of the table is padding and may hold anything."""
    _, width = require_tensor("block_table", block_table, [torch.int32], [len(lengths), "pages"])
    counts = [pages_for(tokens, page_size) for tokens in lengths]
    require(width >= max(counts), f"block_table has {width} columns but a length of {max(lengths)} needs {max(counts)}")
    lists = [row[:count].long() for row, count in zip(block_table, counts, strict=True)]
    # A real device does not check this; it reads whatever lies there.
    live = torch.cat(lists)
    require(((live >= 0) & (live < pool)).all(), f"block_table names a page outside the pool of {pool}")
    return lists


def gather(cache, pages, tokens):
    """The live (tokens, Nkv, D) rows of one sequence in a (pages, page size, Nkv, D) cache."""
    return cache[pages].flatten(0, 1)[:tokens]


def attend(query, key, value, scale, counts=None):
    """Attention of (T, N, D) on (S, Nkv, D) and (S, Nkv, Dv), in float64: (T, N, Dv) and the (T, N) log-sum-exp.

    `counts` is (T, Nkv or 1, S): how often each query sees each key. A query that it leaves no key gives NaN.
    """
    query = query.double().unflatten(1, (key.shape[1], -1))
    key, value = key.double(), value.double()
    if counts is not None:  # A zero weight would not keep out the NaN in a row that nobody reads.
        value = value.masked_fill(~counts.bool().any(0).t()[..., None], 0)
    step = max(1, _MAX_SCORES // max(1, query.shape[1] * query.shape[2] * len(key)))
    outs, lses = [], []
    for start in range(0, len(query), step):
        scores = torch.einsum("thgd,shd->thgs", query[start : start + step], key) * scale
        if counts is not None:
            seen = counts[start : start + step, :, None].double()
            scores = (scores + seen.log()).masked_fill(seen == 0, -math.inf)
        outs.append(torch.einsum("thgs,shd->thgd", scores.softmax(-1), value))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs).flatten(1, 2), torch.cat(lses).flatten(1, 2)
