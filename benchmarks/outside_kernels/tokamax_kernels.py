"""tokamax's Pallas TPU kernels against the references that it ships, in the TPU interpreter."""

import jax
import jax.numpy as jnp
from tokamax._src.ops.linear_softmax_cross_entropy_loss import pallas_mosaic_tpu_kernel as loss_kernels
from tokamax._src.ops.linear_softmax_cross_entropy_loss import reference as loss_references
from tokamax._src.ops.ragged_dot import pallas_mosaic_tpu_kernel as ragged

import tilefuzz
from tilefuzz import from_example

BLOCKS = {"b_block_size": 128, "h_block_size": 128, "v_block_size": 128}
HIGHEST = (jax.lax.Precision.HIGHEST,) * 2


def linear_loss(x, labels, w):
    return loss_kernels.linear_softmax_cross_entropy_loss_fwd_pallas_mosaic_tpu(x, labels, w, **BLOCKS)


def linear_loss_gradients(x, labels, w):
    backward = loss_kernels.linear_softmax_cross_entropy_loss_bwd_pallas_mosaic_tpu
    return backward(jnp.ones(()), jax.nn.logsumexp(x @ w, -1), x, labels, w, **BLOCKS)


def gradients_reference(x, labels, w):
    d_logits = jax.nn.softmax(x @ w) - jax.nn.one_hot(labels, w.shape[1])
    return d_logits @ w.T, x.T @ d_logits


x, w = jax.random.normal(jax.random.key(0), (128, 136)), jax.random.normal(jax.random.key(1), (136, 200))
example = (x, jnp.arange(128, dtype=jnp.int32) + 72, w)
declared = {
    "where": {"x_0": [128, 256], "x_1": range(8, 513, 8), "w_1": range(1, 601)},
    "arguments": {"labels": tilefuzz.Tensor("x_0", below="w_1")},
}
from_example(linear_loss, loss_references.linear_softmax_cross_entropy_loss_fwd_reference, example, **declared)
from_example(linear_loss_gradients, gradients_reference, example, **declared)


@tilefuzz.target(
    "grouped_matmul", framework="jax", knobs={"tile": [128, 32]},
    where={"dtype": ["bfloat16", "float32"], "m": [128, 256, 384], "k": range(1, 400), "n": range(1, 300)},
)  # fmt: skip
def gmm(x, w, group_sizes, tile):
    return ragged.gmm(x, w, group_sizes, HIGHEST, x.dtype, tiling=(tile, 128, 128))
