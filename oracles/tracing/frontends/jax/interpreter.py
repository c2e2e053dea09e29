"""Evaluates a jaxpr on traced tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefuzz.core.formats import FLOAT32, Array
from tilefuzz.oracles.tracing.frontends.jax.rules import MOVES, ON_INTEGERS, RULES
from tilefuzz.oracles.tracing.graph import CannotBound, Graph
from tilefuzz.oracles.tracing.places import place_among
from tilefuzz.oracles.tracing.traced import Traced, format_for, is_float

# The primitives that only call another jaxpr, each with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr",
}  # fmt: skip


def evaluate(graph: Graph, closed: Any, arguments: Sequence[Traced]) -> list[Traced]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = [Traced(graph, graph.constant(np.asarray(value))) for value in getattr(closed, "consts", ())]
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(variable: Any) -> Traced:
        return _literal(graph, variable) if hasattr(variable, "val") else values[variable]

    for equation in jaxpr.eqns:
        first_step = len(graph.steps)
        try:
            results = _equation(graph, equation, list(map(read, equation.invars)))
        except CannotBound as error:
            frames = getattr(equation.source_info.traceback, "frames", ())
            error.place = error.place or place_among((frame.file_name, frame.line_num) for frame in frames)
            raise
        for variable, result in zip(equation.outvars, results if isinstance(results, list) else [results], strict=True):
            values[variable] = result.broadcast_to(variable.aval.shape)
            if equation.primitive.name in RULES:
                graph.round_as_written(result.ids, format_for(variable.aval.dtype.name), first_step)
    return list(map(read, jaxpr.outvars))


def _literal(graph: Graph, literal: Any) -> Traced:
    """Returns a number of the jaxpr. JAX may have rounded what was written to 16 bits, which a kernel need not."""
    value, format = np.asarray(literal.val, literal.aval.dtype), format_for(literal.aval.dtype.name)
    if format is FLOAT32 or not np.isfinite(value).all():
        return Traced(graph, graph.constant(value))
    exact = value.astype(np.float64)
    is_short = np.frexp(exact)[0] * 16 % 1 == 0
    return Traced(graph, graph.constant(exact, np.where(is_short, 0.0, format.rounding_error(np.abs(exact)))))


def _equation(graph: Graph, equation: Any, operands: list[Traced]) -> Traced | list[Traced]:
    name, parameters = equation.primitive.name, equation.params
    if name in _CALLS:
        return evaluate(graph, parameters[_CALLS[name]], operands)
    if name in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](graph, equation, operands)
    if name in MOVES:
        return MOVES[name](equation, *operands)
    given, made = ([variable.aval.dtype.name for variable in side] for side in (equation.invars, equation.outvars))
    if any("complex" in dtype for dtype in given + made):
        raise CannotBound("complex numbers")
    if name == "convert_element_type":
        return operands[0].cast(given[0], made[0])
    if name == "bitcast_convert_type":
        return operands[0][..., None].bits_as(given[0], made[0]).reshape(*equation.outvars[0].aval.shape)
    if name == "iota":
        shape, axis = parameters["shape"], parameters["dimension"]
        return Traced(graph, graph.constant(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))))
    if name.startswith(("random_", "threefry")):
        raise CannotBound(f"jax's {name}", "its result is random")
    is_whole = not any(map(is_float, given + made))
    has_rule = name in RULES and not (is_whole and name in ("div", "and", "or", "xor", "not") and made != ["bool"])
    if is_whole and (not has_rule or all(graph.is_certain(operand.ids) for operand in operands)):
        plain = [graph.plain(operand.ids).astype(dtype) for operand, dtype in zip(operands, given, strict=True)]
        return [Traced(graph, graph.constant(result)) for result in _on_integers(equation, plain)]
    if not has_rule:
        raise CannotBound(f"jax.lax.{name}")
    with graph.in_integers(is_whole):
        return RULES[name](*operands, **parameters)


def _on_integers(equation: Any, operands: list[Array]) -> list[Array]:
    """Runs an equation on exact integers. numpy does the usual ones, since JAX would compile each for each shape."""
    if function := ON_INTEGERS.get(equation.primitive.name):
        return [np.asarray(function(*operands), equation.outvars[0].aval.dtype)]
    results = equation.primitive.bind(*operands, **equation.params)
    return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))


def _scan(graph: Graph, equation: Any, operands: list[Traced]) -> list[Traced]:
    parameters = equation.params
    fixed, carried = parameters["num_consts"], parameters["num_carry"]
    carry, steps = operands[fixed : fixed + carried], range(parameters["length"])
    stacked = [np.zeros(variable.aval.shape, np.int32) for variable in equation.outvars[carried:]]
    for step in reversed(steps) if parameters["reverse"] else steps:
        sliced = [operand[step] for operand in operands[fixed + carried :]]
        results = evaluate(graph, parameters["jaxpr"], [*operands[:fixed], *carry, *sliced])
        carry = results[:carried]
        for ids, result in zip(stacked, results[carried:], strict=True):
            ids[step] = result.ids
    return [*carry, *(Traced(graph, ids) for ids in stacked)]


def _while(graph: Graph, equation: Any, operands: list[Traced]) -> list[Traced]:
    parameters = equation.params
    body_start, carry_start = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
    carry = operands[carry_start:]
    while graph.plain(evaluate(graph, parameters["cond_jaxpr"], [*operands[:body_start], *carry])[0].ids):
        carry = evaluate(graph, parameters["body_jaxpr"], [*operands[body_start:carry_start], *carry])
    return carry


def _cond(graph: Graph, equation: Any, operands: list[Traced]) -> list[Traced]:
    return evaluate(graph, equation.params["branches"][int(graph.plain(operands[0].ids))], operands[1:])


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
