"""Queries, keys and values for every attention op, before they are laid out or paged."""

import math
from dataclasses import dataclass

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.formats import FLOAT16, FORMATS, Array, Format
from tilefuzz.strategies.values.logits import PROFILES, Tokens, edges, profile, spread
from tilefuzz.strategies.values.noise import Noise


@dataclass(frozen=True)
class Problem:
    case: Case
    queries: Tokens
    keys: Tokens
    kv_heads: int
    group: int
    key_dim: int
    value_dim: int

    @property
    def scale(self) -> float:
        scale = self.case["scale"]
        return 1 / math.sqrt(self.key_dim) if scale == "default" else float(scale)

    @property
    def noise(self) -> Noise:
        return Noise(self.case["seed"])

    @property
    def format(self) -> Format:
        return FORMATS[self.case["dtype"]]

    @property
    def cache_format(self) -> Format:
        return FORMATS[self.case.get("kv_dtype", self.case["dtype"])]

    @property
    def tile(self) -> int:
        return (
            self.case.get("block_size") or self.case.get("select_block") or self.noise.option("tile", (16, 32, 64, 128))
        )

    def limit(self, cache_scale: float) -> float:
        """Returns the largest dequantised key or value that fits both dtypes, with room to round up."""
        return min(self.cache_format.largest * cache_scale, self.format.largest * 0.8, 2.0**50)

    def store(self, x: Array, cache_scale: float = 1.0) -> Array:
        """Returns keys or values as the cache holds them."""
        limit = self.limit(cache_scale) / cache_scale
        quantised = x.astype(np.float32, copy=False) / np.float32(cache_scale)
        return self.cache_format.encode(np.clip(quantised, -limit, limit))

    def store_queries(self, q: Array) -> Array:
        """Returns queries as [token head dim], in the input dtype."""
        largest = min(self.format.largest, 2.0**50)
        flat = np.clip(q, -largest, largest).reshape(len(q), self.kv_heads * self.group, q.shape[-1])
        return flat.astype(self.format.dtype)


def queries_and_keys(problem: Problem) -> tuple[Array, Array]:
    """Returns float32 q [token kv_head group dim] and k [token kv_head dim]."""
    recipe, noise, dim = problem.case["values"], problem.noise, problem.key_dim
    q = noise.normal("q", problem.queries.key, problem.kv_heads, problem.group, dim)
    k = noise.normal("k", problem.keys.key, problem.kv_heads, dim)
    if recipe == "ones":
        return np.ones_like(q), np.ones_like(k)
    if recipe == "ties":
        return np.rint(q / 2), np.rint(k / 2)
    if recipe in ("flat", "marked") or (recipe in ("huge", "tiny", "cancel") and noise.seed % 2 == 0):
        return np.zeros_like(q), k
    scale = problem.scale or 1.0
    # Scores keep their intended spread whatever the scale and the size of a head.
    q *= spread(recipe, noise) / (abs(scale) * math.sqrt(dim))
    limit = problem.limit(problem.case.get("k_scale", 1.0))
    if recipe in PROFILES and len(k):
        added = profile(recipe, noise, problem.keys, problem.case.get("window"), problem.tile)
        # One coordinate, equal in all queries, lets each key set its own score.
        axis = noise.option("steer", (-1, 0))
        largest = float(np.abs(added).max()) / abs(scale)
        q_coordinate = math.ldexp(1.0, math.frexp(max(math.sqrt(largest), largest / limit, 0.5))[1])
        q[..., axis] = q_coordinate
        k[..., axis] = (added / (q_coordinate * scale))[:, None]
    elif recipe == "cancel" and dim > 2:
        # The first and the last product cancel, and a narrow accumulator loses the others with them.
        q[..., 0], q[..., -1] = 8 / scale, -8 / scale
        k[..., 0] = k[..., -1] = 8
    elif recipe == "wild":
        max_exponent = 40 if limit > 2**20 else 5
        exponents = noise.below("dims", 2 * max_exponent + 1, dim) - max_exponent
        q, k = np.ldexp(q, -exponents), np.ldexp(k, exponents)
    elif recipe == "nan" and len(q):
        q[noise.option("token", range(len(q))), 0, 0, 0] = np.nan
    return q, k


def values(problem: Problem) -> Array:
    """Returns float32 v [token kv_head dim]."""
    recipe, noise, keys = problem.case["values"], problem.noise, problem.keys
    axes = (keys.key, problem.kv_heads, problem.value_dim)
    v = noise.normal("v", *axes)
    if recipe == "ones":
        v = np.ones_like(v)
    elif recipe == "ties":
        v = np.rint(v * 2)
    elif recipe == "flat":
        # Sums of one sign, where rounding errors pile up.
        v = 1.5 + v / 8
    elif recipe == "marked":
        # Nearly all zero, so that losing or repeating one key in thousands changes the result entirely.
        window = problem.case.get("window")
        at_edge = keys.position == edges(noise, keys, window, problem.tile)[keys.seq]
        visible_keys = np.minimum(keys.lengths, window or keys.lengths)[keys.seq]
        scattered = noise.below("marks", visible_keys[:, None, None], *axes) == 0
        v = (scattered | at_edge[:, None, None]) * (8 + v)
    elif recipe == "cancel":
        signs = (1 - keys.position % 2 * 2).astype(np.float32)
        v = v + 64 * signs[:, None, None]
    elif recipe == "huge":
        # One sign and near the top of the range: an unnormalised sum overflows a 16-bit float.
        v = (4 + v / 2) * (problem.limit(problem.case.get("v_scale", 1.0)) / 6)
    elif recipe == "tiny":
        zero_blocks = noise.below("zeros", 3, keys.seq * 1_000_003 + keys.position // problem.tile) == 0
        exponent = min(problem.cache_format.min_exponent, 0) + noise.option("depth", (-2, 3, 12))
        v = np.ldexp(v * ~zero_blocks[:, None, None], exponent)
    elif recipe == "wild":
        max_exponent = 6 if FLOAT16 is problem.format or problem.cache_format.dtype.itemsize == 1 else 30
        v = np.ldexp(v, noise.below("sizes", 2 * max_exponent + 1, keys.seq, problem.kv_heads, 1) - max_exponent)
    return v


def sinks_and_slopes(case: Case) -> dict[str, Array]:
    """Returns whichever of the two a call has."""
    noise, heads, inputs = Noise(case["seed"]), case["kv_heads"] * case["group"], {}
    if "sinks" in case.optional:
        # "level" weighs about as much as a few ordinary keys. "none" is too low to count, yet finite.
        level, spread = {"none": (-(2.0**17), 0), "level": (1, 1), "high": (12, 4), "mixed": (0, 40)}[case["sinks"]]
        inputs["sinks"] = level + spread * noise.normal("sinks", heads)
    if "alibi_slopes" in case.optional:
        steepest = {"zeros": 0.0, "geometric": 0.75, "gentle": 3 / 512}[case["alibi_slopes"]]
        rounds, places = np.divmod(np.arange(heads), 7)  # so that heads a tile apart have other slopes
        inputs["alibi_slopes"] = np.ldexp(steepest, -places) / (1 + rounds)
    return {name: array.astype(np.float32) for name, array in inputs.items()}
