"""The integers of a user's op: indices, lengths, offsets, block tables and packed numbers."""

import math

import numpy as np

from tilefuzz.core.axes import axis_size
from tilefuzz.core.case import Case
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.formats import Array
from tilefuzz.core.ops.declared import lengths_field
from tilefuzz.core.tensor import PACKED, WHOLE_RANGES, BlockTable, Lengths, Offsets, Tensor
from tilefuzz.strategies.values.noise import Noise


def integers(name: str, tensor: Tensor, case: Case) -> Array:
    """Returns a tensor of integers or bools, as it was declared."""
    shape, noise = tensor.shape(case), Noise(case["seed"])
    drawn_shape = shape or (1,)
    if tensor.below and math.prod(shape) and axis_size(tensor.below, case) < 1 and tensor.pad is None:
        raise Unsupported(f"{name} has nothing to index")
    if isinstance(tensor, Offsets):
        lengths = case[lengths_field(name, tensor)]
        x = np.cumsum([0, *lengths]) if tensor.cumulative else np.array(lengths)
    elif isinstance(tensor, Lengths):
        x = np.array(case[name])
    elif isinstance(tensor, BlockTable):
        x = _table(name, tensor, case, noise)
    elif tensor.unique:
        x = _distinct(name, shape, axis_size(str(tensor.below), case), noise)
    else:
        x = _in_range(name, tensor, case, drawn_shape, noise)
    if tensor.pad is not None and not isinstance(tensor, BlockTable):
        share = (
            4 if tensor.below and axis_size(tensor.below, case) < 1 else noise.option(f"pad {name}", (1, 0, 1, 2, 3))
        )
        is_plain = case["values"] == "ones" and share < 4
        x = x if is_plain else np.where(noise.below(f"pad {name}", 4, *drawn_shape) < share, tensor.pad, x)
    return np.asarray(x).astype(tensor.held_as).reshape(shape)


def _in_range(name: str, tensor: Tensor, case: Case, shape: tuple[int, ...], noise: Noise) -> Array:
    recipe, held = case["values"], WHOLE_RANGES[str(tensor.held_as)]
    low, high = (held[0], held[-1]) if tensor.dtype in ("bool", "int8", *PACKED) else (0, 255)
    limit = tensor.below or tensor.high
    if isinstance(limit, str):
        size = axis_size(limit, case)
        high = size - 1 if tensor.below else size
    elif tensor.high is not None:
        high = math.floor(float(tensor.high))
        low = min(low, high)
    low = max(low if tensor.low is None else math.ceil(tensor.low), 1 if tensor.positive else -(2**63))
    if low > high:
        high = min(low + 255, held[-1]) if limit is None else low
    wide = noise.below(name, 2**24, *shape) << 24 | noise.below(f"more {name}", 2**24, *shape)
    x = low + wide % min(high - low + 1, 2**48)
    if recipe == "ones":
        return np.full(shape, min(max(1, low), high))
    if recipe == "flat":
        return np.full(shape, noise.option(name, (high, low)))
    if recipe == "normal":
        return np.asarray(x)
    return np.asarray(np.choose(noise.below(f"edge {name}", 6, *shape), [low, high, x, x, x, x]))


def _distinct(name: str, shape: tuple[int, ...], limit: int, noise: Noise) -> Array:
    """Returns rows of distinct indices below a limit. Most rows have the first and the last index."""
    keys = noise.bits(name, *shape[:-1], limit).astype(np.int64)
    match noise.option(f"order of {name}", ("last", "ends", "ends", "any", "first")):
        case "last":
            keys = np.broadcast_to(-np.arange(limit), keys.shape)
        case "first":
            keys = np.broadcast_to(np.arange(limit), keys.shape)
        case "ends" if limit:
            keys[..., 0], keys[..., -1] = -1, -2
    chosen = np.argsort(keys, kind="stable")[..., : shape[-1]]
    return np.take_along_axis(chosen, np.argsort(noise.bits(f"shuffle {name}", *shape), kind="stable"), -1)


def _table(name: str, tensor: BlockTable, case: Case, noise: Noise) -> Array:
    """Returns a block table. Sequences share pages once the pool runs out, and one page is kept dead if it can be."""
    (rows, columns), pages = tensor.shape(case), axis_size(str(tensor.below), case)
    needed = -(-np.array(case[tensor.lengths], np.int64) // max(axis_size(tensor.page_size, case), 1))
    is_used = np.arange(columns) < needed[:, None]
    order = _distinct(name, (pages,), pages, noise) if case["seed"] else np.arange(pages)[::-1]
    table = np.full((rows, columns), order[-1:].sum() if tensor.pad is None else tensor.pad)
    table[is_used] = np.resize(order[: max(pages - 1, 1)], int(is_used.sum()))
    return table
