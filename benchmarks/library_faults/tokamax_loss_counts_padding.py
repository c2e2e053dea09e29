"""tokamax's linear cross entropy counts the padding of the last vocabulary block as logits of zero."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.linear_softmax_cross_entropy_loss import pallas_mosaic_tpu_kernel as kernels

x, w = jax.random.normal(jax.random.key(0), (128, 128)), jax.random.normal(jax.random.key(1), (128, 200)) / 50
labels = jnp.arange(128)
with pltpu.force_tpu_interpret_mode():
    got, _ = kernels.linear_softmax_cross_entropy_loss_fwd_pallas_mosaic_tpu(
        x, labels, w, b_block_size=128, h_block_size=128, v_block_size=128, reduction="mean"
    )
expected = -jax.nn.log_softmax(x @ w)[labels, labels].mean()
assert abs(got - expected) < 0.01, f"the loss is {got:.4f}, not {expected:.4f}"
