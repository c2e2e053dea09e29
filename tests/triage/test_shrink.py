"""The shrinker, on plain predicates."""

import pytest

from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.experiments import OutOfTime
from tilefuzz.fuzz.triage.shrink import shrink_case

MATRIX = {"dtype": "float32", "rows": 300, "cols": 4099, "values": "wild", "seed": 12345}
PAGED = {
    "dtype": "bfloat16", "batch": 4, "kv_heads": 2, "group": 3, "head_dim": 80, "block_size": 16,
    "seq_len": [5, 700, 33, 64], "spare_pages": 9, "table": "shuffled", "values": "normal", "poison": "nan", "seed": 7,
}  # fmt: skip
GROUPED = {"m": 100, "k": 64, "n": 48, "groups": 4, "group_size": [10, 0, 70, 20], "values": "normal", "seed": 3}


def shrunk(op, start, fails, where=None):
    """The fields of the shrunk case that are not at their simplest, and the number of cases that were tried."""
    space, tried = Space.of(OPS[op]).where(where), set()
    case = space.nearest_valid(start)
    assert fails(case)
    smallest, is_complete = shrink_case(space, case, lambda other: tried.add(other) or fails(other))
    assert is_complete and all(space.nearest_valid(other) == other for other in tried)
    return {name: value for name, value in smallest.items() if value != space.simplest()[name]}, len(tried)


@pytest.mark.parametrize(
    ("condition", "smallest"),
    [
        ("True", {}),
        ("cols > 1024", {"cols": 1025}),
        ("cols > 100 and cols % 8 == 3", {"cols": 107}),
        ("cols > 20 and cols % 13 == 4", {"cols": 30}),
        ("cols > 200 and cols % 64 == 3", {"cols": 259}),
        ("rows > 6 and cols > 9 and dtype == 'float32'", {"dtype": "float32", "rows": 7, "cols": 10}),
        ("cols - rows == 3799", {"cols": 3800}),
        ("cols > 40 and values != 'ones'", {"cols": 41, "values": "normal"}),
    ],
)
def test_a_matrix_shrinks_to_its_true_minimum(condition, smallest):
    assert shrunk("softmax", MATRIX, lambda case: eval(condition, dict(case)))[0] == smallest


@pytest.mark.parametrize(
    ("condition", "smallest"),
    [
        ("max(seq_len) > 512", {"seq_len": [513]}),
        ("any(length % block_size for length in seq_len)", {"block_size": 2}),
        ("max(seq_len) > 2 * block_size and table == 'shuffled'", {"seq_len": [3], "table": "shuffled"}),
        ("batch > 1 and group > 1", {"batch": 2, "group": 2, "seq_len": [1, 1]}),
    ],
)
def test_a_ragged_batch_keeps_only_the_sequences_that_matter(condition, smallest):
    assert shrunk("paged_attention", PAGED, lambda case: eval(condition, dict(case)))[0] == smallest


def test_parts_keep_adding_up_to_their_total():
    smallest, _ = shrunk("grouped_matmul", GROUPED, lambda case: max(case["group_size"]) > 32)
    assert smallest == {"m": 33, "group_size": [33]}


def test_shrinking_stays_inside_the_domain():
    where = {"cols": range(16, 8192, 16)}
    assert shrunk("softmax", MATRIX, lambda case: case["cols"] > 100, where)[0] == {"cols": 112}


def test_a_limit_takes_few_tries():
    assert shrunk("softmax", MATRIX, lambda case: case["cols"] > 1024)[1] < 70


def test_the_best_case_so_far_is_kept_when_time_runs_out():
    space, tried = Space.of(OPS["softmax"]), []

    def fails(case):
        if len(tried) == 6:
            raise OutOfTime
        tried.append(case)
        return case["cols"] > 1024

    best, is_complete = shrink_case(space, space.nearest_valid(MATRIX), fails)
    assert not is_complete and best["cols"] > 1024 and space.rank(best) < space.rank(space.nearest_valid(MATRIX))
