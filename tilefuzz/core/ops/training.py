"""Ops of a training step. Each is a declaration here, and a plain reference in `oracles.ops.references`."""

from dataclasses import replace

from tilefuzz.core.declaration import Declaration
from tilefuzz.core.domain import Domain
from tilefuzz.core.ops.declared import declared_op
from tilefuzz.core.tensor import Tensor

IGNORED_LABEL = -100

_DECLARATIONS = (
    Declaration(
        "silu_and_mul", "silu(gate) · up, as in SwiGLU", {"gate": Tensor("rows cols"), "up": Tensor("rows cols")}, {},
        results={"out": Tensor("rows cols")}, cost=((16, {"rows": 1, "cols": 1}), (150, {"rows": 1})),
    ),
    Declaration(
        "cross_entropy", f"−log softmax(logits)[label] for each row, or 0 if its label is {IGNORED_LABEL}",
        {
            "logits": Tensor("rows cols"),
            "labels": Tensor("rows", below="cols", dtype="int64", pad=IGNORED_LABEL),
            "label_smoothing": Domain((0.0, 0.1)),
        },
        {}, results={"out": Tensor("rows")}, cost=((24, {"rows": 1, "cols": 1}), (150, {"rows": 1})),
        limits=(("1", "cols"),),
    ),
)  # fmt: skip
TRAINING_OPS = tuple(replace(declared_op(declaration), name=declaration.name) for declaration in _DECLARATIONS)
