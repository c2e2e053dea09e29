"""Which cases the measured time of calls lets through."""

import math
import re
from types import SimpleNamespace

import pytest

from tilefuzz.core.case import Case
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.fuzz.campaign.pace import Pace
from tilefuzz.fuzz.campaign.protocol import Allowance

SPACE = Space.of(OPS["softmax"])


def case_and_cost(rows, cols):
    case = SPACE.nearest_valid({"rows": rows, "cols": cols})
    return case, SPACE.op.cost(case)


def paced(seconds, allowance=Allowance(180.0, 0.0, is_long=True)):  # noqa: B008
    pace = Pace(SPACE, timeout=30.0)
    pace.allow(allowance)
    for rows, cols in [(1, 1), (1, 50), (2, 9), (5, 70), (4, 700), (3, 5000), (9, 20), (20, 30)]:
        pace.record(*case_and_cost(rows, cols), [seconds(rows, cols)] * 2, compiles=False)
    return pace


def interpreted(rows, cols):
    return 0.02 * rows


@pytest.mark.parametrize("share", [180.0, math.inf])
def test_an_interpreted_kernel_gets_long_rows_but_not_many(share):
    pace = paced(interpreted, Allowance(share))
    assert not pace.is_too_slow(*case_and_cost(2, 8193)) and pace.is_too_slow(*case_and_cost(8193, 2))


def test_slow_calls_stop_once_they_have_had_their_share():
    pace, slow = paced(interpreted), case_and_cost(100, 30)
    assert not pace.is_too_slow(*slow)
    pace.record(*slow, [2.0, 2.0], compiles=False)
    assert pace.is_too_slow(*slow)
    assert [pace.is_too_slow(*slow) for _ in range(300)].count(False)  # the domain may have nothing quicker
    pace.record(*case_and_cost(1, 1), [0.02], compiles=False)
    pace.allow(Allowance(180.0, spent=30.0))
    assert not pace.is_too_slow(*slow)


def test_a_kernel_whose_every_call_is_slow_is_still_run():
    assert not paced(lambda rows, cols: 5.0).is_too_slow(*case_and_cost(20, 100))


def test_production_sizes_need_a_fast_kernel_and_time_to_spare():
    def quick(rows, cols):
        return 1e-4 + 1e-9 * rows * cols

    large = case_and_cost(1024, 4096)
    assert paced(quick).can_afford_production(*large) and not paced(interpreted).can_afford_production(*large)
    assert not paced(quick, Allowance(1.0)).can_afford_production(*large)


def test_an_interpreted_call_on_huge_tensors_gets_at_most_a_third_of_the_time():
    case = Case("softmax", {**case_and_cost(500, 128)[0], "strides": "past_int32"})
    huge = SimpleNamespace(op=SPACE.op, case=case, grown=SimpleNamespace(skipped=2**24))
    assert paced(interpreted, Allowance(90.0)).seconds_for_huge(huge, is_interpreted=True) == pytest.approx(30.0)


def test_a_given_size_that_was_too_slow_is_named(project):
    project.softmax(
        "time.sleep(rows / 500)", 'where={"dtype": "float32", "rows": range(1, 50001), "cols": range(1, 9)}'
    )
    result = project.run("--timeout", 1, cases=30)
    assert result.status == 0 and 0 < result.target["not_reached"]["rows"] < 500 and "rows above" in result.out


def test_a_run_that_left_cases_out_says_how_far_each_size_went(project):
    project.softmax("time.sleep(rows / 100)", 'where={"dtype": "float32"}')
    result = project.run("--timeout", 1, cases=20)
    largest_rows = re.search(r"it ran rows up to (\d+), cols up to \d", result.out)
    assert result.target["too_slow"] and not result.target["not_reached"] and 0 < int(largest_rows[1]) < 100
