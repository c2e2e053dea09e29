"""The oracle of an op of gradients. A built-in's forward results keep their own oracle, whose bounds are tighter."""

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops import is_builtin
from tilefuzz.oracles.answers import Answers, compute_answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.ops.references import reference_of, results_of
from tilefuzz.oracles.tracing.reference import Trace


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    assert op.forward and op.gradients
    if not is_builtin(op):
        return op.defined().answers(inputs, arithmetic.precision, op.gradients)
    forward_inputs = op.gradients.forward_inputs(inputs)
    trace = Trace(reference_of(op.forward, conventions), forward_inputs, is_differentiated=True)
    results = results_of(op.forward, forward_inputs, trace)
    answers = trace.gradient_answers(results, op.gradients, inputs, arithmetic.precision, arithmetic.input)
    if not op.gradients.with_forward:
        return answers
    return {**compute_answers(op.forward, forward_inputs, arithmetic.precision, conventions), **answers}
