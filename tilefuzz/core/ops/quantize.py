"""Quantising a matrix to codes and scales. The codes are judged by the scales that the kernel gave."""

from dataclasses import replace

from tilefuzz.core.case import Inputs
from tilefuzz.core.constraints import AllowedPairs, Multiples
from tilefuzz.core.field import Role, choice, listed
from tilefuzz.core.formats import E8M0, FLOAT8_E4M3FN, FLOAT8_E4M3FNUZ, FLOAT8S, FLOAT32, INT8, Format
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields, Op, need
from tilefuzz.core.ops.common import COLS, DTYPE, ROWS, SEED, STRIDES, matrix_cost, multiples, values
from tilefuzz.core.tensor_spec import ScalarSpec, TensorSpec

SCHEMES, FP4_SCHEMES = ("per_token", "per_tensor", "per_group", "mx"), ("nvfp4", "mxfp4")
_FIXED_BLOCKS = {"mx": 32, "mxfp4": 32, "nvfp4": 16}
_USUAL_GROUP = 128
_VALUES = values(("ones", "normal", "spike", "negative", "blocks", "exact", "midpoints", "sparse", "huge", "tiny"))
_COLS = replace(COLS, usual=300)
_X = TensorSpec("x", "row col")
_MANY_ROWS = LargeIndex("row", "rows", ("cols",), 128, measured="x", is_certain=False)


def block_of(settings: Fields, cols: int) -> int:
    """Returns the columns that one scale covers, given a case or a call's arguments."""
    scheme = settings["scheme"]
    return int(settings.get("group_size", _USUAL_GROUP) if scheme == "per_group" else _FIXED_BLOCKS.get(scheme, cols))


def _sizes(schemes: tuple[str, ...], inputs: Inputs) -> dict[str, int]:
    cols = inputs["x"].shape[1]
    need(inputs["x"].size, "x must not be empty.")
    need(inputs["scheme"] in schemes, f"scheme must be one of {', '.join(schemes)}.")
    need(schemes is SCHEMES or cols % 2 == 0, "x must have an even number of columns.")
    return {"block": -(-cols // max(block_of(inputs, cols), 1)), "col/2": cols // 2}


def _scale_dtypes(input_format: Format, inputs: Inputs) -> tuple[str, ...]:
    return ({"mx": E8M0, "mxfp4": E8M0, "nvfp4": FLOAT8_E4M3FN}.get(inputs["scheme"], FLOAT32).name,)


_TO = choice(
    "to",
    "the codes' dtype",
    (*FLOAT8S, INT8.name),
    Role.SETTING,
    type="dtype",
    opt_in=(FLOAT8_E4M3FNUZ.name,),
    headline=True,
)
QUANTIZE = Op(
    name="quantize",
    family="quantize",
    about="x / scale in 8 bits, where a scale is the largest magnitude that it covers over the format's largest",
    arguments=(
        _X,
        ScalarSpec("scheme", "what one scale covers", kind="any"),
        ScalarSpec("to", "the name of a dtype", kind="dtype", dtypes=(*_TO.default, *_TO.opt_in)),
        ScalarSpec(
            "group_size",
            "for per_group. Otherwise 128",
            kind="integer",
            positive=True,
            optional=True,
            neutral=lambda inputs: _USUAL_GROUP,
        ),
    ),
    outputs=(
        TensorSpec(
            "codes",
            "row col",
            "in the dtype `to`",
            dtype="to",
            output_dtypes=lambda _, inputs: (inputs["to"],),
            by_product_of="scales",
        ),
        TensorSpec(
            "scales",
            "row block",
            "float32, or float8_e8m0fnu for mx's blocks of 32. For per_tensor it is [1 1]",
            dtype="scheme",
            output_dtypes=_scale_dtypes,
        ),
    ),
    fields=(
        DTYPE,
        choice("scheme", "what one scale covers", SCHEMES, Role.SHAPE, feature=True, headline=True),
        _TO,
        ROWS,
        _COLS,
        replace(listed("group_size", "the columns in a group", (32, 64, 128), needs="group_size"), headline=False),
        STRIDES,
        _VALUES,
        SEED,
    ),
    constraints=(
        AllowedPairs("to", "scheme", lambda to, scheme: (to, scheme) != ("int8", "mx"), "mx takes no int8"),
        _MANY_ROWS,
    ),
    conventions={"scales": ("exact", "power_of_two"), "float8_overflow": ("saturate",)},
    sizes=lambda inputs: _sizes(SCHEMES, inputs),
    cost=lambda case: 2 * matrix_cost(case),
)

QUANTIZE_FP4 = Op(
    name="quantize_fp4",
    family="quantize",
    about="x · global_scale / scale as E2M1 codes, where a scale is a block's largest magnitude · global_scale / 6",
    arguments=(
        _X,
        ScalarSpec("scheme", kind="any"),
        ScalarSpec("global_scale", "for nvfp4. Otherwise 1", positive=True, optional=True, neutral=lambda inputs: 1.0),
    ),
    outputs=(
        TensorSpec(
            "codes",
            "row col/2",
            "uint8, with the even element in the low nibble",
            dtype="uint8",
            by_product_of="scales",
        ),
        TensorSpec(
            "scales",
            "row block",
            "float8_e4m3fn for nvfp4's blocks of 16, or float8_e8m0fnu for mxfp4's of 32",
            dtype="scheme",
            output_dtypes=_scale_dtypes,
        ),
    ),
    fields=(
        DTYPE,
        choice("scheme", "the format", FP4_SCHEMES, Role.SHAPE, feature=True, headline=True),
        ROWS,
        multiples(2, _COLS),
        STRIDES,
        _VALUES,
        SEED,
    ),
    constraints=(Multiples(2, ("cols",), "cols must be even"), _MANY_ROWS),
    sizes=lambda inputs: _sizes(FP4_SCHEMES, inputs),
    cost=lambda case: 4 * matrix_cost(case),
)
