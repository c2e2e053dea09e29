"""What a campaign's first cases meet by design: the edges of tiles, crossed conditions and follow-ups."""

from functools import cache
from itertools import combinations, pairwise, product

import numpy as np
import pytest

import tilefuzz
from helpers import build, campaign_cases
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.oracles import assert_correct
from tilefuzz.strategies import materialise
from tilefuzz.strategies.sampling.coverage import Coverage

TILES = [*(2**power for power in range(4, 14)), *(3 * 2**power for power in range(3, 12))]
LONG_AXES = {
    "paged_attention": ["seq_len"], "attention": ["seq_len"], "nsa_window_attention": ["seq_len"],
    "rms_norm": ["rows", "cols"], "grouped_matmul": ["m", "k", "n"], "cross_entropy": ["rows", "cols"],
}  # fmt: skip


@cache
def first_500(op, compiles=False):
    return campaign_cases(op, 500, optional=[], compiles=compiles)


def deciding(cases):
    return [case for case in cases if case["values"] in ("spike", "marked", "last") and case["seed"] == 0]


def missing_edges(sizes):
    edges = product(TILES, (-1, 0, 1))
    return [(tile, step) for tile, step in edges if not any(size > 8 and (size - step) % tile == 0 for size in sizes)]


def test_even_a_short_run_of_a_compiled_kernel_meets_several_shapes():
    cases = campaign_cases("add", 10, where={"rows": range(8, 33), "cols": 128}, compiles=True)
    assert len({case["rows"] for case in cases}) >= 4


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("op", LONG_AXES)
def test_every_long_axis_meets_every_edge_within_500_cases(op, compiles):
    cases = deciding(first_500(op, compiles))
    for axis in LONG_AXES[op]:
        sizes = [np.atleast_1d(case[axis]).tolist() for case in cases]
        assert missing_edges([lengths[0] for lengths in sizes if len(lengths) == 1]) == [], axis
        if op in ("paged_attention", "nsa_window_attention"):
            assert missing_edges([length for lengths in sizes if len(set(lengths)) > 1 for length in lengths]) == []


def test_each_tile_is_also_met_once_over_and_in_odd_counts_and_past_a_wave():
    lengths = {case["seq_len"][0] for case in deciding(first_500("paged_attention")) if case["batch"] == 1}
    assert lengths >= {tile + step for tile in TILES for step in (-1, 0, 1)}
    for tile in (16, 64, 128):
        assert {-(-length // tile) for length in lengths} >= {3, 5, 149}


def test_a_domain_with_steps_meets_the_nearest_sizes_that_it_has():
    sizes = {case["k"] for case in campaign_cases("grouped_matmul", 400, where={"k": range(128, 32769, 128)})}
    assert sizes >= {4096 - 128, 4096, 4096 + 128}


def test_the_last_key_of_thousands_decides():
    for case in deciding(first_500("paged_attention")):
        if case["batch"] == 1 and case["seq_len"][0] in (4097, 6145, 8193):
            inputs, length = build(case), case["seq_len"][0] - 1
            k, v = (
                inputs[name][inputs["block_table"][0]].reshape(-1, *inputs[name].shape[2:])
                for name in ("k_cache", "v_cache")
            )
            k, v = (x[:length].astype(float).repeat(case["group"], 1) for x in (k, v))
            scores = np.einsum("hd,khd->hk", inputs["q"][0].astype(float), k) * inputs["scale"]
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            short = np.einsum("hk,khd->hd", weights / weights.sum(-1, keepdims=True), v)[None]
            with pytest.raises(AssertionError):
                assert_correct("paged_attention", inputs, short.astype(np.float32))


def test_the_end_of_each_sequence_is_heavy_in_a_users_op():
    @tilefuzz.op({"x": "token dim", "offsets": tilefuzz.Offsets("seq", total="token")})
    def sums(x, offsets):
        return np.stack([x[start:stop].sum(0) for start, stop in pairwise(offsets)])

    space = Space.of(sums.tilefuzz_op())
    case = space.with_room_for(space.simplest(), {"offsets_lengths": [3, 1025, 1023], "values": "last", "dim": 2})
    assert np.flatnonzero(build(case)["x"].min(1) >= 64).tolist() == [2, 1027, 2050]


def test_sizes_past_a_tile_meet_each_option_and_recipe_three_at_a_time():
    space = Space.of(OPS["attention"], ["causal"])
    cases = campaign_cases("attention", 700, optional=["causal"])
    options = {name: list(space.domains[name]) for name in ("dtype", "scale", "causal", "values")}
    for axis, (first, second) in product(("seq_len", "q_len", "head_dim"), combinations(options, 2)):
        met = {(case[first], case[second]) for case in cases if space.size(case, axis) > 128}
        assert met == set(product(options[first], options[second])), (axis, first, second)
    assert {case["values"] for case in cases if min(case["seq_len"] + case["q_len"]) > 128} == set(options["values"])


def test_coverage_counts_edges_only_on_values_that_decide():
    space = Space.of(OPS["paged_attention"])
    coverage = Coverage(space)

    def cells(**fields):
        return set(coverage.cells) - set(coverage.missing(coverage.of(space.nearest_valid(fields))))

    assert ("seq_len%1024=1",) in cells(seq_len=[1025], values="spike") - cells(seq_len=[1025], values="ones")
    assert ("seq_len%1024=ragged",) in cells(batch=2, seq_len=[3, 1025], values="marked")
    assert ("seq_len>128", "table=high", "values=ones") in cells(seq_len=[129]) - cells(seq_len=[128])


def test_some_calls_differ_from_the_last_only_in_dtype_or_strides():
    cases = campaign_cases("softmax", 400, where={"strides": ["contiguous", "misaligned"]})
    differences = {tuple(name for name in one if one[name] != other[name]) for one, other in pairwise(cases)}
    assert differences >= {("dtype",), ("strides",)}


@pytest.mark.parametrize("op", ["attention", "paged_attention", "nsa_window_attention"])
def test_broadcast_tensors_have_a_stride_of_0_and_the_values_that_are_judged(op):
    broadcast = set()
    for case in campaign_cases(op, 16, optional=[], where={"strides": "broadcast"}):
        plain = build(case)
        for name, value in materialise(case).items():
            if isinstance(value, np.ndarray):
                assert value.tobytes() == plain[name].tobytes()
                broadcast |= {name} if 0 in value.strides else set()
    assert broadcast == {name for name, tensor in OPS[op].tensors.items() if name in plain and not tensor.is_integer}


def test_paged_queries_outnumber_keys_only_on_request():
    def has_more_queries(case):
        return any(np.array(case["q_len"]) > case["seq_len"])

    assert not any(map(has_more_queries, campaign_cases("paged_mla", 60)))
    assert any(map(has_more_queries, campaign_cases("paged_mla", 60, where={"extra_queries": True})))
