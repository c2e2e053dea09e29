"""Cases that are judged on a sample of their rows and tiles."""

from dataclasses import replace

import numpy as np
import pytest

import tilefuzz
from helpers import build, campaign_cases
from tilefuzz.core.budget import Budget
from tilefuzz.core.errors import Unaffordable
from tilefuzz.core.ops import OPS
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.large_oracles import choose_sample
from tilefuzz.oracles.answers import compute_answers
from tilefuzz.oracles.sampled import SampledJudge, sample_of
from tilefuzz.oracles.verdict import Judge


def judges(case, count=3):
    op, inputs = OPS[case.op], build(case)
    sizes, settings = op.separable.sizes(case), (case.optional, Precision(), op.resolve_conventions({}))
    sample = {axis: sample_of(size, count, 0) for axis, size in sizes.items()}
    return Judge(op, inputs, *settings), SampledJudge(op, inputs, *settings, sample, sizes), sample


@pytest.mark.parametrize("with_optional", [False, True])
@pytest.mark.parametrize("op", ["attention", "paged_attention", "paged_mla", "grouped_matmul", "layer_norm"])
def test_a_sample_has_the_answers_of_the_whole(op, with_optional):
    for case in campaign_cases(op, 14, optional=None if with_optional else []):
        whole, sampled, sample = judges(case)
        assert sampled.buffers == whole.buffers
        for name, (shape, _) in whole.buffers.items():
            axes = zip(OPS[op].axes(name, case.optional), shape, strict=True)
            index = np.ix_(*(sample.get(axis, np.arange(size)) for axis, size in axes))
            own, all_of_it = sampled.answers[name], whole.answers[name]
            assert np.allclose(own.value, all_of_it.value[index], 1e-7, 1e-9 * own.size.max(initial=0), equal_nan=True)


def test_edges_come_first_and_every_tile_has_a_row():
    positions = sample_of(4100, 128, 0)
    assert {0, 4099, 4096, 4095, 2048} <= set(positions) and set(positions // 128) == set(range(33))


def test_poison_is_found_outside_the_sample_and_a_true_overflow_is_not_blamed():
    space = Space.of(OPS["exp"])
    whole, sampled, sample = judges(space.nearest_valid({"rows": 200, "cols": 300, "values": "every_pattern"}))
    with np.errstate(all="ignore"):
        out = whole.answers["out"].value.astype(np.float16)
    assert not np.isfinite(out).all() and not sampled.verdicts({"out": out})["out"].failure
    row = next(row for row in range(1, 200) if row not in sample["row"] and np.isfinite(out[row, 7]))
    out.view(np.uint16)[row, 7] = 0xFFFF
    failure = sampled.verdicts({"out": out})["out"].failure
    assert failure.index == (row, 7) and f"row={row}, col=7" in failure.where


@pytest.mark.parametrize(
    ("formula", "axes"),
    [
        (lambda a, b: a @ b, {"m", "n"}),
        (lambda a, b: (a @ b).cumsum(1), {"m"}),
        (lambda a, b: (a @ b) * np.minimum(1.0, 1e4 / np.sqrt((a * a).sum())), {"n"}),
        (lambda a, b: (a @ b) * (np.arange(len(a)) < 150)[:, None], {"n"}),
    ],
)
def test_a_users_op_is_sampled_only_along_axes_on_which_its_reference_agrees(formula, axes):
    op = tilefuzz.op({"a": "m k", "b": "k n"})(formula).tilefuzz_op()
    space = replace(Space.of(op), budget=Budget(ceiling=20_000))
    case = space.nearest_valid({"m": 300, "k": 8, "n": 200, "values": "ones"})

    def answers(inputs):
        return compute_answers(op, inputs, Precision(), {})

    sample, _ = choose_sample(space, case, answers)
    assert set(sample) == axes
    with pytest.raises(Unaffordable):
        choose_sample(replace(space, budget=Budget(ceiling=20_000, limit=100)), case, answers)


def test_a_users_product_can_be_sampled_however_long_its_sums():
    op = tilefuzz.op({"a": "m k", "b": "k n"})(lambda a, b: a @ b).tilefuzz_op()
    space = replace(Space.of(op), budget=Budget(ceiling=200_000))
    case = space.nearest_valid({"m": 1024, "k": 1024, "n": 1024})
    sample, _ = choose_sample(space, case, lambda inputs: compute_answers(op, inputs, Precision(), {}))
    assert set(sample) == {"m", "n"}
