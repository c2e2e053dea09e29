"""The signatures of the built-in operations."""

from tilefuzz.core.errors import unknown
from tilefuzz.core.ops.attention import ATTENTION
from tilefuzz.core.ops.elementwise import ELEMENTWISE_OPS
from tilefuzz.core.ops.matmul import ADD_QUANT_GMM, GROUPED_MATMUL
from tilefuzz.core.ops.nsa import NSA_OPS
from tilefuzz.core.ops.paged import PAGED_ATTENTION, PAGED_MLA
from tilefuzz.core.ops.rows import ROW_OPS
from tilefuzz.core.signature import Op

FAMILIES = {
    "Attention": (PAGED_ATTENTION, PAGED_MLA, ATTENTION),
    "Grouped matmul": (GROUPED_MATMUL, ADD_QUANT_GMM),
    "Rows": ROW_OPS,
    "Elementwise": ELEMENTWISE_OPS,
    "Native Sparse Attention": NSA_OPS,
}
OPS = {op.name: op for family in FAMILIES.values() for op in family}


def find_op(name: object) -> Op:
    if not isinstance(name, str) or name not in OPS:
        raise unknown("op", getattr(name, "__name__", name), OPS)
    return OPS[name]
