"""Quantising and routing, whose outputs are judged together, on recipes that libraries really use."""

import ml_dtypes
import numpy as np
import pytest

from tilefuzz import UsageError
from tilefuzz.oracles import assert_correct


@pytest.mark.parametrize(("code", "is_right"), [(6, True), (7, True), (8, False)])
def test_an_int8_tie_may_go_either_way(code, is_right):
    inputs = {"x": np.float32([[127, 6.5]]), "scheme": "per_token", "to": "int8"}
    assert passes("quantize", inputs, (np.int8([[127, code]]), np.float32([[1]]))) == is_right


@pytest.mark.parametrize(
    ("scale", "byte", "is_right"), [(2**-6, 0x33, True), (2**-8, 0x77, True), (2**-6, 0x77, False)]
)
def test_nvfp4_may_keep_its_scales_normal_if_its_codes_follow(scale, byte, is_right):
    inputs = {"x": np.full((1, 2), 6 / 256, np.float32), "scheme": "nvfp4"}
    result = np.uint8([[byte]]), np.array([[scale]], ml_dtypes.float8_e4m3fn)
    assert passes("quantize_fp4", inputs, result) == is_right


def test_a_small_block_may_not_be_lost():
    inputs = {"x": np.full((1, 2), 2**-13, np.float32), "scheme": "mxfp4"}
    assert not passes("quantize_fp4", inputs, (np.uint8([[0]]), np.array([[2**-11]], ml_dtypes.float8_e8m0fnu)))


def test_a_router_may_add_a_little_to_its_total():
    score = 1 / (1 + np.exp(40.0))
    inputs = {"logits": np.float32([[-40, -50]]), "top_k": 1, "scoring": "sigmoid", "renormalize": True}
    assert passes("moe_route", inputs, (np.float32([[score / (score + 1e-20)]]), np.int32([[0]])))


@pytest.mark.parametrize(("weight", "expert", "is_right"), [(1, 1, True), (99, 1, False), (0, 0, False)])
def test_a_masked_expert_frees_nothing(weight, expert, is_right):
    inputs = {"logits": np.float32([[-np.inf, 3]]), "top_k": 1}
    assert passes("moe_route", inputs, (np.float32([[weight]]), np.int32([[expert]]))) == is_right


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("moe_route", {"logits": np.ones((1, 4), np.float32), "top_k": 1, "groups": 2}, "go together"),
        ("quantize", {"x": np.ones((1, 0), np.float32), "scheme": "per_token", "to": "int8"}, "not be empty"),
    ],
)
def test_bad_inputs_are_usage_errors(op, inputs, message):
    with pytest.raises(UsageError, match=message):
        assert_correct(op, inputs, (np.zeros(1), np.zeros(1)))


def test_weights_that_do_not_go_with_their_ids_get_no_script_that_would_pass_them(project):
    project.write("""
        @tilefuzz.target("moe_route", where={"dtype": "float32", "tokens": 1, "experts": 2, "top_k": 2})
        def kernel(logits, top_k):
            return softmax(logits), np.int32([[1, 0]])
        """)
    finding = project.run(cases=5).finding
    assert "by the kernel's own ids" in project.cli("export", finding["id"], "--target", "k.py", "--out", "report").out


def passes(op, inputs, result):
    try:
        assert_correct(op, inputs, result)
    except AssertionError:
        return False
    return True
