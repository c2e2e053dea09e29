"""The references for products, rows, elementwise ops and NSA agree with float64 torch, and with worked examples."""

from itertools import cycle

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from helpers import build, campaign_cases
from kernels import nsa
from tilefuzz import Precision, UsageError
from tilefuzz.core.ops import OPS
from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.core.space import Space
from tilefuzz.fuzz.export.golden import golden_outputs
from tilefuzz.oracles import assert_correct
from tilefuzz.oracles.verdict import Judge

F16, F32 = np.float16, np.float32


def grouped(x, w, group_sizes, x_scale, w_scale):
    group = torch.repeat_interleave(group_sizes.long())
    return torch.einsum("mk,mkn->mn", x, w[group]) * x_scale[:, None] * w_scale[group]


def add_quant(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type):
    start = 0
    for group, end in enumerate((group_list.cumsum(0) if group_list_type else group_list).long().tolist()):
        for k in range(start, end):
            left, right = x1_scale, x2_scale
            at = (start // 64 + group + (k - start) // 64, slice(None), (k - start) // 32 % 2)
            left, right = (left.transpose(0, 1)[at], right[at]) if left.ndim == 3 else (left[group], right[group])
            y[group] += torch.outer(x1[:, k] * left, x2[k] * right)
        start = end
    return y


INDEPENDENT = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x, y) for name in BINARY},
    **{name: lambda x, name=name: (getattr(torch, name, None) or getattr(functional, name))(x) for name in UNARY},
    "gelu": lambda x: x * torch.special.erfc(-x / 2**0.5) / 2,
    "log_softmax": lambda x: x.log_softmax(-1),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    "grouped_matmul": grouped,
    "add_quant_gmm": add_quant,
}


@pytest.mark.parametrize("op", INDEPENDENT)
def test_reference_matches_torch_in_float64(op):
    small = {field.name: range(1, 150) for field in OPS[op].fields if field.name in ("cols", "k", "m")}
    small |= {field.name: range(1, 5) for field in OPS[op].fields if field.name in ("rows", "n", "groups")}
    for case in campaign_cases(op, 30, where=small):
        inputs = build(case)
        ours = Judge(OPS[op], inputs, case.optional, Precision(), OPS[op].resolve_conventions({})).answers["out"]
        with np.errstate(invalid="ignore"):
            wide = {key: torch.from_numpy(x.astype(float)) if hasattr(x, "shape") else x for key, x in inputs.items()}
            theirs = INDEPENDENT[op](**wide).numpy()
            close = (np.abs(ours.value - theirs) <= 1e-8 * ours.size + 1e-300) | (ours.value == theirs)
        assert (close | np.isnan(theirs)).all() and np.isnan(theirs[np.isnan(ours.value)]).all(), case


def passes(op, inputs, result, **options):
    try:
        assert_correct(op, inputs, np.asarray(result), **options)
    except AssertionError:
        return False
    return True


def test_integer_products_must_be_exact():
    x, w = (np.random.default_rng(0).integers(-3, 4, shape).astype(F32) for shape in ((2, 5000), (1, 5000, 3)))
    inputs = {"x": x, "w": w, "group_sizes": np.array([2])}
    assert passes("grouped_matmul", inputs, x @ w[0])
    assert not passes("grouped_matmul", inputs, x @ w[0] + F32(0.001))


@pytest.mark.parametrize(
    ("convention", "feeding"),
    [("pypto", range(8, 13)), ("torch_npu", range(8, 13)), ("paper", range(4, 9)), ("overlap", range(7, 12))],
)
def test_block_score_conventions(convention, feeding):
    sizes = {"compress_block": 32, "compress_stride": 16, "select_block": 64, "max_len": 320}
    probs = np.zeros((1, 1, 1, 19), F32)
    probs[..., feeding] = 1, 10, 100, 1000, 10_000
    inputs = {"probs": probs, "seq_lens": np.array([320]), **sizes}
    judge = Judge(OPS["nsa_block_scores"], inputs, (), Precision(), {"block_scores": convention})
    assert judge.answers["out"].value[0, 0, 2] == 12_221


@pytest.mark.parametrize(
    ("indices", "valid"),
    [([0, 4, 1], True), ([2, 0, 4], True), ([0, 3, 4], False), ([0, 1, 2], False), ([0, 4, 4], False),
     ([0, 4, -1], False), ([0, 4, 5], False)],
)  # fmt: skip
def test_any_valid_selection_passes_and_no_other(indices, valid):
    scores = np.array([[[0, 7, 7, 6, 0, 99]]], F16)
    inputs = {"scores": scores, "seq_lens": np.array([9]), "select_block": 2, "top_k": 3}
    assert passes("nsa_select", inputs | {"first_blocks": 1, "last_blocks": 1}, [[indices]]) == valid


def test_a_near_tie_in_the_whole_pipeline_may_go_either_way():
    def whole(keys):
        ones, column = np.ones((1, 1), F16), (1, 1, 3, 1)
        return {
            "q": ones[None], "k": np.array(keys, F16).reshape(column), "v": np.array([1, 2, 3], F16).reshape(column),
            "k_weight": ones[0], "v_weight": ones[0], "x": 0 * ones, "w1": ones, "w2": np.array([[0, 2, 0]], F16),
            "seq_lens": np.array([3]), "scale": 1.0, "compress_block": 1, "compress_stride": 1, "select_block": 1,
            "top_k": 1, "first_blocks": 0, "last_blocks": 0, "window": 1,
        }  # fmt: skip

    def accepted(keys):
        return [value for value in (1, 1.5, 2, 3) if passes("nsa", whole(keys), np.full((1, 1, 1), value, F16))]

    assert accepted([1, 1.001, 0]) == [1, 2] and accepted([1, 1.1, 0]) == [2]


@pytest.mark.parametrize(("pinned", "accepted"), [("either", [448, "nan"]), ("nan", ["nan"]), ("saturate", [448])])
def test_float8_overflow_is_a_convention(pinned, accepted):
    def passing(x):
        inputs, conventions = {"x": np.array([[x]], F32), "to": "float8_e4m3fn"}, {"float8_overflow": pinned}
        results = {each: np.array([[float(each)]], ml_dtypes.float8_e4m3fn) for each in (448, "nan", -448, 416)}
        return [each for each, result in results.items() if passes("cast", inputs, result, conventions=conventions)]

    assert passing(465) == passing(np.inf) == accepted and passing(464) == [448]


def test_a_device_allows_its_own_error_in_each_function():
    x = np.array([[0.3, 2.0]], F32)
    crude = {op: function(x) * F32(1 + 1e-5) for op, function in (("exp", np.exp), ("sqrt", np.sqrt))}
    on_tpu = {"precision": Precision(device="tpu_v5e")}
    assert passes("exp", {"x": x}, crude["exp"], **on_tpu) and not passes("exp", {"x": x}, crude["exp"])
    assert not passes("sqrt", {"x": x}, crude["sqrt"], **on_tpu)


def test_special_values_must_be_the_right_ones():
    x = np.array([[-1, 0, 1e-40]], F32)
    assert passes("log", {"x": x}, np.array([[np.nan, -np.inf, -np.inf]], F32))
    assert not passes("log", {"x": x}, np.array([[-np.inf, -np.inf, -np.inf]], F32))
    assert not passes("slice_copy", {"x": -x, "start": 1, "stop": 2}, np.zeros((1, 1), F32))


def test_an_uncertain_softmax_still_averages_its_values():
    q = np.random.default_rng(0).standard_normal((1, 2, 4, 8)).astype(F32)
    assert not passes("attention", {"q": q * 1e4, "k": q * 1e4, "v": q, "scale": 1.0}, np.full_like(q, 1e3))


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("grouped_matmul", {"group_sizes": np.array([5])}, "add up to"),
        ("add_quant_gmm", {"group_list": np.array([9])}, "within k=1"),
        ("topk", {"k": 2}, "between 0 and"),
        ("topk", {"k": 0.5}, "an integer"),
        ("cast", {"to": "float64"}, "Valid: float16"),
        ("nsa_selected_attention", {"indices": np.array([[[3]]])}, "name blocks"),
        ("nsa_window_attention", {"seq_lens": np.array([7])}, "too short"),
        ("attention", {"causal": True, "window": -1}, "pass None"),
    ],
)
def test_senseless_inputs_are_refused(op, change, message):
    with pytest.raises(UsageError, match=message):
        assert_correct(op, build(Space.of(OPS[op]).simplest()) | change, np.zeros(1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_full_configuration_notices_a_wrong_selection(dtype):
    inputs = build(
        Space.of(OPS["nsa"]).nearest_valid({**OPS["nsa"].presets["4k1"], "values": "normal", "dtype": dtype})
    )
    with np.errstate(all="ignore"):
        results = [nsa.whole(**inputs, bug=bug) for bug in (None, "last_blocks_not_forced")]
    assert [passes("nsa", inputs, each, conventions={"block_scores": "paper"}) for each in results] == [True, False]


def test_zeros_are_not_excused_as_precision():
    inputs = build(Space.of(OPS["nsa_gate"]).nearest_valid({**OPS["nsa_gate"].presets["mini"], "values": "normal"}))
    with pytest.raises(AssertionError, match="wrong-value"):
        assert_correct("nsa_gate", inputs, np.zeros((32, 128, 3), F32))


@pytest.mark.parametrize("op", [name for name in OPS if name not in ("subtract", "minimum", *list(UNARY)[1:-2])])
def test_the_rounded_reference_passes_on_opt_in_inputs_and_under_weak_arithmetic(op):
    fields = [field for field in OPS[op].fields if field.opt_in]
    where = {each.name: range(40) if each.type == "size" else [*each.default, *each.opt_in] for each in fields}
    del where["strides"]  # which the oracle never sees
    weak = Precision(operands="input", accumulator="float16", device="tpu_v4")
    for case, precision in zip(campaign_cases(op, 30, where=where), cycle([Precision(), weak])):
        judge = Judge(OPS[op], build(case), case.optional, precision, OPS[op].resolve_conventions({}))
        for name, files in golden_outputs(judge, None).items():
            assert not judge.verdicts({name: files["expected"]})[name].failure, case
