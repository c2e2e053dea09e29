"""Each output has a verdict and findings of its own."""

import numpy as np
import pytest

import tilefuzz
from in_process import findings_of

WHERE = {"dtype": "float32", "m": range(1, 9), "n": range(1, 65)}


@tilefuzz.custom_op({"x": "m n"}, results={"first": "m n", "second": "m n"}, where=WHERE)
def both_signs(x):
    return {"first": (x, 0 * x), "second": (-x, 0 * x)}


def wrong_if(condition, array):
    return array + np.float32(1e30) if condition else array.copy()


def outline(kernel):
    findings = findings_of(kernel, both_signs, cases=100, where=None)
    return sorted((finding.output, finding.kind, finding.case["n"]) for finding in findings)


@pytest.mark.parametrize(("first", "second"), [(8, 20), (20, 8), (0, 20), (8, 8)])
def test_a_wrong_output_hides_nothing_in_another(first, second):
    def kernel(x):
        return wrong_if(x.shape[1] > first, x), wrong_if(x.shape[1] > second, -x)

    assert outline(kernel) == [("first", "wrong-value", first + 1), ("second", "wrong-value", second + 1)]


def test_an_unwritten_output_hides_no_wrong_value():
    def kernel(x, first, second):
        first[:, :8], second[...] = x[:, :8], wrong_if(x.shape[1] > 20, -x)

    assert outline(kernel) == [("first", "unwritten-output", 9), ("second", "wrong-value", 21)]


def test_a_wrong_shape_hides_no_wrong_value():
    def kernel(x):
        return x[:, :8].copy(), wrong_if(x.shape[1] > 20, -x)

    assert outline(kernel) == [("first", "wrong-shape", 9), ("second", "wrong-value", 21)]


def test_an_exception_belongs_to_no_output():
    def kernel(x):
        assert x.shape[1] <= 8
        return x.copy(), -x

    assert outline(kernel) == [(None, "exception", 9)]
