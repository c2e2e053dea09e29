"""The built-in ops, and how any op is found by its name or its record."""

import copyreg
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, cast

from tilefuzz.core.declaration import Declaration
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.ops.attention import ATTENTION
from tilefuzz.core.ops.backward import ALONE, DIFFERENTIABLE, WITH_FORWARD, backward_op
from tilefuzz.core.ops.cache_write import KV_CACHE_WRITE
from tilefuzz.core.ops.declared import OpRef, declared_op
from tilefuzz.core.ops.elementwise import ELEMENTWISE_OPS
from tilefuzz.core.ops.four_bits import FP4_MATMUL, INT4_MATMUL
from tilefuzz.core.ops.layers import ADD_RMS_NORM, ROPE
from tilefuzz.core.ops.matmul import ADD_QUANT_GMM, GROUPED_MATMUL
from tilefuzz.core.ops.moe import FUSED_MOE, MOE_ROUTE
from tilefuzz.core.ops.nsa import NSA_OPS
from tilefuzz.core.ops.paged import PAGED_ATTENTION, PAGED_MLA
from tilefuzz.core.ops.products import BLOCK_SCALED_MATMUL, MATMUL
from tilefuzz.core.ops.quantize import QUANTIZE, QUANTIZE_FP4
from tilefuzz.core.ops.recurrences import CAUSAL_CONV1D, GATED_DELTA_RULE, SELECTIVE_STATE_UPDATE
from tilefuzz.core.ops.rows import ROW_OPS
from tilefuzz.core.ops.sparse_mla import SPARSE_MLA
from tilefuzz.core.ops.training import TRAINING_OPS
from tilefuzz.core.ops.varlen import MERGE_ATTENTION_STATES, VARLEN_ATTENTION

FAMILIES = {
    "Attention": (PAGED_ATTENTION, PAGED_MLA, ATTENTION, VARLEN_ATTENTION, SPARSE_MLA, MERGE_ATTENTION_STATES),
    "Products": (MATMUL, BLOCK_SCALED_MATMUL, INT4_MATMUL, FP4_MATMUL),
    "Grouped matmul": (GROUPED_MATMUL, ADD_QUANT_GMM),
    "Quantising": (QUANTIZE, QUANTIZE_FP4),
    "Cache writes": (KV_CACHE_WRITE,),
    "Mixtures of experts": (MOE_ROUTE, FUSED_MOE),
    "Recurrences": (GATED_DELTA_RULE, CAUSAL_CONV1D, SELECTIVE_STATE_UPDATE),
    "Rows": ROW_OPS,
    "Layers": (ROPE, ADD_RMS_NORM, *TRAINING_OPS),
    "Elementwise": ELEMENTWISE_OPS,
    "Native Sparse Attention": NSA_OPS,
}
OPS = {op.name: op for family in FAMILIES.values() for op in family}
# The forward op of each built-in op of gradients.
BACKWARD_NAMES = {name + suffix: name for name in DIFFERENTIABLE for suffix in (ALONE, WITH_FORWARD)}


def find_op(name: object) -> Op:
    """Returns the op for a name, or for a function under `@tilefuzz.op`. Raises UsageError if there is none."""
    if isinstance(name, OpRef):
        return name.op
    if declared := getattr(name, "tilefuzz_op", None):
        return cast(Op, declared())
    if callable(name):
        raise UsageError(
            f'{getattr(name, "__name__", name)} is not an op. Name a built-in, as in @tilefuzz.target("softmax"), '
            "or a reference that has @tilefuzz.op above it."
        )
    if not isinstance(name, str) or name not in (*OPS, *BACKWARD_NAMES):
        raise unknown("op", name, OPS)
    return OPS.get(name) or _backward_of_text(
        json.dumps({"op": BACKWARD_NAMES[name]}), name.endswith(WITH_FORWARD), None
    )


def is_builtin(op: Op) -> bool:
    """Whether the op ships with tilefuzz, so that every process has its code."""
    forward = op.forward or op
    return forward.name in OPS and not isinstance(forward.name, OpRef)


def op_record(name: str) -> dict[str, Any]:
    """Returns the keys with which a JSON record names its op. A user's op brings its declaration along."""
    op = find_op(name)
    if op.forward and op.gradients:
        return op_record(op.forward.name) | {"op": str(name), "gradients": list(op.gradients.inputs)}
    if is_builtin(op) or op.declaration is None:
        return {"op": str(name)}
    return {"op": str(name), "declaration": json.loads(op.declaration.to_text())}


def op_in_record(record: Mapping[str, Any]) -> Op:
    """Returns the op that `op_record` described. A user's op comes without its definition."""
    if "gradients" in record:
        name = str(record["op"])
        forward = {"declaration": record["declaration"]} if "declaration" in record else {"op": BACKWARD_NAMES[name]}
        return _backward_of_text(json.dumps(forward), name.endswith(WITH_FORWARD), tuple(record["gradients"]))
    return _op_from_text(json.dumps(record["declaration"])) if "declaration" in record else find_op(record["op"])


@lru_cache(maxsize=256)
def _op_from_text(text: str) -> Op:
    return declared_op(Declaration.from_text(text))


@lru_cache(maxsize=256)
def _backward_of_text(forward: str, with_forward: bool, inputs: tuple[str, ...] | None) -> Op:
    return backward_op(op_in_record(json.loads(forward)), with_forward=with_forward, inputs=inputs)


def _name_in_record(record: Mapping[str, Any]) -> str:
    return op_in_record(record).name


# An op holds functions, which cannot be pickled, so between processes it travels as its record.
copyreg.pickle(Op, lambda op: (op_in_record, (op_record(op.name),)))
copyreg.pickle(OpRef, lambda name: (_name_in_record, (op_record(name),)))  # type: ignore[arg-type,return-value]
