"""JAX's Pallas kernels against the references that it ships. The GPU kernels run in Pallas's interpreter."""

from functools import partial

import jax
from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm, softmax
from jax.experimental.pallas.ops.tpu import flash_attention

from tilefuzz import from_example


def normal(*shape):
    return jax.random.normal(jax.random.key(len(shape)), shape)


x, weight, q = normal(2, 5, 96), normal(96), normal(1, 128, 2, 32)
interpreted = {"device": "cpu", "runs_as": "Pallas interpreter"}

from_example(
    partial(rms_norm.rms_norm, interpret=True), rms_norm.rms_norm_reference, (x, weight, weight), backward=True,
    **interpreted,
)  # fmt: skip
from_example(
    partial(layer_norm.layer_norm, interpret=True), layer_norm.layer_norm_reference, (x, weight, weight),
    backward=True, **interpreted,
)  # fmt: skip
from_example(partial(softmax.softmax, interpret=True), jax.nn.softmax, (x,), **interpreted)
from_example(
    partial(attention.mha, interpret=True), attention.mha_reference, (q, q, q, None),
    kwargs={"sm_scale": 0.2, "causal": True},
    where={"k_1": "q_1", "q_1": [128, 256], "v_3": "q_3", "q_3": [16, 32, 64]}, backward=True, **interpreted,
)  # fmt: skip
from_example(
    flash_attention.flash_attention, flash_attention.mha_reference_no_custom_vjp, (q.swapaxes(1, 2),) * 3,
    backward=True,
    where={"q_2": [128, 256], "k_2": [128, 256], "v_3": "q_3", "q_3": range(8, 129, 8), "q_0": [1], "q_1": [1, 2]},
)  # fmt: skip
