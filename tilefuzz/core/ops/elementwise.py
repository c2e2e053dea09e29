"""Ops that compute each element on its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilefuzz.core.case import Inputs
from tilefuzz.core.field import Role, choice
from tilefuzz.core.formats import E8M0, FLOAT8S, INT8, RARE_FLOAT8S, WIDE_FLOATS, Format
from tilefuzz.core.op import Fields, Op
from tilefuzz.core.ops.common import (
    COLS,
    DTYPE,
    LARGE_ROW_INDEX,
    ROWS,
    SEED,
    SEPARATE_ROWS,
    STRIDES,
    matrix_cost,
    values,
)
from tilefuzz.core.tensor_spec import Argument, ScalarSpec, TensorSpec, like_input

UNARY = {
    "exp": "eˣ", "log": "ln x", "sqrt": "√x", "rsqrt": "1 / √x", "sin": "sin x", "tanh": "tanh x",
    "sigmoid": "1 / (1 + e⁻ˣ)", "silu": "x / (1 + e⁻ˣ)", "gelu": "x · (1 + erf(x / √2)) / 2",
}  # fmt: skip
BINARY = {
    "add": "x + y", "subtract": "x − y", "multiply": "x · y", "divide": "x / y",
    "maximum": "the larger of x and y", "minimum": "the smaller of x and y",
}  # fmt: skip

# An element's values follow from one number, its key: seed + row · ROW_STEP + col. So any element can be
# moved to a 1×1 case by changing the seed, and 256×256 elements have every key modulo 2¹⁶.
ROW_STEP = 17 * 2**16 + 256
KEYS = 2**31

_RECIPES = ("ones", "normal", "specials", "integers", "moderate", "landmarks", "tiny", "bits")
_OVERFLOW = {"float8_overflow": ("either", "nan", "saturate")}
_ROWS, _COLS = replace(ROWS, usual=10, popular=(8, 8, 16, 32)), replace(COLS, usual=140, popular=(128, 128, 256, 1024))
_DTYPE = replace(DTYPE, opt_in=FLOAT8S + RARE_FLOAT8S)
_X, _Y = TensorSpec("x", "row col"), TensorSpec("y", "row col")


def focus_on_element(case: Fields, index: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    """Yields the changes that move one element to a case with one row, one column or both."""
    row, col = index
    for rows_dropped, cols_dropped in ((True, True), (True, False), (False, True)):
        moved = {"rows": 1} if rows_dropped else {}
        moved |= {"cols": 1} if cols_dropped else {}
        yield moved | {"seed": (case["seed"] + row * ROW_STEP * rows_dropped + col * cols_dropped) % KEYS}


def _like_x(input: Format, inputs: Inputs) -> tuple[str, ...]:
    return (*like_input(input, inputs), input.name)


def _op(name: str, about: str, arguments: tuple[Argument, ...], recipes: tuple[str, ...], **conventions: Any) -> Op:
    return Op(
        name=name, about=about, family="elementwise", arguments=arguments,
        outputs=(TensorSpec("out", "row col", output_dtypes=_like_x),),
        fields=(_DTYPE, _ROWS, _COLS, STRIDES, values(recipes), SEED),
        conventions=_OVERFLOW | conventions, focus=focus_on_element, cost=matrix_cost, constraints=(LARGE_ROW_INDEX,),
        separable=SEPARATE_ROWS,
    )  # fmt: skip


_TO = choice(
    "to", "the result's dtype", WIDE_FLOATS + FLOAT8S, Role.SETTING, type="dtype", opt_in=(*RARE_FLOAT8S, INT8.name),
    headline=True,
)  # fmt: skip


def _only_to(input_format: Format, inputs: Inputs) -> tuple[str, ...]:
    return (inputs["to"],)


_CAST = Op(
    name="cast",
    family="elementwise",
    about="x in the dtype `to`, rounded once to nearest even",
    arguments=(_X, ScalarSpec("to", "the name of a dtype", kind="dtype", dtypes=(*_TO.default, *_TO.opt_in))),
    outputs=(TensorSpec("out", "row col", "in the dtype `to`", dtype="to", output_dtypes=_only_to),),
    fields=(
        replace(DTYPE, default=_TO.default, opt_in=(*_TO.opt_in, E8M0.name)), _TO, _ROWS, _COLS,
        STRIDES, values((*_RECIPES, "midpoints", "every_pattern")), SEED,
    ),
    conventions=_OVERFLOW, focus=focus_on_element, cost=matrix_cost, constraints=(LARGE_ROW_INDEX,),
    separable=SEPARATE_ROWS,
)  # fmt: skip

_PAIRS = (*_RECIPES, "midpoints", "close")
_NAN_OPERAND = {"nan_operand": ("either", "propagate", "ignore")}
_CONVENTIONS = {"maximum": _NAN_OPERAND, "minimum": _NAN_OPERAND}
ELEMENTWISE_OPS = (
    *(_op(name, about, (_X, _Y), _PAIRS, **_CONVENTIONS.get(name, {})) for name, about in BINARY.items()),
    *(_op(name, about, (_X,), (*_RECIPES, "every_pattern")) for name, about in UNARY.items()),
    _CAST,
)
