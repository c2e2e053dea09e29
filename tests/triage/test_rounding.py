"""`precision` takes evidence of rounding, and its advice hides nothing."""

import ml_dtypes
import numpy as np
import pytest

from in_process import faulty_softmax, findings_of
from tilefuzz import Precision
from tilefuzz.core.precision import precision_in_record, precision_record
from tilefuzz.oracles import assert_correct

WHERE = {"dtype": ["float16", "float32"], "rows": range(1, 5), "cols": range(1, 100)}
NARROW_SCORES = "y = softmax((x.astype('f') * 1.5).astype('bfloat16').astype('f') / 1.5)\n"
F8 = ml_dtypes.float8_e5m2


def kinds_and_lines(body):
    findings = findings_of(faulty_softmax(body), cases=60, where=WHERE)
    return sorted((str(finding.kind), finding.report.to_accept.partition("Precision")[2]) for finding in findings)


@pytest.mark.parametrize(
    "body", ["y *= 0.999", "y[:, 20:] *= 1.004", "y = softmax(x + 1e-3 * np.arange(cols, dtype='f'))"]
)
def test_a_logic_bug_with_a_small_error_is_a_wrong_value_with_nothing_to_accept(body):
    assert kinds_and_lines(body) == [("wrong-value", "")]


def test_weak_arithmetic_is_one_finding_that_names_it():
    assert kinds_and_lines(NARROW_SCORES) == [("precision", '(scores="bfloat16")')]


def test_a_kernel_with_one_of_each_reports_both():
    both = kinds_and_lines(NARROW_SCORES + "y[:, 20:] = 0")
    assert both == [("precision", '(scores="bfloat16")'), ("wrong-value", "")]


def test_no_line_is_offered_that_would_hide_a_logic_bug():
    body = (
        "y = softmax(np.where(abs(x) < 9, (x.astype('f') * 1.5).astype('e').astype('f') / 1.5, x))\ny[:, 20:] *= 0.997"
    )
    assert kinds_and_lines(body) == [("precision", ""), ("wrong-value", "")]


def test_a_cast_by_way_of_a_narrow_format_may_round_twice_but_must_round_ties_to_even():
    def check(x, got):
        inputs = {"x": np.full((1, 1), x, np.float32), "to": "float8_e5m2"}
        assert_correct("cast", inputs, np.full((1, 1), got, F8), precision=Precision(operands="float16"))

    check(1.1251, 1.0)
    with pytest.raises(AssertionError):
        check(1.125, 1.25)


@pytest.mark.parametrize("part", ["scores", "accumulator", "partials"])
def test_a_declaration_widens_only_what_it_names(part):
    x = np.full((1, 1), 1.001, np.float32)
    assert_correct("add", {"x": x, "y": x}, x * 0 + 2, precision=Precision(operands="bfloat16"))
    with pytest.raises(AssertionError):
        assert_correct("add", {"x": x, "y": x}, x * 0 + 2, precision=Precision(**{part: "bfloat16"}))


def test_an_overflow_that_normalising_avoids_is_wrong_under_a_narrow_accumulator():
    q, k = np.zeros((1, 1, 1, 1), np.float16), np.zeros((1, 1, 2, 1), np.float16)
    inputs = {"q": q, "k": k, "v": k + 40000, "scale": 1.0}
    with pytest.raises(AssertionError, match="wrong-value"):
        assert_correct("attention", inputs, q + np.inf, precision=Precision(accumulator="float16"))


def test_a_value_that_is_written_out_outranks_the_profile_and_survives_saving():
    q = np.ones((1, 1, 1, 1), np.float32)
    inputs = {"q": q, "k": q, "v": q * 1.001, "scale": 1.0}
    assert_correct("attention", inputs, q, precision=Precision(device="tpu_v6e"))
    explicit = Precision(device="tpu_v6e", operands="float32")
    assert precision_in_record(precision_record(explicit)) == explicit != Precision(device="tpu_v6e")
    with pytest.raises(AssertionError):
        assert_correct("attention", inputs, q, precision=explicit)


def test_a_convention_keeps_scales_to_8_bit_caches():
    cache, one = np.ones((1, 1, 1, 1), np.float16), np.ones(1, np.int32)
    inputs = {"q": cache[0], "k_cache": cache, "v_cache": cache, "block_table": 0 * one[None], "seq_lens": one}
    inputs |= {"scale": 1.0, "v_scale": 0.5}
    conventions = {"cache_scales": "8_bit_only"}
    assert_correct("paged_attention", inputs, cache[0] / 2)
    assert_correct("paged_attention", inputs, cache[0], conventions=conventions)
    narrow = {"k_cache": cache.astype(F8), "v_cache": cache.astype(F8)}
    assert_correct("paged_attention", inputs | narrow, cache[0] / 2, conventions=conventions)


def test_a_bias_that_shows_only_beside_a_dominant_value_is_not_taken_for_rounding():
    body = "w = np.exp(x.astype('f') - x.max(-1, keepdims=True)).astype('bfloat16').astype('f')\n"
    body += "y = w / (w.sum(-1, keepdims=True) + np.float32(0.01 * (cols > 20)))"
    assert [kind for kind, _ in kinds_and_lines(body)] == ["precision", "wrong-value"]


def test_an_error_that_grows_smoothly_is_not_shrunk_to_the_edge_of_its_bound():
    def kernel(x):
        return np.tanh(x) * (1 - np.clip(abs(x) - 1, 0, 9) / 10).astype("f")

    (finding,) = findings_of(kernel, "tanh", 20, {"dtype": "float32", "rows": 1, "cols": 1})
    assert "shrunk to" not in finding.report.smallest
