"""The oracle of a declared op, which comes with its definition unless the op is built in."""

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops import is_builtin
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.ops.references import traced_answers


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    if not is_builtin(op):
        return op.defined().answers(inputs, arithmetic.precision, None)
    return traced_answers(op, inputs, arithmetic, conventions)
