"""References in numpy and JAX get the bounds that torch's do."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilefuzz
from helpers import ENVIRONMENT
from tilefuzz import Tensor, oracles, strategies
from traced import some_inputs

X, XY = {"x": "m n"}, {"x": "m n", "y": "m n"}
IDS = {"ids": Tensor("k", below="m")}
QKV = {"q": "h s d", "k": "h t d", "v": "h t d"}


def shared(xp):
    """The references that read the same in both frameworks."""

    def softmax(x):
        weights = xp.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def attention(q, k, v):
        scores = xp.einsum("hsd,htd->hst", q, k) / np.sqrt(q.shape[-1], dtype=np.float32)
        return softmax(xp.where(xp.tril(xp.ones(scores.shape[1:], bool)), scores, -xp.inf)) @ v

    return {
        "softmax": (X, softmax),
        "attention": (QKV, attention),
        "layer_norm": (X, lambda x: (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) + 1),
        "product": ({"a": "m k", "b": "n k"}, lambda a, b: xp.dot(a, b.T)),
        "running_sum": (X, lambda x: xp.cumsum(x, axis=0)),
        "clipped": (XY, lambda x, y: xp.clip(xp.maximum(x, y), -2, 3) * xp.tanh(y)),
        "moved": (X, lambda x: xp.concatenate([xp.pad(x, 1)[::-1], xp.roll(xp.pad(x, 1), 1, 1)]).reshape(-1) * 2),
        "gathered": (X | IDS, lambda x, ids: xp.take(x, ids, axis=0) + x[ids]),
        "picked": (X | {"at": Tensor("m", below="n")}, lambda x, at: xp.take_along_axis(x, at[:, None], 1)),
        "sorted": (X, lambda x: xp.sort(x, axis=-1)),
        "norm": (X, lambda x: xp.linalg.norm(x, axis=-1)),
        "log_add_exp": (XY, lambda x, y: xp.logaddexp(x, y)),
    }


def numpy_loop(x, y):
    out, state = np.zeros(x.shape, np.float32), np.zeros(x.shape[1], np.float32)
    for step in range(min(len(x), 30)):
        state = state * 0.5 + x[step].astype(np.float32) * y[step]
        out[step] = state
    return out


def numpy_scatter(x, ids):
    out = np.zeros_like(x)
    np.add.at(out, ids, x[ids])
    return out


def jax_scan(x, y):
    def step(state, row):
        state = state * jax.nn.sigmoid(row[1]) + row[0]
        return state, state

    return jax.lax.scan(step, jnp.zeros_like(x[0]), (x[:30], y[:30]))[1]


REFERENCES = {
    **{f"numpy {name}": each for name, each in shared(np).items()},
    "numpy loop into zeros": (XY, numpy_loop),
    "numpy scatter": (X | IDS, numpy_scatter),
    **{f"jax {name}": each for name, each in shared(jnp).items()},
    "jax nn": (X, lambda x: jax.nn.gelu(x) + jax.nn.silu(x) + jax.nn.log_softmax(x)),
    "jax scan": (XY, jax_scan),
    "jax scatter": (X | IDS, lambda x, ids: x.at[ids].add(x[ids]).at[0].set(1.0)),
    "jax top_k": (X, lambda x: jax.lax.top_k(x, 1)[0]),
    "jax jit and vmap": (XY, lambda x, y: jax.jit(jax.vmap(jnp.dot))(x, y)),
    "jax fori_loop": (X, lambda x: jax.lax.fori_loop(0, 3, lambda i, total: total + x * i, jnp.zeros_like(x))),
    "jax convolution": (
        {"x": "b c n", "w": "o c 3"}, lambda x, w: jax.lax.conv_general_dilated(x, w, (2,), "SAME"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REFERENCES)
def test_the_framework_in_float32_passes_and_an_error_of_five_percent_does_not(name):
    arguments, reference = REFERENCES[name]
    is_jax = name.startswith("jax")
    op, caught, count = tilefuzz.op(arguments, where={"dtype": "float32"})(reference), 0, 6 if is_jax else 16
    for inputs in some_inputs(op, count):
        with np.errstate(all="ignore"):
            result = np.asarray((jax.jit(reference) if is_jax else reference)(**inputs))
        with warnings.catch_warnings(record=True) as undecided:
            warnings.simplefilter("always", UserWarning)
            oracles.assert_correct(op, inputs, result)
        try:
            oracles.assert_correct(op, inputs, result * np.float32(1.05))
        except AssertionError:
            caught += 1
        else:
            count -= any("undecided" in str(warning.message) for warning in undecided)
    assert caught >= max(3, 0.75 * count)  # on a few inputs the result is all zeros


@pytest.mark.parametrize(
    ("reference", "phrase"),
    [
        (lambda x: np.linalg.svd(x)[1], r"cannot bound numpy.*svd.*\(test_front_ends.py, line \d+\)"),
        (lambda x: jax.scipy.special.gammaln(x), r"cannot bound .*lgamma.*\(test_front_ends.py, line \d+\)"),
    ],
)
def test_what_cannot_be_bounded_is_named_with_its_line(reference, phrase):
    with pytest.raises(tilefuzz.UsageError, match=phrase):
        strategies.cases(tilefuzz.op(X)(reference))


def test_neither_needs_torch():
    script = """
import sys
sys.modules["torch"] = None
import jax, numpy as np, tilefuzz
x = np.ones((2, 3), np.float32)
for reference in (lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), lambda x: jax.nn.softmax(x)):
    tilefuzz.oracles.assert_correct(tilefuzz.op({"x": "m n"})(reference), {"x": x}, x / 3)
"""
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, check=True)
