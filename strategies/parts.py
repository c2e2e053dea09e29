"""Strategies for the parts of a case, for tests that build their own inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import size
from tilefuzz.core.formats import FLOAT8S, FORMATS, WIDE_FLOATS, Array
from tilefuzz.core.ops.paged import TABLES, pool_size
from tilefuzz.strategies.ops.paged import block_table
from tilefuzz.strategies.sampling.sizes import pick_profile, pick_size, pick_size_class, picks_from

_SIZE = size("size", "", 1, usual=64, popular=(64, 128, 256, 512, 1024))


def sizes(*, min_value: int = 1, max_value: int = 4096, tile: int | None = None) -> st.SearchStrategy[int]:
    """Returns a strategy for sizes that are mostly small, often next to a multiple of `tile` or of a power of two."""
    if not 0 <= min_value <= max_value:
        raise UsageError(f"min_value={min_value} must be at least 0 and at most max_value={max_value}.")
    field = replace(_SIZE, opt_in=(0,))
    domain = Domain.of(range(min_value, max_value + 1))

    @st.composite
    def size_strategy(draw: st.DrawFn) -> int:
        pick = picks_from(draw)
        return int(pick_size(pick, field, domain, pick_size_class(pick, pick_profile(pick)), tile))

    return size_strategy()


def seq_lens(
    *,
    block_size: int = 16,
    min_length: int = 1,
    max_length: int = 4096,
    min_batch: int = 1,
    max_batch: int = 8,
) -> st.SearchStrategy[list[int]]:
    """Returns a strategy for ragged lengths, often next to a page edge."""
    length = sizes(min_value=min_length, max_value=max_length, tile=block_size)
    return st.lists(length, min_size=min_batch, max_size=max_batch)


def dtypes(*, float8: bool = False) -> st.SearchStrategy[np.dtype[Any]]:
    """Returns a strategy for float16, bfloat16 and float32 as numpy dtypes, and on request the common float8 types."""
    return st.sampled_from([FORMATS[name].dtype for name in WIDE_FLOATS + (FLOAT8S if float8 else ())])


def block_tables(
    seq_lens: Sequence[int], block_size: int = 16, *, kinds: Sequence[str] = TABLES
) -> st.SearchStrategy[tuple[Array, int]]:
    """Returns a strategy for pairs of an int32 table for these lengths and the number of pages in its pool.

    Unused entries name pages that no sequence uses.
    """
    if len(seq_lens) == 0 or min(seq_lens) < 0 or block_size < 1:
        raise UsageError(f"need lengths of 0 or more and a block size of 1 or more: {seq_lens}, {block_size}.")
    for kind in kinds:
        if kind not in TABLES:
            raise unknown("kind of table", kind, TABLES)
    fields = {
        "seq_len": st.just([int(length) for length in seq_lens]),
        "block_size": st.just(block_size),
        "padding": st.just("dead_page"),
        "table": st.sampled_from(kinds),
        "spare_columns": st.integers(0, 3),
        "spare_pages": sizes(min_value=0),
        "seed": st.integers(0, 63),
    }
    return st.fixed_dictionaries(fields).map(lambda case: (block_table(case), pool_size(case)))
