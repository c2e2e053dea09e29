"""Every case gives inputs that the contract allows."""

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from helpers import build, campaign_cases
from tilefuzz import UsageError, strategies
from tilefuzz.core.ops import FAMILIES, OPS
from tilefuzz.strategies import cases, materialise


def live_mask(inputs, pages, block_size):
    live = np.zeros((pages, block_size), bool)
    q_lens = inputs.get("q_lens", np.ones_like(inputs["seq_lens"]))
    for row, length, queries in zip(inputs["block_table"], inputs["seq_lens"], q_lens, strict=True):
        first = max(0, length - queries + 1 - inputs["window"]) if inputs.get("window") else 0
        positions = np.arange(first, length)
        live[row[positions // block_size], positions % block_size] = True
    return live


def assert_tame(values):
    wide = values.astype(np.float64)
    assert np.square(wide).sum() < 2.0**126  # and so finite


@pytest.mark.parametrize("op", ["paged_attention", "paged_mla"])
def test_paged_inputs_are_valid_with_poison_in_exactly_the_dead_slots(op):
    for case in campaign_cases(op, 200, where={"poison": "nan"}):
        inputs = materialise(case)
        table, lengths, q = inputs["block_table"], inputs["seq_lens"], inputs.get("q", inputs.get("q_nope"))
        pages, block_size = inputs["v_cache"].shape[:2]
        assert table.dtype == lengths.dtype == np.int32
        assert lengths.tolist() == case["seq_len"] and len(lengths) == case["batch"]
        assert table.min() >= 0 and table.max() < pages and lengths.max() <= table.shape[1] * block_size
        assert (inputs["q_lens"] >= 1).all() and (inputs["q_lens"] <= lengths).all()
        assert inputs["q_lens"].sum() == len(q) and q.dtype.name == case["dtype"]
        assert_tame(q)
        live = live_mask(inputs, pages, block_size)
        unused = np.arange(table.shape[1]) * block_size >= lengths[:, None]
        assert not live[table[unused]].any()
        for name in (name for name in inputs if name.endswith("_cache")):
            cache = inputs[name].astype(np.float32) * inputs.get(f"{name[0]}_scale", 1.0)
            assert inputs[name].dtype.name == case["kv_dtype"]
            assert np.isnan(cache[~live]).all()
            assert_tame(cache[live].astype(q.dtype))


@given(cases("attention", optional=["causal", "window", "bias", "lse"]))
def test_dense_inputs_are_valid(case):
    inputs = materialise(case)
    batch, heads, queries, dim = inputs["q"].shape
    (keys,) = case["seq_len"]
    assert inputs["k"].shape == inputs["v"].shape == (batch, heads // case["group"], keys, dim)
    assert inputs["bias"].shape == (batch, heads, queries, keys) and inputs["lse"].shape == (batch, heads, queries)
    assert queries <= keys if inputs["causal"] else inputs["window"] is None
    for name in ("q", "k", "v", "bias"):
        assert_tame(inputs[name])


@given(cases("softmax"))
def test_softmax_inputs_are_valid(case):
    (x,) = materialise(case).values()
    assert x.shape == (case["rows"], case["cols"]) and x.dtype.name == case["dtype"] and x.flags.c_contiguous
    assert_tame(x)


@pytest.mark.parametrize("op", [each.name for name, ops in FAMILIES.items() for each in ops if name != "Elementwise"])
def test_live_values_are_finite_and_dead_ones_poisoned(op):
    has_poison = any(field.name == "poison" for field in OPS[op].fields)
    for case in campaign_cases(op, 30, where={"poison": "nan"} if has_poison else {}):
        inputs = build(case)
        dead = OPS[op].dead(inputs)
        for name, array in inputs.items():
            may_be_infinite = name in ("lse_a", "lse_b") or (name, case["values"]) == ("logits", "padding_rows")
            if isinstance(array, np.ndarray) and array.dtype.kind != "i" and not may_be_infinite:
                lost = ~np.isfinite(array.astype(np.float32))
                mask = dead.get(name, np.array(False))
                assert (lost == mask.reshape(mask.shape + (1,) * (lost.ndim - mask.ndim))).all(), (name, case)


def test_groups_stay_inside_domains_with_gaps():
    where = {"group_size": range(64, 513, 64), "k": range(128, 4097, 128), "unused_k": 0, "groups": range(1, 9)}
    for case in campaign_cases("add_quant_gmm", 200, where=where):
        assert sum(case["group_size"]) == case["k"] in where["k"] and set(case["group_size"]) <= {*where["group_size"]}


def test_where_holds_for_every_case_and_variant():
    where = {"dtype": "bf16", "block_size": range(16, 257, 16), "seq_len": range(7, 900, 7), "q_len": [3, 8]}
    for case in campaign_cases("paged_attention", 300, where=where):
        assert case["dtype"] == "bfloat16" and case["kv_dtype"] in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
        assert case["block_size"] in where["block_size"] and set(case["q_len"]) <= {3, 8}
        assert all(length in where["seq_len"] for length in case["seq_len"])


@pytest.mark.parametrize("op", OPS)
def test_optional_arguments_appear_only_on_request(op):
    inputs = materialise(find(cases(op), lambda case: True, settings=settings(phases=[Phase.generate])))
    assert not inputs.keys() & set(OPS[op].optional)


@given(cases("softmax", where={"strides": ["misaligned", "padded_rows", "every_other", "transposed"], "seed": 0}))
def test_strides_change_memory_but_not_values(case):
    x = materialise(case)["x"]
    plain = materialise(strategies.Case("softmax", {**case, "strides": "contiguous"}))["x"]
    assert x.tobytes() == plain.tobytes()
    assert x.size == 1 or 1 in x.shape or x.strides != plain.strides or x.ctypes.data % 16


def test_a_smaller_shape_keeps_its_values():
    fields = dict(find(cases("softmax", where={"values": "normal", "seed": 7}), lambda case: True))
    small, large = (materialise(strategies.Case("softmax", fields | {"rows": n, "cols": n}))["x"] for n in (3, 50))
    assert np.array_equal(small, large[:3, :3]) and large.astype(float).std() > 0.9


@pytest.mark.parametrize("least", [41, 101, 1025])
def test_hypothesis_itself_shrinks_to_the_true_minimum(least):
    case = find(cases("softmax"), lambda case: case["cols"] >= least, settings=settings(max_examples=2000))
    assert (case["rows"], case["cols"], case["dtype"], case["values"]) == (1, least, "float16", "ones")


@given(st.data(), strategies.seq_lens(block_size=5, max_length=300), strategies.dtypes(float8=True))
def test_the_parts_work_alone(data, lengths, dtype):
    table, pages = data.draw(strategies.block_tables(lengths, 5))
    assert table.shape[0] == len(lengths) and table.shape[1] * 5 >= max(lengths)
    assert 0 <= table.min() <= table.max() < pages and np.ones(1, dtype).astype(float) == 1
    for row, length in zip(table, lengths, strict=True):
        assert len(set(row[: -(-length // 5)])) == -(-length // 5)
    assert 3 <= data.draw(strategies.sizes(min_value=3, max_value=90)) <= 90


@pytest.mark.parametrize(
    ("op", "where", "message"),
    [
        ("softmx", {}, "Did you mean 'softmax'"),
        ("softmax", {"col": 3}, "Valid: dtype, rows, cols"),
        ("softmax", {"cols": []}, "empty"),
        ("softmax", {"cols": range(9)}, "from 1"),
        ("softmax", {"cols": 2.5}, "whole numbers"),
        ("softmax", {"dtype": "int8"}, "float16, bfloat16, float32"),
        ("softmax", {"rows": 10**6, "cols": 10**6}, "past the limit"),
        ("paged_mla", {"q_len": 9, "seq_len": 8}, "q_len ≤ seq_len"),
        ("paged_attention", {"dtype": "float16", "kv_dtype": "float32"}, "kv_dtype must be"),
    ],
)
def test_bad_domains_are_named(op, where, message):
    with pytest.raises(UsageError, match=message):
        cases(op, where=where)
