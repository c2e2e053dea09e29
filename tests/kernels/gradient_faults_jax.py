"""Model-written faults in a `jax.custom_vjp` backward pass, each with a sound twin. Every forward pass is correct."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import tilefuzz

RNG = np.random.default_rng(0)


def wide(x):
    return x.astype(jnp.float32)


def jax_log_softmax_tile(x, bug):
    """The sum of the cotangent covers only the first tile of 512 columns."""

    def forward(x):
        y = jax.nn.log_softmax(wide(x))
        return y.astype(x.dtype), y

    def backward(y, dy):
        total = wide(dy[..., :512] if bug else dy).sum(-1, keepdims=True)
        return ((wide(dy) - jnp.exp(y) * total).astype(dy.dtype),)

    kernel = jax.custom_vjp(lambda x: forward(x)[0])
    kernel.defvjp(forward, backward)
    return kernel(x)


def jax_linear_batch(x, w, bug):
    """Each batch entry overwrites the weight gradient instead of adding to it."""
    assert x.ndim == 3 and w.ndim == 2
    einsum = partial(jnp.einsum, precision="highest")

    def forward(x, w):
        return einsum("bmk,kn->bmn", wide(x), wide(w)).astype(x.dtype), (x, w)

    def backward(saved, dy):
        x, w = saved
        batch = slice(-1 if bug else 0, None)
        dw = einsum("bmk,bmn->kn", wide(x[batch]), wide(dy[batch]))
        return einsum("bmn,kn->bmk", wide(dy), wide(w)).astype(x.dtype), dw.astype(w.dtype)

    kernel = jax.custom_vjp(lambda x, w: forward(x, w)[0])
    kernel.defvjp(forward, backward)
    return kernel(x, w)


def randn(dtype, *shapes):
    return tuple(jnp.asarray(RNG.standard_normal(shape), dtype) for shape in shapes)


for kernel, reference, example in [
    (jax_log_softmax_tile, lambda x: jax.nn.log_softmax(x), randn(jnp.float32, (8, 128))),
    (jax_linear_batch, lambda x, w: x @ w, randn(jnp.bfloat16, (1, 16, 64), (64, 32))),
]:
    for bug in (True, False):
        name = ("bad_" if bug else "good_") + kernel.__name__
        tilefuzz.from_example(partial(kernel, bug=bug), reference, example, backward=True, name=name)
