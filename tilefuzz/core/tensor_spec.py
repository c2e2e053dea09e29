"""The description of each argument and output of an op."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import BFLOAT16, FLOAT16, FLOAT32, WIDE_FLOATS, Format, stored_name

# Given the format of the input dtype and the inputs, the dtypes that an output may have.
OutputDtypes = Callable[[Format, Inputs], tuple[str, ...]]

_INDEX_DTYPES = ("int32", "int64")


def any_index_dtype(input_format: Format, inputs: Inputs) -> tuple[str, ...]:
    return (*_INDEX_DTYPES, "int16", "uint32", "uint64", "uint16")


def like_input(input_format: Format, inputs: Inputs) -> tuple[str, ...]:
    """Returns the input dtype and float32, or for 8-bit inputs every wider float."""
    if input_format.name in WIDE_FLOATS:
        return input_format.name, FLOAT32.name
    return FLOAT32.name, FLOAT16.name, BFLOAT16.name


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that a kernel takes, returns or fills.

    Attributes:
        axes: names separated by spaces. " / " separates the forms of a tensor whose rank varies.
        dtype: a fixed dtype, or the scalar argument that names it. None stands for the input dtype.
        optional: whether only a kernel that names it gets it. An optional output is always a buffer to fill.
        packed_by: the optional argument with which the rows of all sequences lie end to end. An axis that is written
            "seq|token" is then "token", and otherwise "seq".
        neutral: for an optional argument, makes the value that changes nothing, so that a saved case can run on a
            kernel that takes more arguments than the one it was found on.
        needs: another optional argument that must come with it.
        formats: for an argument, the number formats that the oracle can read, if not all.
        output_dtypes: for an output, the dtypes that it may have, if they do not follow from `dtype`.
        has_gradient: for an argument of floats, whether it is differentiated unless a target says otherwise.
        by_product_of: for an output, another one that is computed from the same intermediate values. One bug often
            spoils both, so their failures may be one finding.
    """

    name: str
    axes: str
    about: str = ""
    _: KW_ONLY
    dtype: str | None = None
    optional: bool = False
    packed_by: str | None = None
    neutral: Callable[[Inputs], Any] = lambda inputs: None
    needs: str | None = None
    formats: tuple[str, ...] = ()
    output_dtypes: OutputDtypes | None = None
    by_product_of: str | None = None
    has_gradient: bool = True

    @cached_property
    def unpacked_forms(self) -> list[list[str]]:
        """The axes of each form, in a call without the `packed_by` argument."""
        return [[axis.split("|")[0] for axis in form.split()] for form in self.axes.split(" / ")]

    @cached_property
    def packed_forms(self) -> list[list[str]]:
        """The axes of each form, in a call with the `packed_by` argument."""
        return [[axis.split("|")[-1] for axis in form.split()] for form in self.axes.split(" / ")]

    @property
    def is_integer(self) -> bool:
        """Whether it holds indices, counts, flags or packed numbers. int8 is a number format instead."""
        return self.dtype in (*_INDEX_DTYPES, "int16", "uint8", "uint32", "bool")

    def allowed_dtypes(self, input_format: Format, inputs: Inputs) -> tuple[str, ...]:
        """Returns the dtypes that this output may have. A buffer for it has the first."""
        if self.output_dtypes:
            allowed = self.output_dtypes(input_format, inputs)
        elif self.dtype is None:
            allowed = like_input(input_format, inputs)
        elif self.dtype in _INDEX_DTYPES:
            allowed = (self.dtype, *_INDEX_DTYPES)
        elif self.dtype in WIDE_FLOATS:
            allowed = (self.dtype, FLOAT32.name)
        else:
            allowed = (self.dtype,)
        return tuple(dict.fromkeys(allowed))


@dataclass(frozen=True)
class ScalarSpec:
    """A Python value that a kernel takes. `optional`, `neutral` and `needs` are as in `TensorSpec`."""

    name: str
    about: str = ""
    _: KW_ONLY
    kind: Literal["number", "integer", "dtype", "any"] = "number"
    dtypes: tuple[str, ...] = ()  # those that a scalar of the kind "dtype" may name
    positive: bool = False
    optional: bool = False
    neutral: Callable[[Inputs], Any] = lambda inputs: None
    needs: str | None = None
    axes: ClassVar[str] = ""


Argument = TensorSpec | ScalarSpec


def like(argument: str) -> OutputDtypes:
    """Returns the `output_dtypes` of a result that has exactly the dtype of an argument."""
    return lambda input_format, inputs: (stored_name(inputs[argument].dtype),)
