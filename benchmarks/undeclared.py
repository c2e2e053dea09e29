"""Third-party kernels without the precision that their built-in targets declare, and two that have no built-in op.

Each gives a finding: `tilefuzz run 'benchmarks/undeclared.py::own_*' --cases 30 --seed 1`.
"""

import torch

import tilefuzz
from tilefuzz.targets.builtin import jax_rows, pallas

tilefuzz.target(
    "paged_attention", name="own_tpu_paged_attention", framework="jax",
    where={
        "dtype": "float32", "head_dim": 128, "scale": 1.0, "block_size": 16, "batch": 1, "kv_heads": 1, "group": 8,
        "seq_len": range(1, 65), "spare_columns": 0, "spare_pages": 0, "poison": "zeros",
    },
    knobs={"pages_per_block": 1, "inline_seq_dim": True},
    layout={"k_cache": "kv_head page slot dim", "v_cache": "kv_head page slot dim"},
)(pallas.tpu_paged_attention)  # fmt: skip


@tilefuzz.target("silu", framework="jax", where={"dtype": "float16"})
def own_jax_silu(x):
    return jax_rows.function_named("silu")(x)


@tilefuzz.op({"x": tilefuzz.Tensor("m n", low=-89.4, high=89.4)})
def sinh(x):
    return x.sinh()


@tilefuzz.op({"x": tilefuzz.Tensor("m n", low=0.01, high=0.99)})
def logit(x):
    return torch.log(x / (1 - x))


tilefuzz.target(sinh, name="own_torch_sinh", framework="torch", where={"dtype": "bfloat16"})(lambda x: x.sinh())
tilefuzz.target(logit, name="own_torch_logit", framework="torch", where={"dtype": "bfloat16"})(lambda x: x.logit())
