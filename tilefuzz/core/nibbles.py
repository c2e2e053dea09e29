"""Four-bit codes: packing them into wider integers, and the numbers of E2M1."""

from collections.abc import Sequence

import numpy as np

from tilefuzz.core.formats import Array, Format

E2M1 = Format("float4_e2m1fn", 2, 0, 6.0, 0, has_infinity=False)
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# By code. Bit 3 is the sign.
E2M1_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# For each element of a word, the nibble that holds it, counted from the low end.
PAIR, IN_ORDER, AWQ_ORDER = (0, 1), tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)


def packed(codes: Array, nibbles: Sequence[int]) -> Array:
    """Packs codes along their last axis: pairs into uint8, and eights into int32."""
    shifted = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, len(nibbles)) << 4 * np.array(nibbles, np.uint32)
    words: Array = shifted.sum(-1, dtype=np.uint32)
    return words.astype(np.uint8) if len(nibbles) == 2 else words.view(np.int32)


def unpacked(words: Array, nibbles: Sequence[int]) -> Array:
    codes: Array = words.astype(np.int64)[..., None] >> 4 * np.array(nibbles) & 15
    return codes.reshape(*words.shape[:-1], -1)


def e2m1_codes(values: Array) -> Array:
    """Rounds to the nearest code, with ties to even. It saturates."""
    magnitudes = E2M1.round(np.minimum(np.abs(values), E2M1.largest))
    return np.asarray(_MAGNITUDES.searchsorted(magnitudes) + 8 * np.signbit(values))
