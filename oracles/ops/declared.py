"""The oracle of a declared op, which comes with its definition."""

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import INT8
from tilefuzz.core.op import Conventions, Op
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.expected import Expected


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    bounds = op.defined().bounds(inputs, arithmetic.precision)
    return {
        output.name: Expected.of(*bounds[output.name], is_whole=output.is_integer or output.dtype == INT8.name)
        for output in op.outputs
    }
