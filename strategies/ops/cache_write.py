"""Inputs for cache writes. The caches start with ordinary numbers, so that a write to a wrong slot shows."""

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import FORMATS, Array
from tilefuzz.core.op import Op
from tilefuzz.core.ops.cache_write import pages_for
from tilefuzz.core.tensor import Tensor
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.tensors import tensors_for


def _slot_mapping(case: Case, noise: Noise) -> Array:
    tokens, size, pages = case["tokens"], case["block_size"], pages_for(case)
    order = np.arange(pages * size)
    if case["slots"] == "last":
        order = order[-tokens:]
    elif case["slots"] == "runs":  # as in a prefill, from the middle of one page on through others
        order = (np.argsort(noise.bits("pages", pages), kind="stable")[:, None] * size + np.arange(size)).ravel()[
            size // 2 :
        ]
    elif case["slots"] != "first":
        keys = noise.bits("slots", pages * size).astype(np.int64)
        keys[[-1, 0]] -= 2**32 * (case["slots"] == "ends")
        order = np.argsort(keys, kind="stable")
    is_padding = {
        "none": False, "trailing": np.arange(tokens) >= tokens // 2,
        "scattered": noise.below("padding", 3, tokens) == 0, "all": True,
    }[case["padding"]]  # fmt: skip
    return np.where(is_padding, -1, order[:tokens]).astype(np.int64)


def inputs_for(op: Op, case: Case) -> Inputs:
    noise, shape = Noise(case["seed"]), (pages_for(case), case["block_size"], case["kv_heads"], case["head_dim"])
    inputs = tensors_for(case, dict.fromkeys(("key", "value"), Tensor("tokens kv_heads head_dim")))
    for name in ("k_cache", "v_cache"):
        inputs[name] = FORMATS[case["kv_dtype"]].encode(-3 + 2 * noise.normal(name, *shape))
    return inputs | {"slot_mapping": _slot_mapping(case, noise)}
