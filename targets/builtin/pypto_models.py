"""CPU models of the four paged MLA kernels in Huawei's PyPTO (page_attention.cpp).

These are numpy models, not the kernels: they follow the same page loop, head tiling, unrolling and
rounding, and no Ascend code runs. Each is declared on the domain where it computes paged MLA.

The first two kernels take isNzFormat, which makes the key tile that they assemble a FRACTAL_NZ one. Their `_nz`
models take all three caches in that layout, tiled page by page as PyPTO's golden files are.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefuzz.core.formats import Array
from tilefuzz.targets.declare import Kernel, target

# The rows that one softmax step covers: a page, and how many of its slots.
Step = list[tuple[int, int]]


def _model(name: str, where: dict[str, Any], knobs: dict[str, Any], *, nz: bool = False) -> Callable[[Kernel], Kernel]:
    return target(
        "paged_mla",
        name=f"model.{name}",
        runs_as="a numpy model of an Ascend kernel",
        where=_WHOLE_NZ_TILES | where if nz else where,
        knobs=knobs,
        layout=dict.fromkeys(("k_nope_cache", "k_rope_cache", "v_cache"), "nz") if nz else None,
    )


# Heads beyond the last whole tile are never computed, so heads must be a multiple of every tile.
_TILED_HEADS = {"heads": range(4, 129, 4)}
_HEAD_TILES = {"head_tile": [1, 2, 4]}
_ONE_FULL_PAGE = {"block_size": 256, "seq_len": 256, "table": "same_pages"}
# The golden files pad nothing, so a page must be whole tiles of 16 by 16, and those are a 16-bit dtype's.
_WHOLE_NZ_TILES = {
    "dtype": ["float16", "bfloat16"],
    "block_size": range(16, 1025, 16),
    "head_dim": range(16, 577, 16),
    "rope_dim": range(16, 129, 16),
}


@dataclass(frozen=True)
class _Call:
    q_nope: Array
    q_rope: Array
    k_nope_cache: Array
    k_rope_cache: Array
    v_cache: Array
    scale: float

    @property
    def block_size(self) -> int:
        return int(self.v_cache.shape[1])

    def keys_and_values(self, page: int, valid: int) -> tuple[Array, Array]:
        """Returns the keys, assembled from their two parts, and the values of a page's first `valid` slots."""
        keys = np.concatenate([self.k_nope_cache[page, :valid], self.k_rope_cache[page, :valid]], axis=-1)
        return keys, self.v_cache[page, :valid]

    def run(self, head_tile: int, tiles: int, steps: Callable[[int], Iterable[Step]]) -> Array:
        out = np.empty(self.q_nope.shape, np.float32)
        for seq in range(len(out)):
            q = np.concatenate([self.q_nope[seq], self.q_rope[seq]], axis=-1).astype(np.float32)
            # All head tiles at once: they never meet, so this changes no rounding.
            q = q[: tiles * head_tile].reshape(tiles, head_tile, q.shape[-1])
            if (result := self._online_softmax(q, steps(seq))) is not None:
                out[seq, : tiles * head_tile] = result.reshape(-1, out.shape[-1])
        return out

    def _online_softmax(self, q: Array, steps: Iterable[Step]) -> Array | None:
        state = None
        for step in steps:
            pages = [self.keys_and_values(page, valid) for page, valid in step]
            k, v = (np.concatenate(parts).astype(np.float32) for parts in zip(*pages, strict=True))
            scores = q @ k.T * np.float32(self.scale)
            # Exponentials are taken against this step's own maximum. V meets them rounded to the input
            # dtype, while the denominator sums them unrounded.
            peak = scores.max(-1, keepdims=True)
            weights = np.exp(scores - peak)
            total = weights.sum(-1, keepdims=True)
            partial = weights.astype(self.q_nope.dtype).astype(np.float32) @ v
            if state is not None:
                old_peak, old_total, old_partial = state
                new_peak = np.maximum(old_peak, peak)
                old, new = np.exp(old_peak - new_peak), np.exp(peak - new_peak)
                peak, total, partial = (
                    new_peak,
                    new * total + old * old_total,
                    old_partial * old + partial * new,
                )
            state = peak, total, partial
        return None if state is None else state[2] / state[1]


class _NzCall(_Call):
    """A call whose caches are [page, dim / 16, slot / 16, 16, 16]: each page is strips of 16 columns."""

    @property
    def block_size(self) -> int:
        return int(self.v_cache.shape[2] * self.v_cache.shape[3])

    def keys_and_values(self, page: int, valid: int) -> tuple[Array, Array]:
        # In NZ the rotary columns are further strips after the latent ones.
        keys = np.concatenate([self.k_nope_cache[page], self.k_rope_cache[page]])
        return self._rows(keys)[:valid], self._rows(self.v_cache[page])[:valid]

    def _rows(self, strips: Array) -> Array:
        return strips.transpose(1, 2, 0, 3).reshape(self.block_size, -1)


def _page_by_page(pages: Iterable[int], length: int, block_size: int) -> Iterator[Step]:
    for page, start in zip(pages, range(0, length, block_size), strict=False):
        yield [(page, min(length - start, block_size))]


def _declare_with_nz_flag(*, nz: bool) -> None:
    call_type, suffix, flag = (_NzCall, "_nz", " with isNzFormat") if nz else (_Call, "", "")

    def page_attention(
        q_nope: Array, q_rope: Array, k_nope_cache: Array, k_rope_cache: Array, v_cache: Array,
        block_table: Array, seq_lens: Array, scale: float, head_tile: int,
    ) -> Array:  # fmt: skip
        call = call_type(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, scale)
        return call.run(
            head_tile, q_nope.shape[1] // head_tile,
            lambda seq: _page_by_page(block_table[seq], seq_lens[seq], call.block_size),
        )  # fmt: skip

    def with_imm_scalar(
        q_nope: Array, q_rope: Array, k_nope_cache: Array, k_rope_cache: Array, v_cache: Array,
        block_table: Array, seq_lens: Array, scale: float, head_tile: int,
    ) -> Array:  # fmt: skip
        call = call_type(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, scale)
        return call.run(
            head_tile, q_nope.shape[1] // head_tile,
            lambda seq: _page_by_page([0] * block_table.shape[1], seq_lens[0], call.block_size),
        )  # fmt: skip

    page_attention.__doc__ = f"CPU model of PyPTO's PageAttention{flag}"
    with_imm_scalar.__doc__ = (
        f"CPU model of PyPTO's PageAttentionWithImmScalar{flag}: valid for equal lengths that all use page 0"
    )
    _model(f"pypto_mla{suffix}", _TILED_HEADS, _HEAD_TILES, nz=nz)(page_attention)
    _model(f"pypto_mla_imm_scalar{suffix}", _TILED_HEADS | _ONE_FULL_PAGE, _HEAD_TILES, nz=nz)(with_imm_scalar)


_declare_with_nz_flag(nz=False)
_declare_with_nz_flag(nz=True)


@_model(
    "pypto_mla_manual_unroll",
    _TILED_HEADS | {"block_size": [16, 32, 64, 128], "seq_len": range(128, 16_385, 128)},
    _HEAD_TILES | {"unroll": [1, 2, 4, 8]},
)
def page_attention_with_manual_unroll(
    q_nope: Array, q_rope: Array, k_nope_cache: Array, k_rope_cache: Array, v_cache: Array,
    block_table: Array, seq_lens: Array, scale: float, head_tile: int, unroll: int,
) -> Array:  # fmt: skip
    """CPU model of PyPTO's PageAttentionWithManualUnroll: valid for whole pages"""
    call = _Call(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, scale)

    def unrolled(seq: int) -> Iterator[Step]:
        pages, width = list(block_table[seq, : seq_lens[seq] // call.block_size]), unroll
        while pages:
            while width > len(pages):
                width //= 2
            yield [(page, call.block_size) for page in pages[:width]]
            del pages[:width]

    return call.run(head_tile, q_nope.shape[1] // head_tile, unrolled)


@_model("pypto_mla_high_throughput", {"block_size": [128, 256, 4096], "seq_len": range(1, 129)}, {})
def page_attention_high_throughput(
    q_nope: Array, q_rope: Array, k_nope_cache: Array, k_rope_cache: Array, v_cache: Array,
    block_table: Array, seq_lens: Array, scale: float,
) -> Array:  # fmt: skip
    """CPU model of PyPTO's PageAttentionHighThroughput: valid for a single page and head tile"""
    call = _Call(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, scale)
    # The source leaves open whether a partial page's tail is masked; the model assumes that it is.
    return call.run(q_nope.shape[1], 1, lambda seq: _page_by_page(block_table[seq, :1], seq_lens[seq], call.block_size))
