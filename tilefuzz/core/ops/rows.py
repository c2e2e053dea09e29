"""Ops over the rows of a matrix."""

from tilefuzz.core.field import size
from tilefuzz.core.ops.common import DTYPE, LOOP_TURN, SEED, STRIDES, values
from tilefuzz.core.signature import Argument, Op, Output

RECIPES = (
    "ones", "normal", "spike", "negative", "offset", "rising", "falling", "peaked", "ties", "huge", "tiny",
    "wild",
)  # fmt: skip

SOFTMAX = Op(
    name="softmax",
    about="exp(x) / Σ exp(x) along each row",
    arguments=(Argument("x", "row col"),),
    outputs=(Output("out", "row col"),),
    fields=(
        DTYPE,
        size("rows", "the number of rows", 70_000, usual=5, popular=(8, 16, 32, 128), headline=True),
        size(
            "cols",
            "the length of a row",
            262_144,
            usual=72,
            popular=(64, 128, 768, 1024, 4096),
            headline=True,
        ),
        STRIDES,
        values(RECIPES, opt_in=("minus_inf", "nan")),
        SEED,
    ),
    work=lambda case: case["rows"] * (case["cols"] * 8 + LOOP_TURN),
)
