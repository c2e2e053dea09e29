"""Fitting the `fails if` rule, on plain predicates."""

import zlib

import numpy as np
import pytest

from in_process import faulty_softmax, findings_of
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.fuzz.triage.neighbours import find_neighbours, find_rule
from tilefuzz.fuzz.triage.rule import Rule


def fitted(condition, smallest, op="softmax"):
    """The fields that matter, and the rule."""

    def fails(case):
        return bool(eval(condition, {**case, "zlib": zlib}))

    space = Space.of(OPS[op])
    case = space.nearest_valid(smallest)
    assert fails(case)
    neighbours = find_neighbours(space, case, fails)
    return neighbours, find_rule(space, case, neighbours, fails)


@pytest.mark.parametrize(
    ("rule", "smallest"),
    [
        ("cols > 40", {"cols": 41}),
        ("cols > 32 and cols % 32 != 0", {"cols": 33}),
        ("rows > 2 and cols % 8 == 5", {"rows": 3, "cols": 5}),
        ("cols > 30 and cols % 13 == 5", {"cols": 31}),
        ("rows > cols", {"rows": 2}),
    ],
)
def test_a_simple_rule_is_found_as_it_was_written(rule, smallest):
    assert str(fitted(rule, smallest)[1]) == rule


def test_a_rule_can_name_a_choice_or_another_field():
    rule = fitted("cols > 20 and dtype == 'float32'", {"dtype": "float32", "cols": 21})[1]
    assert str(rule) == "dtype == float32 and cols > 20"
    rule = fitted("max(seq_len) % block_size", {"block_size": 2}, "paged_attention")[1]
    assert str(rule) == "seq_len % block_size != 0"


def test_no_rule_is_stated_where_no_simple_one_holds():
    smallest = next(cols for cols in range(10, 99) if zlib.crc32(bytes(cols)) % 3)
    assert fitted("cols > 9 and zlib.crc32(bytes(cols)) % 3", {"cols": smallest})[1] is None


def test_the_passing_neighbours_name_the_fields_that_matter():
    neighbours, _ = fitted("cols > 32 and cols % 32", {"cols": 33})
    assert (neighbours.below["cols"]["cols"], neighbours.above["cols"]["cols"]) == (32, 64)
    assert (neighbours.relevant, neighbours.no_effect) == ({"cols"}, ["dtype", "rows"])


def test_a_saved_rule_is_read_back_only_if_it_fits_its_case():
    rule = fitted("cols > 40", {"cols": 41})[1]
    assert Rule.from_json(rule.to_json(), {"cols": 41}) == rule
    assert rule.excludes({"cols": 40}) and not rule.excludes({"cols": 4000})
    with pytest.raises(ValueError):
        Rule.from_json(rule.to_json(), {"cols": 40})


def test_a_rule_that_is_true_only_on_the_plainest_values_is_not_stated():
    (finding,) = findings_of(faulty_softmax("if cols == 1 or x.std() > 0: y *= 2"), cases=5)
    assert finding.report.fails_if == ""


def test_a_rule_that_fails_away_from_the_smallest_case_is_not_stated():
    (finding,) = findings_of(faulty_softmax("if cols > 8 and rows != 5: y *= 2"), cases=20)
    assert finding.report.fails_if == ""


@pytest.mark.parametrize(
    ("is_spoilt", "rule"), [(lambda x: np.exp(2 * x) == np.inf, "x > 44.4"), (lambda x: abs(x) > 299.9, "|x| > 300")]
)
def test_a_value_that_decides_is_shrunk_to_its_threshold(is_spoilt, rule):
    def kernel(x):
        return np.where(is_spoilt(x.astype("f")), np.nan, np.tanh(x.astype("f"))).astype(x.dtype)

    (finding,) = findings_of(kernel, "tanh", cases=30, where={"dtype": "float32", "rows": 2, "cols": range(1, 9)})
    assert finding.report.fails_if.startswith(f"{rule}  (")
    assert abs(float(finding.report.worst.rpartition("x=")[2].partition(",")[0])) < 1.01 * float(rule.split()[-1])
