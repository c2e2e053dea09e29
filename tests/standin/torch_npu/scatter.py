"""The ops that write rows into a cache."""

import torch

from .limits import FLOATS, require, require_between, require_in, require_tensor

_INDICES = (torch.int32, torch.int64)


def pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    """ND caches without compression. It writes them in place."""
    require_in("cache_mode", cache_mode, (None, "Norm"))
    tokens, heads, key_dim = require_tensor("key", key, FLOATS, ["tokens", "heads", "key dim"])
    *_, value_dim = require_tensor("value", value, [key.dtype], [tokens, heads, "value dim"])
    pages, page_size, *_ = require_tensor("key_cache", key_cache, [key.dtype], ["pages", "page size", heads, key_dim])
    require_tensor("value_cache", value_cache, [key.dtype], [pages, page_size, heads, value_dim])
    require_tensor("slot_mapping", slot_mapping, _INDICES, [tokens])
    _require_places("slot_mapping", slot_mapping[:, None], [pages * page_size])
    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value


def nd_update(self, indices, updates):
    require_between("the number of axes of self", self.dim(), 1, 8)
    require_in("the dtype of self", self.dtype, (*FLOATS, torch.bool, torch.int64, torch.int8))
    count, depth = require_tensor("indices", indices, _INDICES, ["count", "depth"], contiguous=False)
    require_between("the last axis of indices", depth, 1, self.dim())
    require_tensor("updates", updates, [self.dtype], [count, *self.shape[depth:]], contiguous=False)
    _require_places("indices", indices, self.shape[:depth])
    self[indices.unbind(1)] = updates
    return self


def _require_places(name, indices, sizes):
    inside = (indices >= 0) & (indices < torch.tensor(sizes))
    require(inside.all(), f"{name} must be at least 0 and below {list(sizes)}")
    require(len(indices.unique(dim=0)) == len(indices), f"{name} must not repeat")
