"""Recipes for what goes into a softmax, made to turn small mistakes into large errors."""

from dataclasses import dataclass

import numpy as np

from tilefuzz.core.formats import Array
from tilefuzz.strategies.values.noise import Noise

PROFILES = ("spike", "negative", "offset", "rising", "falling")


@dataclass(frozen=True)
class Tokens:
    """The positions of ragged sequences, laid end to end."""

    lengths: Array
    seq: Array
    position: Array

    @staticmethod
    def of(lengths: list[int]) -> "Tokens":
        counts = np.array(lengths, np.int64)
        seq = np.repeat(np.arange(len(counts)), counts)
        return Tokens(counts, seq, np.arange(len(seq)) - (np.cumsum(counts) - counts)[seq])

    @property
    def key(self) -> Array:
        """A coordinate that stays the same when other sequences change."""
        key: Array = self.seq * 1_000_003 + self.position
        return key


def edges(noise: Noise, tokens: Tokens, window: int | None, tile: int) -> Array:
    """Returns for each sequence a position where kernels often err: an end, a tile or window edge, or anywhere."""
    count = len(tokens.lengths)
    last = np.maximum(tokens.lengths - 1, 0)
    first = np.maximum(tokens.lengths - window, 0) if window else 0 * last
    last_tile = last // tile * tile
    anywhere = noise.below("anywhere", last + 1, count)
    places = np.stack([last, first, last_tile, last_tile - 1, last, first, last - 1, anywhere])
    which = noise.below("edge", len(places), count) if noise.seed else 0 * last
    position: Array = np.clip(places[which, np.arange(count)], first, last)
    return position


def profile(recipe: str, noise: Noise, tokens: Tokens, window: int | None, tile: int) -> Array:
    """Returns what one of the PROFILES adds to each position's score, on top of unit noise."""
    if recipe == "spike":
        chosen = tokens.position == edges(noise, tokens, window, tile)[tokens.seq]
        return np.where(chosen, noise.option("height", (24.0, 8.0, 12.0, 16.0, 128.0)), 0.0)
    if recipe in ("negative", "offset"):
        # Past where exp leaves the range of float16 and of float32, and past popular mask values.
        level = noise.option("level", (128.0, 20.0, 20.0, 96.0, 1024.0, 16384.0, 57344.0))
        return np.full(len(tokens.seq), -level if recipe == "negative" else level)
    # Each query's last, or first, visible key dominates, and a rising maximum forces every rescale.
    lengths = tokens.lengths[tokens.seq]
    slope = np.minimum(noise.option("slope", (4.0, 1.0, 0.125)), 2048 / lengths)
    start = np.maximum(lengths - window, 0) if window else 0
    distance = lengths - 1 - tokens.position if recipe == "rising" else tokens.position - start
    ramp: Array = -slope * distance
    return ramp


def spread(recipe: str, noise: Noise) -> float:
    """Returns the standard deviation of the noise in the scores."""
    return noise.option("spread", (8.0, 4.0, 32.0)) if recipe == "peaked" else 1.0
