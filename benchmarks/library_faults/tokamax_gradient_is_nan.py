"""The gradient of tokamax's linear cross entropy is NaN where exp(0 - lse) overflows in a block's padding."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.linear_softmax_cross_entropy_loss import pallas_mosaic_tpu_kernel as kernels

x, w, labels = jnp.ones((128, 128)), -jnp.ones((128, 128)), jnp.arange(128)
with pltpu.force_tpu_interpret_mode():
    d_x, _ = kernels.linear_softmax_cross_entropy_loss_bwd_pallas_mosaic_tpu(
        jnp.ones(()), jax.nn.logsumexp(x @ w, -1), x, labels, w, b_block_size=128, h_block_size=128, v_block_size=256
    )
assert (jnp.abs(d_x) < 0.01).all(), f"d_x is {d_x[0, 0]}, not 0"
