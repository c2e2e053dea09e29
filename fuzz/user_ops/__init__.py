"""Declaring an op of one's own."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from tilefuzz.core.axes import axis_names, is_axis
from tilefuzz.core.declaration import Declaration, Described
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.ops import OPS, find_op
from tilefuzz.core.ops.backward import backward_op
from tilefuzz.core.ops.declared import RECIPES, declared_op, scalar_field
from tilefuzz.core.tensor import Size, Tensor
from tilefuzz.fuzz.user_ops.definitions import CustomOracle, MakeInputs, TracedReference, UserDefinition
from tilefuzz.fuzz.user_ops.shape_inference import resolved_op

__all__ = ["backward", "custom_op", "op"]

Function = TypeVar("Function", bound=Callable[..., Any])
Results = str | Tensor | Mapping[str, str | Tensor]


def op(
    arguments: Mapping[str, Any],
    *,
    name: str | None = None,
    where: Mapping[str, Any] | None = None,
    results: Results | None = None,
    inputs: MakeInputs | None = None,
    recipes: Sequence[str] = (),
    limits: Sequence[tuple[str, str]] = (),
) -> Callable[[Function], Function]:
    """Declares a plain function in PyTorch, JAX or numpy as the reference for a new op, and returns it unchanged.

    Its float64 result is the truth, and a bound is derived from the calls that it makes.

    Args:
        arguments: for each parameter, its axes ("m n"), a `Tensor`, or a scalar's values as a list or a range.
            Each axis and each scalar is a field.
        name: replaces the function's name.
        where: replaces the default domains of fields, for every kernel of the op.
        results: the axes, or the `Tensor`, of the result, or a dict of them by name. Otherwise they are worked out.
        inputs: `inputs(case, rng)` returns arrays by name, for tensors that need more than a range. The other
            tensors are made as usual.
        recipes: more values of the field `values`, for `inputs` to act on.
        limits: pairs of axes, of which the first may not exceed the second.
    """
    return _decorator(TracedReference, arguments, name, where, results, inputs, recipes, limits)


def custom_op(
    arguments: Mapping[str, Any],
    *,
    results: Results,
    name: str | None = None,
    where: Mapping[str, Any] | None = None,
    inputs: MakeInputs | None = None,
    recipes: Sequence[str] = (),
    limits: Sequence[tuple[str, str]] = (),
) -> Callable[[Function], Function]:
    """Declares a numpy function as the oracle of a new op, and returns it unchanged. The options are those of `op`.

    The function gets floats as float64. It returns `(exact, bound)`, or a dict of such pairs for several results.
    The bound leaves out the rounding of the result. If it names `precision`, it gets the kernel's `Precision`.
    """
    return _decorator(CustomOracle, arguments, name, where, results, inputs, recipes, limits)


def backward(op: str | Callable[..., Any], inputs: Sequence[str] | None = None) -> Callable[..., Any]:
    """Returns the op of a bare backward kernel, for use wherever an op is named.

    It has the arguments of `op` and the cotangent `d_out`, or d_RESULT for each of several results. Its results are
    d_NAME for each floating input, or for those in `inputs`.
    """

    def gradients(*_: Any, **__: Any) -> None:
        raise UsageError("tilefuzz.backward(op) names an op for @tilefuzz.target, and cannot be called.")

    @cache
    def resolved(updated: tuple[str, ...] = ()) -> Op:
        return backward_op(find_op(op), with_forward=False, inputs=[inputs] if isinstance(inputs, str) else inputs)

    gradients.tilefuzz_op = resolved  # type: ignore[attr-defined]
    return gradients


def _decorator(
    definition_type: type[UserDefinition],
    arguments: Mapping[str, Any],
    name: str | None,
    where: Mapping[str, Any] | None,
    results: Results | None,
    inputs: MakeInputs | None,
    recipes: Sequence[str],
    limits: Sequence[tuple[str, str]],
) -> Callable[[Function], Function]:
    if not isinstance(arguments, Mapping):
        raise UsageError('describe the arguments, as in @tilefuzz.op({"x": "m n", "eps": [1e-6, 1e-5]}).')

    def declare(function: Function) -> Function:
        if not inspect.isfunction(function):
            raise UsageError(f"an op is declared on a Python function, not on {function!r}. Wrap it in one.")
        title = str(name or getattr(function, "__name__", "op"))
        about = (inspect.getdoc(function) or "").partition("\n")[0]

        @cache
        def resolved(updated: tuple[str, ...] = ()) -> Op:
            """Builds the op when a kernel first asks for it, with the arguments that the kernel updates in place.

            It is not built sooner, because the reference may call what its file defines further down.
            """
            try:
                return resolved_op(draft, definition, updated)
            except UsageError as error:
                raise UsageError(f"op {title}: {error}") from None

        try:
            if inputs is not None and not callable(inputs):
                raise UsageError(f"inputs must be a function of the case and a random generator, not {inputs!r}.")
            if recipes and (inputs is None or isinstance(recipes, str)):
                raise UsageError("recipes is a list of names for an `inputs` function to read from case['values'].")
            draft = Declaration(
                f"user.{title}" if title in OPS else title, about, _arguments(function, arguments, definition_type), {},
                tuple(dict.fromkeys([*RECIPES, *map(str, recipes)])) if inputs else (), _results(results, arguments),
            )  # fmt: skip
            draft = replace(draft, where=where_domains(draft, where), limits=_limits(draft, limits))
            declared_op(draft)
        except UsageError as error:
            raise UsageError(f"op {title}: {error}") from None
        definition = definition_type(function, draft, inputs)
        function.tilefuzz_op = resolved  # type: ignore[attr-defined]
        return function

    return declare


def _arguments(
    function: Callable[..., Any], given: Mapping[str, Any], definition_type: type[UserDefinition]
) -> dict[str, Described]:
    parameters = inspect.signature(function).parameters.values()
    keyword_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = {parameter.name: parameter for parameter in parameters if parameter.kind in keyword_kinds}
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name in given:
        if not (isinstance(name, str) and name.isidentifier()) or (name not in named and not takes_any_name):
            raise unknown("parameter of the function", name, named)
    for name, parameter in named.items():
        if name not in given and parameter.default is parameter.empty and name not in definition_type.extras:
            raise UsageError(f'its parameter {name} is not described. Add "{name}": "AXES", or a list of its values.')
    return {name: described(name, description) for name, description in given.items()}


def described(name: str, given: object) -> Described:
    """Returns what a user wrote for one argument as a tensor, a size or a scalar's domain."""
    if isinstance(given, str | Tensor | Size):
        return Tensor(given) if isinstance(given, str) else given
    if isinstance(given, Collection) and not len(given):
        raise UsageError(f"{name} has no values.")
    return scalar_field(name, Domain()).domain(given)


def _results(given: Results | None, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    if given is None:
        given = {}
    named = given if isinstance(given, Mapping) else {"out": given}
    for name in named:
        if not isinstance(arguments.get(name, ""), str | Tensor) or not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"{name!r} cannot name a result. Rename it.")
    return {name: result if isinstance(result, Tensor) else Tensor(result) for name, result in named.items()}


def _limits(draft: Declaration, given: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    for limit in given:
        if not (isinstance(limit, tuple | list) and len(limit) == 2 and all(is_axis(str(axis)) for axis in limit)):
            raise UsageError(f'limits holds pairs of axes, as in [("seq", "max_seq")], not {limit!r}.')
        for name in set(axis_names(f"{limit[0]} {limit[1]}")) - set(draft.sizes):
            raise unknown("axis in limits", name, draft.sizes)
    return tuple((str(small), str(large)) for small, large in given)


def where_domains(draft: Declaration, given: Mapping[str, Any] | None) -> dict[str, Domain]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"where must be a dict of field names and their values, not {given!r}.")
    fields = {field.name: field for field in declared_op(draft).fields}
    for name in (given or {}).keys() - fields.keys():
        raise unknown("field in where", name, fields)
    return {name: fields[name].domain(values) for name, values in (given or {}).items()}
