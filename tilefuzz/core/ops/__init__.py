"""The signatures of the built-in operations."""

from typing import cast

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.ops.attention import ATTENTION
from tilefuzz.core.ops.declared import OpName
from tilefuzz.core.ops.elementwise import ELEMENTWISE_OPS
from tilefuzz.core.ops.matmul import ADD_QUANT_GMM, GROUPED_MATMUL
from tilefuzz.core.ops.nsa import NSA_OPS
from tilefuzz.core.ops.paged import PAGED_ATTENTION, PAGED_MLA
from tilefuzz.core.ops.rows import ROW_OPS

FAMILIES = {
    "Attention": (PAGED_ATTENTION, PAGED_MLA, ATTENTION),
    "Grouped matmul": (GROUPED_MATMUL, ADD_QUANT_GMM),
    "Rows": ROW_OPS,
    "Elementwise": ELEMENTWISE_OPS,
    "Native Sparse Attention": NSA_OPS,
}
OPS = {op.name: op for family in FAMILIES.values() for op in family}


def find_op(name: object) -> Op:
    """Takes a name, or a function under `@tilefuzz.op`."""
    if isinstance(name, OpName):
        return name.op
    if declared := getattr(name, "tilefuzz_op", None):
        return cast(Op, declared())
    if callable(name):
        raise UsageError(
            f'{getattr(name, "__name__", name)} is not an op. Name a built-in, as in @tilefuzz.target("softmax"), '
            "or a reference that has @tilefuzz.op above it."
        )
    if not isinstance(name, str) or name not in OPS:
        raise unknown("op", name, OPS)
    return OPS[name]
