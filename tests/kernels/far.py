"""Kernels that compute their own offsets, in 64 bits or in 32. Model-written."""

import numpy as np

from .attention import paged
from .labels import UNWRITTEN, VALUE, variants
from .softmaxes import F32, two_pass

LARGE_INDEX_STRIDES = {"strides": ["contiguous", "past_int32", "past_uint32"]}


def offsets(indices, stride, bug):
    return (np.asarray(indices, np.int64) * stride).astype(
        {None: np.int64, "int32": np.int32, "uint32": np.uint32}[bug]
    )


@variants(
    "paged_attention", [("int32", "index width", VALUE), ("uint32", "index width", VALUE)], where=LARGE_INDEX_STRIDES
)
def far_pages(q, k_cache, v_cache, block_table, seq_lens, scale, bug):
    used, table = np.unique(block_table, return_inverse=True)
    at = offsets(used, k_cache[0].size, bug)[:, None] + np.arange(k_cache[0].size)
    k, v = (cache.reshape(-1)[at].reshape(-1, *cache.shape[1:]) for cache in (k_cache, v_cache))
    return paged(two_pass, q, k, v, table.reshape(block_table.shape), seq_lens, scale)


@variants("grouped_matmul", [("int32", "index width", VALUE)], where=LARGE_INDEX_STRIDES)
def far_experts(x, w, group_sizes, out, bug):
    ends = np.cumsum(group_sizes)
    for group in np.flatnonzero(group_sizes):
        weights = w.reshape(-1)[offsets(group, w[0].size, bug) + np.arange(w[0].size)].reshape(w[0].shape)
        rows = slice(ends[group] - group_sizes[group], ends[group])
        out[rows] = x[rows].astype(F32) @ weights.astype(F32)


@variants(
    "slice_copy", [("int32", "index width", VALUE | UNWRITTEN)], where=LARGE_INDEX_STRIDES | {"stop": range(1, 5)}
)
def far_rows(x, start, stop, out, bug):
    for first in range(0, len(x), 2**20):
        rows = np.arange(first, min(first + 2**20, len(x)))
        out[rows] = x.reshape(-1)[offsets(rows, x.shape[1], bug)[:, None] + np.arange(start, stop)]
