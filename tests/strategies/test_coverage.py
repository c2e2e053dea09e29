import functools
import itertools
import operator

import pytest

from helpers import campaign_cases
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.coverage import Coverage
from tilefuzz.strategies.sampling.stream import CHUNK, stream


def test_a_case_lies_in_the_cells_that_describe_it():
    space = Space.of(OPS["paged_attention"])
    coverage = Coverage(space)
    case = space.nearest_valid(
        {"dtype": "bfloat16", "block_size": 16, "batch": 2, "seq_len": [3, 47], "table": "reversed"}
    )
    reached = set(coverage.cells) - set(coverage.missing(coverage.of(case)))
    assert ("dtype=bfloat16", "table=reversed", "values=ones", "seq_len%block_size=-1") in reached
    assert ("block_size=2..18", "seq_len=2..56") in reached and ("seq_len%block_size=0",) not in reached
    assert ("block_size=1", "seq_len%block_size=1") not in coverage.cells


@pytest.mark.parametrize("op", ["softmax", "topk", "grouped_matmul", "add_quant_gmm"])
def test_steering_reaches_every_cell_within_a_chapter(op):
    coverage = Coverage(Space.of(OPS[op], OPS[op].optional))
    assert coverage.gaps(functools.reduce(operator.or_, map(coverage.of, campaign_cases(op, CHUNK)))) == []


def test_a_chapter_can_be_drawn_without_those_before_it():
    second = stream(Space.of(OPS["cast"]), "tests", compiles=False, first=1)
    cases = campaign_cases("cast", CHUNK + 50)
    assert list(itertools.islice(second, 50)) == cases[CHUNK:] != cases[:50]
