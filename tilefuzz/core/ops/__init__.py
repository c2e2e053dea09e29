"""The signatures of the built-in operations."""

from tilefuzz.core.errors import unknown
from tilefuzz.core.ops.attention import ATTENTION
from tilefuzz.core.ops.paged import PAGED_ATTENTION, PAGED_MLA
from tilefuzz.core.ops.rows import SOFTMAX
from tilefuzz.core.signature import Op

OPS = {op.name: op for op in (PAGED_ATTENTION, PAGED_MLA, ATTENTION, SOFTMAX)}


def find_op(name: object) -> Op:
    if not isinstance(name, str) or name not in OPS:
        raise unknown("op", getattr(name, "__name__", name), OPS)
    return OPS[name]
