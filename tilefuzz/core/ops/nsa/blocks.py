"""How Native Sparse Attention cuts a sequence into blocks, and which keys each stage sees."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array

# A case's fields, or a call's arguments. Both name the block sizes alike.
Sizes = Mapping[str, Any]


def max_len(case: Sizes) -> int:
    """Returns the padded length. It holds at least one compressed block, so that no tensor is empty."""
    return int(max(*case["seq_len"], case.get("compress_block", 1)) + case["spare_keys"])


def query_counts(case: Sizes) -> list[int]:
    return list(case.get("q_len") or [1] * case["batch"])


def owners(inputs: Inputs) -> Array | slice:
    """Returns the index that takes, from an axis of sequences, the sequence of each query."""
    if "q_lens" not in inputs:
        return slice(None)
    return np.repeat(np.arange(len(inputs["q_lens"])), inputs["q_lens"].astype(np.int64))


def by_query(inputs: Inputs) -> Inputs:
    """Returns the inputs with a length for each query: the keys up to its own position.

    The masks of this module then have a row for each query.
    """
    if "q_lens" not in inputs:
        return inputs
    owner = owners(inputs)
    ends = np.cumsum(inputs["q_lens"].astype(np.int64))[owner]
    later_queries = ends - 1 - np.arange(len(ends))
    others = {name: value for name, value in inputs.items() if name != "q_lens"}
    return others | {"seq_lens": np.maximum(inputs["seq_lens"].astype(np.int64)[owner] - later_queries, 0)}


def seen_by_any(inputs: Inputs, mask: Array) -> Array:
    """Merges a mask with a row for each query into one with a row for each sequence."""
    if "q_lens" not in inputs:
        return mask
    return np.stack([rows.any(0) for rows in np.split(mask, np.cumsum(inputs["q_lens"].astype(np.int64))[:-1])])


def compressed_count(sizes: Sizes, length: Any) -> Any:
    return np.maximum((length - sizes["compress_block"]) // sizes["compress_stride"] + 1, 0)


def select_count(sizes: Sizes, length: Any) -> Any:
    """Returns how many blocks can be selected. A partial last block counts, so that the newest key can be."""
    return -(-length // sizes["select_block"])


def first(counts: Array, width: int) -> Array:
    """Returns a mask [batch 1 width] of each sequence's first `counts` positions."""
    mask: Array = np.arange(width) < counts[:, None, None]
    return mask


def compressed(inputs: Inputs, width: int) -> Array:
    """Returns a mask [batch 1 block] of the compressed blocks that each sequence has."""
    return first(compressed_count(inputs, inputs["seq_lens"]), width)


def in_window(inputs: Inputs) -> Array:
    lengths, width = inputs["seq_lens"], inputs["k"].shape[2]
    mask: Array = first(lengths, width) & ~first(lengths - inputs["window"], width)
    return mask


def in_blocks(inputs: Inputs, chosen: Array) -> Array:
    """Returns a mask [batch kv_head key] of the keys in the `chosen` blocks [batch kv_head block]."""
    width = inputs["k"].shape[2]
    mask: Array = chosen[..., np.arange(width) // inputs["select_block"]] & first(inputs["seq_lens"], width)
    return mask


def listed(indices: Array, blocks: int) -> Array:
    """Returns a mask [... blocks] of the blocks that `indices` names. -1 names none."""
    chosen = np.zeros((*indices.shape[:-1], blocks + 1), bool)
    np.put_along_axis(chosen, indices, True, -1)
    return chosen[..., :-1]


def selected(inputs: Inputs) -> Array:
    return in_blocks(inputs, listed(inputs["indices"], select_count(inputs, inputs["k"].shape[2])))


def forced(sizes: Sizes, counts: Array, width: int) -> Array:
    """Returns a mask [batch 1 block] of the blocks that are selected whatever their score."""
    ends = (np.arange(width) < sizes["first_blocks"]) | ~first(counts - sizes["last_blocks"], width)
    mask: Array = ends & first(counts, width)
    return mask
