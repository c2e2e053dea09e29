"""Kernels for speed.py. Each notes its calls in the file `calls`, so that both sides are counted alike.

Run as a script, it is the baseline: plain Hypothesis on the same kernel, for as many seconds as its last argument says.
"""

import functools
import os
import sys
import time
import zlib

import numpy as np

SMALL = {"rows": range(1, 17), "cols": range(1, 513)}


@functools.cache
def log():
    return os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(began, *live):
    """Calls with the same live inputs are one case."""
    digest = zlib.crc32(b"".join(np.asarray(each).tobytes()[:4096] + str(np.shape(each)).encode() for each in live))
    os.write(log(), f"{began} {time.monotonic()} {digest}\n".encode())


def softmax(x, dtype=np.float32):
    weights = np.exp((x := x.astype(dtype)) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def trivial(x):
    note(0, x)
    return softmax(x)


def wait(began, *live):
    time.sleep(max(0.0, began + 0.02 - time.monotonic()))
    note(began, *live)


def waiting_softmax(x):
    began, result = time.monotonic(), softmax(x)
    wait(began, x)
    return result


def waiting_attention(q, k_cache, v_cache, block_table, seq_lens, scale):
    from kernels.attention import paged
    from kernels.softmaxes import two_pass

    began, result = time.monotonic(), paged(two_pass, q, k_cache, v_cache, block_table, seq_lens, scale)
    wait(began, q, block_table, seq_lens, result)
    return result


@functools.cache
def jitted(name):
    import jax
    import jax.numpy as jnp

    def attention(q, k_cache, v_cache, block_table, seq_lens, scale):
        k, v = (each[block_table].reshape(len(q), -1, *each.shape[2:]).astype(float) for each in (k_cache, v_cache))
        live = jnp.arange(k.shape[1]) < seq_lens[:, None]
        scores = jnp.einsum("shgd,skhd->shgk", q.astype(float).reshape(len(q), k.shape[2], -1, k.shape[3]), k) * scale
        weights = jax.nn.softmax(jnp.where(live[:, None, None], scores, -jnp.inf))
        return jnp.einsum("shgk,skhd->shgd", weights, jnp.where(live[..., None, None], v, 0)).reshape(q.shape)

    return jax.jit({"softmax": lambda x: jax.nn.softmax(x.astype(float)), "attention": attention}[name])


def jitted_softmax(x):
    note(0, x)
    return jitted("softmax")(x)


def jitted_attention(q, k_cache, v_cache, block_table, seq_lens, scale):
    result = jitted("attention")(q, k_cache, v_cache, block_table, seq_lens, scale)
    note(0, q, block_table, seq_lens, result)
    return result


def plain_hypothesis(style, deadline):
    import ml_dtypes
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import arrays

    shapes = st.tuples(*(st.integers(each[0], each[-1]) for each in SMALL.values()))
    matrices = {
        "arrays": arrays(np.float32, shapes, elements=st.floats(-100, 100, width=32)),
        "seeds": st.builds(lambda shape, seed: np.random.default_rng(seed).normal(size=shape), shapes, st.integers(0)),
    }

    @settings(max_examples=10**9, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(matrices[style], st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32]))
    def test(x, dtype):
        if time.monotonic() > deadline:
            os._exit(0)
        x = x.astype(dtype)
        np.testing.assert_allclose(trivial(x), softmax(x, np.float64), rtol=1e-2, atol=1e-2)

    test()


if __name__ == "__main__":
    plain_hypothesis(sys.argv[1], time.monotonic() + float(sys.argv[2]))
else:
    import tilefuzz

    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "tests"))
    tilefuzz.target("softmax", name="small", where=SMALL)(trivial)
    tilefuzz.target("softmax", name="any_size")(trivial)
    tilefuzz.target("softmax")(waiting_softmax)
    tilefuzz.target("paged_attention")(waiting_attention)
    tilefuzz.target("softmax", framework="jax")(jitted_softmax)
    tilefuzz.target("paged_attention", framework="jax")(jitted_attention)
