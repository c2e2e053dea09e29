"""Fields that several ops share."""

from dataclasses import replace

from tilefuzz.core.domain import Domain
from tilefuzz.core.field import Field, Purpose, Role, choice, size
from tilefuzz.core.formats import WIDE_FLOATS
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Fields
from tilefuzz.core.separable import Separable
from tilefuzz.core.strides import STYLES

DTYPE = choice(
    "dtype", "the input dtype", WIDE_FLOATS, Role.SETTING, purpose=Purpose.DTYPE, type="dtype", headline=True
)
POISON = choice(
    "poison", "what dead memory holds", ("zeros", "nan", "huge", "noise"), Role.CONTENT,
    purpose=Purpose.POISON, favour=("nan", "nan", "nan", "huge"),
)  # fmt: skip
STRIDES = choice(
    "strides", "how tensors lie in memory", STYLES[:1], Role.SETTING, purpose=Purpose.STRIDES, opt_in=STYLES[1:],
    feature=True,
)  # fmt: skip
# With these there are at most 2²⁴ rows before those past 2³¹ elements.
LARGE_ROW_INDEX = LargeIndex("row", "rows", ("cols",), 128, measured="x")
SEPARATE_ROWS = Separable.along({"row": "rows"}, lambda case: 3 * case["rows"] * case["cols"])
SEED = Field(
    name="seed",
    about="seeds the values",
    default=Domain.of(range(2**31)),
    role=Role.CONTENT,
    purpose=Purpose.SEED,
    type="size",
)

ROWS = size("rows", "the number of rows", 70_000, usual=5, popular=(8, 16, 32, 128), headline=True)
COLS = size("cols", "the length of a row", 262_144, usual=72, popular=(64, 128, 768, 1024, 4096), headline=True)
TOKENS = size("tokens", "the number of tokens", 70_000, usual=6, popular=(16, 32, 128), headline=True)

# What one turn of a kernel's innermost loop counts for in `Op.cost`. Interpreters and Python models
# pay by the tile, not by the element.
LOOP_TURN = 150


def multiples(step: int, field: Field) -> Field:
    """Returns a size whose default domain has only the multiples of a step."""
    return replace(field, default=Domain.of(range(step, field.most + 1, step)))


def switch(name: str, about: str) -> Field:
    """Returns the field of an optional argument that is true or false."""
    return choice(name, about, (False, True), Role.SETTING, needs=name, feature=True)


def matrix_cost(case: Fields) -> float:
    return float(case["rows"] * (case["cols"] * 8 + LOOP_TURN))


def values(recipes: tuple[str, ...], opt_in: tuple[str, ...] = ()) -> Field:
    return choice(
        "values",
        "the recipe for live values",
        recipes,
        Role.CONTENT,
        purpose=Purpose.RECIPE,
        opt_in=opt_in,
        headline=True,
    )
