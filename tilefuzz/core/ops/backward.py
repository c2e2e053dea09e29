"""The op of another op's gradients."""

from collections.abc import Sequence
from dataclasses import replace

from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Differentiation
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import Purpose, Role, choice
from tilefuzz.core.formats import WIDE_FLOATS, Format
from tilefuzz.core.large_index import LargeIndex
from tilefuzz.core.op import Op
from tilefuzz.core.ops.declared import OpRef
from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.core.separable import Separable
from tilefuzz.core.strides import BROADCASTS
from tilefuzz.core.tensor_spec import TensorSpec

WITH_FORWARD, ALONE = "+backward", ".backward"
# The built-in ops that have a reference to differentiate.
DIFFERENTIABLE = (
    "attention", "grouped_matmul", "softmax", "log_softmax", "rms_norm", "layer_norm", "slice_copy", "silu_and_mul",
    "cross_entropy", "matmul", "varlen_attention", "fused_moe", "gated_delta_rule", "causal_conv1d", "rope",
    "add_rms_norm", *BINARY, *UNARY,
)  # fmt: skip
COTANGENT = choice(
    "cotangent", "the recipe for the cotangents",
    ("ones", "normal", "positive", "one_hot", "last_row", "sparse", "small", "wild"), Role.CONTENT,
    favour=("normal", "normal"), headline=True,
)  # fmt: skip
COTANGENT_STRIDES = choice(
    "cotangent_strides", "how the cotangents lie in memory", ("contiguous",), Role.SETTING,
    opt_in=("transposed", "padded_rows", "every_other", *BROADCASTS), favour=("contiguous",) * 6, feature=True,
)  # fmt: skip
# How much more the oracle costs than the forward op's: if that is traced as well, and if it is derived on paper.
_TRACED_COST, _DERIVED_COST = 3, 8


def differentiable_inputs(op: Op, optional: Sequence[str] = ()) -> list[str]:
    """Returns the arguments that have a gradient, in a call with these optional ones."""
    tensors = [argument for argument in op.arguments if isinstance(argument, TensorSpec)]
    floats = [tensor for tensor in tensors if tensor.dtype in (None, *WIDE_FLOATS) and tensor.name not in op.results]
    floats = [tensor for tensor in floats if tensor.has_gradient]
    return [
        tensor.name
        for tensor in floats
        if not tensor.optional or (tensor.name in optional and not tensor.name.endswith("_scale"))
    ]


def backward_op(forward: Op, *, with_forward: bool, inputs: Sequence[str] | None = None) -> Op:
    """Returns the op that also takes a cotangent for each result, and gives d_NAME for each of these inputs."""
    if forward.gradients:
        raise UsageError(f"{forward.name} is an op of gradients already, and there are no second derivatives.")
    if forward.declaration is None and forward.name not in DIFFERENTIABLE:
        raise UsageError(
            f"{forward.name} has no gradient here. These do: {', '.join(DIFFERENTIABLE)}, and your own ops."
        )
    valid = differentiable_inputs(forward, forward.optional)
    inputs = differentiable_inputs(forward) if inputs is None else inputs
    for name in set(inputs) - set(valid):
        raise unknown(f"floating input of {forward.name}", name, valid)
    results = [forward.tensors[name] for name in forward.results if name not in forward.results_in_place(None)]
    results = [result for result in results if result.dtype in (None, *WIDE_FLOATS)]
    if not (results and inputs):
        raise UsageError(f"{forward.name} has no gradient, for want of a floating {'input' if results else 'result'}.")
    cotangents = {result.name: "d_out" if len(results) == 1 else f"d_{result.name}" for result in results}
    for name in {*cotangents.values(), *(f"d_{name}" for name in inputs)} & {
        *forward.tensors,
        *(argument.name for argument in forward.arguments),
    }:
        raise UsageError(f"{name} is the name of a gradient, so give that argument or result another.")
    name = OpRef(forward.name + (WITH_FORWARD if with_forward else ALONE))
    factor = _TRACED_COST if forward.declaration else _DERIVED_COST
    fields = forward.fields
    at_seed = next(at for at, field in enumerate(fields) if field.purpose is Purpose.SEED)
    name.op = Op(
        name=name,
        about=f"{'the result and ' if with_forward else ''}the gradients of {forward.name}",
        family="backward",
        arguments=(*forward.arguments, *(_cotangent(forward, result, cotangents[result.name]) for result in results)),
        outputs=(
            *(forward.tensors[result] for result in forward.results if with_forward),
            *(_gradient(forward.tensors[argument]) for argument in inputs),
        ),
        fields=(*fields[:at_seed], COTANGENT_STRIDES, COTANGENT, *fields[at_seed:]),
        cost=lambda case: factor * forward.cost(case),
        input=forward.input_name,
        sizes=forward.sizes,
        # Entries of zeros may add to a gradient that all entries share.
        constraints=tuple(
            replace(constraint, is_certain=False) if isinstance(constraint, LargeIndex) else constraint
            for constraint in forward.constraints
        ),
        separable=_separable(forward),
        conventions=forward.conventions,
        dead=forward.dead,
        presets=forward.presets,
        # Only its reference knows the shapes of a user's results.
        rebuilds_inputs=forward.declaration is None or forward.name in DIFFERENTIABLE,
        declaration=forward.declaration,
        forward=forward,
        gradients=Differentiation(cotangents, tuple(inputs), with_forward),
    ).with_definition(forward.definition)
    return name.op


def _separable(forward: Op) -> Separable | None:
    """Returns the same candidates as a declared op has, with twice its elements."""
    if (separable := forward.separable) is None or separable.is_certain:
        return None
    return replace(separable, elements=lambda case: 2 * separable.elements(case))


def _cotangent(forward: Op, result: TensorSpec, name: str) -> TensorSpec:
    axes = result.axes
    if forward.declaration:  # whose results' axes are only labels
        axes = " ".join(f"{name}_{at}" for at in range(len(forward.declaration.results[result.name].axes.split())))
    return TensorSpec(name, axes, f"the cotangent of {result.name}", dtype=result.dtype)


def _gradient(argument: TensorSpec) -> TensorSpec:
    def dtypes(input_format: Format, inputs: Inputs) -> tuple[str, ...]:
        return inputs[argument.name].dtype.name, "float32"

    return TensorSpec(f"d_{argument.name}", argument.axes or "1", dtype=argument.dtype, output_dtypes=dtypes)
