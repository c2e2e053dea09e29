"""What the Native Sparse Attention ops over padded sequences have in common."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import AllowedPairs, AtMost, Capped, Divides, Within
from tilefuzz.core.field import Field, size
from tilefuzz.core.formats import Array
from tilefuzz.core.large_index import LargeIndex, elements_before
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, POISON, SEED, STRIDES
from tilefuzz.core.ops.nsa import blocks
from tilefuzz.core.ops.nsa.fields import BATCH, LENGTH_PRESETS, Q_LEN
from tilefuzz.core.ops.paged import PAGED_ATTENTION
from tilefuzz.core.tensor_spec import Argument, ScalarSpec, TensorSpec

# Below these lengths every block is selected, the window holds every key, or nothing is compressed.
_THRESHOLDS = (("top_k", "select_block"), ("top_k", "select_block"), ("window",), ("compress_block",))
_SCALARS = ("scale", "window", "compress_stride", "compress_block", "select_block", "first_blocks", "last_blocks")
_Q_LENS = replace(PAGED_ATTENTION.tensors["q_lens"], axes="batch")
_ROPE_CONSTRAINTS = (
    Within(("rope_dim",), "head_dim", "rope_dim may not exceed head_dim"),
    AllowedPairs("rope_dim", "head_dim", lambda rope, dim: rope % 2 == 0, "rope_dim must be even"),
)
_QUERY_CONSTRAINTS = (
    AtMost("q_len", "seq_len", "a sequence's queries may not outnumber its keys (q_len ≤ seq_len)"),
    # Huge tensors grow along one axis, but more sequences would need more tokens too.
    Capped(
        "batch", lambda case: 0 if "q_len" in case and elements_before(case["strides"]) else case["batch"],
        "huge tensors do not go with q_lens",
    ),
)  # fmt: skip


def _scalar(name: str) -> ScalarSpec:
    return ScalarSpec(name, kind="number" if name == "scale" else "integer", positive=name == "window")


def stage(
    name: str, about: str, tensors: tuple[Argument, ...], fields: tuple[Field, ...], recipes: Field, *,
    live: Callable[[Inputs], dict[str, Array]], per_key: Callable[[Fields], float],
    sizes: Callable[[Inputs], dict[str, int]] = lambda inputs: {}, uses_matrix_unit: bool = True,
    presets: Mapping[str, Fields] = LENGTH_PRESETS, **more: Any,
) -> Op:  # fmt: skip
    """Returns the op of one stage. One that takes `q` may take `q_lens` too.

    `live` masks what each query sees of each padded argument, and `per_key` is the cost for one query and KV head.
    """
    has_queries = tensors[0].name == "q"
    names = [field.name for field in fields]
    scalars = [_scalar(name) for name in names if name in _SCALARS]
    if "first_blocks" in names:  # elsewhere top_k is only the width of a tensor
        scalars.append(_scalar("top_k"))
    tiles = tuple(tile for tile in ("select_block", "compress_stride", "window") if tile in names)
    lengths = size(
        "seq_len", "the length of each sequence", 65_536, usual=56, per="batch", tile=tiles[0], edges=tiles[1:],
        beyond=tuple(factors for factors in _THRESHOLDS if set(factors) <= set(names)),
        popular=(1025, 4096, 4097, 4112, 6145), opt_in=(0,), headline=True,
    )  # fmt: skip
    spare = size("spare_keys", "padding past the longest sequence", 8192, usual=6, least=0, favour=(0,))
    constraints: list[Any] = [*_ROPE_CONSTRAINTS] if "rope_dim" in names else []
    if "compress_stride" in names:
        text = "compress_block and select_block must be multiples of compress_stride"
        constraints.append(Divides("compress_stride", ("compress_block", "select_block"), text))
    if "first_blocks" in names:
        constraints.append(
            Within(("first_blocks", "last_blocks"), "top_k", "first_blocks + last_blocks may not exceed top_k")
        )
    if has_queries:
        constraints += _QUERY_CONSTRAINTS

    integers = tuple(tensor.name for tensor in tensors if isinstance(tensor, TensorSpec) and tensor.is_integer)
    constraints.append(LargeIndex("batch", "batch", ("kv_heads",), 1, repeated=integers))

    def dead(inputs: Inputs) -> dict[str, Array]:
        seen = {name: blocks.seen_by_any(inputs, mask) for name, mask in live(blocks.by_query(inputs)).items()}
        masks = {name: np.broadcast_to(~mask, inputs[name].shape[: mask.ndim]) for name, mask in seen.items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def checked_sizes(inputs: Inputs) -> dict[str, int]:
        _check(inputs)
        return sizes(inputs)

    def cost(case: Fields) -> float:
        return float(rows(case) * case["kv_heads"] * (blocks.max_len(case) * per_key(case) + 40 * LOOP_TURN))

    q_lens, q_len = ((_Q_LENS,), (Q_LEN,)) if has_queries else ((), ())
    return Op(
        name=name, about=about, family="nsa", arguments=(*tensors, *scalars, *q_lens), constraints=tuple(constraints),
        dead=dead, sizes=checked_sizes, keep_shapes=_keep_shapes, uses_matrix_unit=uses_matrix_unit,
        fields=(DTYPE, BATCH, *fields, lengths, *q_len, spare, STRIDES, recipes, POISON, SEED), presets=presets,
        cost=cost, sequence_of=PAGED_ATTENTION.sequence_of, **more,
    )  # fmt: skip


def rows(case: Fields) -> int:
    """Returns how often a case pays for a sequence's keys: once for each query, and at least once."""
    return int(max(sum(case.get("q_len", ())), case["batch"]))


def _keep_shapes(case: Fields, changed: Fields) -> dict[str, Any]:
    return {**changed, "spare_keys": changed["spare_keys"] + blocks.max_len(case) - blocks.max_len(changed)}


def _check(inputs: Inputs) -> None:
    """Raises UsageError if the block sizes, lengths or indices make no sense."""
    for name in inputs.keys() & {"compress_block", "compress_stride", "select_block", "top_k", "window"}:
        need(inputs[name] > 0, f"{name} must be at least 1.")
    for name in inputs.keys() & {"compress_block", "select_block"}:
        need(inputs[name] % inputs.get("compress_stride", 1) == 0, f"{name} must be a multiple of compress_stride.")
    if "top_k" in inputs:
        ends = inputs["first_blocks"], inputs["last_blocks"]
        need(min(ends) >= 0 and sum(ends) <= inputs["top_k"], "first_blocks and last_blocks must fit in top_k.")
    needed = inputs["seq_lens"].astype(np.int64)
    need((needed >= 0).all(), "seq_lens may not be negative.")
    if "q_lens" in inputs:
        counts = inputs["q_lens"].astype(np.int64)
        need((counts >= 0).all(), "q_lens may not be negative.")
        need(counts.sum() == len(inputs["q"]), f"q_lens must add up to the {len(inputs['q'])} rows of q.")
    name = next(padded for padded in ("k", "k_compressed", "probs", "scores", "x") if padded in inputs)
    if name in ("k_compressed", "probs", "scores"):
        needed = (blocks.select_count if name == "scores" else blocks.compressed_count)(inputs, needed)
    need((needed <= inputs[name].shape[3 if name == "probs" else 2]).all(), f"{name} is too short for seq_lens.")
    if "indices" in inputs:
        chosen, counts = inputs["indices"], blocks.select_count(inputs, needed)[blocks.owners(inputs), None, None]
        need(((chosen >= -1) & (chosen < counts)).all(), "indices must name blocks of their sequence, or be -1.")
