"""A campaign of 2,000 cases reaches the regions where kernels break, yet stays small on the whole."""

import statistics
from functools import cache

import numpy as np
import pytest

from helpers import campaign_cases
from tilefuzz.core.ops import OPS
from tilefuzz.strategies import materialise

REGIONS = {
    "paged_attention": {
        "hundreds of sequences": lambda c: c["batch"] > 256,
        "128 heads": lambda c: c["kv_heads"] * c["group"] >= 128,
        "tens of thousands of keys": lambda c: max(c["seq_len"]) > 20_000,
        "high page ids": lambda c: c["spare_pages"] > 32_768 and c["table"] != "identity",
        "ragged and unaligned": lambda c: len({n % c["block_size"] for n in c["seq_len"]}) > 2,
        "one key on a new page": lambda c: c["block_size"] >= 16 and 1 in [n % c["block_size"] for n in c["seq_len"]],
        "whole pages": lambda c: c["block_size"] >= 16 and all(n % c["block_size"] == 0 for n in c["seq_len"]),
        "odd sizes": lambda c: c["block_size"] % 2 and c["head_dim"] % 2 and c["group"] in (3, 5, 7),
        "production sizes": lambda c: c["head_dim"] == 128 and c["block_size"] == 16,
        "a shared prefix": lambda c: (
            c["table"] == "shared_prefix" and c["batch"] > 1 and min(c["seq_len"]) > c["block_size"]
        ),
        "an exact table": lambda c: c["spare_columns"] == 0,
        "a padded table": lambda c: c["spare_columns"] > 0,
        "e4m3 with unequal scales": lambda c: c["kv_dtype"] == "float8_e4m3fn" and 1 != c["k_scale"] != c["v_scale"],
        "e5m2": lambda c: c["kv_dtype"] == "float8_e5m2",
        "three features at once": lambda c: c["softcap"] and max(c["q_len"]) > 1 and (c["window"] or 1e9) < 9,
    },
    "paged_mla": {
        "DeepSeek's sizes": lambda c: (c["heads"], c["head_dim"], c["rope_dim"]) == (128, 512, 64),
        "tens of thousands of keys": lambda c: max(c["seq_len"]) > 20_000,
        "thousands of pages": lambda c: c["spare_pages"] > 2000,
    },
    "attention": {
        "more keys than queries": lambda c: c["causal"] and c["seq_len"][0] > c["q_len"][0] > 32,
        "more queries than keys": lambda c: c["q_len"][0] > c["seq_len"][0] > 1,
        "a masked first tile": lambda c: c["window"] and c["seq_len"][0] > c["window"] + 128,
        "tens of thousands of keys": lambda c: c["seq_len"][0] > 20_000,
    },
    "softmax": {
        "a vocabulary": lambda c: c["cols"] > 100_000,
        "one past a tile": lambda c: c["cols"] > 128 and c["cols"] % 128 == 1,
        "thousands of rows": lambda c: c["rows"] > 4096,
    },
    "layer_norm": {"a vocabulary": lambda c: c["cols"] == 200_000},
    "add": {"just past 8×128": lambda c: 8 < c["rows"] < 16 and c["cols"] == 129},
    "grouped_matmul": {
        "an empty group between others": lambda c: 0 in c["group_size"][1:-1] and c["group_size"][0] > 0,
        "whole tiles": lambda c: c["groups"] > 1 and c["group_size"][0] > 0 == c["group_size"][0] % 64,
        "hundreds of groups": lambda c: c["groups"] > 256,
    },
    "add_quant_gmm": {
        "ragged MX groups": lambda c: c["scaling"] == "mx" and sum(n > 64 and n % 32 > 0 for n in c["group_size"]) > 1,
        "groups that end before k": lambda c: 0 < c["unused_k"] < c["k"],
        "sizes, and ends": lambda c: c["group_list_type"] == 1,
    },
    "nsa": {
        **{
            f"in full at {n}": lambda c, n=n: (c["seq_len"], c["group"], c["value_dim"]) == ([n], 128, 512)
            for n in (1025, 4097, 6145)
        },
        "too short to compress": lambda c: min(c["seq_len"]) < c["compress_block"],
        "too short for k blocks": lambda c: max(c["seq_len"]) < (c["top_k"] - 1) * c["select_block"],
        "no free slot": lambda c: c["first_blocks"] + c["last_blocks"] == c["top_k"] > 1,
        "one key past the window": lambda c: c["window"] > 8 and c["window"] + 1 in c["seq_len"],
        "one key in the last block": lambda c: c["select_block"] > 8 and c["seq_len"][0] % c["select_block"] == 1,
    },
}


@cache
def campaign(op):
    optional = ["q_lens"] if op == "nsa" else None  # with MLPs or RoPE, its full presets cost more than a run allows
    return campaign_cases(op, 5000 if op == "add" else 2000, optional=optional)  # add's region is one in a thousand


def shapes(case):
    return tuple(getattr(value, "shape", None) for value in materialise(case).values())


@pytest.mark.parametrize("op", REGIONS)
def test_regions_are_reached_and_the_median_case_is_small(op):
    cases = campaign(op)
    assert [name for name, holds in REGIONS[op].items() if not any(map(holds, cases))] == []
    for field in (each for each in OPS[op].fields if each.name in cases[0]):
        assert {case[field.name] for case in cases if not field.per} >= set(field.default.named), field.name
    elements = [sum(getattr(value, "size", 0) for value in materialise(case).values()) for case in cases[::20]]
    assert statistics.median(elements) < 32_768  # under 64 KB in a 16-bit dtype


def test_opt_in_values_need_asking_for():
    for case in campaign("paged_attention"):
        assert min(case["seq_len"]) > 0 and (case["strides"], case["padding"]) == ("contiguous", "dead_page")
    where = {"seq_len": range(300), "padding": ["minus_one", "out_of_range"]}
    inputs = [materialise(case) for case in campaign_cases("paged_attention", 150, where=where)]
    assert any(0 in each["seq_lens"] and each["seq_lens"].any() for each in inputs)
    assert any(each["block_table"].min() == -1 for each in inputs)
    assert any(each["block_table"].max() >= len(each["k_cache"]) for each in inputs)


def test_shapes_recur_with_new_lengths_tables_and_values():
    cases = campaign_cases("paged_attention", 320, optional=[], compiles=True)
    assert len(set(map(shapes, cases[:5]))) == 5 and len(set(map(shapes, cases[5:]))) <= len(cases) / 8
    assert len(set(cases)) == len(cases)
    assert len({tuple(case["seq_len"]) for case in cases}) > len(cases) / 2


@pytest.mark.parametrize("shape", [{}, {"rows": 8, "cols": 128}], ids=["any shape", "one tile"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "hifloat8"])
def test_every_bit_pattern_is_swept_early(dtype, shape):
    tensors = [materialise(case)["x"] for case in campaign_cases("exp", 96, where={"dtype": dtype, **shape})[32:]]
    seen = np.concatenate([x.view(f"u{x.itemsize}").ravel() for x in tensors])
    assert len(np.unique(seen)) == 256 ** tensors[0].itemsize


@pytest.mark.parametrize(
    ("op", "sizes"),
    [("softmax", "rows cols"), ("grouped_matmul", "m k n groups"), ("paged_attention", "batch spare_pages head_dim")],
)
def test_the_end_of_each_domain_is_tried_early(op, sizes):
    for field in (each for each in OPS[op].fields if each.name in sizes.split()):
        assert field.default.numbers[-1] in [case[field.name] for case in campaign(op)[:300]], field.name
