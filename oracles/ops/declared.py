"""The oracle of a declared op, which comes with its definition unless the op is built in."""

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops import is_builtin
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.ops.references import reference_of
from tilefuzz.oracles.tracing.reference import Trace


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    if not is_builtin(op):
        return op.defined().answers(inputs, arithmetic.precision, None)
    trace = Trace(reference_of(op.name, conventions), inputs)
    results = {name: result for name, (_, result) in zip(op.results, trace.returned, strict=True)}
    return trace.answers(results, arithmetic.precision, arithmetic.input)
