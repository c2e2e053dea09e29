"""Oracles for Native Sparse Attention."""

from collections.abc import Callable

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.ops.nsa import stages, whole

_ORACLES: dict[str, Callable[[Inputs, Arithmetic, Conventions], Answers]] = {
    "nsa_compress": stages.compress,
    "nsa_compress_mlp": stages.compress_mlp,
    "nsa_compressed_attention": stages.compressed_attention,
    "nsa_block_scores": stages.block_scores,
    "nsa_select": stages.select,
    "nsa_selected_attention": stages.selected_attention,
    "nsa_window_attention": stages.window_attention,
    "nsa_gate": stages.gate,
    "nsa_combine": stages.combine,
    "nsa_gate_simple": stages.gate,
    "nsa": whole.whole,
}


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    return _ORACLES[op.name](inputs, arithmetic, conventions)
