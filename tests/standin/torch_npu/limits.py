"""The checks that the stand-ins share."""

import itertools
import re

import torch

from .device import chip

# A bare "Ascend910B" is a first-generation chip, not an A2.
A2 = r"Ascend910B[1-4].*"
A3 = r"Ascend910_93.*"
ASCEND_950 = r"Ascend950.*"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class Refused(RuntimeError):
    """A call breaks a documented limit, or asks for something that the stand-in does not implement."""


def require(condition, message):
    if not condition:
        raise Refused(message)


def require_chip(patterns):
    supported = any(re.fullmatch(pattern, chip()) for pattern in patterns)
    require(supported, f"not supported on {chip()}; it needs {' or '.join(patterns)}")


def require_in(name, value, allowed):
    require(value in allowed, f"{name} must be one of {list(allowed)}, got {value!r}")


def require_between(name, value, low, high):
    require(low <= value <= high, f"{name} must be from {low} to {high}, got {value}")


def require_tensor(name, tensor, dtypes, shape, contiguous=True):
    """A string in `shape` names an axis of any size. Returns the actual shape."""
    require(tensor is not None, f"{name} is required")
    require_in(f"the dtype of {name}", tensor.dtype, dtypes)
    fits = tensor.dim() == len(shape) and all(
        isinstance(want, str) or want == size for want, size in zip(shape, tensor.shape, strict=True)
    )
    require(fits, f"{name} must have shape ({', '.join(map(str, shape))}), got {tuple(tensor.shape)}")
    require(not contiguous or tensor.is_contiguous(), f"{name} must be contiguous, got strides {tensor.stride()}")
    return tensor.shape


def require_nonempty(**tensors):
    for name, tensor in tensors.items():
        require(tensor.numel(), f"{name} must not be empty")


def group_size(heads, kv_heads):
    """Query heads per KV head."""
    require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{kv_heads} KV heads do not divide {heads} query heads")
    return heads // kv_heads


def spans(name, ends, total=None):
    """The slices that a list of cumulative lengths marks out."""
    require(ends, f"{name} is required")
    pairs = list(itertools.pairwise([0, *ends]))
    require(all(start <= end for start, end in pairs), f"{name} must be cumulative and not negative, got {ends}")
    require(total in (None, ends[-1]), f"{name} must be cumulative and end at {total}, got {ends}")
    return [slice(start, end) for start, end in pairs]


def group_spans(group_list, group_list_type, groups):
    """The slices that a matmul's group_list marks out."""
    require_tensor("group_list", group_list, [torch.int64], [groups])
    require_between("the number of groups", groups, 1, 1024)
    require_in("group_list_type", group_list_type, (0, 1))
    if group_list_type == 1:
        require((group_list >= 0).all(), "the sizes in group_list must not be negative")
        group_list = group_list.cumsum(0)
    return spans("group_list", group_list.tolist())


def length(span):
    return span.stop - span.start
