"""The gradients that are derived from a reference, against those of torch's autograd and of jax.vjp."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefuzz
from kernels.backward import attention_from_saved_output
from tilefuzz import Tensor, oracles, strategies
from traced import some_inputs

X, XY, NORM = {"x": "m n"}, {"x": "m n", "y": "m n"}, {"x": "m n+1", "w": "n+1"}
LABELS = {"labels": Tensor("m", below="n", dtype="int64", pad=-100)}
REFERENCES = {
    "gelu": (X, lambda x: F.gelu(x)),
    "gated": (XY, lambda x, y: F.silu(x) * y),
    "softmax": (X, lambda x: x.softmax(-1)),
    "log_sum_exp": (X, lambda x: x.logsumexp(0)),
    "rms_norm": (NORM, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "layer_norm": (NORM, lambda x, w: F.layer_norm(x, w.shape, w)),
    "linear": ({"x": "b m k", "w": "n k", "bias": "n"}, lambda x, w, bias: F.linear(x, w, bias)),
    "convolution": ({"x": "b c n", "w": "o c 3"}, lambda x, w: F.conv1d(x, w, padding=1, stride=2)),
    "running_sum": (X, lambda x: x.cumsum(-1).flip(0)),
    "cross_entropy": (X | LABELS, lambda x, labels: F.cross_entropy(x, labels, reduction="sum")),
    "embedding": ({"table": "v n", "ids": Tensor("m", below="v")}, lambda table, ids: F.embedding(ids, table)),
    "detached": (XY, lambda x, y: x * y.detach() + y),
    "attention": (
        {"q": "h s d", "k": "h t d", "v": "h t d"}, lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    ),
}  # fmt: skip
SMALL = {"dtype": "float32", "values": ["normal", "small"]}


def by_autograd(reference, inputs):
    leaves = {name: torch.tensor(array) for name, array in inputs.items() if name != "d_out"}
    floats = {name: leaf.requires_grad_() for name, leaf in leaves.items() if leaf.is_floating_point()}
    result = reference(**leaves)
    gradients = torch.autograd.grad(result, list(floats.values()), torch.tensor(inputs["d_out"]).view_as(result))
    return {f"d_{name}": gradient.numpy() for name, gradient in zip(floats, gradients, strict=True)}


def count_caught(op, inputs, gradients):
    """Asserts that the gradients pass, and returns for each whether it is caught when 5% off."""
    oracles.assert_correct(op, inputs, gradients)
    caught = []
    for name, gradient in gradients.items():
        try:
            oracles.assert_correct(op, inputs, gradients | {name: gradient * np.float32(1.05)})
        except AssertionError:
            caught.append(True)
        else:
            caught.append(False)
    return caught


@pytest.mark.parametrize("name", REFERENCES)
def test_autograd_passes_and_an_error_of_five_percent_in_any_gradient_does_not(name):
    arguments, reference = REFERENCES[name]
    op = tilefuzz.backward(tilefuzz.op(arguments, where=SMALL)(reference))
    caught = [count_caught(op, inputs, by_autograd(reference, inputs)) for inputs in some_inputs(op, 12, 400_000)]
    assert (np.mean(caught, axis=0) >= 0.5).all()  # a cotangent of ones leaves some gradients at zero


def test_a_jax_reference_has_gradients():
    def reference(x, w):
        return jax.nn.softmax(jnp.tanh(x) @ w)

    op = tilefuzz.backward(tilefuzz.op({"x": "m k", "w": "k n"})(reference))
    x, w, d_out = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in [(3, 4), (4, 5), (3, 5)])
    d_x, d_w = jax.vjp(reference, x, w)[1](d_out)
    assert all(count_caught(op, {"x": x, "w": w, "d_out": d_out}, {"d_x": np.asarray(d_x), "d_w": np.asarray(d_w)}))


def test_a_built_in_op_has_gradients():
    x, weight, d_out = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in [(3, 9), 9, (3, 9)])
    inputs = {"x": x, "weight": weight, "d_out": d_out}
    gradients = by_autograd(lambda x, weight: F.rms_norm(x, (9,), weight, 1e-6), inputs)
    assert all(count_caught(tilefuzz.backward("rms_norm"), inputs | {"eps": 1e-6}, gradients))


@pytest.mark.parametrize("product", [lambda p, v: p @ v, lambda p, v: (v.T @ p.T).T], ids=["p first", "p second"])
def test_flash_attention_passes_against_a_softmax_that_is_written_out(product):
    def reference(q, k, v):
        scores = q @ k.T
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return product(weights / weights.sum(-1, keepdim=True), v)

    op = tilefuzz.backward(tilefuzz.op({"q": "s d", "k": "t d", "v": "t d"})(reference))
    q, k, v, d_out = np.random.default_rng(0).normal(size=(4, 1, 1, 32, 64)).astype("f4")
    k *= 2**20  # so that one key has all the weight, and the exact d_q is 0
    gradients = attention_from_saved_output(q, k, v, 1.0, False, d_out)
    inputs = {"q": q[0, 0], "k": k[0, 0], "v": v[0, 0], "d_out": d_out[0, 0]}
    oracles.assert_correct(op, inputs, tuple(gradient[0, 0] for gradient in gradients))


def test_the_gradient_of_the_scores_may_overflow_before_it_is_scaled():
    q, k, v, d_out = (
        np.array(rows, np.float16)[None, None]
        for rows in ([[0, 0]], [[0.853, 1.344], [-0.449, -0.778]], [[38432, 31408], [31168, 35680]], [[7.34, -48.9]])
    )
    inputs = {"q": q, "k": k, "v": v, "scale": 0.5, "causal": False, "d_out": d_out}
    with np.errstate(all="ignore"):
        gradients = attention_from_saved_output(**inputs)
    assert np.isinf(gradients[0]).all()  # although the exact d_q is about 42,700
    oracles.assert_correct(tilefuzz.backward("attention"), inputs, gradients)


def test_the_statistical_bound_allows_an_overflow_that_only_rounding_errors_bring_about():
    op = tilefuzz.backward("attention")
    # One gradient of a score is -65,354, which is 0.25% short of overflowing.
    sizes = {"batch": 1, "kv_heads": 2, "group": 2, "head_dim": 12, "seq_len": [16], "q_len": [7]}
    contents = {"dtype": "float16", "values": "huge", "cotangent": "wild", "seed": 2041989599}
    options = {"scale": "default", "causal": False, "extra_queries": False}
    strides = dict.fromkeys(["strides", "cotangent_strides"], "contiguous")
    inputs = strategies.materialise(strategies.Case("attention.backward", sizes | contents | options | strides))
    with np.errstate(all="ignore"):
        d_q, d_k, d_v = attention_from_saved_output(**inputs)
    assert np.isinf(d_k[0, 1, 4]).all()
    oracles.assert_correct(op, inputs, (d_q, d_k, d_v))
    with pytest.raises(AssertionError, match="d_k"):
        oracles.assert_correct(op, inputs, (d_q, np.full_like(d_k, np.inf), d_v))


@pytest.mark.parametrize(
    ("op", "phrase"),
    [
        (lambda: "paged_attention", "has no gradient here. These do: attention"),
        (lambda: tilefuzz.backward("softmax"), "no second derivatives"),
        (lambda: tilefuzz.op(X)(lambda x: x.argmax(-1)), "for want of a floating result"),
    ],
)
def test_an_op_without_gradients_is_refused(op, phrase):
    with pytest.raises(tilefuzz.UsageError, match=phrase):
        tilefuzz.strategies.cases(tilefuzz.backward(op()))


@pytest.mark.parametrize(
    "normalised_product",
    [
        lambda weights, v: weights / weights.sum(-1, keepdims=True) @ v,
        lambda weights, v: weights @ v / weights.sum(-1, keepdims=True),
        lambda weights, v: weights @ v * (1 / weights.sum(-1))[:, None],
    ],
    ids=["divides_the_weights", "divides_the_product", "multiplies_by_a_reciprocal"],
)
def test_a_softmax_that_is_written_out_may_be_recomputed_from_its_log_sum_exp(normalised_product):
    def reference(q, k, v):
        scores = q @ k.T * 0.2
        return normalised_product(jnp.exp(scores - scores.max(-1, keepdims=True)), v)

    op = tilefuzz.backward(tilefuzz.op({"q": "s d", "k": "s d", "v": "s d"})(reference))
    q, k, v = np.random.default_rng(0).normal(size=(3, 128, 16)).astype("f4") * np.float32(128)
    inputs = {"q": q, "k": k, "v": v, "d_out": np.ones_like(v)}
    d_q, d_k, _ = map(np.asarray, jax.vjp(reference, q, k, v)[1](inputs["d_out"]))
    scores = q @ k.T * np.float32(0.2)
    # The forward pass saved it in base 2.
    lse = np.asarray(jax.nn.logsumexp(scores, -1, keepdims=True)) * np.float32(np.log2(np.e))
    d_v = np.exp2(q @ k.T * np.float32(0.2 * np.log2(np.e)) - lse).T @ inputs["d_out"]
    oracles.assert_correct(op, inputs, {"d_q": d_q, "d_k": d_k, "d_v": d_v})
    with pytest.raises(AssertionError, match="d_v"):
        oracles.assert_correct(op, inputs, {"d_q": d_q, "d_k": d_k, "d_v": 2 * d_v})


def test_the_running_sum_for_a_decay_keeps_its_error_where_the_cotangents_of_the_state_cancel():
    def reference(q, k, g):
        state = torch.zeros_like(k) * g.exp() + k
        return q * state, state

    op = tilefuzz.backward(tilefuzz.op({"q": "n", "k": "n", "g": "n"})(reference))
    k = np.random.default_rng(0).normal(size=64).astype("f4")
    q, ones = np.full_like(k, -1.001), np.ones_like(k)
    inputs = {"q": q, "k": k, "g": -ones, "d_out": ones, "d_out2": ones}
    d_q, d_k = k, q + ones
    d_g = (q * d_q + k * ones) - k * d_k
    assert d_g.any()
    oracles.assert_correct(op, inputs, {"d_q": d_q, "d_k": d_k, "d_g": d_g})
    with pytest.raises(AssertionError, match="d_g"):
        oracles.assert_correct(op, inputs, {"d_q": d_q, "d_k": d_k, "d_g": d_g + np.float32(1e-3)})
