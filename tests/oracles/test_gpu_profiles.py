"""The GPUs' profiles, against models of their arithmetic that follow the vendors' descriptions."""

import ml_dtypes
import numpy as np
import pytest

from helpers import build, campaign_cases
from tilefuzz import Precision
from tilefuzz.oracles import assert_correct


def passes(op, inputs, result, device):
    try:
        assert_correct(op, inputs, result, precision=Precision(device=device))
    except AssertionError:
        return False
    return True


def hopper(a, b, fresh_every=2**30):
    """a·b as Hopper's wgmma sums it: 32 products and the accumulator, each truncated to 13 bits below the largest."""
    least_normal = ml_dtypes.finfo(a.dtype).smallest_normal
    a, b = a.astype(float), b.astype(float)
    # A product is aligned by the sum of its operands' exponents, before it is normalised.
    a_power, b_power = (np.ldexp(1.0 * (x != 0), np.frexp(np.maximum(abs(x), least_normal))[1] - 1) for x in (a, b))
    total, accumulator = np.zeros((2, len(a), b.shape[1]))
    for at in range(0, len(b), 32):
        if at % fresh_every == 0:
            total, accumulator = total + accumulator, 0 * accumulator
        terms = np.concatenate([a[:, None, at : at + 32] * b.T[:, at : at + 32], accumulator[..., None]], -1)
        largest = np.maximum((a_power[:, None, at : at + 32] * b_power.T[:, at : at + 32]).max(-1), abs(accumulator))
        step = np.ldexp(1.0, np.frexp(largest[..., None])[1] - 14)
        accumulator = (np.trunc(terms / step) * step).sum(-1)
    return (total + accumulator).astype(np.float32)


def float8_product(a, b):
    return {"x": a, "w": b[None], "group_sizes": np.array([len(a)], np.int32)}


@pytest.mark.parametrize("fresh_every", [128, 512, 2**30], ids=["promoted", "split", "whole"])
def test_hoppers_float8_sums_pass_on_every_recipe(fresh_every):
    where = {"dtype": ["float8_e4m3fn", "float8_e5m2"], "m": range(1, 9), "n": range(1, 9), "groups": 1}
    for case in campaign_cases("grouped_matmul", 120, where=where, optional=[]):
        a, b = (inputs := build(case))["x"], inputs["w"][0]
        assert passes("grouped_matmul", float8_product(a, b), hopper(a, b, fresh_every), "cuda"), case


@pytest.mark.parametrize("device", ["cuda", "cuda_wide_sums"])
@pytest.mark.parametrize("k", [1024, 4096])
def test_a_long_float8_product_is_still_judged(device, k):
    a, b = np.random.default_rng(1).normal(size=(2, 16, k)).astype(ml_dtypes.float8_e4m3fn)
    inputs = float8_product(a, b.T)
    assert passes("grouped_matmul", inputs, hopper(a, b.T), "cuda")
    assert not passes("grouped_matmul", inputs, np.zeros((16, 16), np.float32), device)
    dropped = 32 if k == 1024 or device != "cuda" else 512
    assert not passes("grouped_matmul", inputs, hopper(a[:, :-dropped], b.T[:-dropped]), device)


def test_a_subnormal_times_a_large_operand_may_cost_the_other_terms():
    a, b = np.array([[2.0**-9] + [0.0293] * 31, [256] + [2.0**-6] * 31]).astype(ml_dtypes.float8_e4m3fn)
    assert hopper(a[None], b[:, None]) == 0.5
    assert passes("grouped_matmul", float8_product(a[None], b[:, None]), hopper(a[None], b[:, None]), "cuda")


def test_an_mi200_may_flush_float16_operands():
    inputs = {"a": np.array([[3e-5, 1e-3]], np.float16), "b": np.full((2, 1), 1000, np.float16)}
    flushed = np.array([[1.0]], np.float16)
    assert passes("matmul", inputs, flushed, "rocm_mi200") and not passes("matmul", inputs, flushed, "rocm")


def test_an_nvidia_gpu_may_cap_scores_with_its_approximate_tanh():
    q, k = np.full((1, 1, 1), 8, np.float16), np.array([8, 8.5], np.float16).reshape(2, 1, 1)
    inputs = {"q": q, "k": k, "v": np.array([1, -1], np.float16).reshape(k.shape), "scale": 1.0, "softcap": 50.0}
    inputs |= {"cu_seqlens_q": np.array([0, 1], np.int32), "cu_seqlens_k": np.array([0, 2], np.int32)}
    weights = np.exp(50 * np.tanh(8 * k.ravel().astype(float) / 50) * (1 + np.array([1, -1]) * 2.0**-11))
    result = np.full(q.shape, weights @ [1, -1] / weights.sum(), np.float16)
    assert passes("varlen_attention", inputs, result, "cuda") and not passes("varlen_attention", inputs, result, "cpu")
