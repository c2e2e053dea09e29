import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

from helpers import campaign_cases, without_sinks_or_alibi
from kernels.attention import dense, paged
from kernels.softmaxes import online, split, two_pass
from tilefuzz import Precision, UsageError
from tilefuzz.oracles import assert_correct
from tilefuzz.strategies import cases, materialise

BF16 = ml_dtypes.bfloat16


def softmax(x):
    weights = np.exp(x.astype(np.float32) - x.astype(np.float32).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@given(cases("softmax", where={"dtype": "bfloat16"}))
def test_a_sound_softmax_passes_under_plain_given(case):
    inputs = materialise(case)
    assert_correct("softmax", inputs, softmax(**inputs).astype(BF16))


@pytest.mark.parametrize("attend", [two_pass, online, split])
def test_opt_in_inputs_pass_a_sound_kernel(attend):
    where = {
        "seq_len": range(200), "q_len": range(4), "padding": ["minus_one", "out_of_range"], "scale": [0.0, -0.5, 1.0],
        "strides": ["transposed", "every_other"], "values": ["normal", "nan", "spike"],
    }  # fmt: skip
    for case in campaign_cases("paged_attention", 60, where=where, optional=without_sinks_or_alibi("paged_attention")):
        inputs = materialise(case)
        assert_correct("paged_attention", inputs, paged(attend, **inputs))
    where = {"seq_len": range(80), "extra_queries": True, "bias": ["minus_inf", "normal"]}
    for case in campaign_cases("attention", 60, where=where, optional=without_sinks_or_alibi("attention")):
        inputs = materialise(case)
        assert_correct("attention", inputs, dense(attend, **inputs))


def test_takes_torch_and_jax_arrays():
    import jax
    import torch

    x = torch.from_numpy(normal(4, 300)).bfloat16().T
    assert_correct("softmax", {"x": x}, x.softmax(-1))
    with pytest.raises(AssertionError, match="wrong-value"):
        assert_correct("softmax", {"x": x}, x.softmax(0))
    y = jax.numpy.asarray(normal(4, 300, dtype=BF16))
    assert_correct("softmax", {"x": y}, jax.nn.softmax(y.astype("float32")))


@pytest.mark.parametrize(
    "spoil",
    [np.zeros_like, lambda y: y * 1.05, lambda y: np.where(y == y.max(), np.nan, y), lambda y: np.roll(y, 1)],
    ids=["zeros", "5% off", "one NaN", "shifted"],
)
def test_tiny_outputs_get_tiny_bounds(spoil):
    x = normal(2, 50_000)
    with pytest.raises(AssertionError, match=r"out\[row="):
        assert_correct("softmax", {"x": x}, spoil(softmax(x)))


@pytest.mark.parametrize("spoil", [lambda y: y[:1], lambda y: y[0], lambda y: y.astype(np.float16)])
def test_shapes_never_broadcast_and_dtypes_never_narrow(spoil):
    x = np.ones((2, 4), np.float32)
    with pytest.raises(AssertionError, match="wrong-shape"):
        assert_correct("softmax", {"x": x}, spoil(softmax(x)))


def test_precision_is_named_and_can_be_declared():
    x = normal(8, 64)
    result = softmax(x.astype(BF16))
    with pytest.raises(AssertionError, match="softmax: precision"):
        assert_correct("softmax", {"x": x}, result)
    assert_correct("softmax", {"x": x}, result, precision=Precision(scores="bf16"))
    with pytest.raises(AssertionError, match="wrong-value"):
        assert_correct("softmax", {"x": x}, result * np.nan, precision=Precision(scores="bf16"))


def test_conventions_pin_alignment_and_empty_rows():
    inputs = {"q": normal(1, 1, 2, 4), "k": normal(1, 1, 5, 4), "v": normal(1, 1, 5, 4), "scale": 0.5, "causal": True}
    from_start = dense(online, **inputs | {name: inputs[name][:, :, :2] for name in "kv"})
    assert_correct("attention", inputs, from_start, conventions={"causal_alignment": "start"})
    with pytest.raises(AssertionError):
        assert_correct("attention", inputs, from_start)
    empty = inputs | {"k": normal(1, 1, 0, 4), "v": normal(1, 1, 0, 4), "lse": np.full((1, 1, 2), np.inf, np.float32)}
    assert_correct("attention", empty, 0 * from_start)
    assert_correct("attention", empty, np.nan * from_start, conventions={"empty_rows": "nan"})
    for result, conventions in [(np.nan * from_start, {}), (0 * from_start, {"empty_lse": "-inf"})]:
        with pytest.raises(AssertionError):
            assert_correct("attention", empty, result, conventions=conventions)


def test_infinity_passes_only_where_the_truth_overflows():
    def inputs(v_scale):
        cache = np.full((1, 1, 1, 1), 60_000, np.float16)
        tables = {"block_table": np.zeros((1, 1), np.int32), "seq_lens": np.ones(1, np.int32)}
        return {"q": 0 * cache[0], "k_cache": cache, "v_cache": cache, "scale": 1.0, "v_scale": v_scale} | tables

    infinity = np.full((1, 1, 1), np.inf, np.float16)
    assert_correct("paged_attention", inputs(2.0), infinity)
    for v_scale, result in [(1.0, infinity), (2.0, -infinity)]:
        with pytest.raises(AssertionError):
            assert_correct("paged_attention", inputs(v_scale), result)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "lack x"),
        ({"x": normal(3)}, r"axes are \[row col\]"),
        ({"x": np.ones((2, 2))}, "Cast it"),
        ({"y": 1}, "'y'"),
    ],
)
def test_bad_inputs_are_usage_errors(inputs, message):
    with pytest.raises(UsageError, match=message):
        assert_correct("softmax", inputs, normal(2, 2))


def _truncated(x, bits):
    return (x.astype(np.float32).view(np.uint32) >> (24 - bits) << (24 - bits)).view(np.float32)


@pytest.mark.parametrize(("device", "bits"), [("cuda_tf32", 11), ("tpu_v5e", 9)])
def test_a_devices_profile_allows_its_matrix_unit_and_only_in_products(device, bits):
    x, w = np.full((1, 1), 2 - 2.0**-22, np.float32), np.full((1, 1, 1), 2 - 2.0**-22, np.float32)
    inputs, result = {"x": x, "w": w, "group_sizes": np.ones(1, np.int32)}, _truncated(x, bits) @ _truncated(w[0], bits)
    assert_correct("grouped_matmul", inputs, result, precision=Precision(device=device))
    with pytest.raises(AssertionError):
        assert_correct("grouped_matmul", inputs, result, precision=Precision(device="cuda"))
    with pytest.raises(AssertionError):
        assert_correct("multiply", {"x": x, "y": x}, result, precision=Precision(device=device))


def test_cuda_may_sum_float8_products_in_14_bits():
    x = np.array([[256.0] + [2.0**-7] * 63]).astype(ml_dtypes.float8_e4m3fn)
    inputs = {"x": x, "w": np.ones((1, 64, 1), x.dtype), "group_sizes": np.ones(1, np.int32)}
    total = np.zeros((1, 1), np.float32)
    for term in x[0].astype(np.float32):
        total = _truncated(total + term, 14)
    assert_correct("grouped_matmul", inputs, total, precision=Precision(device="cuda"))
    with pytest.raises(AssertionError):
        assert_correct("grouped_matmul", inputs, total)
